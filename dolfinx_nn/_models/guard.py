"""A check that runs only once a derivative is really taken."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from dolfinx_nn._core.pytorch import Context, outside_transforms


def guarded(x: Tensor, check: Callable[[], None]) -> Tensor:
    """A copy of ``x``. Any derivative through it first calls ``check``, which may raise."""
    return _Guarded.apply(x, check)


def guarded_zero(x: Tensor, check: Callable[[], None]) -> Tensor:
    """A real scalar. Any derivative of it in ``x`` first calls ``check``."""
    return guarded(x.flatten()[:0], check).real.sum()


class _Guarded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, check: Callable[[], None]) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple, output: Tensor) -> None:
        ctx.check = inputs[1]

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor, None]:
        return _Guarded.jvp(ctx, gradient, None), None

    @staticmethod
    def jvp(ctx: Context, tangent: Tensor, _: None) -> Tensor:
        with outside_transforms():
            ctx.check()
        return tangent
