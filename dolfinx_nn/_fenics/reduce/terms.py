"""A residual or an output as a short sum of terms, each projected onto the modes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import ufl

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.reduce.affine import AffineForm, AffineLoad, AffineOperator
from dolfinx_nn._fenics.reduce.basis import ReducedSpace
from dolfinx_nn._fenics.reduce.eim import concatenate_factors
from dolfinx_nn._fenics.reduce.full_problem import FullProblem
from dolfinx_nn._fenics.reduce.hyperreduction import NonlinearTerm
from dolfinx_nn._fenics.reduce.quadratic import QuadraticForm
from dolfinx_nn._fenics.reduce.ranges import ParameterRanges
from dolfinx_nn._fenics.reduce.split import is_quadratic, split
from dolfinx_nn._reduced.equations import ParameterDependence, ReducedEquations
from dolfinx_nn._reduced.sampled import ParameterFunctions, SampledIntegrand

# Empirical interpolation's first shares of ``tol``. An operator's error is amplified more.
OPERATOR_SHARE = 1e-3
LOAD_SHARE = 1e-2


class FormTerms:
    """The terms of a form with one test function. All is collective.

    Args:
        ranges: Those of its parameters and times.
        solution: Any one solution.
        max_tensors: A quadratic term that needs more is sampled like any other nonlinear one.
        as_a_whole: Whether to sample the form without splitting it. Its parts may cancel.

    Attributes:
        nonlinear: The term that needs a rule, if there is one.
        operator_constants: The Constants that the operators read.
    """

    def __init__(
        self,
        problem: FullProblem,
        space: ReducedSpace,
        form: ufl.Form,
        ranges: ParameterRanges,
        tol: float,
        solution: Floats,
        max_tensors: float,
        as_a_whole: bool = False,
    ) -> None:
        self._problem = problem
        self._space = space
        load, operators, rest = split(form, problem.states, as_a_whole)
        self.is_split = not as_a_whole and rest is not None
        self.operator_constants = {c for own in operators if own for c in own.constants()}
        *self._memory, self._operator = (
            AffineOperator(problem, own, ranges, OPERATOR_SHARE * tol) for own in operators
        )
        self._load = AffineLoad(problem, load, ranges, LOAD_SHARE * tol)
        self._quadratic = None
        self.nonlinear = None
        if rest is None:
            return
        if max_tensors and is_quadratic(rest, problem.states):
            quadratic = QuadraticForm(problem, space, rest, ranges, OPERATOR_SHARE * tol, solution)
            if quadratic.ntensors <= max_tensors:
                self._quadratic = quadratic if quadratic.ntensors else None
                return
        term = NonlinearTerm(problem, space, rest, ranges, solution, form is not problem.F)
        # There are no candidates if its integrals are over tags that no entity has.
        self.nonlinear = term if term.candidates else None

    def tighten(self) -> bool:
        """Let empirical interpolation take more terms, and say whether there were any."""
        quadratic = [] if self._quadratic is None else [self._quadratic]
        return any([form.tighten() for form in (*self._affine_forms, *quadratic)])

    def dependence(self, *further: ParameterFunctions) -> ParameterDependence:
        """The factors of the terms, followed by further ones."""
        factors = [form.interpolant.factors for form in self._affine_forms]
        geometry = self._problem.variables.geometry
        return ParameterDependence(geometry, concatenate_factors([*factors, *further]))

    def equations(self, scales: Floats, test: Floats, test_scales: Floats) -> ReducedEquations:
        """All but the rule, for the scaled modes and test functions. Those only ever get more."""
        space = self._space
        trial = np.vstack([space.lifts, space.modes])
        trial_scales = np.concatenate([np.ones(len(space.lifts)), scales])
        factors = np.outer(trial_scales, test_scales)
        operators, *earlier = (
            form.project(trial, test) * factors for form in (self._operator, *self._memory)
        )
        # The first trial function is the lift of the constant Dirichlet values.
        constants = [terms[:, 0] for terms in (operators, *earlier)]
        loads = -np.vstack([*constants, self._load.project(test) * test_scales])
        memory = None
        if earlier:
            ages = np.repeat(np.eye(len(earlier)), list(map(len, earlier)), axis=1)
            memory = np.einsum("aq,qit->aiqt", ages, np.concatenate(earlier)[:, 1:])
        quadratic = None
        if self._quadratic is not None:
            quadratic = self._quadratic.project(trial, test, trial_scales, test_scales)
        nlifts = len(space.lifts) - 1
        return ReducedEquations(operators[:, 1:], loads, nlifts, (), memory, quadratic)

    @property
    def _affine_forms(self) -> Sequence[AffineForm]:
        return self._operator, *self._memory, self._load


def with_rule(equations: ReducedEquations, rule: Sequence[SampledIntegrand]) -> ReducedEquations:
    """The same equations with these sampled integrands."""
    arrays = equations.arrays
    return ReducedEquations(
        nlifts=equations.nlifts, nonlinear=rule, quadratic=equations.quadratic, **arrays
    )
