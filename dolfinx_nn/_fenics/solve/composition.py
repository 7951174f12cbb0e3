"""The residual and the solution of a form with PyTorch functions, as tensor operations.

The residual is a chain of three: the operands at the quadrature points, the functions, and the form
of their results. So autograd finds every tensor that a function reads, and nothing need list them.

The solution ``u*`` is found on plain arrays, with the Jacobian ``J``. Its derivatives are those of
the steps ``u ← u - J⁻¹ F(u)`` from ``u*``, in which ``J`` is a constant. The steps change no value,
and each makes one more order of derivative exact, since the step does not depend on ``u`` to
first order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from dolfinx_nn._core.pytorch import Context, is_eager, transform_depth, without_saved_tensor_hooks
from dolfinx_nn._fenics.matrices import SolveError
from dolfinx_nn._fenics.pointwise.sites import Site
from dolfinx_nn._fenics.solve.autograd import derivative, negligible_step, solution
from dolfinx_nn._fenics.solve.calls import SolveCall
from dolfinx_nn._fenics.solve.derivatives import TEST
from dolfinx_nn._fenics.solve.finite import FiniteGradients
from dolfinx_nn._fenics.solve.ranks import WholeGradients
from dolfinx_nn._models.guard import guarded
from dolfinx_nn._models.pointwise import POINTS_PER_CALL, Partial, PointwiseFunction
from dolfinx_nn._models.sources import standing_in
from dolfinx_nn._mpi.collectives import any_rank, raise_together
from dolfinx_nn._mpi.linear import OpaqueFunction, concatenation, summation

_EXACT_ORDER = 2

_Checks = Callable[[int], Callable[[], None] | None]
"""From the order of a derivative to its check, if it has one."""
_Reading = Callable[[], AbstractContextManager[object]]
"""Gives a block in which a function reads views of its tensors."""


def assembled(call: SolveCall, state: Sequence[Tensor]) -> Tensor:
    """The owned rows of any residual, or this rank's part of any functional."""
    equation = call.equation
    if not equation.sites.uses:
        return _stage(call, None, state)
    functions = dict.fromkeys(call.record.function(site) for site, _ in equation.sites.uses)
    finite = FiniteGradients(equation.comm, [function.name for function in functions])
    state = list(map(finite.of_input, state))
    read = []
    if torch.is_grad_enabled():
        read = [t for function in functions for t in function.tensors() if t.requires_grad]
    # Where ranks split the points, a branch may read a tensor on some of them only.
    is_whole = equation.comm.size == 1 or isinstance(call.rule, WholeGradients)
    reading = partial(standing_in, read, list(map(finite.of_input, read)) if is_whole else read)
    operands: dict[Site, Tensor] = {}
    # A solve checks its functions itself, also under transforms.
    checks = call.problem is None and is_eager()
    for number, (site, which) in enumerate(equation.sites.uses, equation.given + 2):
        if site not in operands:
            operands[site] = site.operands(_stage(call, site, state))
        evaluate = partial(_in_pieces, call.record.function(site), which, checks, reading)
        state[number] = site.dofs(_on_ranks(call, evaluate, operands[site]))
    rows = _stage(call, None, state)
    if not rows.requires_grad:
        return rows
    finite.of_result(rows)
    if read:
        rows = call.rule.from_replicated(rows)
    if not checks:
        return rows
    check = partial(equation.sites.check_second_derivatives, call.record, operands)
    return rows + _Remainder.apply({2: check}.get, rows)


def solved(call: SolveCall, guess: Tensor, boundary: Tensor, values: Sequence[Tensor]) -> Tensor:
    """Like :func:`solution`, for any residual."""
    sites = call.equation.sites
    if not sites.uses:
        return solution(call, guess, boundary, values)
    if transform_depth():
        for site, _ in sites.uses:
            _check_under_transform(call.record.function(site))
    constants = [value.detach() for value in values]
    try:
        found = solution(call, guess, boundary.detach(), constants)
    except SolveError:
        # A function that fails the check has a wrong Jacobian, which may be the cause.
        sites.check(call.record, needs_gradient=True)
        raise

    def step(u: Tensor) -> Tensor:
        return u - negligible_step(call, assembled(call, [u, *values]), [found, *constants])

    u = found
    if torch.is_grad_enabled() or not is_eager():
        u = step(found + (boundary - boundary.detach()))
    # Only that step shows whether a function reads a tensor that needs a gradient.
    needs_gradient = u.requires_grad or not is_eager()
    sites.check(call.record, needs_gradient)
    if not needs_gradient:
        return found
    for _ in range(1, _EXACT_ORDER):
        u = step(u)
    check = partial(sites.check_second_derivatives, call.record)
    return u + _Remainder.apply({2: check, _EXACT_ORDER + 1: _refuse_third_derivative}.get, u)


def _check_under_transform(function: PointwiseFunction) -> None:
    """Newton's method calls the function outside the transforms that are around the solve."""
    if function.uses_transforms:
        # The function's own transforms would take the outer ones' tensors for their own.
        raise NotImplementedError(
            f"{function.name} uses torch.func, so a solve with it cannot be under torch.func too. "
            "Use torch.autograd in one of the two places."
        )
    if torch.func.debug_unwrap(function.at_samples()).ndim > 1:
        raise NotImplementedError(
            f"A solve cannot be under vmap over a tensor that {function.name} reads. Loop over "
            "the members, or make that tensor an input of the solver and an operand of to_ufl."
        )


def _stage(call: SolveCall, site: Site | None, state: Sequence[Tensor]) -> Tensor:
    rows = derivative(replace(call, derivatives=call.stages[site]), state, TEST)
    assert rows is not None
    return rows


def _on_ranks(call: SolveCall, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``f`` at this rank's points, so that the tensors that it reads follow the gradient rule."""
    comm = call.equation.comm
    counts = comm.allgather(len(x))
    first = sum(counts[: comm.rank])
    whole = comm.size > 1 and isinstance(call.rule, WholeGradients)
    points = x
    if whole:
        points = concatenation(comm, first, len(x))(x)
    elif not all(counts):
        # A rank without points must stay in the graph, so it borrows one.
        points = torch.cat([x, concatenation(comm, 0, 0)(x[:1].detach())[:1]])
    with raise_together(comm):
        y = f(points)
    if comm.size > 1 and is_eager() and any_rank(comm, y.requires_grad or points.requires_grad):
        # A branch that this rank's points never take must not drop it from the backward pass.
        y = y + points[:0].sum() + y.new_zeros((), requires_grad=True)
    return summation(comm).T(y)[first : first + len(x)] if whole else y[: len(x)]


def _in_pieces(
    function: PointwiseFunction, which: Partial, checks: bool, reading: _Reading, x: Tensor
) -> Tensor:
    """The function's finite values. For many points, the backward pass computes them again."""
    if not len(x):
        return x.new_zeros(0, *function.shape(which))
    pieces = x.split(POINTS_PER_CALL)
    may_repeat = not function.uses_transforms and is_eager() and torch.is_grad_enabled()
    # The user's checkpoint would solve again for each derivative that is taken in here.
    differentiates = which.along or function.uses_transforms
    with reading(), without_saved_tensor_hooks() if differentiates else nullcontext():
        if may_repeat and len(pieces) > 1:
            y = torch.cat([_checkpointed(function, which, piece) for piece in pieces])
        else:
            y = torch.cat([function(which, piece) for piece in pieces])
    if checks:
        function.check(which, x, x.requires_grad)
    if checks and y.requires_grad:
        function.check_parameters(which, x)
    if fault := function.not_finite(which, x, y):
        raise ValueError(fault)
    return y


def _checkpointed(function: PointwiseFunction, which: Partial, x: Tensor) -> Tensor:
    sums: list[Tensor] = []
    tensors = function.tensors()

    def run(x: Tensor) -> Tensor:
        with standing_in(function.tensors(), tensors):
            y = function(which, x)
        sums.append(y.detach().abs().sum(0))
        if not torch.allclose(sums[-1], sums[0], rtol=1e-10, atol=0):
            raise RuntimeError(
                f"{function.name} has changed since the forward pass. For more than "
                f"{POINTS_PER_CALL} points, the backward pass calls it again. So change what it "
                "reads only after that pass."
            )
        return y

    with set_checkpoint_early_stop(False):
        return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)


class _Remainder(OpaqueFunction):
    """What the steps miss, differentiated along the directions. Up to the exact order, zero.

    A derivative first calls the check of its order, which may raise.
    """

    @staticmethod
    def forward(checks: _Checks, u: Tensor, *directions: Tensor) -> Tensor:
        return torch.zeros_like(u)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple, output: Tensor) -> None:
        ctx.checks, *tensors = inputs
        ctx.save_for_forward(*tensors)
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Context, gradient: Tensor) -> tuple[Tensor | None, ...]:
        u, *directions = ctx.saved_tensors
        same_order = gradient
        if directions:
            same_order = _Remainder.apply(ctx.checks, u, *directions[1:], gradient)
        higher = _next_order(ctx.checks, u, directions, gradient)
        return None, higher, *[same_order] * len(directions)

    @staticmethod
    def jvp(ctx: Context, _: None, tangent: Tensor, *__: Tensor) -> Tensor:
        u, *directions = ctx.saved_tensors
        return _next_order(ctx.checks, u, directions, tangent)


def _next_order(
    checks: _Checks, u: Tensor, directions: Sequence[Tensor], direction: Tensor
) -> Tensor:
    """The next derivative. Differentiating that in turn calls the check of the order after."""
    if check := checks(len(directions) + 2):
        u = guarded(u, check)
    return _Remainder.apply(checks, u, *directions, direction)


def _refuse_third_derivative() -> NoReturn:
    raise NotImplementedError("A solve with to_ufl has first and second derivatives, no third.")
