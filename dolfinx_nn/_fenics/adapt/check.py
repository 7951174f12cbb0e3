"""Measure a solution's error against a reference solution. That is Demkowicz's comparison."""

from __future__ import annotations

import numpy as np

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.adapt.indicators import TINY
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.reference import Reference, References
from dolfinx_nn._fenics.adapt.result import Adapted
from dolfinx_nn._fenics.adapt.trials import Solution, Solves, Trial
from dolfinx_nn._fenics.adapt.truth import Truth, distance_from

MOST_REST = 2
"""The reference's own error counts for at most so many times its distance from the result."""
CLOSE = 0.6
"""An error between this share of ``tol`` and ``tol`` is measured a second time.

The reference's cells straddle the result's facets, so their rule can miss a seventh of it.
"""
RULE_MARGIN = 1.02
"""The second rule, on the result's own cells, misses less than this factor."""


class Check:
    """The checks of one run. All is collective.

    Attributes:
        coarse: The plan of the user's mesh.
        best: The result with the least error so far.
    """

    def __init__(self, solves: Solves, tol: float, truth: Truth | None) -> None:
        self._solves = solves
        self.coarse = solves.coarse
        self.best: Adapted | None = None
        self._tol = tol
        self._truth = truth
        self._references = References(solves, tol, is_fit=truth is not None)

    def __call__(self, trial: Trial) -> tuple[Adapted, Reference]:
        """The solution of a trial's plan and degree, and a new reference that gives its error."""
        solution = self._solves.solution(trial.plan, trial.degree)
        reference, distances = self._references(trial, solution.network)
        return self._measured(solution, distances, reference), reference

    def again(self, plan: Plan, degree: int, reference: Reference) -> Adapted:
        """Another solution, with its error by the same reference."""
        solution = self._solves.solution(plan, degree)
        distances = self._solves.distances(reference.trial, solution.network)
        return self._measured(solution, distances, reference)

    def _measured(self, solution: Solution, distances: Floats, reference: Reference) -> Adapted:
        finer = reference.trial
        net = solution.network
        errors = _errors(distances, reference)
        has_integrals = any(field.norm != "max" for field in finer.fields)
        if has_integrals and CLOSE * self._tol < errors.max() <= self._tol:
            second = RULE_MARGIN * self._solves.on_own_cells(finer, net)
            errors = _errors(np.maximum(distances, second), reference)
        if self._truth is not None:
            direct = distance_from(self._solves.comm, net, self._truth, finer.fields[0])
            errors = np.maximum(errors, direct / (finer.sizes[0] or 1.0))
        error = float(errors.max())
        self._solves.record(solution, error, is_checked=True)
        by_number = {field.number: own for field, own in zip(finer.fields, errors.tolist())}
        tags = solution.refinement[1:]
        result = Adapted(solution.function, net, error, by_number, self._solves.history, *tags)
        if self.best is None or error < self.best.error:
            self.best = result
        return result


def _errors(distances: Floats, reference: Reference) -> Floats:
    """The sub-fields' distances from the reference, with its own error."""
    finer = reference.trial
    largest = max(distances.max(), TINY)
    # That error is partly the same as the result's, and partly orthogonal.
    same = finer.strategy.hidden + reference.pollution + reference.margin * largest
    rest = min(finer.strategy.tail_at(finer.degree + 1), MOST_REST * largest)
    return np.maximum(distances / largest * np.hypot(largest + same, rest), reference.in_strips)
