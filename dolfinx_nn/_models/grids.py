"""From a model to its values on a regular grid, and from such values to a function of points."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.outside import NAN
from dolfinx_nn._core.inputs import TensorLike, as_points, as_tensor
from dolfinx_nn._core.pytorch import is_eager, untracked_array
from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._models.arguments import for_all_points, leading_shape, required
from dolfinx_nn._models.base import BaseModel, Result
from dolfinx_nn._models.guard import guarded_zero

_LAYERS = 2
"""So many layers around a mask are extrapolated. A corner of the body may reach the second."""
_REACH = 1.0
"""In steps of the grid: so far beyond its bounds, values are extrapolated."""


def checked_bounds(bounds: TensorLike, gdim: int | None = None) -> Floats:
    """``(2, gdim)``: the lower and upper corner of a user's box."""
    box = untracked_array(as_tensor(bounds).double())
    if box.ndim != 2 or box.shape != (2, gdim or box.shape[1]):
        raise ValueError(f"bounds must have the shape (2, {gdim or 'gdim'}), not {box.shape}.")
    if not (np.isfinite(box).all() and (box[0] <= box[1]).all()):
        raise ValueError(f"bounds must be two finite corners, the lower first, not {box.tolist()}.")
    return box


def grid_points(box: Floats, shape: Sequence[int]) -> Floats:
    """``(n, gdim)``: evenly spaced points from corner to corner. The last axis runs fastest."""
    lines = [np.linspace(low, high, count) for low, high, count in zip(*box, shape)]
    return np.stack(np.meshgrid(*lines, indexing="ij", copy=False), -1).reshape(-1, len(shape))


def on_grid(
    model: BaseModel[Result],
    shape: int | Sequence[int],
    bounds: TensorLike | None,
    given: Mapping[str, TensorLike],
) -> tuple[Result, Tensor]:
    """The result of :meth:`Model.grid`."""
    with model.domain.together("making a grid"):
        counts = tuple(map(operator.index, np.broadcast_to(shape, np.shape(shape) or model.gdim)))
        arguments = for_all_points(model.arguments, given)
    if bounds is None:
        bounds = model.bounds + torch.as_tensor(model.guard_displacement(_refuse_moving_box)).cpu()
    corners = as_tensor(bounds)
    box = checked_bounds(corners, model.gdim)
    if len(counts) != model.gdim or any(np.less(counts, np.where(box[0] < box[1], 2, 1))):
        raise ValueError(
            f"shape must be {model.gdim} numbers of points, not {shape}. Each is at least 2, or 1 "
            "along an axis whose bounds are equal."
        )
    x = torch.from_numpy(grid_points(box, counts)).to(model.device)
    rows = _rows_of_own_bodies(model, arguments)
    grids = [_values_and_mask(model, x, row) for row in rows or [arguments]]
    mask = torch.stack([inside for _, inside in grids]) if rows else grids[0][1]
    if model.domain.tdim < model.gdim and model.tolerance == 0:
        raise ValueError("A grid misses a curve or a surface. Give the model a tolerance.")
    shapes = model.named_outputs or {model.name: model.value_shape}
    values = {}
    for name, value_shape in shapes.items():
        y = torch.cat([own[name] for own, _ in grids]) if rows else grids[0][0][name]
        values[name] = _in_fixed_box(y, corners).unflatten(-1 - len(value_shape), counts)
    result = values if model.named_outputs else values[model.name]
    return result, mask.unflatten(-1, counts)  # type: ignore[return-value]


def _in_fixed_box(y: Tensor, corners: Tensor) -> Tensor:
    """The same values, whose derivative in the corners raises."""
    if is_eager() and not corners.requires_grad:
        return y
    return y + guarded_zero(corners, _refuse_moving_box).to(y)


def _refuse_moving_box() -> None:
    raise RuntimeError(
        "A grid has no derivative in its bounds, and a moved model's own follow its displacement. "
        "Pass fixed bounds, or call requires_grad_(False) on the displacement."
    )


def _rows_of_own_bodies(
    model: BaseModel, arguments: Mapping[str, TensorLike]
) -> list[dict[str, TensorLike]]:
    """Each row of the arguments on its own, if the rows move the mesh. Otherwise none."""
    needed = required(model.arguments)
    given = {name: as_tensor(arguments[name]) for name in needed if name in arguments}
    if given.keys() != needed.keys() or not leading_shape(needed, given):
        return []
    rows = []
    for k in range(leading_shape(needed, given)[0]):
        own = {name: given[name][k : k + 1] for name in needed if not needed[name].broadcasts}
        rows.append({**arguments, **own})
    return rows if rows and model.domain_at(**rows[0]) is not model.current_domain() else []


def _values_and_mask(
    model: BaseModel, x: Tensor, arguments: Mapping[str, TensorLike]
) -> tuple[dict[str, Tensor], Tensor]:
    """Each output at ``(n, gdim)`` points, and which of those the body holds."""
    missing = required(model.arguments).keys() - arguments.keys()
    if missing:
        raise TypeError(f"This model needs {', '.join(sorted(missing))} for a grid.")
    domain = model.domain_at(**arguments)
    thickness = model.tolerance if domain.tdim < model.gdim else 0.0
    inside = ~domain.locate(x, NAN._replace(tolerance=thickness), x.device).lost
    is_whole = model.outside != "raise" or bool(inside.all())
    rows = inside.nonzero()[:, 0]
    result = model(x=x if is_whole else x.index_select(0, rows), **arguments)
    values = result if model.named_outputs else {model.name: result}
    if is_whole:
        return values, inside
    for name, y in values.items():
        value_shape = model.named_outputs.get(name, model.value_shape)
        axis = y.ndim - 1 - len(value_shape)
        zeros = y.new_zeros((*y.shape[:axis], len(x), *value_shape))
        values[name] = zeros.index_copy_(axis, rows, y)
    return values, inside


def from_grid(values: TensorLike, bounds: TensorLike, mask: TensorLike | None = None) -> GridField:
    """The function that interpolates values on a regular grid, linearly along each axis.

    It is differentiable in the values and in the points, and follows later changes of the values.
    More than one step beyond the bounds, it is NaN.

    Args:
        values: ``(*shape, *value_shape)``, as :meth:`Model.grid` gives them.
        bounds: ``(2, gdim)``: the first and the last point of the grid.
        mask: ``shape``: which values count. The others are never read. Next to the mask, they are
            extrapolated linearly from within it, and farther away they repeat the nearest.
            A NumPy masked array brings its own.

    Returns:
        A function from ``(..., gdim)`` points to ``(..., *value_shape)``, for :func:`to_function`.
    """
    corners = as_tensor(bounds)
    box = checked_bounds(corners)
    tensor = as_tensor(values)
    shape = tuple(tensor.shape[: box.shape[1]])
    if len(shape) < box.shape[1] or min(shape) < 2 or (box[0] == box[1]).any():
        raise ValueError(
            f"The values must start with {box.shape[1]} axes of at least two points, between "
            f"bounds that differ. They have the shape {tuple(tensor.shape)}. Put components last, "
            "and drop the axis of a slice from the values and the bounds."
        )
    if mask is None and np.ma.is_masked(values):
        mask = ~np.ma.getmaskarray(values).reshape(*shape, -1).any(axis=-1)
    if mask is None:
        return GridField(tensor, corners, [])
    known = untracked_array(as_tensor(mask))
    if known.shape != shape or not np.isin(known, (0, 1)).all() or not known.any():
        raise ValueError(
            f"The mask must be true or false at each of the grid's {shape} points, and true at "
            f"some. It has the shape {known.shape}. The values' components come last."
        )
    return GridField(tensor, corners, _extension(known.astype(bool)))


class _Fill(NamedTuple):
    """Sets the flat values at ``targets`` to sums of ``weights * values[sources]``.

    The terms are listed in a row, and ``sums`` says to which target each belongs.
    """

    targets: Tensor
    sums: Tensor
    sources: Tensor
    weights: Tensor


def _extension(mask: Mask) -> list[_Fill]:
    """The steps that give values to all points outside a mask.

    A point next to known ones gets ``2 v(1) - v(2)``, from the two points beyond it in a line. It
    takes the mean over all lines that have both, along the axes and the diagonals.
    """
    from scipy import ndimage

    numbers = np.pad(np.arange(mask.size).reshape(mask.shape), 2, constant_values=-1).ravel()
    known = np.pad(mask, 2)
    steps = np.array(list(product((-1, 0, 1), repeat=mask.ndim))) @ known.strides
    flat = known.ravel()
    fills = []
    for _ in range(_LAYERS):
        front = np.flatnonzero(ndimage.maximum_filter(known, 3).ravel() & ~flat & (numbers >= 0))
        rows, lines = np.nonzero(flat[front[:, None] + steps] & flat[front[:, None] + 2 * steps])
        reached, sums, counts = np.unique(rows, return_inverse=True, return_counts=True)
        sources = numbers[front[rows] + np.outer((1, 2), steps[lines])]
        weights = np.outer((2.0, -1.0), 1.0 / counts[sums])
        fills.append((numbers[front[reached]], np.tile(sums, 2), sources.ravel(), weights.ravel()))
        flat[front[reached]] = True
    unknown = ~known[(slice(2, -2),) * mask.ndim]
    if unknown.any():
        nearest = ndimage.distance_transform_edt(unknown, None, False, True)
        sources = np.ravel_multi_index(tuple(nearest[:, unknown]), mask.shape)
        count = len(sources)
        fills.append((np.flatnonzero(unknown), np.arange(count), sources, np.ones(count)))
    return [_Fill._make(map(torch.from_numpy, fill)) for fill in fills]


class GridField:
    """What :func:`from_grid` gives."""

    def __init__(self, values: Tensor, corners: Tensor, fills: list[_Fill]) -> None:
        self.values = values
        self._corners = corners
        self._box = corners.detach().to(values.device, torch.float64, copy=True)
        self._fills = [_Fill._make(part.to(values.device) for part in fill) for fill in fills]

    def __call__(self, x: TensorLike) -> Tensor:
        """``(..., *value_shape)``: the values at ``(..., gdim)`` points."""
        low, high = self._box
        gdim = len(low)
        shape = self.values.shape[:gdim]
        points = as_points(x, gdim).to(low)
        last = low.new_tensor(shape) - 1
        # In steps of the grid, with a row for each axis.
        position = ((points.reshape(-1, gdim) - low) * (last / (high - low))).T.contiguous()
        last = last[:, None]
        inside = ((position - last / 2).abs() <= last / 2 + _REACH).all(0)
        corner = position.detach().nan_to_num().floor_().clamp_(0 * last, last - 1)
        strides = [math.prod(shape[axis + 1 :]) for axis in range(gdim)]
        first = (low.new_tensor(strides) @ corner).long()
        table = self._table()
        shares = torch.where(inside, position - corner, 0.0).to(table.dtype)[..., None]

        def along(axis: int, offset: int) -> Tensor:
            if axis == gdim:
                return table[offset:].index_select(0, first)
            lower = along(axis + 1, offset)
            return lower.lerp(along(axis + 1, offset + strides[axis]), shares[axis])

        y = _in_fixed_box(torch.where(inside[:, None], along(0, 0), math.nan), self._corners)
        return y.reshape(points.shape[:-1] + self.values.shape[gdim:])

    def _table(self) -> Tensor:
        """``(points, entries)``: the values, continued beyond the mask."""
        values = self.values[..., None].flatten(self._box.shape[1]).flatten(0, -2)
        table = values if values.is_floating_point() or values.is_complex() else values.double()
        for targets, sums, sources, weights in self._fills:
            terms = weights[:, None].to(table.dtype) * table.index_select(0, sources)
            filled = table.new_zeros(len(targets), table.shape[1]).index_add(0, sums, terms)
            table = table.index_copy(0, targets, filled)
        return table
