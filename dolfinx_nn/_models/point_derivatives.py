"""The derivatives of a function that treats each point on its own, at all points at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from dolfinx_nn._core.pytorch import is_eager, transform_depth

# No operand is likely to have an axis of this length, which could be taken for the points'.
SAMPLE_POINTS = 13


def pointwise_derivative(
    f: Callable[..., Tensor], along: Sequence[int], operands: Sequence[Tensor]
) -> Tensor:
    """The derivative of each point's result in its own operands of these numbers, in turn.

    Points do not mix, so one backward pass gives one entry's derivatives at all of them.
    """
    if transform_depth():
        return _derivative(f, along, operands, torch.func.vjp)
    needs_graph = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        # The derivatives have a graph even if nothing that went into them requires a gradient.
        if needs_graph and along:
            needs_graph = f(*(x[:SAMPLE_POINTS] for x in operands)).requires_grad
        # Without a graph, some of PyTorch's backward formulas lose the tangents of forward mode.
        keeps_graph = needs_graph or not is_eager()
        y = _derivative(f, along, operands, partial(_vjp, create_graph=keeps_graph))
    if needs_graph or not y.requires_grad:
        return y
    # Unlike detach, this keeps a tangent of forward mode.
    with torch.no_grad():
        return y.clone()


def value_and_gradient(f: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """``f(x)``, and the derivative of each point's result in its own row of ``x``."""
    if transform_depth():
        return _with_jacobians(f, x, torch.func.vjp)
    vjp = partial(_vjp, create_graph=torch.is_grad_enabled() or not is_eager())
    with torch.inference_mode(False), torch.enable_grad():
        return _with_jacobians(f, x, vjp)


_Vjp = Callable[..., tuple]


def _derivative(
    f: Callable[..., Tensor], along: Sequence[int], operands: Sequence[Tensor], vjp: _Vjp
) -> Tensor:
    if not along:
        return f(*operands)
    k = along[-1]
    inner_vjp = vjp if transform_depth() else _vjp

    def of_operand(x: Tensor) -> Tensor:
        return _derivative(f, along[:-1], [*operands[:k], x, *operands[k + 1 :]], inner_vjp)

    return _with_jacobians(of_operand, operands[k], vjp)[1]


def _with_jacobians(f: Callable[[Tensor], Tensor], x: Tensor, vjp: _Vjp) -> tuple[Tensor, Tensor]:
    y, pull_back = vjp(f, x)
    units = torch.eye(math.prod(y.shape[1:]), dtype=y.dtype, device=y.device)
    rows = [pull_back(unit.reshape(y.shape[1:]).expand(y.shape))[0] for unit in units]
    return y, torch.stack(rows, 1).reshape(*y.shape, *x.shape[1:])


def _vjp(f: Callable[[Tensor], Tensor], x: Tensor, create_graph: bool = True) -> tuple:
    """Like ``torch.func.vjp``, which works neither in a checkpoint nor around ``autograd.grad``."""
    shift = torch.zeros_like(x, requires_grad=True)
    y = f(x + shift)

    def pull_back(weights: Tensor) -> tuple[Tensor, ...]:
        if not y.requires_grad:
            return (torch.zeros_like(x),)
        return torch.autograd.grad(
            y, shift, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )

    return y, pull_back
