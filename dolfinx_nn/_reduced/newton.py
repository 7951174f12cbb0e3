"""Newton's method for batches of reduced equations. A row of the result is NaN where it fails."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.roots import with_derivatives
from dolfinx_nn._core.search.tensor.loops import EXECUTOR, while_loop
from dolfinx_nn._reduced.dense import solve_rows
from dolfinx_nn._reduced.equations import AssembledTerms, ReducedEquations

MAX_STEPS = 40

LAST_STEP = 1e-7
"""The convergence is quadratic, so after a relative step this small only rounding is left."""

LEAST_NORM = 1e-3
"""Steps are relative to the weights' norm plus this, so that a solution of zero converges too."""

REUSE_JACOBIAN = 1e3
"""After a step within this factor of the last one, the same Jacobian will do for one more."""

USUAL_STEPS = 3
"""A start that needs more steps was far away, and says little about the solution's norm."""

MAX_GROWTH = 2.0
"""A step that is this many times longer than the one before shows that that one went too far."""

CONTRACTION = 0.5
"""``Solver`` accepts a full step at 0.75. The margin covers its other norm, and the reduction."""


def damped_newton(equations: ReducedEquations, terms: AssembledTerms, a: Tensor) -> Tensor:
    """A solution near ``a``. Where the steps grow or are not finite, the last one is halved."""
    if torch.compiler.is_exporting():
        return _exported_newton(equations, terms, a)
    constant = terms.detach()
    small = first_small = _negligible_step(a)
    # In time, a row that has failed starts all later steps from NaN.
    failed = small.isnan()
    allowed = torch.full_like(small, torch.finfo(small.dtype).max)
    taken = torch.zeros_like(a)
    old_jacobian = None
    for count in range(MAX_STEPS):
        residual, jacobian = equations.linearise(constant, a, old_jacobian)
        step = solve_rows(jacobian, residual)
        length = _norms(step)
        if count >= USUAL_STEPS:
            small = torch.minimum(first_small, _negligible_step(a))
        if _all((length <= small) | failed):
            return _differentiable(equations, terms, a - step)
        nearly_done = old_jacobian is None and _all(length <= REUSE_JACOBIAN * small)
        old_jacobian = jacobian if nearly_done else None
        accepted = length <= allowed
        if _all(accepted):
            taken = step
            allowed = MAX_GROWTH * length + small
        else:
            taken = step.where(accepted, 0.5 * taken)
            step = step.where(accepted, -taken)
            allowed = (MAX_GROWTH * length + small).where(accepted, allowed)
        a = a - step
    return _differentiable(equations, terms, a.where(length <= small, torch.nan))


class _Iterate(NamedTuple):
    a: Tensor
    taken: Tensor
    allowed: Tensor
    converged: Tensor
    steps: Tensor


def _exported_newton(equations: ReducedEquations, terms: AssembledTerms, a: Tensor) -> Tensor:
    """The same damping without a branch, as a loop of ONNX."""
    if EXECUTOR.get(None) is None:
        raise ValueError("A surrogate that needs Newton's method exports to ONNX only.")

    def goes_on(now: _Iterate) -> Tensor:
        return (~now.converged & (now.a[:, :1] == now.a[:, :1])).any() & (now.steps < MAX_STEPS)

    def iterate(_: tuple[()], now: _Iterate) -> _Iterate:
        residual, jacobian = equations.linearise(terms, now.a)
        step = solve_rows(jacobian, residual)
        length = _norms(step)
        small = _negligible_step(now.a)
        accepted = length <= now.allowed
        taken = step.where(accepted, 0.5 * now.taken)
        allowed = (MAX_GROWTH * length + small).where(accepted, now.allowed)
        moved = now.a - step.where(accepted, -taken)
        return _Iterate(moved, taken, allowed, length <= small, now.steps + 1)

    anything = torch.full_like(a[:, :1], torch.finfo(a.dtype).max)
    start = _Iterate(a, torch.zeros_like(a), anything, anything < 0, a.new_zeros(()))
    end = while_loop(goes_on, iterate, (), start)
    return end.a.where(end.converged, torch.nan)


def undamped_newton(equations: ReducedEquations, terms: AssembledTerms, a: Tensor) -> Tensor:
    """The solution that full steps from ``a`` reach, if each passes the natural monotonicity test.

    That is ``|inv(J(a)) F(a + step)| <= CONTRACTION |step|`` (Deuflhard, "Newton Methods for
    Nonlinear Problems", 2004). The full problem's solver damps no such step, so it takes the same
    path. On any other path, small differences can lead the two to different solutions.
    """
    if torch.compiler.is_exporting():
        raise ValueError("The surrogate of a form with several solutions cannot be exported.")
    constant = terms.detach()
    residual, jacobian = equations.linearise(constant, a)
    for _ in range(MAX_STEPS):
        step = solve_rows(jacobian, residual)
        length = _norms(step)
        converged = length <= _negligible_step(a)
        a = a - step
        if _all(converged | ~_norms(a).isfinite()):
            break
        old_jacobian = jacobian
        residual, jacobian = equations.linearise(constant, a)
        contracts = _norms(solve_rows(old_jacobian, residual)) <= CONTRACTION * length
        a = a.where(converged | contracts, torch.nan)
    return _differentiable(equations, terms, a.where(converged, torch.nan))


def _differentiable(equations: ReducedEquations, terms: AssembledTerms, solution: Tensor) -> Tensor:
    def newton_step(a: Tensor, *tensors: Tensor) -> Tensor:
        residual, jacobian = equations.linearise(AssembledTerms(*tensors), a)
        return -solve_rows(jacobian, residual)

    return with_derivatives(newton_step, solution, *terms)


def _negligible_step(a: Tensor) -> Tensor:
    return LAST_STEP * (_norms(a) + LEAST_NORM)


def _norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _all(conditions: Tensor) -> bool:
    """Under ``vmap``, this asks all members of the batch."""
    return bool(torch.func.debug_unwrap(conditions).all())
