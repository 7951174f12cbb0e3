"""Give a miss of the Dirichlet values the units of the residual, in the default norm.

A field's weight is ``|F(g + s w) - F(g)|² / s²`` in the dual norm: the loss of an interior error of
norm 1. Here ``g`` is a smooth function with the Dirichlet values, and ``w`` a smooth function of
norm 1 that vanishes where those are given. If ``F`` is linear, the size ``s`` does not matter.
Otherwise it estimates the solution's, as that at which the change of ``F`` is half the load
``F(g)``.

The weights follow the inputs but not the model, which could escape to where they vanish.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.pytorch import Context, is_eager, require
from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.solve.autograd import derivative
from dolfinx_nn._fenics.solve.calls import SolveCall
from dolfinx_nn._fenics.solve.composition import assembled
from dolfinx_nn._fenics.solve.derivatives import TEST, Term
from dolfinx_nn._fenics.solve.equation import Equation
from dolfinx_nn._fenics.solve.forms import is_linear, jacobian
from dolfinx_nn._fenics.solve.norms import ResidualNorms
from dolfinx_nn._mpi.collectives import allreduce, any_rank
from dolfinx_nn._mpi.linear import LinearMap, OpaqueFunction

# A response that saturates, as a minimal surface's does, may never reach the whole load.
_SHARE_OF_LOAD = 0.5
# Sizes are powers of two up to this exponent, whose squares and cubes float64 holds.
_MAX_EXPONENT = 128
# A smaller change of g would be lost in its rounding.
_LEAST_SHARE_OF_LIFT = 1e-8


class MissWeights:
    """The weight of each owned DOF's miss. All is collective."""

    def __init__(self, equation: Equation, norms: ResidualNorms) -> None:
        comm = equation.comm
        u = equation.unknown.symbols
        self._equation = equation
        self._linear = is_linear(equation.F, jacobian(equation.F, u, equation.layout), u)
        # Only the secant has the derivatives in what a PyTorch function reads.
        self._linear &= not equation.sites.uses
        self._norms = norms
        self._probes = norms.probes()
        self._dual = LinearMap(comm, norms.dual, norms.dual)
        self._total = LinearMap(comm, partial(allreduce, comm), partial(allreduce, comm))
        self._lift = LinearMap(comm, norms.lift, norms.lift_transposed)
        # As in a solve, u gives the values of the components that have no Dirichlet values.
        self._guess = np.where(norms.is_lifted, 0.0, equation.background().unknown)
        self._last: tuple[list[Floats], Tensor] | None = None

    def __call__(self, call: SolveCall, boundary: Tensor, values: Sequence[Tensor]) -> Tensor:
        """For these Dirichlet values and values of the inputs. Constant weights are kept."""
        tensors = [boundary, *values]
        # A function of to_ufl may read any tensors.
        may_vary = self._equation.sites.uses or any(tensor.requires_grad for tensor in values)
        if may_vary or not is_eager(*tensors):
            return self._weights(call, boundary, values)
        arrays = [*call.background.nodes, *call.background.others]
        arrays += [tensor.numpy() for tensor in tensors]
        last = self._last
        if last is None or any_rank(self._equation.comm, not _are_equal(arrays, last[0])):
            with torch.inference_mode(False):
                last = self._last = arrays, self._weights(call, boundary, values).clone()
        return last[1]

    def _weights(self, call: SolveCall, boundary: Tensor, values: Sequence[Tensor]) -> Tensor:
        weights = torch.ones(len(self._guess), dtype=torch.float64)
        lift = torch.from_numpy(self._guess)
        if not self._linear:
            lift = lift + self._lift(boundary)
        weigh = self._tangent_weight if self._linear else self._secant_weight
        for mask, probe in self._probes:
            weight = weigh(call, [lift, *values], torch.from_numpy(probe))
            require(
                weight.isfinite(),
                "F is not finite near a smooth function with the Dirichlet values. Give u values "
                "at which it is before the loss is made, or pass an inner in the units of F.",
            )
            # A field that F does not depend on has no units to follow.
            weights = torch.where(torch.from_numpy(mask) & (weight > 0), weight, weights)
        return weights

    def _tangent_weight(self, call: SolveCall, state: Sequence[Tensor], probe: Tensor) -> Tensor:
        change = derivative(call, state, TEST, [(0, probe)])
        return torch.zeros((), dtype=torch.float64) if change is None else self._square(change)

    def _secant_weight(self, call: SolveCall, state: Sequence[Tensor], probe: Tensor) -> Tensor:
        """It is interpolated between two powers of two, so it is continuous in the inputs."""
        lift, *values = state
        size = _Size.apply(self, call, probe, *(tensor.detach() for tensor in state))
        load = assembled(call, state)
        lower = self._square(assembled(call, [lift + size * probe, *values]) - load)
        upper = self._square(assembled(call, [lift + 2 * size * probe, *values]) - load)
        gap = torch.where(upper > lower, upper - lower, torch.inf)
        share = ((_SHARE_OF_LOAD**2 * self._square(load) - lower) / gap).clamp(0, 1)
        return ((1 - share) * lower + share * upper / 4) / size**2

    def _square(self, rows: Tensor) -> Tensor:
        return self._total(rows @ self._dual(rows))

    def size(self, call: SolveCall, probe: Floats, state: Sequence[Floats]) -> float:
        """The power of two just below ``s``, by bisection of its exponent."""
        comm = self._equation.comm
        lift, *values = state
        call.derivatives.vanishes(Term(TEST, ()))
        assemble = partial(call.derivatives.assemble, Term(TEST, ()), [])

        def residual(size: float) -> Floats:
            return self._equation.run(assemble, [lift + size * probe, *values], call.background)

        def square(rows: Floats) -> float:
            if any_rank(comm, not np.isfinite(rows).all()):
                return np.inf
            return float(allreduce(comm, rows @ self._norms.dual(rows)))

        load = residual(0.0)
        target = _SHARE_OF_LOAD**2 * square(load)
        extent, height = np.max(comm.allgather(np.abs([lift, probe]).max(1, initial=0.0)), 0)
        least = max(_LEAST_SHARE_OF_LIFT * extent / height, 2.0**-_MAX_EXPONENT)
        lowest = int(np.log2(least))
        low = lowest
        high = _MAX_EXPONENT
        response = 0.0
        while high - low > 1:
            middle = (low + high) // 2
            with np.errstate(over="ignore", invalid="ignore"):
                change = square(residual(2.0**middle) - load)
            if change <= target:
                low = middle
            else:
                high = middle
                response = change
        if high == _MAX_EXPONENT:
            return 2.0**lowest
        return 2.0**low if np.isfinite(response) else 2.0 ** (low - 1)


class _Size(OpaqueFunction):
    """:meth:`MissWeights.size`, for tensors that carry no derivatives but may be batched."""

    @staticmethod
    def forward(weights: MissWeights, call: SolveCall, probe: Tensor, *state: Tensor) -> Tensor:
        size = weights.size(call, probe.numpy(), [tensor.numpy() for tensor in state])
        return torch.tensor(size, dtype=torch.float64)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple, output: Tensor) -> None:
        pass


def _are_equal(ours: Sequence[Floats], theirs: Sequence[Floats]) -> bool:
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
