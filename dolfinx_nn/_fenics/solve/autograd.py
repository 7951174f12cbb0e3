"""The residual's derivatives, the Jacobian's inverse and the solve, as tensor operations.

The derivatives of each are made of these three again, so all orders and modes are exact. A ``jvp``
here calls nothing but autograd functions, since in nested forward mode PyTorch drops the outer
tangents of any ordinary operation.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.pytorch import Context
from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.solve.batches import BlockSolvable, Members
from dolfinx_nn._fenics.solve.calls import SolveCall
from dolfinx_nn._fenics.solve.derivatives import TEST, Term
from dolfinx_nn._fenics.solve.equation import LOCK
from dolfinx_nn._fenics.solve.problem import Problem
from dolfinx_nn._fenics.solve.recording import difference, restore, save
from dolfinx_nn._mpi.linear import OpaqueFunction

Direction = tuple[int, Tensor]


def solution(call: SolveCall, guess: Tensor, boundary: Tensor, values: Sequence[Tensor]) -> Tensor:
    """The owned DOFs of ``u``. ``boundary`` is the inputs' part of the Dirichlet values."""
    recorded = any(value.requires_grad for value in values)
    return _Solve.apply(call, recorded, None, guess, boundary, *values)


def negligible_step(call: SolveCall, residual: Tensor, state: Sequence[Tensor]) -> Tensor:
    """Zeros, with the derivatives of a solve for the residual of a solution."""
    zeros = torch.zeros(residual.shape, dtype=torch.float64)
    return _JacobianInverse.apply(call, False, zeros, residual, *state)


def derivative(
    call: SolveCall, state: Sequence[Tensor], free: int, directions: Sequence[Direction] = ()
) -> Tensor | None:
    """A :class:`Term` with these directions in its variables, or None if it is always zero."""
    directions = sorted(directions, key=lambda direction: direction[0])
    term = Term(free, tuple(number for number, _ in directions))
    if call.derivatives.vanishes(term):
        return None
    return _Derivative.apply(call, term, *state, *(tensor for _, tensor in directions))


class _Derivative(OpaqueFunction):
    """A :class:`Term`, from the state's tensors followed by the directions'."""

    @staticmethod
    def forward(call: SolveCall, term: Term, *tensors: Tensor) -> Tensor:
        state, directions = _split(term, tensors)
        if term == Term(TEST, ()):
            call.equation.require_valid(_arrays(state), call.background)
        vectors = _arrays([vector for _, vector in directions])
        assemble = partial(call.derivatives.assemble, term, vectors)
        if call.problem is not None and call.findings.loses_differences:
            assemble = partial(call.problem.at_exact_solution, call.derivatives, term, vectors)
        return torch.from_numpy(call.equation.run(assemble, _arrays(state), call.background))

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple, output: Tensor) -> None:
        call, ctx.term, *tensors = inputs
        save(ctx, call, output, tensors)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, gradient = restore(ctx, incoming)
        state, directions = _split(ctx.term, tensors)
        directions.append((ctx.term.free, gradient))
        wanted = ctx.needs_input_grad[2:]
        results = _gradients(ctx.call, state, directions, wanted[: len(state)])
        for i, needed in enumerate(wanted[len(state) :]):
            others = directions[:i] + directions[i + 1 :]
            results.append(
                derivative(ctx.call, state, directions[i][0], others) if needed else None
            )
        return None, None, *results

    @staticmethod
    def jvp(ctx: Context, _call: None, _term: None, *tangents: Tensor | None) -> Tensor:
        state, directions = _split(ctx.term, ctx.saved_tensors)
        terms = _changes(ctx.call, state, ctx.term.free, directions, tangents[: len(state)])
        for i, tangent in enumerate(tangents[len(state) :]):
            if tangent is not None:
                changed = [*directions[:i], (directions[i][0], tangent), *directions[i + 1 :]]
                terms.append(derivative(ctx.call, state, ctx.term.free, changed))
        return difference(ctx.shape, terms, [])


class _JacobianInverse(BlockSolvable):
    """The Jacobian's inverse or its transpose on the free DOFs, and zero on the others."""

    @staticmethod
    def forward(
        call: SolveCall, transposed: bool, known: Tensor | None, b: Tensor, *state: Tensor
    ) -> Tensor:
        if known is not None:
            return known.clone()
        return torch.from_numpy(
            _JacobianInverse.solve_all(call, transposed, [_arrays([b, *state])])[0]
        )

    @staticmethod
    def solve_all(call: SolveCall, transposed: bool, members: Members) -> Floats:
        assert call.problem is not None
        rows = np.array([b for b, *_ in members])
        return call.problem.solve_linearised(members[0][1:], call.background, rows, transposed)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple, output: Tensor) -> None:
        call, ctx.transposed, _, _, *state = inputs
        ctx.row = 0 if ctx.transposed else TEST
        ctx.column = TEST if ctx.transposed else 0
        save(ctx, call, output, [output, *state])

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *state), gradient = restore(ctx, incoming)
        y = _JacobianInverse.apply(ctx.call, not ctx.transposed, None, gradient, *state)
        directions = [(ctx.row, -y), (ctx.column, x)]
        results = _gradients(ctx.call, state, directions, ctx.needs_input_grad[4:])
        return None, None, None, y, *results

    @staticmethod
    def jvp(ctx: Context, *all_tangents: Tensor | None) -> Tensor:
        b, *tangents = all_tangents[3:]
        x, *state = ctx.saved_tensors
        changes = _changes(ctx.call, state, ctx.row, [(ctx.column, x)], tangents)
        return _JacobianInverse.apply(
            ctx.call, ctx.transposed, None, difference(x.shape, [b], changes), *state
        )


class _Solve(BlockSolvable):
    """The solution. Its derivative in the state's first entry is that in the Dirichlet values."""

    @staticmethod
    def forward(
        call: SolveCall,
        recorded: bool,
        known: Tensor | None,
        guess: Tensor,
        _boundary: Tensor,
        *values: Tensor,
    ) -> Tensor:
        assert call.problem is not None
        start, *arrays = _arrays([guess, *values])
        with LOCK:
            if known is None:
                x = call.problem.solve(arrays, start, call.background, recorded)
            else:
                x = known.numpy(force=True).copy()
            call.findings.loses_differences |= call.problem.loses_differences(x)
        return torch.from_numpy(x)

    @staticmethod
    def allows_block(problem: Problem, varying: Sequence[int]) -> bool:
        return problem.linear and problem.has_one_matrix(varying)

    @staticmethod
    def solve_all(call: SolveCall, _: bool, members: Members) -> Floats:
        assert call.problem is not None
        return call.problem.solve_all([values for _, _, *values in members], call.background)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple, output: Tensor) -> None:
        call, _, _, _, _, *values = inputs
        save(ctx, call, output, [output, *values])

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Context, incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        state, gradient = restore(ctx, incoming)
        adjoint = [(TEST, -_JacobianInverse.apply(ctx.call, True, None, gradient, *state))]
        results = _gradients(ctx.call, state, adjoint, ctx.needs_input_grad[4:])
        # The Dirichlet values act through the fixed DOFs of u, which the gradient also reads.
        if results[0] is not None:
            results[0] = results[0] + gradient
        return None, None, None, None, *results

    @staticmethod
    def jvp(ctx: Context, *all_tangents: Tensor | None) -> Tensor:
        tangents = all_tangents[4:]
        state = ctx.saved_tensors
        change = difference(state[0].shape, _changes(ctx.call, state, TEST, [], tangents), [])
        response = _JacobianInverse.apply(ctx.call, False, None, change, *state)
        return difference(response.shape, tangents[:1], [response])


def _changes(
    call: SolveCall,
    state: Sequence[Tensor],
    free: int,
    directions: Sequence[Direction],
    tangents: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """A term's derivatives along the state's tangents."""
    return [
        derivative(call, state, free, [*directions, (number, tangent)])
        for number, tangent in enumerate(tangents)
        if tangent is not None
    ]


def _gradients(
    call: SolveCall,
    state: Sequence[Tensor],
    directions: Sequence[Direction],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients in the state of a derivative along directions, one of which is for ``TEST``."""
    results: list[Tensor | None] = [None] * len(state)
    for number in (number for number, needed in enumerate(wanted) if needed):
        slope = derivative(call, state, number, directions)
        results[number] = torch.zeros_like(state[number]) if slope is None else slope
    return results


def _split(term: Term, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Direction]]:
    count = len(tensors) - len(term.along)
    return tensors[:count], list(zip(term.along, tensors[count:]))


def _arrays(tensors: Sequence[Tensor]) -> list[Floats]:
    return [tensor.numpy(force=True) for tensor in tensors]
