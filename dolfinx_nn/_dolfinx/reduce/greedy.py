"""Solve where the reduced equations are worst, until they are good everywhere."""

from __future__ import annotations

import warnings
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from dolfinx_nn._dolfinx.reduce.common import on_root
from dolfinx_nn._dolfinx.reduce.family import Family
from dolfinx_nn._dolfinx.reduce.reduction import Reduced, Reduction
from dolfinx_nn._dolfinx.reduce.result import Result, branch, parts
from dolfinx_nn._dolfinx.reduce.solutions import Solutions, padded
from dolfinx_nn._dolfinx.reduce.space import SKETCH, ReducedSpace
from dolfinx_nn._dolfinx.reduce.survey import Compression, Survey
from dolfinx_nn._space import Floats
from dolfinx_nn._surrogates.galerkin import SAFETY
from dolfinx_nn._surrogates.parts import Parts

MAX_MODES = 800
_GROWTH = 0.3
_UNSTABLE = 100
_ROUNDING = 1e-12


class _Plan(NamedTuple):
    """The next solves, what is predicted for them, and the largest estimate of the error."""

    mu: Floats
    weights: Floats
    errors: Floats
    worst: float


def build(family: Family, tol: float, max_solves: int, progress: bool) -> Parts:
    """The parts of a surrogate, the same on all ranks. Collective."""
    if not (isinstance(max_solves, int) and max_solves >= 1):
        raise ValueError(f"max_solves must be a positive integer, not {max_solves!r}.")
    hidden = None if progress and family.comm.rank == 0 else True
    with torch.no_grad(), tqdm(desc="from_form", unit=" solves", disable=hidden) as bar:
        return _Greedy(family, tol, max_solves).run(bar)


class _Greedy:
    """Only rank 0 holds the survey. Its decisions are broadcast."""

    def __init__(self, family: Family, tol: float, max_solves: int) -> None:
        self.family, self.tol, self.max_solves, self.comm = family, tol, max_solves, family.comm
        self.space = ReducedSpace(family)
        self.solutions = Solutions(family, self.space, tol)
        self.solutions.start()
        self.reduction = Reduction(family, self.space, self.solutions, tol)
        # The most by which the last full solves found the estimates too low.
        self.correction = 1.0

    def run(self, bar: tqdm) -> Parts:
        space, solutions, reduction, history, cause = (
            self.space,
            self.solutions,
            self.reduction,
            [],
            "",
        )
        while True:
            reduced = reduction.update()
            plan = on_root(self.comm, lambda reduced=reduced: self._plan(reduced))  # type: ignore[misc]
            history.append(plan.worst)
            bar.set_postfix(modes=len(space.vectors), error=f"{plan.worst:.1e}", refresh=False)
            bar.update(solutions.count - bar.n)
            part = reduction.nonlinear
            if not len(plan.mu):
                if part is None or reduction.drift <= 0.1 * self.tol or part.effort > 4:
                    break
                part.effort *= 1.3
                continue
            if solutions.count >= self.max_solves:
                cause = f"It stopped at max_solves={self.max_solves}."
            elif len(space.vectors) >= MAX_MODES:
                cause = f"The solutions vary too much for {MAX_MODES} modes."
            elif len(history) > 4 and 0.5 * min(history[:-3]) < min(history[-3:]) < 1e-8:
                cause = "Rounding errors leave no more to gain."
            elif not self._solve(plan, reduced):
                cause = "Further solves gave no new modes."
            if cause:
                break
        result = on_root(self.comm, lambda: self._result(reduced, converged=not cause))
        if result.worst > self.tol:
            cause = (
                cause
                or "The form depends too roughly on the parameters or on u to reduce it further."
            )
            message = (
                f"The surrogate reached an error of {result.worst:.1e}, and not tol={self.tol:g}."
            )
            warnings.warn(f"{message} {cause}", RuntimeWarning, stacklevel=4)
        return parts(self.family, space, solutions, result)

    def _plan(self, reduced: Reduced) -> _Plan:
        ranges, solutions, n = self.family.ranges, self.solutions, len(reduced.scales)
        varying = np.count_nonzero(ranges.scaling.arrays["factor"])
        size = min(100 * varying**2, 2000 if self.reduction.nonlinear is None else 500)
        self.survey = survey = Survey(reduced, ranges.draw(max(size, 3 * n, 200)))
        self.compression: Compression | None = None
        count = min(_GROWTH * len(solutions.mu), SKETCH / 2, self.max_solves - solutions.count)
        count = max(1, round(count))
        if len(survey.failed):
            return _Plan(survey.failed[:1], np.full((1, n), np.nan), np.full(1, np.inf), np.inf)
        # More modes are of no use below the error that the sampled integrands leave.
        goal = max(self.tol, 3 * np.median(self.reduction.defects))
        need = errors = self.correction * survey.errors
        if errors.max() <= 0.25 * goal:
            # The error is estimated against all modes, so those must be the better ones everywhere.
            self.compression = survey.compress(goal)
            need = errors / np.maximum(0.7 * self.compression.changes, max(5e-4 * goal, _ROUNDING))
            count = min(count, int((need > 1).sum()))
        rows = survey.choose(need, count)
        return _Plan(
            survey.mu[rows], survey.weights[rows], survey.errors[rows], float(errors.max())
        )

    def _result(self, reduced: Reduced, converged: bool) -> Result:
        survey, reduction = self.survey, self.reduction
        if not len(survey.mu):
            raise RuntimeError("The reduced equations have no solution for any parameters.")
        errors = self.correction * survey.errors
        found = self.compression or survey.compress(max(self.tol, float(np.median(errors))), 0.8)
        # Comparing fewer modes with more shows none of the errors that both have.
        defects = reduction.defects[np.isfinite(reduction.defects)]
        floor = np.sqrt(np.square(defects).sum() / max(1, len(defects))) + 1e-14
        floor += reduction.drift if reduction.drift > 0.1 * self.tol else 0.0
        floor += 0.0 if converged else 0.5 * errors.max()
        estimates = np.maximum(SAFETY * found.changes + floor, found.changes + errors)
        worst = np.inf if len(survey.failed) else max(estimates.max(), reduction.defects.max())
        modes = found.modes[: found.size]
        return Result(branch(reduced, survey, found, floor), modes, reduced.scales, float(worst))

    def _solve(self, plan: _Plan, reduced: Reduced) -> bool:
        """Solve, compare the estimates with the true errors, and say whether the space grew."""
        predicted, solutions, n = plan.weights * reduced.scales, self.solutions, len(reduced.scales)
        solutions.add(plan.mu, [a if e < 0.3 else None for a, e in zip(predicted, plan.errors)])
        true, sizes = solutions.coordinates[-len(plan.mu) :], solutions.sizes[-len(plan.mu) :]
        membership = np.eye(sizes.shape[1])[self.space.modes.fields]

        def error(coordinates: Floats) -> Floats:
            squares = np.square(true - padded(coordinates, true.shape[1])) @ membership
            return (np.sqrt(squares) / np.where(sizes > 0, sizes, np.inf)).max(axis=1)

        errors, floor = error(predicted), _ROUNDING + np.median(self.reduction.defects)
        self.correction = float(np.clip(np.nan_to_num(errors / (plan.errors + floor)).max(), 1, 10))
        # If the modes held the solution and the equations missed it, those are nearly singular.
        unstable = ~(errors < _UNSTABLE * (error(true[:, :n]) + floor))
        for mu, coordinates in compress(zip(plan.mu, true), self.comm.bcast(unstable)):
            weakest = self.comm.bcast(reduced.weakest(mu, coordinates[:n]))
            solutions.stabilise(mu, coordinates, weakest)
        return len(self.space.vectors) > n
