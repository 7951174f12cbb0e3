"""The last solves of a run: mend a near miss, and make the result smaller.

Each is measured against the check's reference. So it costs one small solve, and is kept only if it
meets the tolerance.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.adapt import degrees, points
from dolfinx_nn._fenics.adapt.check import Check
from dolfinx_nn._fenics.adapt.indicators import TINY
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.reference import Reference
from dolfinx_nn._fenics.adapt.result import Adapted
from dolfinx_nn._fenics.adapt.strategy import Strategy
from dolfinx_nn._fenics.adapt.trials import Trial

AIMS = 0.95, 0.75
"""The shares of ``tol`` that a step after a near miss aims at, in turn."""
ZOOM_SHARES = 0.5, 0.75, 1
"""A result needs fewer of the steps that closed in on points. So many of them are tried in turn."""
LAYER_SHARES = 0.5, 1
"""The same for the depth of layers that take their place."""
NEAR_MISS = 1.5
"""The reference is still fine enough for a result whose error is smaller by this factor."""
WORTHWHILE = 0.9
"""A further solve must promise at most this share of the DOFs."""
HOPEFUL = 1.2
"""A lower degree is tried if its predicted error is at most so many times ``tol``."""
OVERSHOT = 0.5
"""A last step that ends below this share of ``tol`` is taken again, and shorter."""
MOST_SHORTENINGS = 3
"""How often its aim is bisected."""
KEPT_FIRST = 0.7
"""The first try at merging layers keeps this share of them."""
KEPT_STEP = 0.15
"""The second keeps so much less if the first has passed, and otherwise so much more."""


class Candidate(NamedTuple):
    """A measured result, with the plan and the degree that gave it."""

    result: Adapted
    plan: Plan
    degree: int

    @property
    def nodes(self) -> int:
        """Those of its Lagrange element."""
        return self.plan.nodes(self.degree)


class LastStep(NamedTuple):
    """The strategy that gave a plan, and the error that it aimed at."""

    strategy: Strategy
    aim: float


class Finish:
    """The end of a run, after one check of a trial. All is collective."""

    def __init__(
        self, check: Check, trial: Trial, reference: Reference, tol: float, max_dofs: int
    ) -> None:
        self._check = check
        self._trial = trial
        self._reference = reference
        self._tol = tol
        self._max_dofs = max_dofs
        # Plans with as many nodes at one degree are nearly always the same.
        self._tried = {(trial.degree, trial.plan.nodes(trial.degree))}

    def __call__(self, checked: Adapted, last_step: LastStep | None) -> Adapted | None:
        """A small result within the tolerance, or None if the checked one is too far from that."""
        trial = self._trial
        if checked.error <= self._tol:
            trimmed = self._trimmed(Candidate(checked, trial.plan, trial.degree))
            return self._merged(self._shortened(trimmed, last_step)).result
        if corrected := self._corrected(checked):
            return self._merged(self._lowered(corrected)).result
        return None

    def _passing(self, plan: Plan, degree: int) -> Candidate | None:
        size = degree, plan.nodes(degree)
        is_repeated = size in self._tried and plan.cuts is None
        if is_repeated or self._trial.dofs(plan, degree) > self._max_dofs:
            return None
        self._tried.add(size)
        result = self._check.again(plan, degree, self._reference)
        return Candidate(result, plan, degree) if result.error <= self._tol else None

    def _smaller(self, plan: Plan, degree: int, best: Candidate) -> Candidate | None:
        is_worthwhile = plan.nodes(degree) <= WORTHWHILE * best.nodes
        return self._passing(plan, degree) if is_worthwhile else None

    def _estimate_for(self, share: float, checked: Adapted) -> float:
        """The estimate that stands for this share of ``tol``, by the trial's checked error."""
        return share * self._tol * self._trial.strategy.estimate / max(checked.error, TINY)

    def _corrected(self, checked: Adapted) -> Candidate | None:
        """The result of one more step after a near miss, or of the check's layers or cells."""
        trial = self._trial
        plans = []
        if checked.error <= NEAR_MISS * self._tol:
            goals = (self._estimate_for(aim, checked) for aim in AIMS)
            plans += [trial.strategy.refined(trial.degree, goal) for goal in goals]
        return self._first_passing(plans, trial.degree) or self._with_layers() or self._zoomed()

    def _zoomed(self) -> Candidate | None:
        """The result of small cells where the check has closed in on points."""
        trial = self._trial
        centres = self._reference.zoomed_at
        counts = (round(share * len(centres)) for share in ZOOM_SHARES)
        zoomed = self._reference.trial.plan
        plans = [points.around(trial.plan, centres[:count], zoomed) for count in counts]
        plans.append(points.shrunk_at(plans[-1], centres))
        return self._first_passing(plans, trial.degree)

    def _first_passing(self, plans: list[Plan], degree: int) -> Candidate | None:
        return next(filter(None, (self._passing(plan, degree) for plan in plans)), None)

    def _with_layers(self) -> Candidate | None:
        """The result of layers at the facets and vertices that the check has closed in on.

        A corner's error can turn a whole beam, and be a thousand times what its cells show.
        Layers need a high degree, so this takes one more.
        """
        trial = self._trial
        centres = self._reference.zoomed_at
        plans = []
        if self._reference.is_deeper and self._reference.trial.plan.has_facet_layers:
            plans.append(self._check.coarse.with_layers_of(self._reference.trial.plan))
        if len(centres):
            layered = (points.layered(trial.plan, centres, share) for share in LAYER_SHARES)
            plans += [plan for plan in layered if not plan.equals(trial.plan)]
        return self._first_passing(plans, min(trial.degree + 1, degrees.HIGHEST))

    def _trimmed(self, best: Candidate) -> Candidate:
        """The result of the lowest degree and the fewest layers that the trial predicts."""
        trial = self._trial
        goal = self._estimate_for(AIMS[0], best.result)
        for degree in range(trial.lowest_degree(goal), trial.degree + 1):
            if trimmed := self._smaller(trial.strategy.trimmed(degree, goal), degree, best):
                return trimmed
        return best

    def _shortened(self, best: Candidate, last_step: LastStep | None) -> Candidate:
        """If the last step has gained far more than was predicted, the result of a shorter one."""
        if last_step is None:
            return best
        # Bisect between an aim that meets the tolerance and one that does not.
        strategy, enough = last_step
        too_little = strategy.estimate
        too_few = 0
        degree = self._trial.degree
        for _ in range(MOST_SHORTENINGS):
            if not 0 < best.result.error < OVERSHOT * self._tol:
                break
            aim = math.sqrt(enough * too_little)
            plan = strategy.refined(degree, aim)
            nodes = plan.nodes(degree)
            if nodes > WORTHWHILE * best.nodes:
                enough = aim
            elif nodes > too_few and (shorter := self._passing(plan, degree)):
                enough = aim
                best = shorter
            else:
                too_little = aim
                too_few = max(nodes, too_few)
        return best

    def _lowered(self, best: Candidate) -> Candidate:
        """The result of one degree fewer, after a further step that may have gained much.

        A higher degree also helps at a singularity, so the second try adds a layer instead.
        """
        strategy = self._trial.strategy
        lower = best.degree - 1
        if lower < degrees.LOWEST:
            return best
        loss = strategy.estimate_at(lower) / max(strategy.estimate_at(best.degree), TINY)
        if loss * best.result.error > HOPEFUL * self._tol:
            return best
        gradings = best.plan.gradings.copy()
        layers = best.plan.layers
        gradings["depth"] += (layers > 0) & (layers < best.plan.base.most_layers)
        for plan in best.plan, best.plan.with_gradings(gradings):
            if lowered := self._smaller(plan, lower, best):
                return lowered
        return best

    def _merged(self, best: Candidate) -> Candidate:
        """The result of fewer layers that reach as deep.

        At a singularity, the inner layers have the least error. Where a boundary layer is resolved,
        the outer ones have. With a degree for each cell, these would get lower degrees.
        """
        plan = best.plan
        depth = int(plan.layers.max())

        def attempt(kept: float, is_outer: bool, best: Candidate) -> Candidate | None:
            cuts = _merged_cuts(depth, math.ceil(kept * depth))
            merged = plan.with_cuts(depth - cuts[::-1] if is_outer else cuts)
            return self._smaller(merged, best.degree, best)

        for is_outer in (True, False) if plan.has_facet_layers else (False,):
            if first := attempt(KEPT_FIRST, is_outer, best):
                return attempt(KEPT_FIRST - KEPT_STEP, is_outer, first) or first
        return attempt(KEPT_FIRST + KEPT_STEP, False, best) or best


def _merged_cuts(depth: int, count: int) -> Floats:
    """The depths ``k + c (k³ - k)`` for k up to ``count``, with the c that ends at ``depth``."""
    k = np.arange(count + 1.0)
    cuts = k + (depth - count) * (k**3 - k) / max(count**3 - count, 1)
    cuts[-1] = depth
    return cuts
