"""Evaluation by the compiled kernels, with reverse-mode derivatives of any order.

There are two operations, and the derivatives of each are made of both:

- :func:`derivatives` takes ``(n, gdim)`` float64 points and ``(batch, ndofs, parts)``
  coefficients, where a complex number has two parts, to float64 results
  ``(batch, parts, n, entries of the value, partial derivatives)``;
- :func:`transposed` takes the points and weights for such results back to coefficients.

Where the kernels do not apply, both hand over to :mod:`dolfinx_nn._network.tensors`.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._cells.programs import partials
from dolfinx_nn._kernels.evaluate import evaluate
from dolfinx_nn._network import tensors
from dolfinx_nn._network.modes import is_plain
from dolfinx_nn._network.prepared import Prepared
from dolfinx_nn._network.search import Site


def derivatives(prepared: Prepared, site: Site, order: int, x: Tensor, c: Tensor) -> Tensor:
    """The field's partial derivatives of one order."""
    if not _applies(prepared, site, order, x, c):
        return tensors.derivatives(prepared, site, order, x, c)
    if torch.is_grad_enabled() and (x.requires_grad or c.requires_grad):
        return _Derivatives.apply(x, c, (prepared, site, order))
    return _evaluate(prepared, site, order, c)


def transposed(prepared: Prepared, site: Site, order: int, x: Tensor, weights: Tensor) -> Tensor:
    """The transpose of :func:`derivatives` as a map of the coefficients."""
    if not _applies(prepared, site, order, x, weights):
        return tensors.transposed(prepared, site, order, x, weights)
    return _Transposed.apply(x, weights, (prepared, site, order))


def _applies(prepared: Prepared, site: Site, order: int, x: Tensor, other: Tensor) -> bool:
    if not (is_plain(x, other) and prepared.is_intact()):
        return False
    # The kernels do not differentiate the projection onto the mesh.
    return not (site.projected and (order > 0 or (x.requires_grad and torch.is_grad_enabled())))


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _sweep(
    prepared: Prepared, site: Site, order: int, c: np.ndarray, out: np.ndarray, back: bool
) -> None:
    cells, X, _ = site.found
    cells, X = np.asarray(cells), np.asarray(X)
    for plan in prepared.plans:
        evaluate(prepared.index, prepared.shape, plan, order, cells, X, c, out, back)


def _evaluate(prepared: Prepared, site: Site, order: int, c: Tensor) -> Tensor:
    values = _array(c)
    entries, count = len(prepared.space.components), len(partials(prepared.shape.gdim, order))
    out = np.empty((len(values), values.shape[2], len(site.found.cells), entries, count))
    _sweep(prepared, site, order, values, out, False)
    return torch.from_numpy(out)


def _wanted(ctx: Any, position: int) -> bool:
    """Whether the running backward pass uses an input's gradient, and not only may use it."""
    node = ctx.next_functions[position][0]
    if not ctx.needs_input_grad[position]:
        return False
    # The engine does not answer for a leaf.
    return hasattr(node, "variable") or torch._C._will_engine_execute_node(node)


@cache
def _successors(gdim: int, order: int) -> list[list[int]]:
    """For each partial derivative and each axis, the one of the next order along that axis."""
    following = partials(gdim, order + 1)
    return [
        [following.index(tuple(sorted((*axes, axis)))) for axis in range(gdim)]
        for axes in partials(gdim, order)
    ]


def _contract(weights: Tensor, following: Tensor, gdim: int, order: int) -> Tensor:
    """``(n, gdim)``: the gradient of each point's weighted sum, from the next derivatives."""
    total = None
    for partial, columns in enumerate(_successors(gdim, order)):
        first = columns[0]
        if columns == list(range(first, first + gdim)):
            slopes = following if order == 0 else following.narrow(4, first, gdim)
        else:
            slopes = following[..., columns]
        term = (weights if order == 0 else weights.narrow(4, partial, 1)) * slopes
        total = term if total is None else total + term
    assert total is not None
    if total.shape[0] == total.shape[1] == total.shape[3] == 1:
        return total.reshape(total.shape[2], gdim)
    return total.sum((0, 1, 3))


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, c: Tensor, task: tuple[Prepared, Site, int]) -> Tensor:
        ctx.task = task
        # The map is linear in c, so its values matter only for derivatives in x.
        ctx.save_for_backward(*((x, c) if x.requires_grad else ()))
        ctx.x = x.detach()
        return _evaluate(*task, c)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        prepared, site, order = ctx.task
        x, c = ctx.saved_tensors or (ctx.x, None)
        by_x = by_c = None
        if _wanted(ctx, 0):
            following = derivatives(prepared, site, order + 1, x, c)
            by_x = _contract(weights, following, prepared.shape.gdim, order)
        if _wanted(ctx, 1):
            by_c = transposed(prepared, site, order, x, weights)
        return by_x, by_c, None


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, task: tuple[Prepared, Site, int]) -> Tensor:
        ctx.task = task
        ctx.save_for_backward(*((x, weights) if x.requires_grad else ()))
        ctx.x = x.detach()
        total = np.zeros((weights.shape[0], task[0].space.ndofs, weights.shape[1]))
        _sweep(*task, total, _array(weights), True)
        return torch.from_numpy(total)

    @staticmethod
    def backward(ctx: Any, c: Tensor) -> tuple[Tensor | None, ...]:
        prepared, site, order = ctx.task
        x, weights = ctx.saved_tensors or (ctx.x, None)
        by_x = by_weights = None
        if _wanted(ctx, 0):
            following = derivatives(prepared, site, order + 1, x, c)
            by_x = _contract(weights, following, prepared.shape.gdim, order)
        if _wanted(ctx, 1):
            by_weights = derivatives(prepared, site, order, x, c)
            # The sum does not depend on the weights of points that have no cell.
            lost = torch.as_tensor(site.found.cells) < 0
            by_weights = torch.where(lost[:, None, None], 0.0, by_weights)
        return by_x, by_weights, None
