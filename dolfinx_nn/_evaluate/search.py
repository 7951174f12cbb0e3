"""The search as a PyTorch operator. Its results carry no derivatives, so no transform loses any."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate import modes
from dolfinx_nn._evaluate.cpu import Plan
from dolfinx_nn._evaluate.prepared import Prepared
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._search.locate import locate
from dolfinx_nn._search.tables import INSIDE, OUTSIDE, Index, Located
from dolfinx_nn._symbolic.programs import MeshKind

CHOICES = ("raise", "nan", "nearest")
_EPS = {torch.float64: 2.0**-52, torch.float32: 2.0**-23}


class Site(NamedTuple):
    """Points that have been searched for.

    Attributes:
        found: Where they lie, as arrays or as tensors.
        projected: Whether any may have been moved to the nearest point of the mesh.
        plans: The blocks of the space, if they have been prepared for values at these points.
    """

    found: Located
    projected: bool
    plans: list[Plan] | None = None


def precision(prepared: Prepared, dtype: torch.dtype) -> float:
    """Machine epsilon of points or of the mesh, whichever is coarser."""
    return max(_EPS[dtype], prepared.space.mesh.eps)


def search(prepared: Prepared, x: Tensor, outside: str) -> Site:
    """Search for ``(n, gdim)`` points, and treat those outside the mesh as ``outside`` says."""
    eps = precision(prepared, x.dtype)
    if modes.is_plain(x) and prepared.is_intact():
        return _search(prepared.index, prepared.shape, x, eps, outside)
    cell, _, degree, affine = prepared.shape
    tables = prepared.tables()
    found = torch.ops.dolfinx_nn.search(x.detach(), tables, cell, degree, affine, eps, outside)
    return Site(Located(*found), outside == "nearest")


def outside_error(count: int, total: int, example: list[float], outside: str) -> ValueError:
    """The error for ``count`` of ``total`` points that have no cell."""
    advice = ' To allow that, convert with outside="nan" or outside="nearest".'
    if outside == "nearest" or not np.isfinite(example).all():
        advice = ' A point that is not finite has no nearest one; outside="nan" lets it pass.'
    verb = "lies" if count == 1 else "lie"
    return ValueError(
        f"{count} of {total} points {verb} outside the mesh, such as {tuple(example)}.{advice}"
    )


def _search(index: Index, shape: MeshKind, x: Tensor, eps: float, outside: str) -> Site:
    points = np.ascontiguousarray(x.numpy(force=True), np.float64)
    found, unsettled = locate(index, shape, points, eps, outside == "nearest")
    if unsettled:
        _refuse_lost(found, points, outside)
    return Site(found, unsettled and outside == "nearest" and bool((found.states != INSIDE).any()))


def _refuse_lost(found: Located, x: Any, outside: str) -> None:
    if outside != "nan" and (lost := found.states == OUTSIDE).any():
        raise outside_error(int(lost.sum()), len(x), x[lost][0].tolist(), outside)


_library = torch.library.Library("dolfinx_nn", "FRAGMENT")
_library.define(
    "search(Tensor x, Tensor[] tables, str cell, int degree, bool affine, float eps, str outside)"
    " -> (Tensor, Tensor, Tensor)"
)


def _run(
    x: Tensor, tables: list[Tensor], cell: str, degree: int, affine: bool, eps: float, outside: str
) -> tuple[Tensor, ...]:
    shape = MeshKind(cell, x.shape[1], degree, affine)
    if modes.on_gpu(x):
        found = modes.gpu().locate(tables, shape, x, eps, outside == "nearest")
        _refuse_lost(found, x, outside)
        return tuple(found)
    site = _search(Index(*map(modes.as_array, tables)), shape, x, eps, outside)
    return tuple(torch.from_numpy(array).to(x.device) for array in site.found)


def _describe(x: Tensor, tables: list[Tensor], cell: str, *_: Any) -> tuple[Tensor, ...]:
    n = x.shape[0]
    X = x.new_empty((n, CELLS[cell].tdim), dtype=torch.float64)
    return x.new_empty(n, dtype=torch.int32), X, x.new_empty(n, dtype=torch.uint8)


def _batched(info: Any, axes: Any, x: Tensor, tables: list[Tensor], *rest: Any) -> Any:
    x = x.expand(info.batch_size, *x.shape) if axes[0] is None else x.movedim(axes[0], 0)
    if all(axis is None for axis in axes[1]):
        found = torch.ops.dolfinx_nn.search(x.flatten(0, 1), tables, *rest)
        return tuple(part.unflatten(0, x.shape[:2]) for part in found), (0, 0, 0)
    # An ensemble of networks: each member has its own tables.
    members = []
    for i in range(info.batch_size):
        own = [t if axis is None else t.select(axis, i) for t, axis in zip(tables, axes[1])]
        members.append(torch.ops.dolfinx_nn.search(x[i], own, *rest))
    return tuple(torch.stack(parts) for parts in zip(*members)), (0, 0, 0)


_library.impl("search", _run, "CompositeExplicitAutograd")
torch.library.register_fake("dolfinx_nn::search", _describe, lib=_library)
torch.library.register_vmap("dolfinx_nn::search", _batched, lib=_library)
