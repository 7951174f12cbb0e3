"""Evaluation by the compiled kernels, with reverse-mode derivatives of any order.

There are two operations, and the derivatives of each are made of both:

- :func:`derivatives` takes ``(n, gdim)`` float64 points and ``(batch, ndofs, parts)``
  coefficients, where a complex number has two parts, to float64 results
  ``(batch, parts, n, entries of the value, partial derivatives)``;
- :func:`transposed` takes the points and weights for such results back to coefficients.

Where the kernels do not apply, both hand over to :mod:`dolfinx_nn._evaluate.tensors`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate import modes, tensors
from dolfinx_nn._evaluate.chain import contract
from dolfinx_nn._evaluate.cpu import evaluate
from dolfinx_nn._evaluate.modes import as_array, is_plain, is_wanted
from dolfinx_nn._evaluate.prepared import Prepared
from dolfinx_nn._evaluate.search import Site
from dolfinx_nn._symbolic.programs import partials


def derivatives(prepared: Prepared, site: Site, order: int, x: Tensor, c: Tensor) -> Tensor:
    """The field's partial derivatives of one order."""
    if not _applies(prepared, site, order, x, c):
        return tensors.derivatives(prepared, site, order, x, c)
    if torch.is_grad_enabled() and (x.requires_grad or c.requires_grad):
        return _Derivatives.apply(x, c, (prepared, site, order))
    return _evaluate(prepared, site, order, c)


def transposed(prepared: Prepared, site: Site, order: int, x: Tensor, weights: Tensor) -> Tensor:
    """The transpose of :func:`derivatives` as a map of the coefficients."""
    if modes.on_gpu(x) or not _applies(prepared, site, order, x, weights):
        return tensors.transposed(prepared, site, order, x, weights)
    return _Transposed.apply(x, weights, (prepared, site, order))


def _applies(prepared: Prepared, site: Site, order: int, x: Tensor, other: Tensor) -> bool:
    if not (is_plain(x, other, cuda=modes.on_gpu(x)) and prepared.is_intact()):
        return False
    # The kernels do not differentiate the projection onto the mesh.
    return not (site.projected and (order > 0 or (x.requires_grad and torch.is_grad_enabled())))


def _sweep(
    prepared: Prepared, site: Site, order: int, c: np.ndarray, out: np.ndarray, back: bool
) -> None:
    cells, X, _ = site.found
    cells, X = np.asarray(cells), np.asarray(X)
    for plan in site.plans if site.plans and order == 0 else prepared.plans:
        evaluate(prepared.index, prepared.shape, plan, order, cells, X, c, out, back)


def _evaluate(prepared: Prepared, site: Site, order: int, c: Tensor) -> Tensor:
    entries, count = len(prepared.space.components), len(partials(prepared.shape.gdim, order))
    shape = c.shape[0], c.shape[2], len(site.found.cells), entries, count
    if modes.on_gpu(c):
        results = c.new_empty(shape, dtype=torch.float64)
        geometry = prepared.frames if prepared.shape.affine else prepared.maps
        for plan in prepared.device_plans():
            modes.gpu().evaluate(geometry, prepared.shape, plan, order, *site.found[:2], c, results)
        return results
    _sweep(prepared, site, order, as_array(c), out := np.empty(shape), False)
    return torch.from_numpy(out)


def _keep(ctx: Any, x: Tensor, other: Tensor, task: tuple[Prepared, Site, int]) -> None:
    """Keep what a backward pass needs.

    The tensors are not saved in PyTorch's way, which would free them after one pass: the next
    derivatives are computed once, and shared by all passes, such as those of a Laplacian.
    """
    # The maps are linear in the other tensor, so it matters only for derivatives in x.
    ctx.task, ctx.x, ctx.following = task, x, None
    ctx.other, ctx.version = (other, other._version) if x.requires_grad else (None, 0)


def _kept(ctx: Any) -> Tensor:
    """The other tensor of :func:`_keep`, if it is unchanged."""
    if ctx.other._version != ctx.version:
        raise RuntimeError(
            "The coefficients were modified by an inplace operation, such as an optimiser's "
            "step, between the evaluation and its backward pass."
        )
    return ctx.other


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, c: Tensor, task: tuple[Prepared, Site, int]) -> Tensor:
        _keep(ctx, x, c, task)
        return _evaluate(*task, c)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        prepared, site, order = ctx.task
        by_x = by_c = None
        if is_wanted(ctx, 0):
            c, following = _kept(ctx), ctx.following
            if following is None:
                following = derivatives(prepared, site, order + 1, ctx.x, c)
                ctx.following = following if torch.is_grad_enabled() and is_plain() else None
            by_x = contract(weights, following, prepared.shape.gdim, order)
        if is_wanted(ctx, 1):
            by_c = transposed(prepared, site, order, ctx.x, weights)
        return by_x, by_c, None


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, task: tuple[Prepared, Site, int]) -> Tensor:
        _keep(ctx, x, weights, task)
        total = np.zeros((weights.shape[0], task[0].space.ndofs, weights.shape[1]))
        _sweep(*task, total, as_array(weights), True)
        return torch.from_numpy(total)

    @staticmethod
    def backward(ctx: Any, c: Tensor) -> tuple[Tensor | None, ...]:
        prepared, site, order = ctx.task
        by_x = by_weights = None
        if is_wanted(ctx, 0):
            following = derivatives(prepared, site, order + 1, ctx.x, c)
            by_x = contract(_kept(ctx), following, prepared.shape.gdim, order)
        if is_wanted(ctx, 1):
            by_weights = derivatives(prepared, site, order, ctx.x, c)
            # The sum does not depend on the weights of points that have no cell.
            lost = torch.as_tensor(site.found.cells) < 0
            by_weights = torch.where(lost[:, None, None], 0.0, by_weights)
        return by_x, by_weights, None
