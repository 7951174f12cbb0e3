"""Build the surrogate of a form: run the greedy method, and check its result."""

from __future__ import annotations

import warnings
from functools import partial

import numpy as np
import torch
from tqdm import tqdm

from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._fenics.reduce import check
from dolfinx_nn._fenics.reduce.basis import ReducedSpace
from dolfinx_nn._fenics.reduce.budget import Budget
from dolfinx_nn._fenics.reduce.full_problem import FullProblem
from dolfinx_nn._fenics.reduce.full_solves import FullSolves
from dolfinx_nn._fenics.reduce.greedy import OUT_OF_SOLVES, TOO_ROUGH, WeakGreedy
from dolfinx_nn._fenics.reduce.result import TruncatedModel, surrogate_parts, truncated_model
from dolfinx_nn._fenics.reduce.scalars import ScalarOutputs
from dolfinx_nn._fenics.reduce.trajectories import Trajectories
from dolfinx_nn._fenics.reduce.truncation import TARGET_SHARE, including
from dolfinx_nn._mpi.collectives import on_root
from dolfinx_nn._reduced.galerkin import LEAST_TOLERANCE, SAFETY
from dolfinx_nn._reduced.parts import SurrogateParts

CHECK_SOLVES = 3
"""The full solves of a check. They are held back from ``max_solves``."""

CALIBRATION_SOLVES = 10
"""Those for a model that misses ``tol``. Its estimates are poor, so it needs measuring."""

MAX_ATTEMPTS = 4
"""A model that fails its check goes back to the greedy method, but not for ever."""

OUTPUT_MARGIN = 0.7
"""If an output misses ``tol``, the fields get the tolerance that should give it this share."""

HARMLESS_SHARE = 0.05
"""An error below this share of ``tol`` that exceeds its estimate only raises the estimates."""

OUTPUT_LIMIT = "Its integrand is rough, or it loses digits, as beside a large offset of u."

USER_FRAME = 3
"""Warnings point at the caller of ``from_form``."""


def reduce_form(problem: FullProblem, tol: float, budget: Budget, progress: bool) -> SurrogateParts:
    """The parts of a surrogate, the same on all ranks. Collective."""
    hidden = None if progress and problem.comm.rank == 0 else True
    bar = tqdm(desc="from_form", unit=" solves", disable=hidden)
    with torch.no_grad(), bar, budget.catching_interrupt():
        build = _Build(problem, tol, budget, bar)
        model, obstacle = build.checked_model()
    if obstacle == OUT_OF_SOLVES:
        obstacle = f"It stopped at max_solves={budget.max_solves}."
    name, output_error = build.outputs.worst
    if output_error > max(tol, model.worst_error):
        cause = OUTPUT_LIMIT if obstacle == TOO_ROUGH else obstacle
        obstacle = f"That is the error of the output {name!r}. {cause}"
    model = model._replace(worst_error=max(model.worst_error, output_error))
    if model.worst_error > tol:
        reached = f"The surrogate reached an error of {model.worst_error:.1e}"
        warnings.warn(
            f"{reached}, and not tol={tol:g}. {obstacle}",
            RuntimeWarning,
            USER_FRAME,
        )
    if model.refused and build.solves.several_solutions:
        warnings.warn(
            f"The form has several solutions. In about {model.refused:.1%} of the ranges it is "
            "uncertain which of them Newton's method finds from the start that u holds, and "
            "queries there will raise. A start closer to the wanted solutions avoids that.",
            RuntimeWarning,
            USER_FRAME,
        )
    return surrogate_parts(problem, build.space, build.solves, model, build.outputs.reduced(model))


class _Build:
    """The state of one call. All is collective; only rank 0 holds the surveys."""

    def __init__(self, problem: FullProblem, tol: float, budget: Budget, bar: tqdm) -> None:
        self._problem = problem
        self._budget = budget
        self._max_solves = budget.max_solves
        self._bar = bar
        # In time, each step starts from the last one, as it does in the user's own loop.
        self._may_have_several_solutions = not (problem.linear or problem.steps.depth)
        self.space = ReducedSpace(problem)
        self.solves = (Trajectories if problem.steps.depth else FullSolves)(
            problem, self.space, tol
        )
        self.outputs = ScalarOutputs(problem, self.space, self.solves, tol, budget)
        self._greedy = WeakGreedy(problem, self.space, self.solves, budget, self._show_progress)

    @property
    def _tol(self) -> float:
        """That of the fields. The outputs may need a smaller one than the user's."""
        return self.solves.tol

    def checked_model(self) -> tuple[TruncatedModel, str]:
        """A model whose estimates the check has confirmed, and what kept it from being better."""
        comm = self._problem.comm
        reserve = min(CHECK_SOLVES, self._max_solves // 2)
        attempts = 0
        while True:
            obstacle = self._greedy.run(self._max_solves - reserve)
            model, new = on_root(comm, self._truncate_and_query)
            attempts += 1
            may_retry = model.worst_error <= self._tol and attempts < MAX_ATTEMPTS
            may_retry = may_retry and not self._budget.must_stop(comm)
            if may_retry and self._try_again(new.mu[self._look_wrong(new)]):
                continue
            excess = self.outputs.fit(model, new)
            if may_retry and self._tighten(excess, model):
                continue
            answers = self._solve_unseen(model, new)
            if self._finds_other_solution(model, answers):
                self.solves.follow_solver()
                attempts = 0
                continue
            excess = self.outputs.check(answers)
            may_retry = may_retry and self.solves.count < self._max_solves
            may_retry = may_retry and not self._budget.must_stop(comm)
            if may_retry and self._try_again(answers.mu[self._are_wrong(answers)]):
                continue
            if may_retry and self._tighten(excess, model):
                continue
            model = on_root(comm, partial(self._calibrated, model, new, answers))
            return model, self._budget.stopped or obstacle

    def _tighten(self, excess: float, model: TruncatedModel) -> bool:
        """Lower the fields' tolerance if an output's error is ``excess`` times too large."""
        if excess > 1:
            reached = min(self._tol, model.worst_error / TARGET_SHARE)
            self.solves.tol = max(OUTPUT_MARGIN * reached / excess, LEAST_TOLERANCE)
        return excess > 1

    def _truncate_and_query(self) -> tuple[TruncatedModel, check.Queries]:
        """A model, and its answers at new parameters.

        A truncation suits its own survey best. Where it misses ``tol`` at solved or new parameters,
        it keeps their solutions too, which costs much less than another round.
        """
        best = self._greedy.best
        model = truncated_model(best, self._tol)
        count = best.survey.model.affordable(check.NEW_DRAWS)
        new = check.query(model, self._problem.ranges.draw(count))
        outliers = self._problem.ranges.outliers(new.estimates)
        new = check.Queries(*(np.delete(array, outliers, axis=0) for array in new))
        if best.truncation is None or model.worst_error > self._tol or self._problem.steps.depth:
            return model, new
        solved = self.solves.mu
        errors = self.solves.errors(check.query(model, solved).coordinates)
        limit = TARGET_SHARE * self._tol
        missed = np.vstack([solved[errors > limit], new.mu[new.estimates / SAFETY > limit]])
        if not len(missed):
            return model, new
        truncation = including(best.survey, best.truncation, missed)
        model = truncated_model(best._replace(truncation=truncation), self._tol)
        # Further modes can raise some estimates a little. The errors are what must stay below tol.
        if model.worst_error / SAFETY <= limit:
            model = model._replace(worst_error=min(model.worst_error, self._tol))
        return model, check.query(model, new.mu)

    def _look_wrong(self, new: check.Queries) -> Mask:
        """Which queries fail, or have an estimate at which the error is likely above ``tol``."""
        failed = np.isnan(new.estimates) & (not self.solves.several_solutions)
        return failed | (new.estimates / SAFETY > self._tol)

    def _are_wrong(self, answers: check.Queries) -> Mask:
        """Which true errors are above their estimates, or above ``tol``."""
        allowed = np.clip(answers.estimates, HARMLESS_SHARE * self._tol, self._tol)
        return self._problem.comm.bcast(self.solves.errors(answers.coordinates) > allowed)

    def _try_again(self, hard_cases: Floats) -> bool:
        """Add parameters to all later surveys, and say whether there are any."""
        self._greedy.hard_cases = np.vstack([self._greedy.hard_cases, hard_cases])
        return len(hard_cases) > 0

    def _solve_unseen(self, model: TruncatedModel, new: check.Queries) -> check.Queries:
        """Solve where the model is most likely wrong. Gives its queries at all solves so far."""
        solves = self.solves
        wanted = CALIBRATION_SOLVES
        if model.worst_error <= self._tol or self._budget.stopped:
            wanted = CHECK_SOLVES
        # A nonlinear form may need one more solve, to tell an error from another solution.
        available = self._max_solves - solves.count - self._may_have_several_solutions
        count = max(1, min(wanted, available))

        def choose() -> check.Queries:
            survey = self._greedy.best.survey
            mu = check.most_likely_wrong(survey, new, solves.mu, count, self._tol)
            return check.query(model, np.vstack([solves.mu, mu]))

        answers = on_root(self._problem.comm, choose)
        unseen = slice(len(solves.mu), None)
        solves.add(answers.mu[unseen], list(answers.coordinates[unseen]), check=True)
        self._show_progress(model.worst_error)
        return answers

    def _finds_other_solution(self, model: TruncatedModel, answers: check.Queries) -> bool:
        """Whether a query is close to a true solution that is not the one that ``Solver`` gives."""
        solves = self.solves
        if not self._may_have_several_solutions or solves.count >= self._max_solves:
            return False
        row = self._problem.comm.bcast(check.suspect_solve(solves, model, answers, self._tol))
        if row is None or not solves.has_other_solution(row, answers.coordinates[row]):
            return False
        if solves.several_solutions:
            raise RuntimeError(
                f"The form has several solutions for mu = {solves.mu[row].tolist()}, and the "
                "reduced equations find another than Solver does from the start that u holds. "
                "Start closer to the solutions that you want, or narrow the ranges."
            )
        return True

    def _calibrated(
        self, model: TruncatedModel, new: check.Queries, answers: check.Queries
    ) -> TruncatedModel:
        """The model, with estimates that are above all errors that the full solves have shown."""
        tol = self._tol
        errors = self.solves.errors(answers.coordinates)
        shortfall = np.nanmax([0.0, *(errors - answers.estimates)])
        # The model with all modes has errors too, which the estimates do not see.
        hidden = SAFETY * np.nanmax([0.0, *self.solves.errors(answers.fine_coordinates)])
        # No error exceeds tol, and no estimate falls short by more than a harmless share of it.
        passed = np.nanmax([model.worst_error, shortfall / HARMLESS_SHARE, hidden, *errors]) <= tol

        worst = np.nanmax([model.worst_error, *new.estimates, *answers.estimates])
        model = model._replace(worst_error=float(worst))
        model = model.with_floor(model.branch.floor + SAFETY * shortfall)
        if not passed:
            return model.with_floor(float(hidden))
        # Where estimates exceed tol, full solves have shown that the errors do not.
        return model._replace(worst_error=min(max(model.worst_error, float(hidden)), tol))

    def _show_progress(self, error: float) -> None:
        self._bar.set_postfix(modes=len(self.space.modes), error=f"{error:.1e}", refresh=False)
        self._bar.update(self.solves.count - self._bar.n)
