"""Reduced equations in time: the user's own scheme, step by step, in the modes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dolfinx_nn._core.jit.compile import jit
from dolfinx_nn._core.pytorch import is_plain
from dolfinx_nn._core.search.tensor.loops import EXECUTOR, while_loop
from dolfinx_nn._core.space import Floats
from dolfinx_nn._reduced.constraints import eliminate
from dolfinx_nn._reduced.dense import solve_rows
from dolfinx_nn._reduced.equations import ParameterDependence, ReducedEquations
from dolfinx_nn._reduced.newton import damped_newton
from dolfinx_nn._reduced.scaling import Scaling
from dolfinx_nn._reduced.solver import ReducedSolver
from dolfinx_nn._reduced.steps import TimeSteps


class ReducedStepper(ReducedSolver):
    """Its weights are ``(m, nsteps, ...)``, and are NaN from a step that fails.

    Args:
        starts: ``(nlifts, size)``: the lifts' projections onto the modes. They give the initial
            state's, from which Newton's method starts.
        linear: Whether a step is linear in its new state.
        invariant: Whether it is linear in all states, with operators that never change.
    """

    steps: TimeSteps

    def __init__(
        self,
        dependence: ParameterDependence,
        equations: ReducedEquations,
        scaling: Scaling,
        starts: Floats,
        steps: TimeSteps,
        linear: bool,
        invariant: bool,
    ) -> None:
        super().__init__(dependence, equations, scaling, starts[:0], starts)
        self.steps = steps
        self.linear = linear
        self.invariant = invariant
        self._elimination = None if invariant else eliminate(dependence, equations, starts)
        if self._elimination is not None:
            self.batch = self._elimination.equations.batch

    def projected(self, modes: Floats) -> ReducedStepper:
        """The stepper for ``(k, size)`` orthonormal combinations of the modes."""
        return ReducedStepper(
            self.dependence,
            self.equations.projected(modes, modes),
            self.scaling,
            self.arrays["starts"] @ modes.T,
            self.steps,
            self.linear,
            self.invariant,
        )

    def with_initial(self, mu: Tensor, weights: Tensor) -> Tensor:
        """``(m, 1 + nsteps, ...)``: the weights, after those of the initial state."""
        width = self.equations.nlifts + self.equations.size
        first = torch.cat([self.steps.before(mu, width)[:, -1:], weights[:, :1, width:]], 2)
        return torch.cat([first, weights], 1)

    def _solve(self, mu: Tensor, start: Tensor | None) -> Tensor:
        elimination = self._elimination
        solved = self if elimination is None else elimination
        equations = solved.equations
        inputs = self.steps.inputs(mu)
        shape = inputs.shape[:2]
        geometry, factors = solved.dependence.values(inputs.flatten(0, 1))
        geometry = geometry.unflatten(0, shape)
        factors = factors.unflatten(0, shape)
        before = self.steps.before(mu, equations.nlifts + equations.size)
        if self.invariant:
            weights = self._propagate(factors, before)
        else:
            advance = self._step(equations, solved.on(mu.device)["starts"])
            weights = _march(advance, before, inputs, geometry, factors)
        if elimination is not None:
            weights = elimination.weights(self.steps.states(mu, weights), factors)
        return weights if self.dependence.geometry is None else torch.cat([weights, geometry], 2)

    def _step(self, equations: ReducedEquations, starts: Tensor) -> Callable[..., Tensor]:
        """The function that gives a step's weights, from the earlier ones and its own data."""
        nlifts = equations.nlifts

        def advance(earlier: Tensor, inputs: Tensor, geometry: Tensor, factors: Tensor) -> Tensor:
            lifts = equations.lifts(factors)
            known = torch.cat([earlier.flatten(1), lifts], 1)
            terms = equations.assemble(inputs, geometry, factors, known)
            last = earlier[:, -1].detach()
            a = torch.addmm(last[:, nlifts:], last[:, :nlifts], starts)
            if self.linear:
                residual, jacobian = equations.linearise(terms, a)
                return torch.cat([lifts, a - solve_rows(jacobian, residual)], 1)
            return torch.cat([lifts, damped_newton(equations, terms, a)], 1)

        return advance

    def _propagate(self, factors: Tensor, before: Tensor) -> Tensor:
        """One factorisation gives the recurrence ``w[k] = forced[k] + earlier @ propagator``."""
        equations = self.equations
        nlifts = equations.nlifts
        nsteps = factors.shape[1]
        matrix, memory = equations.matrices(factors[:, 0])
        lifts = equations.lifts(factors)
        loads = equations.load(factors) - lifts @ matrix[:, :nlifts]
        solved = solve_rows(matrix[:, nlifts:], torch.cat([loads, -memory], 1))
        forced = torch.cat([lifts, solved[:, :nsteps]], 2)
        propagator = nn.functional.pad(solved[:, nsteps:], (nlifts, 0))
        if is_plain(forced) and not forced.requires_grad:
            history = torch.cat([before, forced], 1)
            _recur(history.flatten(1).numpy(), propagator.contiguous().numpy())
            return history[:, before.shape[1] :]

        def advance(earlier: Tensor, forced: Tensor) -> Tensor:
            return forced + (earlier.flatten(1)[:, None] @ propagator)[:, 0]

        return _march(advance, before, forced)


def _march(advance: Callable[..., Tensor], before: Tensor, *data: Tensor) -> Tensor:
    """The states that ``advance(earlier, *data of the step)`` gives, one after the other."""
    depth = before.shape[1]
    nsteps = data[0].shape[1]
    if not (torch.compiler.is_exporting() and EXECUTOR.get(None) is not None):
        history = list(before.unbind(1))
        for own in zip(*(tensor.unbind(1) for tensor in data)):
            history.append(advance(torch.stack(history[-depth:], 1), *own))
        return torch.stack(history[depth:], 1)

    # ONNX gets a loop. Its state has a fixed length, so each step pushes the oldest row out.
    def push(_: tuple[()], state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        step, rows = state
        new = advance(rows[:, -depth:], *(tensor.index_select(1, step)[:, 0] for tensor in data))
        return step + 1, torch.cat([rows[:, 1:], new[:, None]], 1)

    start = before.new_zeros(1, dtype=torch.int64), nn.functional.pad(before, (0, 0, nsteps, 0))
    return while_loop(lambda state: state[0][0] < nsteps, push, (), start)[1][:, depth:]


@jit
def _recur(histories: Floats, propagators: Floats) -> None:
    """The recurrence in place, on flattened states. A step is too short for a tensor operation."""
    _, nearlier, width = propagators.shape
    for row in range(len(histories)):
        history = histories[row]
        for start in range(nearlier, len(history), width):
            new = history[start : start + width]
            for i in range(nearlier):
                weight = history[start - nearlier + i]
                slopes = propagators[row, i]
                for j in range(width):
                    new[j] += weight * slopes[j]
