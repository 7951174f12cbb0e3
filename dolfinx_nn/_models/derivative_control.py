"""An integral whose derivatives are as accurate as its value, or raise.

A rule that suits an integrand may not suit its derivative, which jumps at a kink and peaks at a
steep front. So the integrand's change under a small step of its tensors is integrated too, and the
rule must be accurate for both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NoReturn, Protocol

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.pytorch import Context, unwatched
from dolfinx_nn._models.differences import irregular
from dolfinx_nn._models.guard import guarded_zero
from dolfinx_nn._models.integration import UnsettledError, integral
from dolfinx_nn._models.smoothness import Smoothness
from dolfinx_nn._models.sources import Steps

_MOST_DIRECTIONS = 8
"""Each costs two more calls. Beyond this, a tensor's entries share one, and then tensors do."""
_LEAST_SHARE = 0.1
"""A change that cancels is accurate relative to this share of its absolute value's integral."""
_SHARE_OF_CURVATURE = 1e-2
"""At a minimum the change is all rounding, and is measured against the second difference."""
_ROUNDINGS = 1e3
"""A change of so many roundings of the integral needs no accuracy."""


class _Integrand(Protocol):
    meshes: list[Domain]
    ranks: Domain
    degree: int

    def __call__(self, mesh: int, x: Tensor, weights: Tensor, steps: Steps = ()) -> Tensor:
        """``(*batch, n)``: the terms. After any steps, the points have moved with their cells."""


def controlled_integral(
    f: _Integrand, sources: Sequence[Tensor], smoothness: Smoothness, eps: float
) -> Tensor:
    """``(*batch,)``, with derivatives in some tensors that are right or raise. Collective.

    Args:
        f: The integrand.
        sources: The tensors.
        smoothness: That of the fields in the integrand.
        eps: Their relative rounding error.
    """
    steps = []
    zeros = []
    # Equal steps of two tensors could cancel.
    for source, factor in zip(sources, irregular(len(sources)).abs().tolist()):
        moves_a_jump, step = smoothness.response(source)
        if moves_a_jump:
            zeros.append(guarded_zero(source, _refuse_moving_jump))
        elif step:
            steps.append((source, factor * step))
        if not smoothness.is_smooth:
            zeros.append(_FirstOrderOnly.apply(source))
    integrate = partial(integral, meshes=f.meshes, ranks=f.ranks, degree=f.degree)
    try:
        with_changes = partial(_with_changes, f, _directions(steps, f.ranks))
        value = integrate(with_changes, scales=partial(_scales, eps))[0]
    except UnsettledError:
        value = integrate(f)
        zeros += [guarded_zero(source, _refuse_unsettled) for source, _ in steps]
    return value + sum(zero.to(value.device) for zero in zeros)


def _directions(steps: Steps, ranks: Domain) -> list[Steps]:
    """Changes that must each converge, since one that is spread out would hide one at a front."""
    entries = sum(source.numel() for source, _ in steps)
    # A shard's coefficients have another size on each rank, but all must make the same calls.
    most, minus_fewest = ranks.agree("a distance's derivatives", entries, -entries)
    if most == -minus_fewest <= _MOST_DIRECTIONS:
        steps = [
            (source, step * unit.view(source.shape))
            for source, step in steps
            for unit in torch.eye(source.numel(), dtype=torch.float64, device=source.device)
        ]
    count = min(len(steps), _MOST_DIRECTIONS)
    return [steps[first::count] for first in range(count)]


def _with_changes(
    f: _Integrand, directions: Sequence[Steps], mesh: int, x: Tensor, weights: Tensor
) -> Tensor:
    """``(1 + 2 k, *batch, n)``: the terms, their ``k`` changes, and sizes that do not cancel."""
    terms = f(mesh, x, weights)
    changes = []
    sizes = []
    for steps in directions:
        with unwatched():
            ahead = f(mesh, x, weights, steps)
            behind = f(mesh, x, weights, [(source, -step) for source, step in steps])
        changes.append((ahead - behind).detach().nan_to_num())
        curvature = (ahead + behind - 2 * terms).detach().nan_to_num()
        sizes.append(changes[-1].abs() + _SHARE_OF_CURVATURE * curvature.abs())
    return torch.stack([terms, *changes, *sizes])


def _scales(eps: float, integrals: Tensor) -> Tensor:
    """What the errors of those are compared with."""
    count = len(integrals) // 2
    value, changes, sizes = integrals.split([1, count, count])
    least = _LEAST_SHARE * sizes + _ROUNDINGS * eps * value
    return torch.cat([value, changes.abs().maximum(least), torch.full_like(sizes, math.inf)])


class _FirstOrderOnly(torch.autograd.Function):
    """Zero, whose second derivative in a tensor raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor) -> Tensor:
        return source.real.new_zeros(())

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_forward(*inputs)
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> Tensor:
        (source,) = ctx.saved_tensors
        return torch.zeros_like(source) + _FirstOrderOnly.jvp(ctx, gradient)

    @staticmethod
    def jvp(ctx: Context, tangent: Tensor) -> Tensor:
        return guarded_zero(ctx.saved_tensors[0], _refuse_second_derivative)


def _refuse_moving_jump() -> NoReturn:
    raise RuntimeError(
        "A field jumps, or in H1 its gradient does, as a ReLU's. The jumps move through the body "
        "with a parameter or a displacement, and autograd misses that part of the distance's "
        "derivative. Use a smooth function, or call requires_grad_(False) on what moves them."
    )


def _refuse_unsettled() -> NoReturn:
    raise RuntimeError(
        "The distance's derivative does not settle to 1%. A parameter or a displacement may move "
        "a singularity or a very thin layer."
    )


def _refuse_second_derivative() -> NoReturn:
    raise RuntimeError(
        "A field has kinks or jumps within cells, so the distance has no second derivative in a "
        "function's parameters or in a displacement."
    )
