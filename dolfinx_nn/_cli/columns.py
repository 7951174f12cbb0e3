"""A field at some points, as a table of real numbers."""

from __future__ import annotations

from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate.outside import outside_error
from dolfinx_nn._files.api import load
from dolfinx_nn._inputs import as_points
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.network import Network
from dolfinx_nn._space import Floats

Field = Network | Layered


def load_field(path: Path) -> Field:
    """A network or a layered network."""
    model = load(path)
    if not isinstance(model, Field):
        raise ValueError(f"{path} holds a surrogate, which needs parameters. Load it in Python.")
    return model.requires_grad_(False)


def column_names(model: Field, grad: bool) -> list[str]:
    """The header of :func:`columns`."""
    if isinstance(model, Layered):
        basis = (model[-1].out_features,) if model.basis else ()
        shape, is_complex = (
            basis or model.outputs.batch + model.value_shape,
            model.outputs.is_complex,
        )
    else:
        shape, is_complex = (
            (*model.coefficients.shape[:-1], *model.value_shape),
            model.coefficients.is_complex(),
        )
    parts = ["_re", "_im"] if is_complex else [""]
    names = [
        f"u{''.join(f'_{i}' for i in index)}{part}"
        for index, part in product(np.ndindex(shape), parts)
    ]
    axes = "xyz"[: model.gdim]
    return [*axes, *names, *(f"d{name}_d{axis}" for name in names for axis in axes if grad)]


def columns(model: Field, points: np.ndarray, outside: str | None, grad: bool) -> Floats:
    """One row for each point: its coordinates, the values and, if asked for, their gradients."""
    x = as_points(points, model.gdim).reshape(-1, model.gdim)
    if isinstance(model, Layered):
        results = _layered(model, x.double(), outside or "raise", grad)
    else:
        model.outside = outside or model.outside
        probe, axis = model.at(x), model.coefficients.ndim - 1
        results = [probe(), probe.grad()] if grad else [probe()]
        if results[0].is_complex():
            results = [torch.view_as_real(y).movedim(-1, results[0].ndim) for y in results]
        results = [y.movedim(axis, 0) for y in results]
    return torch.cat(
        [y.reshape(len(x), y.shape[1:].numel()).double() for y in (x, *results)], 1
    ).numpy()


def _layered(model: Layered, x: Tensor, outside: str, grad: bool) -> list[Tensor]:
    if outside == "nearest":
        raise ValueError("A layered network has no mesh, and so knows no nearest point.")
    lost = ~model.covers(x)
    if outside == "raise" and lost.any():
        raise outside_error(int(lost.sum()), len(x), x[lost][0].tolist())
    y = model(x := x.detach().requires_grad_(grad))
    results = [y.detach()]
    if grad:
        slopes = [
            torch.autograd.grad(column.sum(), x, retain_graph=True)[0] for column in y.unbind(1)
        ]
        results.append(torch.cat(slopes, 1))
    return [result.masked_fill(lost[:, None], torch.nan) for result in results]
