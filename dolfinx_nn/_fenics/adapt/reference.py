"""The reference solution of a check, of one degree more than the result and on a finer mesh.

It must be far better than the result, also where the cells' indicators understate the error: where
a cell holds a singular point, a thin layer or a jump of the data.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.adapt import jumps, kinks, points, rounding, walls
from dolfinx_nn._fenics.adapt.indicators import TINY
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.points import Zoom
from dolfinx_nn._fenics.adapt.strategy import SUSPECT, Strategy
from dolfinx_nn._fenics.adapt.targets import SLOW
from dolfinx_nn._fenics.adapt.trials import Solves, Trial
from dolfinx_nn._models.network import Network

GAIN = 3
"""The reference's mesh and degree are to make its own error so many times smaller."""
NODES = 4000
"""It has about so many nodes spread evenly, to see what the coarse cells have missed."""
ZERO_NODES = 64_000
"""The same if a sub-field is zero so far: all of it may lie in a peak between the nodes."""
FEWER = 4
"""The factor by which those nodes are thinned out on a line, if their rounding may matter."""
POLLUTED = 3
"""An error of so many times the indicators' estimate does not come from the cells' own fit."""
MARGIN = 0.2
"""Then this share is added to the distance, as the reference's quadrature errs at random too."""
POOR = 0.5
"""A reference needs smaller cells if its own error exceeds this share of what it measures."""
NEGLIGIBLE = 0.01
"""Errors below this share of ``tol`` need no explanation. Where data jump, they are not seen."""
SETTLED = 0.03
"""More layers may change the reference by this share of ``tol``."""


class Reference(NamedTuple):
    """The finer solve, with what its indicators do not show.

    Attributes:
        trial: The solve.
        pollution: Its error from misplaced jumps and strong singularities, by further solves.
        in_strips: The error that jumps just beside its facets can hide.
        suspects: ``(n, gdim)``: the centres of its cells in which data may jump.
        zoomed_at: Those of the cells that were shrunk to close in on single points.
        is_deeper: Whether it has needed far more layers than the indicators asked for.
        margin: The share that is added to a distance from it, if data may jump within cells.
    """

    trial: Trial
    pollution: float
    in_strips: float
    suspects: Floats
    zoomed_at: Floats
    is_deeper: bool = False
    margin: float = 0.0


class References:
    """Makes the references of one run. All is collective."""

    def __init__(self, solves: Solves, tol: float, is_fit: bool) -> None:
        """A fit has no quadrature and no matrix of its own, so it needs fewer checks."""
        self._solves = solves
        self._tol = tol
        self._is_fit = is_fit
        # Quadrature errs at random. So once a check has seen that, later ones may agree by chance.
        self._is_polluted = False
        # Whether data may well jump beside a facet.
        self._is_off_facets = False
        # Whether they are singular along a wall. Then no facet's decay is trusted.
        self._has_rough_walls = False

    def __call__(self, trial: Trial, result: Network) -> tuple[Reference, Floats]:
        """A reference for the result of a trial's plan, and each sub-field's distance from it."""
        aim = max(self._tol, trial.strategy.estimate)
        zoom = points.at_singularities(self._solves, self._finer(trial), aim)
        finer = zoom.trial
        distances = self._solves.distances(finer, result)
        if not self._is_fit and distances.max() > POLLUTED * trial.strategy.estimate:
            finer = self._at_rough_walls(finer)
        finer, by_layers = self._with_enough_layers(finer)
        is_deeper = finer is not zoom.trial
        if is_deeper:
            distances = self._solves.distances(finer, result)
        reference = self._near_jumps(trial, finer, float(distances.max()), is_deeper)
        if reference.trial is not finer:
            distances = self._solves.distances(reference.trial, result)

        pollution = reference.pollution + by_layers
        if not self._is_fit:
            pollution += zoom.pollution
            pollution = max(pollution, _from_afar(trial, reference.trial, distances.max()))
        if self._is_polluted:
            pollution = max(pollution, self._negligible)
            reference = reference._replace(margin=MARGIN)
        centres = np.vstack([zoom.centres, reference.zoomed_at])
        reference = reference._replace(pollution=pollution, zoomed_at=centres, is_deeper=is_deeper)
        return reference, distances

    @property
    def _negligible(self) -> float:
        return NEGLIGIBLE * self._tol

    def _finer(self, trial: Trial) -> Trial:
        """A solve with less error than a trial, and with nodes spread evenly over the body."""
        degree = trial.degree
        tdim = trial.plan.base.width - 1
        graded = trial.strategy.finer(degree + 1, GAIN)
        if tdim == 2 and graded.has_facet_layers:
            # Bisection shifts the layers by half of one. At high degrees, that can lose a digit.
            graded = graded.with_half_layers()
        nodes = NODES if trial.sizes.all() else ZERO_NODES
        cells = nodes * math.factorial(tdim) / (degree + 1) ** tdim
        plan = graded.with_cells(cells)
        if not self._is_fit:
            plan = walls.with_short_walls(plan, degree)
        finer = trial if plan.equals(trial.plan) else self._solves.trial(plan, degree, trial)
        # On a line, the rounding of so many cells adds up. Fewer see all that is smooth in these.
        while tdim == 1 and cells * rounding.at_most(finer, 1 / cells) > self._tol:
            cells /= FEWER
            plan = graded.with_cells(cells)
            if cells < FEWER or (jumps.holds_jump(finer) & ~finer.plan.is_graded).any():
                break
            fewer = self._solves.trial(plan, degree, trial)
            if fewer.strategy.estimate > max(FEWER * finer.strategy.estimate, self._negligible):
                break
            finer = fewer
        return finer

    def _at_rough_walls(self, finer: Trial) -> Trial:
        """A solve with layers where the data are singular along a wall, if those change it."""
        plan = jumps.with_layers_at_rough_walls(finer)
        if plan is None:
            return finer
        layered = self._solves.trial(plan, finer.degree, finer)
        if not self._matters(self._solves.change(layered, finer), finer):
            return finer
        self._has_rough_walls = True
        return layered

    def _with_enough_layers(self, finer: Trial) -> tuple[Trial, float]:
        """A solve with deeper layers where they matter, and the error that those may leave."""
        slow = 0 if self._has_rough_walls else SLOW
        finer, error = self._deepened(finer, lambda strategy: strategy.within_thin_layers(slow))
        if all(field.norm == "L2" for field in finer.fields):
            finer, at_corners = self._deepened(finer, Strategy.within_corners)
            error += at_corners
        if not self._is_fit:
            error += rounding.at_free_facets(self._solves, finer, SETTLED * self._tol)
        return finer, error

    def _deepened(
        self, finer: Trial, deepen: Callable[[Strategy], Plan | None]
    ) -> tuple[Trial, float]:
        """A solve with as many layers as still change it, and the last change if they ran out."""
        change = 0.0
        while (plan := deepen(finer.strategy)) is not None:
            deeper = self._solves.trial(plan, finer.degree, finer)
            change = self._solves.change(deeper, finer)
            grows = deeper.strategy.shown_at_facets > finer.strategy.shown_at_facets
            if not grows and not self._matters(change, finer):
                return finer, 0.0
            finer = deeper
        return finer, change

    def _matters(self, change: float, finer: Trial) -> bool:
        """Whether a change to a solve is neither negligible nor explained by its own error."""
        return change >= max(finer.strategy.tail_at(finer.degree + 1), SETTLED * self._tol)

    def _near_jumps(
        self, trial: Trial, finer: Trial, distance: float, is_deeper: bool
    ) -> Reference:
        """The reference, with smaller or thinner cells where the data may jump."""
        if self._is_fit:
            return self._beside_kinks(Zoom.none(finer))
        if trial.plan.base.width == 2:
            return self._on_line(finer)
        self._look_for_jumps(trial, finer, distance, is_deeper)
        return self._beside_kinks(self._with_smaller_cells(finer, distance))

    def _on_line(self, finer: Trial) -> Reference:
        layered = self._beside_kinks(Zoom.none(finer))
        finest, centres, pollution = jumps.on_line(self._solves, layered.trial, self._tol)
        self._is_polluted |= finest is not layered.trial
        hidden = self._hidden(self._strips(finest), finest.found.power)
        return Reference(finest, layered.pollution + pollution, hidden, layered.suspects, centres)

    def _look_for_jumps(self, trial: Trial, finer: Trial, distance: float, is_deeper: bool) -> None:
        """Note whether the finer solve shows that data jump within cells."""
        self._is_polluted |= jumps.resists_refinement(trial, finer)
        self._is_polluted |= jumps.is_singular_by_chance(finer)
        if not (is_deeper or self._is_polluted):
            largest = max(distance, self._solves.change(finer, trial))
            self._is_polluted = largest > max(POLLUTED * trial.strategy.estimate, self._negligible)

    def _with_smaller_cells(self, finer: Trial, distance: float) -> Zoom:
        """A solve whose worst cells are smaller, if data jump or its own error is large."""
        unchanged = Zoom.none(finer)
        if finer.strategy.estimate > self._tol:
            return unchanged
        if self._is_polluted:
            return jumps.in_body(self._solves, finer, self._tol)
        if finer.strategy.tail_at(finer.degree + 1) <= POOR * max(distance, self._tol):
            return unchanged
        is_in_layers = finer.plan.graded_cells[1][finer.plan.graded[1].parents]
        plan = finer.plan.shrunk(jumps.worst_cells(finer, ~is_in_layers))
        if plan.equals(finer.plan):
            return unchanged
        finest = self._solves.trial(plan, finer.degree)
        return Zoom(finest, unchanged.centres, self._solves.change(finest, finer))

    def _beside_kinks(self, zoom: Zoom) -> Reference:
        """The reference, with layers at the facets where it has a kink if they change it."""
        finer, centres, pollution = zoom
        strips = self._strips(finer)
        suspects = self._suspects(finer, strips)
        plan = kinks.with_layers_at_kinks(finer, strips, self._tol)
        if not plan.equals(finer.plan):
            layered = self._solves.trial(plan, finer.degree)
            strips = self._strips(layered)
            change = self._solves.change(layered, finer)
            noise = rounding.of_new_layers(layered, finer.plan)
            explained = max(finer.strategy.tail_at(finer.degree + 1), noise)
            self._is_off_facets |= change > max(POLLUTED * explained, self._negligible)
            if change > max(explained, kinks.HIDDEN_SHARE * self._tol):
                finer = layered
                suspects = np.vstack([suspects, self._suspects(finer, strips)])
            elif change > explained:
                pollution += change
        elif self._may_jump_in_layers(finer, strips):
            pollution = max(pollution, jumps.in_layers(self._solves, finer))
        hidden = self._hidden(strips, finer.found.power)
        return Reference(finer, pollution, hidden, suspects, centres)

    def _may_jump_in_layers(self, finer: Trial, strips: kinks.Strips) -> bool:
        """Whether a thin cell stands out, or a step lies where one layer meets the next."""
        plan = finer.plan
        if self._is_fit or not plan.is_thin.any():
            return False
        is_between = plan.base.dimensions[plan.facet_holders] == plan.base.width - 1
        steps = strips.doubtful[is_between & strips.is_step]
        if np.linalg.norm(steps, finer.found.power) > kinks.HIDDEN_SHARE * self._tol:
            return True
        is_rough = finer.found.decays > SUSPECT**finer.found.power
        return self._is_polluted or bool((jumps.holds_jump(finer) & is_rough & plan.is_thin).any())

    def _strips(self, trial: Trial) -> kinks.Strips:
        return kinks.strips_of(self._solves.comm, trial, self._is_fit)

    def _hidden(self, strips: kinks.Strips, power: int) -> float:
        """What the strips can hide. Steps are trusted while layers have found none misplaced."""
        of_kinks = float(np.linalg.norm(strips.doubtful[~strips.is_step], power))
        of_steps = float(np.linalg.norm(strips.doubtful[strips.is_step], power))
        if not self._is_off_facets:
            of_steps = min(of_steps, kinks.HIDDEN_SHARE * self._tol)
        return max(of_kinks, of_steps)

    def _suspects(self, finer: Trial, strips: kinks.Strips) -> Floats:
        hidden = strips.doubtful.max(axis=1)
        is_suspect = hidden > max(hidden.max() / jumps.WORST, self._negligible)
        is_suspect |= jumps.worst_cells(finer)
        is_suspect &= not self._is_fit
        return finer.centres[is_suspect]


def _from_afar(trial: Trial, finer: Trial, distance: float) -> float:
    """The finer solve's error that other cells cause, as where a joint's error turns a whole arm.

    The trial's is the part of its distance that the indicators miss. By duality, such an error
    falls like the square of theirs.
    """
    estimate = trial.strategy.estimate
    unexplained = math.sqrt(max(distance**2 - estimate**2, 0))
    gain = finer.strategy.tail_at(finer.degree + 1) / max(estimate, TINY)
    return unexplained * min(gain, POOR) ** 2
