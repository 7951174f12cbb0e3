"""Scalar outputs: forms that are projected as the residual is, and their errors.

An output has two errors. That of its own terms is measured against assembled values. That of the
solution is estimated by the model with all modes, and checked against the full solves.
"""

from __future__ import annotations

import math
import time
from functools import partial

import numpy as np
import torch

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.reduce import check
from dolfinx_nn._fenics.reduce.basis import ReducedSpace, StateArrays
from dolfinx_nn._fenics.reduce.budget import Budget
from dolfinx_nn._fenics.reduce.full_problem import FullProblem
from dolfinx_nn._fenics.reduce.full_solves import FullSolves
from dolfinx_nn._fenics.reduce.hyperreduction import POINTS_PER_MODE, RuleFitter, whole_rule
from dolfinx_nn._fenics.reduce.ranges import StepRanges
from dolfinx_nn._fenics.reduce.result import TruncatedModel
from dolfinx_nn._fenics.reduce.terms import FormTerms, with_rule
from dolfinx_nn._mpi.collectives import on_root
from dolfinx_nn._reduced.galerkin import SAFETY
from dolfinx_nn._reduced.outputs import ScalarOutput
from dolfinx_nn._reduced.steps import States, mean_over_steps

LEAST_SIZE = 0.01
"""An output may pass through zero, so errors are relative to at least this share of its median."""

SOLUTION_ROUNDING = 1e-12
"""An output that vanishes need not be more accurate than such errors in the DOFs leave it."""

TERMS_SHARE = 0.1
"""The share of ``tol`` for the error of an output's own terms."""

NEXT_FIT = 2.5
"""A fit with more points and states takes about as long as so many of the last one."""

# Those are tested at so many parameters, and at so many steps of each.
TESTED_ROWS = 50
TESTED_STEPS = 8


class ScalarOutputs:
    """The outputs of one build. All is collective.

    Attributes:
        worst: The name of the output with the largest relative error, and that error.
    """

    def __init__(
        self,
        problem: FullProblem,
        space: ReducedSpace,
        solves: FullSolves,
        tol: float,
        budget: Budget,
    ) -> None:
        self._problem = problem
        self._space = space
        self._solves = solves
        self._tol = tol
        self._budget = budget
        self._rng = np.random.default_rng(0)
        self._fitted: list[ScalarOutput] = []
        self.worst = "", 0.0
        scheme = problem.scheme
        ranges = problem.ranges
        if scheme is not None:
            ranges = StepRanges(ranges, scheme.time, scheme.times)
        solution = solves.example[1][-1]
        self._terms_of = [
            partial(FormTerms, problem, space, form, ranges, tol, solution)
            for form in problem.scalars.values()
        ]
        self._terms = [make(max_tensors=math.inf) for make in self._terms_of]

    def fit(self, model: TruncatedModel, new: check.Queries) -> float:
        """Project the outputs. Gives the factor by which the model's error in them is too large."""
        if not self._terms:
            return 0.0
        space = self._space
        answered = np.isfinite(new.estimates)
        mu, coarse, fine = (array[answered] for array in new[:3])
        self._scales = self._solves.units[space.basis.fields]
        rows = slice(TESTED_ROWS)
        tested = space.states(mu[rows], coarse[rows], with_initial=True)
        if tested.inputs.ndim == 3:
            steps = np.linspace(0, tested.inputs.shape[1] - 1, TESTED_STEPS).round().astype(int)
            tested = StateArrays(*(array[:, np.unique(steps)] for array in tested))
        exact = self._assembled(tested)
        started = time.monotonic()
        self._fitted = [self._project(terms, model, len(new.mu)) for terms in self._terms]
        while True:
            values = self._values(space.states(mu, fine))
            self._least_sizes = self._find_least_sizes(values, exact)
            own = self._errors(self._values(tested) - exact, values[rows])
            self._own_errors = space.comm.bcast(own)
            loose = np.flatnonzero(self._own_errors > TERMS_SHARE * self._tol).tolist()
            duration = time.monotonic() - started
            started += duration
            if len(loose) and self._budget.must_stop(space.comm, NEXT_FIT * duration):
                break
            improved = [k for k in loose if _improve(self._terms[k]) or self._stop_splitting(k)]
            if not improved:
                break
            for k in improved:
                self._fitted[k] = self._project(self._terms[k], model, len(new.mu))
        changes = self._errors(self._values(space.states(mu, coarse)) - values, values)
        self._estimates = SAFETY * changes
        return self._excess(self._estimates)

    def check(self, answers: check.Queries) -> float:
        """The same factor, from a model's answers at all full solves."""
        if not self._terms:
            return 0.0
        answered = np.isfinite(answers.estimates)
        states = self._space.states(answers.mu[answered], answers.coordinates[answered])
        true = np.array(self._solves.outputs)[answered]
        errors = self._errors(self._values(states) - true, true)
        return self._excess(np.maximum(errors - self._own_errors, self._estimates))

    def reduced(self, model: TruncatedModel) -> dict[str, ScalarOutput]:
        """The outputs as functions of a model's weights."""
        if not self._terms:
            return {}
        size = model.branch.coarse.equations.size
        modes = self._padded(model.modes[:size], 0) / self._scales
        return {
            name: ScalarOutput(own.dependence, own.equations.projected(modes, np.eye(1)))
            for name, own in zip(self._problem.scalars, self._fitted)
        }

    def _stop_splitting(self, number: int) -> bool:
        """Sample a nonlinear output as a whole, and say whether it was split.

        Beside an offset, the parts of ``(u - T0)**2`` cancel, and so do the entries of a tensor.
        """
        was_split = self._terms[number].is_split
        if was_split:
            self._terms[number] = self._terms_of[number](max_tensors=0, as_a_whole=True)
        return was_split

    def _excess(self, of_solution: Floats) -> float:
        """Note the errors. More modes help only if the terms leave a part of ``tol`` to them."""
        of_solution = self._space.comm.bcast(of_solution)
        errors = of_solution + self._own_errors
        self.worst = list(self._problem.scalars)[errors.argmax()], float(errors.max())
        allowed = np.maximum(self._tol - self._own_errors, self._own_errors)
        return float((of_solution / allowed).max())

    def _project(self, terms: FormTerms, model: TruncatedModel, nrows: int) -> ScalarOutput:
        space = self._space
        ncells = self._problem.cell_outputs(*self._solves.example).shape[1]
        ones = np.ones((1, ncells))
        equations = terms.equations(self._scales, ones, np.ones(1))
        term = terms.nonlinear
        if term is not None and term.needs_all_points:
            equations = with_rule(equations, whole_rule(term, self._scales))
        elif term is not None:
            # A single test gives few equations, so the rule needs as many states as it has points.
            count = POINTS_PER_MODE * term.nstates // len(self._problem.states) ** 2
            nrows = nrows if self._problem.steps.depth else count
            mu, coordinates = on_root(space.comm, partial(self._random_solutions, model, nrows))
            states = space.states(mu, coordinates, with_initial=True).sample(count, self._rng)
            training = term.assemble(states)
            fitter = RuleFitter(term, self._scales, ones, 1, training)
            equations = with_rule(equations, fitter.fit(training))
        return ScalarOutput(terms.dependence(), equations)

    def _random_solutions(self, model: TruncatedModel, count: int) -> tuple[Floats, Floats]:
        """Half of them have all modes, since the rule must show what those change."""
        queries = check.query(model, self._problem.ranges.draw(count))
        queries.coordinates[1::2] = queries.fine_coordinates[1::2]
        answered = np.isfinite(queries.estimates)
        return queries.mu[answered], queries.coordinates[answered]

    def _values(self, states: StateArrays) -> Floats:
        """``(..., nscalars)``: those of the projected outputs."""
        nlifts = len(self._space.lifts) - 1
        weights = self._padded(states.weights, nlifts) / np.append(np.ones(nlifts), self._scales)
        tensors = States(torch.from_numpy(states.inputs), torch.from_numpy(weights))
        return np.stack([own(tensors).numpy() for own in self._fitted], axis=-1)

    def _padded(self, weights: Floats, nlifts: int) -> Floats:
        """For the modes that the space had at the last fit. A model uses no later ones."""
        return self._space.padded(weights, nlifts)[..., : nlifts + len(self._scales)]

    def _assembled(self, states: StateArrays) -> Floats:
        values = np.zeros((*states.inputs.shape[:-1], len(self._terms)))
        for row in np.ndindex(values.shape[:-1]):
            dofs = self._space.dofs(states.weights[row])
            values[row] = self._problem.output_values(states.inputs[row], dofs)
        if not np.isfinite(values).all():
            *row, number = np.argwhere(~np.isfinite(values))[0]
            name = list(self._problem.scalars)[number]
            raise ValueError(f"outputs[{name!r}] is not finite for {states.inputs[*row].tolist()}.")
        return values

    def _find_least_sizes(self, values: Floats, tested: Floats) -> Floats:
        """The ``tested`` values also hold those of the initial state."""
        space = self._space
        inputs, states = self._solves.example
        noise = SOLUTION_ROUNDING * space.random_like(states[-1], np.random.default_rng(0))
        exact, noisy = (self._problem.cell_outputs(inputs, own) for own in (states, states + noise))
        rounding = space.comm.allreduce(np.nansum(np.abs(noisy - exact), axis=1))
        largest = _sizes(values).max(axis=0)
        # That excuses only an output which vanishes. Its own terms may cancel in any.
        rounding = rounding * (largest <= rounding)
        rounding += SOLUTION_ROUNDING * np.maximum(largest, _sizes(tested).max(axis=0))
        least = np.maximum(LEAST_SIZE * np.median(_sizes(values), axis=0), rounding / self._tol)
        return np.maximum(least, np.finfo(float).tiny)

    def _errors(self, misses: Floats, values: Floats) -> Floats:
        """``(nscalars,)``: the largest relative errors."""
        errors = _sizes(misses) / np.maximum(_sizes(values), self._least_sizes)
        return np.nan_to_num(errors, nan=np.inf).max(axis=0, initial=0.0)


def _sizes(values: Floats) -> Floats:
    return np.sqrt(mean_over_steps(np.square(values)))


def _improve(terms: FormTerms) -> bool:
    """Take more terms or points, and say whether there were any."""
    more_points = terms.nonlinear is not None and terms.nonlinear.increase_effort()
    return terms.tighten() or more_points
