"""The adaptive loop: solve, estimate and refine, until a second, finer solve confirms the error.

That check is made only at the end, since it costs more than any other solve.
"""

from __future__ import annotations

import math

import numpy as np

from dolfinx_nn._fenics.adapt import degrees, jumps, points, walls
from dolfinx_nn._fenics.adapt.check import Check
from dolfinx_nn._fenics.adapt.finish import Finish, LastStep
from dolfinx_nn._fenics.adapt.indicators import TINY
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.reference import NODES, POLLUTED, ZERO_NODES, Reference
from dolfinx_nn._fenics.adapt.result import Adapted, ToleranceError
from dolfinx_nn._fenics.adapt.strategy import TRUSTED
from dolfinx_nn._fenics.adapt.trials import Solves, Trial
from dolfinx_nn._fenics.adapt.truth import Truth

AIM = 0.8
"""Refinement aims at this share of ``tol``, so that a small miss needs no further solve."""
MARGIN = 1.1
"""An estimate must be so many times below ``tol`` for the check to be likely to pass."""
SAVING = 0.85
"""Another degree, or fewer layers, must promise at most this share of the DOFs."""
MOST_SAVINGS = 3
"""How many solves may be spent on making a result smaller that is accurate enough."""
MOST_SEARCHES = 4
"""Each finds unseen boundary layers of about one thickness."""
WASTED = 8
"""A restart costs solves, so bisection must have made so many times the coarse cells."""
DOMINATES = 0.9
"""It also needs this share of the error at graded facets. Otherwise the other cells matter too."""
ACROSS = 0.5
"""The error across thin cells needs a step of its own from this share of the goal on."""
MOST_CALIBRATION = 100
"""After a miss, the estimates are scaled to fit it, unless that takes more than this factor."""
STUCK = 0.6
"""If the next check leaves this share of the error, the cells that matter were not refined."""
PATIENCE = 3
PROGRESS = 0.9
"""If so many checks in a row leave this share of the error, something else limits it."""
MOST_SOLVES = 200
"""Ten times what the hardest problems need. It ends the loop on a solution of infinite norm."""
RETREAT = 1.1
"""A goal that ``max_dofs`` forbids is halved in digits and raised by this factor, so as to end."""
USELESS = 0.3
"""A run that ends with a larger error has gone astray, even if it has only run out of DOFs."""
TOO_LARGE = "More would exceed max_dofs={:,}."
TOO_THIN = "The cells are as thin as their coordinates allow."
STALLED = (
    "It no longer falls. Rounding or the solver's tolerance may limit it, or noise in the data, or "
    "data that jump within cells: put those jumps on facets of msh. Under a point load or at a "
    "point support, the solution may have no finite norm."
)


class Loop:
    """One adaptive run. All its methods are collective."""

    def __init__(self, solves: Solves, tol: float, max_dofs: int, truth: Truth | None) -> None:
        self._solves = solves
        self._try = solves.trial
        self._check = Check(solves, tol, truth)
        self._tol = tol
        self._max_dofs = max_dofs
        self._usual_degree = degrees.usual(tol, solves.coarse.base.width - 1)
        # The coarse cells, with the layers that have been found at their facets.
        self._start = solves.coarse
        self._last_step: LastStep | None = None
        # The ratio of a measured error to its estimate, once a check has failed.
        self._calibration = 1.0
        self._savings = 0
        # A fit reads the values on the walls, so it needs no search for layers there.
        self._searches_left = MOST_SEARCHES if truth is None else 0
        self._needs_thin_cells = False
        self._checked: list[float] = []
        # Those of the references whose results have missed.
        self._pollutions: list[float] = []

    def run(self) -> Adapted:
        """Return a result within the tolerance, or raise a :class:`ToleranceError`.

        A kink across the cells can pass for a layer, and thin cells magnify its error without end.
        So a run that fails with such cells is followed by one without them.
        """
        outcome = self._attempt()
        if isinstance(outcome, str) and self._solves.had_thin_cells and not self._needs_thin_cells:
            if outcome != TOO_LARGE.format(self._max_dofs) or min(self._checked) > USELESS:
                self._start = self._solves.coarse.without_thin_cells()
                self._last_step = None
                self._calibration = 1.0
                self._checked = []
                self._pollutions = []
                outcome = self._attempt()
        if isinstance(outcome, str):
            raise self._failure(outcome)
        return self._within_limit(outcome)

    def _attempt(self) -> Adapted | str:
        """A result within the tolerance, or why there is none."""
        trial = self._try(self._start, degrees.first(self._start, self._tol, self._max_dofs))
        obstacle = f"That took {MOST_SOLVES} solves. Has the solution a finite norm?"
        while len(self._solves.history) < MOST_SOLVES:
            if self._seems_accurate(trial):
                if (layered := self._with_unseen_layers(trial)) is not None:
                    trial = layered
                    continue
                if (smaller := self._smaller(trial)) is not None:
                    trial = self._tried_smaller(*smaller, trial)
                    continue
                result, reference = self._checked_result(trial)
                finish = Finish(self._check, trial, reference, self._tol, self._max_dofs)
                if (finished := finish(result, self._last_step)) is not None:
                    return finished
                if self._references_have_stalled(reference):
                    return STALLED
                if (chosen := self._chosen_by_check(result, trial, reference)) is not None:
                    trial = chosen
                    continue
                is_exact = all(own.found.is_rounding.all() for own in (trial, reference.trial))
                if is_exact or self._has_stalled():
                    return STALLED
                if reference.trial.strategy.estimate > trial.strategy.estimate:
                    trial = self._with_new_feature(result, trial, reference.trial)
                    # Its own check would be several times as large again.
                    if trial.dofs(trial.plan, trial.degree) > max(self._max_dofs, ZERO_NODES):
                        return TOO_LARGE.format(self._max_dofs)
                    continue
                self._calibration = result.error / max(trial.strategy.estimate, TINY)
            following = self._next(trial)
            if isinstance(following, str):
                obstacle = following
                break
            plan, degree = following
            if self._restarts(trial, plan):
                self._last_step = None
                trial = self._try(self._start, degree)
            else:
                trial = self._try(plan, degree, trial)
        result, _ = self._checked_result(self._with_unseen_layers(trial) or trial)
        if result.error <= self._tol:
            return result
        return obstacle if result.error == min(self._checked) else STALLED

    def _with_unseen_layers(self, trial: Trial) -> Trial | None:
        """A trial with the boundary layers that this one does not show, until none are found."""
        if not self._searches_left:
            return None
        layered = walls.with_unseen_layers(self._solves, trial, self._tol)
        if layered is None:
            self._searches_left = 0
            return None
        self._searches_left -= 1
        self._needs_thin_cells = True
        self._last_step = None
        return layered

    def _chosen_by_check(self, result: Adapted, trial: Trial, reference: Reference) -> Trial | None:
        """After a miss whose cause the indicators do not show, a trial that is refined at it."""
        if reference.is_deeper and self._fits(reference.trial.plan, reference.trial):
            if self._has_stalled():
                return None
            chosen = reference.trial
        else:
            plan = self._at_suspects(result, trial, reference)
            # A jump near a facet changes nothing until the cells are as small as the gap.
            if plan is None or (self._has_stalled() and plan.nodes(trial.degree) >= NODES):
                return None
            chosen = self._try(plan, trial.degree, trial)
        self._last_step = None
        self._calibration = 1.0
        # The indicators would undo that refinement.
        self._savings = MOST_SAVINGS
        return chosen

    def _with_new_feature(self, result: Adapted, trial: Trial, finer: Trial) -> Trial:
        """A trial that sees what the finer solve has found, if possible with fewer cells."""
        plan = points.around(trial.plan, finer.plan.centres[jumps.worst_cells(finer)], finer.plan)
        degree = trial.degree
        if plan.equals(trial.plan) or plan.nodes(degree) > SAVING * finer.plan.nodes(degree):
            return finer
        self._last_step = None
        local = self._try(plan, degree)
        return local if self._solves.change(finer, local) < STUCK * result.error else finer

    def _fits(self, plan: Plan, trial: Trial) -> bool:
        """Whether ``max_dofs`` allows a plan at a trial's degree."""
        return trial.dofs(plan, trial.degree) <= self._max_dofs

    def _seems_accurate(self, trial: Trial) -> bool:
        return self._calibration * trial.strategy.estimate * MARGIN <= self._tol

    def _within_limit(self, result: Adapted) -> Adapted:
        if result.network.coefficients.numel() > self._max_dofs:
            raise self._failure(f"Those DOFs are more than max_dofs={self._max_dofs:,}.")
        return result

    @property
    def _goal(self) -> float:
        return AIM * self._tol / self._calibration

    def _next(self, trial: Trial) -> tuple[Plan, int] | str:
        """The next plan and degree, or why there is none."""
        strategy = trial.strategy
        degree = trial.degree
        choices = degrees.choices(degree, self._usual_degree)
        across = strategy.across_layers(choices[-1])
        if across > self._goal and strategy.across_layers(degree) > DOMINATES * strategy.estimate:
            if finer := self._finer_across(trial, degree):
                return finer
        if strategy.estimate < degrees.REACH * self._goal or degree < self._usual_degree:
            sizes = {own: strategy.size(own, self._goal) for own in choices}
            best = min(sizes, key=sizes.__getitem__)
            affordable = self._max_dofs * trial.plan.nodes(best) / trial.dofs(trial.plan, best)
            if sizes[best] < min(SAVING * sizes[degree], affordable):
                degree = best

        goal = self._goal
        while goal < strategy.estimate:
            plan = strategy.refined(degree, goal)
            if trial.dofs(plan, degree) <= self._max_dofs:
                break
            # Take as much of the step as fits.
            degree = trial.degree
            goal = np.sqrt(goal * strategy.estimate) * RETREAT
        else:
            return TOO_LARGE.format(self._max_dofs)
        if degree == trial.degree and plan.equals(trial.plan):
            # No step is taken while the error across the layers nearly fills the goal.
            return self._finer_across(trial, choices[-1]) or TOO_THIN
        self._last_step = LastStep(strategy, max(goal, strategy.estimate / TRUSTED))
        return plan, degree

    def _finer_across(self, trial: Trial, highest: int) -> tuple[Plan, int] | None:
        """One degree more, up to the highest, or else half layers. None if they would not help."""
        if trial.strategy.across_layers(trial.degree) < ACROSS * self._goal:
            return None
        degree = min(trial.degree + 1, highest)
        plan = trial.plan if degree > trial.degree else trial.plan.with_half_layers()
        is_same = degree == trial.degree and plan.equals(trial.plan)
        if is_same or trial.dofs(plan, degree) > self._max_dofs:
            return None
        self._last_step = None
        return plan, degree

    def _restarts(self, trial: Trial, plan: Plan) -> bool:
        """Whether to go back to the coarse cells, with the layers that ``plan`` has at facets.

        Until a layer is resolved, as in convection, it can make the solution oscillate everywhere.
        The bisections that this has caused are not needed once the facet is graded.
        """
        start = self._start.with_layers_of(plan)
        is_new = (start.layers > 0) & (self._start.layers == 0)
        self._start = start
        is_wasteful = len(trial.plan.base.widths) > WASTED * len(start.base.widths)
        dominates = trial.strategy.facet_estimate > DOMINATES * trial.strategy.estimate
        return bool(is_new.any()) and is_wasteful and dominates

    def _smaller(self, trial: Trial) -> tuple[Plan, int] | None:
        """A plan and degree that should meet the tolerance with clearly fewer DOFs."""
        if self._savings == MOST_SAVINGS or not trial.sizes.any():
            return None
        if trial.strategy.within_thin_layers() is not None:
            # A lower degree might no longer show that layer.
            return None
        degree = trial.degree
        # Across thin cells, bisection could not make up for a degree that proves too low.
        if not trial.plan.is_thin.any():
            degree = trial.lowest_degree(self._goal)
        plan = trial.strategy.trimmed(degree, self._goal)
        if plan.nodes(degree) > SAVING * trial.plan.nodes(trial.degree):
            return None
        self._savings += 1
        self._last_step = None
        return plan, degree

    def _tried_smaller(self, plan: Plan, degree: int, trial: Trial) -> Trial:
        """Its trial, or the old one if that seems far worse, as for an exact polynomial it does."""
        smaller = self._try(plan, degree, trial)
        if smaller.strategy.estimate <= TRUSTED * self._goal:
            return smaller
        self._savings = MOST_SAVINGS
        return trial

    def _checked_result(self, trial: Trial) -> tuple[Adapted, Reference]:
        result, reference = self._check(trial)
        self._checked.append(result.error)
        return result, reference

    def _at_suspects(self, result: Adapted, trial: Trial, reference: Reference) -> Plan | None:
        """After a miss that the indicators cannot explain, the plan shrunk where data may jump."""
        estimate = max(trial.strategy.estimate, reference.trial.strategy.estimate)
        is_stuck = result.error > STUCK * min(self._checked[:-1], default=math.inf)
        factor = POLLUTED if is_stuck else MOST_CALIBRATION
        if result.error <= factor * estimate:
            return None
        plan = trial.plan.shrunk(trial.cells_at(reference.suspects))
        if plan.equals(trial.plan) or not self._fits(plan, trial):
            return None
        return plan

    def _references_have_stalled(self, reference: Reference) -> bool:
        """Whether their own error stays above ``tol``, as by rounding or at a point support."""
        self._pollutions.append(reference.pollution)
        # At jumps it is erratic, so one more check must show that.
        count = 3 if reference.margin else 2
        last = self._pollutions[-count:]
        return len(last) == count and min(last) > max(self._tol, PROGRESS * last[0])

    def _has_stalled(self) -> bool:
        before = self._checked[:-PATIENCE]
        return bool(before) and min(self._checked) > PROGRESS * min(before)

    def _failure(self, reason: str) -> ToleranceError:
        best = self._check.best
        assert best is not None
        error = ToleranceError(
            f"The relative error is {best.error:.1e} with {best.network.coefficients.numel():,} "
            f"DOFs, and tol is {self._tol:g}. {reason} This exception's .result has that solution."
        )
        error.result = best
        return error
