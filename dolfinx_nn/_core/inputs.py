"""Check the points, cells and facets that users pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dolfinx_nn._core.pytorch import require, untracked_array
from dolfinx_nn._core.space import Ints

TensorLike = Tensor | ArrayLike | Sequence[Tensor]


def as_tensor(x: TensorLike) -> Tensor:
    """Turn an array-like into a tensor. Python's floats keep their double precision.

    The hidden entries of a masked array become NaN.
    """
    if isinstance(x, Tensor):
        return x
    if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in x):
        # Stacking keeps the derivatives, which NumPy would drop.
        return torch.stack([as_tensor(item) for item in x])
    if np.ma.is_masked(x):
        x = np.ma.filled(np.ma.multiply(x, 1.0), np.nan)
    array = np.asarray(x)
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def as_points(x: TensorLike, gdim: int) -> Tensor:
    """Turn a tensor or an array-like into ``(..., gdim)`` float32 or float64 points.

    Raises:
        TypeError: If the coordinates are not real numbers of at least single precision.
        ValueError: If the last axis is neither ``gdim`` coordinates, nor those padded to three
            with zeros.
    """
    points = as_tensor(x)
    if points.shape == (0,) and not isinstance(x, Tensor):
        points = points.reshape(0, gdim)
    if points.dtype not in (torch.float64, torch.float32):
        if points.is_floating_point() or points.is_complex() or points.dtype == torch.bool:
            raise TypeError(f"Points must be float32, float64 or integers, not {points.dtype}.")
        points = points.double()
    if points.ndim > 0 and points.shape[-1] == gdim:
        return points
    if points.ndim == 0 or points.shape[-1] != 3:
        hint = ""
        if points.ndim == 2 and points.shape[0] in (gdim, 3):
            hint = " If each column is a point, pass x.T."
        elif gdim == 1:
            hint = " Add the last axis with x[..., None]."
        raise ValueError(f"Points must have shape (..., {gdim}), not {tuple(points.shape)}.{hint}")
    message = f"The mesh lies in {gdim}D, so a point's further coordinates must be zero."
    require(points[..., gdim:] == 0, message)
    return points[..., :gdim]


def as_cells(cells: TensorLike, ncells: int) -> Ints:
    """Turn a user's cell numbers into an ``(n,)`` int64 array, and check their range."""
    numbers = _as_integers(cells)
    if numbers.shape[1:] == (2,):
        raise ValueError(
            "Cells are given as a list of numbers, and these are pairs. If they are facets, pass "
            "them as facets=."
        )
    numbers = numbers.ravel()
    wrong = (numbers < 0) | (numbers >= ncells)
    if wrong.any():
        raise ValueError(f"The mesh has no cell {numbers[wrong][0]}.")
    return numbers


def as_facets(facets: TensorLike, ncells: int, facets_per_cell: int) -> Ints:
    """Turn a user's pairs of a cell and a local facet into an ``(n, 2)`` int64 array."""
    pairs = _as_integers(facets)
    if pairs.size and pairs.shape[1:] != (2,):
        raise ValueError(
            "Facets are given as (n, 2) pairs of a cell and a local facet. "
            "dolfinx_nn.entities(msh, dim, indices) makes those from DOLFINx's facet numbers."
        )
    pairs = pairs.reshape(-1, 2)
    wrong = ((pairs < 0) | (pairs >= [ncells, facets_per_cell])).any(axis=1)
    if wrong.any():
        raise ValueError(f"The mesh has no facet {pairs[wrong][0].tolist()}.")
    return pairs


def _as_integers(given: TensorLike) -> Ints:
    array = untracked_array(as_tensor(given))
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"Cells and facets are given by integers, not by {array.dtype}.")
    return array.astype(np.int64)


def unnested(given: object) -> list[object]:
    """The items of nested lists and tuples, in order."""
    if isinstance(given, list | tuple):
        return [item for part in given for item in unnested(part)]
    return [given]
