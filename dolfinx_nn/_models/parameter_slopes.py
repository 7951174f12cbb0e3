"""Test autograd's derivatives in the tensors that a function reads against differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from dolfinx_nn._models.differences import confirms, has_wrong_slope, irregular
from dolfinx_nn._models.sources import perturbed, standing_in

_FIRST_STEP = 1e-5
"""As a share of the entries. It confirms most derivatives, which saves trying all other steps."""


def has_wrong_derivative(f: Callable[[], Tensor], tensors: Sequence[Tensor], order: int) -> bool:
    """Whether differences contradict the first or second derivative of a scalar.

    All tensors change at once, along an irregular direction. One that autograd does not reach at
    all is a constant.
    """
    copies = [tensor.detach().requires_grad_() for tensor in tensors]
    with torch.enable_grad():
        with standing_in(tensors, copies):
            value = f()
        # A custom autograd function is handed the original.
        inputs = [*copies, *tensors]
        slope, is_reached = _along(value, inputs, create_graph=order > 1)
        curvature = _along(slope, inputs, create_graph=False)[0] if order > 1 else None
    count = len(tensors)
    reached = [t for k, t in enumerate(tensors) if is_reached[k] or is_reached[count + k]]
    if not reached:
        return False

    def at(step: float) -> Tensor:
        with perturbed([(tensor, step * _sizes(tensor)) for tensor in reached]):
            moved = f().detach().cpu()
        # The slope of the difference quotient is half of the second derivative.
        return moved if curvature is None else (moved - value.item()) / step

    def at_rows(steps: Tensor) -> Tensor:
        return torch.stack([at(step) for step in steps[:, 0].tolist()])

    expected = (value, slope) if curvature is None else (slope, curvature / 2)
    y, slopes = (number.detach().cpu()[None] for number in expected)
    if not slopes.isfinite() or confirms((at(_FIRST_STEP) - y) / _FIRST_STEP, slopes):
        return False
    return has_wrong_slope(at_rows, y.new_zeros(1, 1), y.new_ones(1, 1), y, slopes)


def _sizes(tensor: Tensor) -> Tensor:
    """Each entry's own, since they may have different units."""
    sizes = tensor.detach().abs().double()
    return torch.where(sizes > 0, sizes, 1.0)


def _along(y: Tensor, inputs: Sequence[Tensor], create_graph: bool) -> tuple[Tensor, list[bool]]:
    """The derivative along the direction of ``perturbed``, and which inputs it reaches."""
    total = y.new_zeros(())
    if not y.requires_grad:
        return total, [False] * len(inputs)
    gradients = torch.autograd.grad(
        y, inputs, retain_graph=True, create_graph=create_graph, allow_unused=True
    )
    for tensor, gradient in zip(inputs, gradients):
        if gradient is not None:
            pattern = irregular(tensor.numel()).view(tensor.shape).to(tensor.device)
            total = total + (gradient * _sizes(tensor) * pattern).sum().to(y.device)
    return total, [gradient is not None for gradient in gradients]
