"""The adaptive loop: solve, estimate and refine, until a second, finer solve confirms the error.

That last step is Demkowicz's comparison with a reference solution, of one degree more on a finer
mesh. It is made only at the end, since it costs more than any other solve.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from dolfinx import fem
from tqdm import tqdm

from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._fenics.adapt import degrees, kinks, norms
from dolfinx_nn._fenics.adapt.indicators import TINY, Indicators, indicators
from dolfinx_nn._fenics.adapt.meshes import Mesher
from dolfinx_nn._fenics.adapt.norms import Norm, SubField
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.result import Adapted, Step, ToleranceError
from dolfinx_nn._fenics.adapt.strategy import TRUSTED, Strategy
from dolfinx_nn._fenics.adapt.truth import Truth, distance_from
from dolfinx_nn._fenics.convert.api import to_torch
from dolfinx_nn._fenics.refine.driver import Refinement
from dolfinx_nn._models.network import Network

AIM = 0.8
"""Refinement aims at this share of ``tol``, so that a small miss needs no further solve."""
FINAL_AIM = 0.95
"""The same once the check's solve is there, against which a further one is cheap to measure."""
NEAR_MISS = 1.5
"""That solve is still fine enough for a result whose error is smaller by this factor."""
MARGIN = 1.1
"""An estimate must be so many times below ``tol`` for the check to be likely to pass."""
CHECK_GAIN = 3
"""The check's mesh and degree are to make its own error so many times smaller."""
CHECK_NODES = 4000
"""The check has about so many nodes spread evenly, to see what the coarse cells have missed."""
ZERO_CHECK_NODES = 64_000
"""The same if a sub-field is zero so far: all of it may lie in a peak between the nodes."""
MOST_ZOOMS = 10
"""So many further solves of a check may close in on a singular point within a cell."""
SAVING = 0.85
"""Another degree, or fewer layers, must promise at most this share of the DOFs."""
MOST_SAVINGS = 3
"""How many solves may be spent on making a result smaller that is accurate enough."""
OVERSHOT = 0.5
"""A last step that ends below this share of ``tol`` is taken again, and shorter."""
SHORTER = 0.95
"""That costs one small solve, so it is worth this share of the DOFs."""
WASTED = 8
"""A restart costs solves, so bisection must have made so many times the coarse cells."""
DOMINATES = 0.9
"""It also needs this share of the error at graded facets. Otherwise the other cells matter too."""
PATIENCE = 3
PROGRESS = 0.9
"""If so many checks in a row leave this share of the error, something else limits it."""
MOST_SOLVES = 200
"""Ten times what the hardest problems need. It ends the loop on a solution of infinite norm."""
RETREAT = 1.1
"""A goal that ``max_dofs`` forbids is halved in digits and raised by this factor, so as to end."""
MOST_REST = 2
"""The check's own error counts for at most so many times its distance from the result."""
USELESS = 0.3
"""A run that ends with a larger error has gone astray, even if it has only run out of DOFs."""
TOO_LARGE = "More would exceed max_dofs={:,}."
STALLED = (
    "It no longer falls. Rounding or the solver's tolerance may limit it, or noise in the data, or "
    "data that jump within cells: put those jumps on facets of msh."
)


class _Trial(NamedTuple):
    """A solve of one degree more than ``degree``, which tells the errors at ``degree``."""

    plan: Plan
    degree: int
    network: Network
    fields: list[SubField]
    sizes: Floats
    places: Ints
    found: Indicators
    strategy: Strategy
    in_strips: float = 0.0

    def dofs(self, plan: Plan, degree: int) -> float:
        """Those of another solve. They are exact for Lagrange elements of one degree."""
        ratio = plan.nodes(degree) / self.plan.nodes(self.degree + 1)
        return ratio * self.network.coefficients.numel()

    def lowest_degree(self, goal: float) -> int:
        """The lowest that should have this error on the same mesh, or else its own."""
        degree = self.degree
        while degree > degrees.LOWEST and self.strategy.estimate_at(degree - 1) < goal:
            degree -= 1
        return degree


class Loop:
    """One adaptive run. All its methods are collective."""

    def __init__(
        self,
        solve: Callable[[Refinement, int], fem.Function],
        mesher: Mesher,
        tol: float,
        norm: Norm | Sequence[Norm | None],
        max_dofs: int,
        bar: tqdm,
        truth: Truth | None,
    ) -> None:
        self._user_solve = solve
        self._mesher = mesher
        self._comm = mesher.comm
        self._tol = tol
        self._norm = norm
        self._max_dofs = max_dofs
        self._bar = bar
        self._truth = truth
        self._tdim = mesher.coarse.base.width - 1
        self._usual_degree = degrees.usual(tol, self._tdim)
        # The coarse cells, with the layers that have been found at their facets.
        self._start = mesher.coarse
        # The strategy that gave the present plan, and the error that it aimed at.
        self._last_step: tuple[Strategy, float] | None = None
        # The ratio of a measured error to its estimate, once a check has failed.
        self._calibration = 1.0
        self._savings = 0
        self._has_thin_cells = False
        self._history: list[Step] = []
        self._checked: list[float] = []
        self._best: Adapted | None = None

    def run(self) -> Adapted:
        """Return a result within the tolerance, or raise a :class:`ToleranceError`.

        A kink across the cells can pass for a layer, and thin cells magnify its error without end.
        So a run that fails with such cells is followed by one without them.
        """
        outcome = self._attempt()
        if isinstance(outcome, str) and self._has_thin_cells:
            assert self._best is not None
            if outcome != TOO_LARGE.format(self._max_dofs) or self._best.error > USELESS:
                base = self._mesher.coarse.base
                base = replace(base, limits=base.limits._replace(thin=False))
                self._start = replace(self._mesher.coarse, base=base)
                self._last_step = None
                self._calibration = 1.0
                self._checked = []
                outcome = self._attempt()
        if isinstance(outcome, str):
            raise self._failure(outcome)
        return self._within_limit(outcome)

    def _attempt(self) -> Adapted | str:
        """A result within the tolerance, or why there is none."""
        trial = self._try(self._start, degrees.first(self._start, self._tol, self._max_dofs))
        obstacle = f"That took {MOST_SOLVES} solves. Has the solution a finite norm?"
        while len(self._history) < MOST_SOLVES:
            if self._seems_accurate(trial):
                if (smaller := self._smaller(trial)) is not None:
                    trial = self._try(*smaller, trial)
                    continue
                result, finer = self._check(trial)
                if result.error <= self._tol:
                    return self._shortened(self._trimmed(result, trial, finer), finer)
                if (corrected := self._corrected(result, trial, finer)) is not None:
                    return corrected
                if self._has_stalled():
                    return STALLED
                if finer.strategy.estimate > trial.strategy.estimate:
                    # The finer mesh has shown something new.
                    trial = finer
                if self._seems_accurate(trial):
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
        result, _ = self._check(trial)
        if result.error <= self._tol:
            return result
        return obstacle if result.error == min(self._checked) else STALLED

    def _seems_accurate(self, trial: _Trial) -> bool:
        return self._calibration * trial.strategy.estimate * MARGIN <= self._tol

    def _within_limit(self, result: Adapted) -> Adapted:
        if result.network.coefficients.numel() > self._max_dofs:
            raise self._failure(f"That is more than max_dofs={self._max_dofs:,}.")
        return result

    def _solve(self, refinement: Refinement, degree: int) -> tuple[fem.Function, Network]:
        u = self._user_solve(refinement, degree)
        return u, to_torch(u)

    def _try(self, plan: Plan, degree: int, before: _Trial | None = None) -> _Trial:
        self._has_thin_cells |= bool(plan.graded_cells[1].any())
        refinement, places = self._mesher.build(plan)
        u, net = self._solve(refinement, degree + 1)
        fields = norms.sub_fields(u.function_space, self._norm)
        sizes = norms.sizes(self._comm, net, fields)
        found = indicators(self._comm, net, fields, sizes, places)
        changes = None
        if before is not None and plan.layers.any():
            _, in_cells = norms.distances(self._comm, net, before.network, fields, sizes)
            changes = (in_cells[np.argsort(places)] ** found.power).sum(axis=1)
        strategy = Strategy(plan, degree, found, changes)
        self._record(net, degree + 1, self._calibration * strategy.estimate_at(degree + 1), False)
        return _Trial(plan, degree, net, fields, sizes, places, found, strategy)

    def _record(self, net: Network, degree: int, error: float, is_checked: bool) -> None:
        dofs = net.coefficients.numel()
        self._history.append(Step(degree, net.space.mesh.ncells, dofs, error, is_checked))
        self._bar.set_postfix_str(f"degree {degree}, {dofs:,} DOFs, error {error:.1e}", False)
        self._bar.update()

    @property
    def _goal(self) -> float:
        return AIM * self._tol / self._calibration

    def _next(self, trial: _Trial) -> tuple[Plan, int] | str:
        """The next plan and degree, or why there is none."""
        strategy = trial.strategy
        degree = trial.degree
        if strategy.estimate < degrees.REACH * self._goal or degree < self._usual_degree:
            choices = degrees.choices(degree, self._usual_degree)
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
            return "The cells are as thin as their coordinates allow."
        self._last_step = strategy, max(goal, strategy.estimate / TRUSTED)
        return plan, degree

    def _restarts(self, trial: _Trial, plan: Plan) -> bool:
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

    def _smaller(self, trial: _Trial) -> tuple[Plan, int] | None:
        """A plan and degree that should meet the tolerance with clearly fewer DOFs."""
        if self._savings == MOST_SAVINGS or not trial.sizes.any():
            return None
        degree = trial.lowest_degree(self._goal)
        plan = trial.strategy.trimmed(degree, self._goal)
        if plan.nodes(degree) > SAVING * trial.plan.nodes(trial.degree):
            return None
        self._savings += 1
        self._last_step = None
        return plan, degree

    def _final_goal(self, result: Adapted, trial: _Trial) -> float:
        """The estimate that stands for an error just below ``tol``, by the trial's checked one."""
        return FINAL_AIM * self._tol * trial.strategy.estimate / max(result.error, TINY)

    def _trimmed(self, result: Adapted, trial: _Trial, finer: _Trial) -> Adapted:
        """The result of a lower degree or of fewer layers, if that passes the same check."""
        goal = self._final_goal(result, trial)
        for degree in range(trial.lowest_degree(goal), trial.degree + 1):
            plan = trial.strategy.trimmed(degree, goal)
            if plan.nodes(degree) > SHORTER * trial.plan.nodes(trial.degree):
                continue
            if (trimmed := self._measure(plan, degree, finer)).error <= self._tol:
                return trimmed
        return result

    def _corrected(self, result: Adapted, trial: _Trial, finer: _Trial) -> Adapted | None:
        """After a near miss, the result of one more step, if that passes the same check."""
        if result.error > NEAR_MISS * self._tol:
            return None
        plan = trial.strategy.refined(trial.degree, AIM * self._final_goal(result, trial))
        if plan.equals(trial.plan) or trial.dofs(plan, trial.degree) > self._max_dofs:
            return None
        corrected = self._measure(plan, trial.degree, finer)
        return corrected if corrected.error <= self._tol else None

    def _shortened(self, result: Adapted, finer: _Trial) -> Adapted:
        """If the last step has gained far more than was predicted, the result of a shorter one."""
        if self._last_step is None:
            return result
        # Bisect between an aim that meets the tolerance and one that does not.
        strategy, enough = self._last_step
        too_little = strategy.estimate
        too_few = 0.0
        for _ in range(MOST_SAVINGS):
            if not 0 < result.error < OVERSHOT * self._tol:
                break
            aim = math.sqrt(enough * too_little)
            plan = strategy.refined(finer.degree, aim)
            dofs = finer.dofs(plan, finer.degree)
            if dofs > SHORTER * result.network.coefficients.numel():
                enough = aim
            elif dofs <= too_few:
                too_little = aim
            elif (shorter := self._measure(plan, finer.degree, finer)).error <= self._tol:
                enough = aim
                result = shorter
            else:
                too_little = aim
                too_few = dofs
        return result

    def _check(self, trial: _Trial) -> tuple[Adapted, _Trial]:
        """Solve at the trial's degree, and measure the error against one more on a finer mesh."""
        degree = trial.degree
        plan = trial.strategy.finer(degree + 1, CHECK_GAIN)
        nodes = CHECK_NODES if trial.sizes.all() else ZERO_CHECK_NODES
        plan = plan.with_cells(nodes * math.factorial(self._tdim) / (degree + 1) ** self._tdim)
        finer = trial if plan.equals(trial.plan) else self._try(plan, degree, trial)
        for _ in range(MOST_ZOOMS):
            zoomed = finer.strategy.zoomed(degree + 1, max(self._tol, trial.strategy.estimate))
            if zoomed is None:
                break
            finer = self._try(zoomed, degree, finer)
        finer = self._beside_kinks(finer)
        result = self._measure(trial.plan, degree, finer)
        self._checked.append(result.error)
        if self._best is None or result.error < self._best.error:
            self._best = result
        return result, finer

    def _beside_kinks(self, finer: _Trial) -> _Trial:
        """The check's solve, with layers at the facets where it has a kink if they change it."""

        def strips_of(trial: _Trial) -> kinks.Strips:
            return kinks.strip_errors(
                self._comm, trial.network, trial.fields, trial.sizes, trial.plan, trial.places
            )

        strips = strips_of(finer)
        plan = kinks.with_layers_at_kinks(finer.plan, finer.found, strips, self._tol)
        if plan.equals(finer.plan):
            return finer._replace(in_strips=kinks.hidden_error(plan, finer.found, strips))
        layered = self._try(plan, finer.degree)
        changes, _ = norms.distances(
            self._comm, layered.network, finer.network, finer.fields, finer.sizes
        )
        explained = finer.strategy.tail_at(finer.degree + 1)
        hidden = kinks.hidden_error(plan, layered.found, strips_of(layered))
        if changes.max() > max(explained, kinks.HIDDEN_SHARE * self._tol):
            finer = layered
        return finer._replace(in_strips=hidden)

    def _measure(self, plan: Plan, degree: int, finer: _Trial) -> Adapted:
        """The solution on a plan, with its distance from a solve of a higher degree."""
        refinement, _ = self._mesher.build(plan)
        u, net = self._solve(refinement, degree)
        distances, _ = norms.distances(self._comm, finer.network, net, finer.fields, finer.sizes)
        largest = max(distances.max(), TINY)
        # The finer solve's own error is partly the same as the result's, and partly orthogonal.
        rest = min(finer.strategy.tail_at(finer.degree + 1), MOST_REST * largest)
        errors = distances / largest * np.hypot(largest + finer.strategy.hidden, rest)
        errors = np.maximum(errors, finer.in_strips)
        if self._truth is not None:
            direct = distance_from(self._comm, net, self._truth, finer.fields[0])
            errors = np.maximum(errors, direct / (finer.sizes[0] or 1.0))
        error = float(errors.max())
        self._record(net, degree, error, True)
        by_number = {field.number: own for field, own in zip(finer.fields, errors.tolist())}
        return Adapted(u, net, error, by_number, self._history, *refinement[1:])

    def _has_stalled(self) -> bool:
        before = self._checked[:-PATIENCE]
        return bool(before) and min(self._checked) > PROGRESS * min(before)

    def _failure(self, reason: str) -> ToleranceError:
        best = self._best
        assert best is not None
        error = ToleranceError(
            f"The relative error is {best.error:.1e} with {best.network.coefficients.numel():,} "
            f"DOFs, and tol is {self._tol:g}. {reason} This exception's .result has that solution."
        )
        error.result = best
        return error
