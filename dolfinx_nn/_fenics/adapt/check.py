"""Measure a solution's error against a reference solution, of one degree more on a finer mesh.

That is Demkowicz's comparison. The reference must be far better than the solution, also where the
cells' indicators understate the error: where a cell holds a singular point, or a jump of the data.
Quadrature misplaces such a jump, which changes the solution in the whole body.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._core.symbolic.tabulate import images
from dolfinx_nn._fenics.adapt import kinks
from dolfinx_nn._fenics.adapt.indicators import TINY
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.result import Adapted
from dolfinx_nn._fenics.adapt.trials import Solution, Solves, Trial
from dolfinx_nn._fenics.adapt.truth import Truth, distance_from

GAIN = 3
"""The reference's mesh and degree are to make its own error so many times smaller."""
NODES = 4000
"""It has about so many nodes spread evenly, to see what the coarse cells have missed."""
ZERO_NODES = 64_000
"""The same if a sub-field is zero so far: all of it may lie in a peak between the nodes."""
MOST_ZOOMS = 10
"""So many further solves may close in on a singular point within a cell."""
MOST_REST = 2
"""The reference's own error counts for at most so many times its distance from the result."""
POLLUTED = 3
"""An error of so many times the indicators' estimate does not come from the cells' own fit."""
POOR = 0.5
"""A reference needs smaller cells if its own error exceeds this share of what it measures."""
NEGLIGIBLE = 0.01
"""Errors below this share of ``tol`` need no explanation."""
SETTLED = 0.03
"""Twice the layers may change the reference by this share of ``tol``."""
WORST = 30
"""The worst cells are those whose error is within this factor of the largest."""
ROUNDINGS = 500
"""An estimate of fewer roundings than this shows no worst cells."""


class Reference(NamedTuple):
    """The finer solve, with what its indicators do not show.

    Attributes:
        trial: The solve.
        pollution: Its error from misplaced jumps and strong singularities, by further solves.
        in_strips: The error that jumps just beside its facets can hide.
        suspects: ``(n, gdim)``: the centres of its cells in which data may jump.
        is_deeper: Whether it has needed far more layers than the indicators asked for.
    """

    trial: Trial
    pollution: float
    in_strips: float
    suspects: Floats
    is_deeper: bool = False


class Check:
    """The checks of one run. All is collective."""

    def __init__(self, solves: Solves, tol: float, truth: Truth | None) -> None:
        self._solves = solves
        self._tol = tol
        self._truth = truth
        is_line = solves.coarse.base.width == 2
        # Quadrature errs at random. So once a check has seen that, later ones may agree by chance.
        # On a line, the further solve is so cheap that it is always made.
        self._is_polluted = is_line
        # Whether data may well jump beside a facet. On a line, ruling that out takes few cells.
        self._is_off_facets = is_line

    def __call__(self, trial: Trial) -> tuple[Adapted, Reference]:
        """The solution of a trial's plan and degree, and a new reference that gives its error."""
        first = self._finer(trial)
        finer, by_singularities = self._deepened(first)
        solution = self._solves.solution(trial.plan, trial.degree)
        distances = self._solves.distances(finer, solution.network)
        if finer is first and not self._is_polluted:
            largest = max(float(distances.max()), self._change(finer, trial))
            self._is_polluted = largest > max(POLLUTED * trial.strategy.estimate, self._negligible)
        is_poor = finer.strategy.tail_at(finer.degree + 1) > POOR * max(distances.max(), self._tol)
        finest = finer
        by_quadrature = 0.0
        may_pass = finer.strategy.estimate <= self._tol
        if (self._is_polluted or is_poor) and may_pass and self._truth is None:
            finest, by_quadrature = self._within_worst_cells(finer)
        reference = self._beside_kinks(finest, by_quadrature + by_singularities)
        reference = reference._replace(is_deeper=finer is not first)
        if reference.trial is not finer:
            distances = self._solves.distances(reference.trial, solution.network)
        return self._measured(solution, distances, reference), reference

    def again(self, plan: Plan, degree: int, reference: Reference) -> Adapted:
        """Another solution, with its error by the same reference."""
        solution = self._solves.solution(plan, degree)
        distances = self._solves.distances(reference.trial, solution.network)
        return self._measured(solution, distances, reference)

    @property
    def _negligible(self) -> float:
        return NEGLIGIBLE * self._tol

    def _change(self, finer: Trial, coarser: Trial) -> float:
        return float(self._solves.distances(finer, coarser.network).max())

    def _finer(self, trial: Trial) -> Trial:
        degree = trial.degree
        tdim = trial.plan.base.width - 1
        plan = trial.strategy.finer(degree + 1, GAIN)
        nodes = NODES if trial.sizes.all() else ZERO_NODES
        plan = plan.with_cells(nodes * math.factorial(tdim) / (degree + 1) ** tdim)
        finer = trial if plan.equals(trial.plan) else self._solves.trial(plan, degree, trial)
        for _ in range(MOST_ZOOMS):
            zoomed = finer.strategy.zoomed(degree + 1, max(self._tol, trial.strategy.estimate))
            if zoomed is None:
                break
            finer = self._solves.trial(zoomed, degree, finer)
        return finer

    def _deepened(self, finer: Trial) -> tuple[Trial, float]:
        """A solve with as many layers as still change it, and the last change at the corners.

        The L2 norm needs the latter. With r^a, a corner's own cells have errors like ``h^(1 + a)``,
        but the error that it causes in the body falls only like ``h^(2 a)``.
        """
        while (plan := finer.strategy.within_thin_layers(self._tol)) is not None:
            deeper = self._solves.trial(plan, finer.degree, finer)
            if deeper.strategy.shown_at_facets > finer.strategy.shown_at_facets:
                finer = deeper
                continue
            explained = finer.strategy.tail_at(finer.degree + 1)
            if self._change(deeper, finer) > max(explained, SETTLED * self._tol):
                finer = deeper
            break
        if any(field.norm != "L2" for field in finer.fields):
            return finer, 0.0
        change = 0.0
        while (plan := finer.strategy.within_corners()) is not None:
            deeper = self._solves.trial(plan, finer.degree, finer)
            change = self._change(deeper, finer)
            if change < SETTLED * self._tol:
                break
            finer = deeper
        return finer, change

    def _within_worst_cells(self, finer: Trial) -> tuple[Trial, float]:
        """A solve in which the worst cells are smaller, and the change that this makes.

        Quadrature's error is of first order in their size, so as much is left as has changed.
        """
        plan = finer.plan.shrunk(_worst_cells(finer))
        if plan.equals(finer.plan):
            return finer, 0.0
        finest = self._solves.trial(plan, finer.degree)
        return finest, self._change(finest, finer)

    def _beside_kinks(self, finer: Trial, pollution: float) -> Reference:
        """The reference, with layers at the facets where it has a kink if they change it."""
        strips = kinks.strips_of(self._solves.comm, finer)
        suspects = self._suspects(finer, strips)
        plan = kinks.with_layers_at_kinks(finer, strips, self._tol)
        if not plan.equals(finer.plan):
            layered = self._solves.trial(plan, finer.degree)
            strips = kinks.strips_of(self._solves.comm, layered)
            change = self._change(layered, finer)
            explained = finer.strategy.tail_at(finer.degree + 1)
            self._is_off_facets |= change > max(POLLUTED * explained, self._negligible)
            if change > max(explained, kinks.HIDDEN_SHARE * self._tol):
                finer = layered
                suspects = np.vstack([suspects, self._suspects(finer, strips)])
            elif change > explained:
                pollution += change
        return Reference(finer, pollution, self._hidden(strips, finer.found.power), suspects)

    def _hidden(self, strips: kinks.Strips, power: int) -> float:
        """What the strips can hide. Steps are trusted while layers have found none misplaced."""
        of_kinks = float(np.linalg.norm(strips.doubtful[~strips.is_step], power))
        of_steps = float(np.linalg.norm(strips.doubtful[strips.is_step], power))
        if not self._is_off_facets:
            of_steps = min(of_steps, kinks.HIDDEN_SHARE * self._tol)
        return max(of_kinks, of_steps)

    def _suspects(self, finer: Trial, strips: kinks.Strips) -> Floats:
        hidden = strips.doubtful.max(axis=1)
        is_suspect = _worst_cells(finer) | (hidden > max(hidden.max() / WORST, self._negligible))
        # A fit has no quadrature of its own.
        is_suspect &= self._truth is None
        mesh = finer.network.space.mesh
        width = finer.plan.base.width
        centres = images(mesh, np.full((1, width - 1), 1 / width)).reshape(-1, mesh.gdim)
        return centres[is_suspect[finer.places]]

    def _measured(self, solution: Solution, distances: Floats, reference: Reference) -> Adapted:
        finer = reference.trial
        net = solution.network
        largest = max(distances.max(), TINY)
        # The finer solve's own error is partly the same as the result's, and partly orthogonal.
        same = finer.strategy.hidden + reference.pollution
        rest = min(finer.strategy.tail_at(finer.degree + 1), MOST_REST * largest)
        errors = distances / largest * np.hypot(largest + same, rest)
        errors = np.maximum(errors, reference.in_strips)
        if self._truth is not None:
            direct = distance_from(self._solves.comm, net, self._truth, finer.fields[0])
            errors = np.maximum(errors, direct / (finer.sizes[0] or 1.0))
        error = float(errors.max())
        self._solves.record(solution, error, is_checked=True)
        by_number = {field.number: own for field, own in zip(finer.fields, errors.tolist())}
        tags = solution.refinement[1:]
        return Adapted(solution.function, net, error, by_number, self._solves.history, *tags)


def _worst_cells(trial: Trial) -> Mask:
    """Among the graded cells, but for those in layers at edges or facets."""
    plan = trial.plan
    errors = trial.found.errors * ~plan.graded_cells[1][plan.graded[1].parents]
    errors = errors ** (1 / trial.found.power)
    rounding = ROUNDINGS * trial.network.space.mesh.eps
    shows_errors = trial.strategy.estimate_at(trial.degree + 1) > rounding
    return shows_errors & (errors > errors.max() / WORST)
