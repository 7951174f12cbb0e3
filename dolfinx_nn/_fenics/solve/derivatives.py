"""Derivatives of a residual of any order, derived by UFL and assembled on plain arrays."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import numpy as np
import ufl
from dolfinx import fem, mesh
from ufl import classes
from ufl.algorithms import expand_derivatives, extract_type

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.assembly import CompiledForm
from dolfinx_nn._fenics.dofs import Layout
from dolfinx_nn._fenics.solve.differences import CellDifferences
from dolfinx_nn._fenics.solve.equation import LOCK, Equation
from dolfinx_nn._fenics.solve.forms import gateaux
from dolfinx_nn._fenics.solve.meshes import NodeField
from dolfinx_nn._fenics.solve.shape import shape_derivative
from dolfinx_nn._fenics.solve.variables import BlockVariable, ConstantVariable, Variable
from dolfinx_nn._mpi.collectives import any_rank

# Variable 0 is u, and the inputs follow from 1. The test function counts as one more variable.
# A functional has no u and no test function. Its TEST is a scalar factor.
TEST = -1


@dataclass(frozen=True)
class Term:
    """A derivative of ``F``, as a vector. ``TEST`` is among its variables exactly once.

    ``Term(TEST, ())`` is the residual, and ``Term(1, (TEST,))`` the gradient in the first input of
    the residual's product with a given test function.

    Attributes:
        free: The variable whose DOFs number the vector's entries.
        along: The variables in which it is a derivative along a given direction, in ascending
            order.
    """

    free: int
    along: tuple[int, ...]


class _CompiledTerm(NamedTuple):
    """A term's form, and the variables of that form that hold its directions."""

    form: CompiledForm
    directions: list[Variable | BlockVariable]


class Derivatives:
    """The terms of one equation. Each is compiled at its first use. All is collective.

    Args:
        equation: It has the variables.
        form: Another form of them, in place of ``F``.
        test: A variable of that form's test space, if that is not the space of ``u``.
        differences: If given, the terms take the gradient of ``u`` from these.
    """

    def __init__(
        self,
        equation: Equation,
        form: ufl.Form | None = None,
        test: Variable | BlockVariable | None = None,
        differences: CellDifferences | None = None,
    ) -> None:
        self._equation = equation
        self._differences = differences
        self._form = equation.F if form is None else form
        self._compiled: dict[Term, _CompiledTerm | None] = {}
        self._holders: dict[tuple[int, int], Variable | BlockVariable] = {}
        self._test: Variable | BlockVariable = test or equation.unknown
        if test is None and not equation.unknown.blocks:
            self._test = ConstantVariable(fem.Constant(equation.meshes[0], 1.0))

    @cached_property
    def by_differences(self) -> Derivatives:
        """The same terms, with the gradient of ``u`` from its :class:`CellDifferences`."""
        differences = CellDifferences(self._equation.unknown.symbols)
        return Derivatives(self._equation, self._form, self._test, differences)

    def vanishes(self, term: Term) -> bool:
        """Whether the term is zero in every state."""
        return self._compiled_term(term) is None

    def assemble(self, term: Term, directions: Sequence[Floats]) -> Floats:
        """A term that does not vanish, in the loaded state.

        Returns:
            The owned entries. For a Constant, the integral over this rank's cells.

        Raises:
            RuntimeError: If a derivative along finite directions is not finite.
        """
        compiled = self._compiled_term(term)
        assert compiled is not None
        if self._differences is not None:
            self._differences.update()
        for holder, values in zip(compiled.directions, directions):
            holder.write(values)
        vector = self._vector(compiled.form, term.free)
        if term.along and not self._are_finite([vector]) and self._are_finite(directions):
            numbers = sorted({term.free, *term.along} - {TEST})
            names = " and ".join(map(self._equation.name, numbers))
            form = "F" if self._equation.unknown.blocks else "J"
            raise RuntimeError(
                f"A derivative of {form} in {names} is not finite. Is the argument of a root, a "
                "power or a logarithm zero somewhere?"
            )
        return vector

    def with_remainder(self, term: Term, directions: Sequence[Floats], remainder: Floats) -> Floats:
        """A term ``G`` at ``u + δ``, for a ``δ`` that rounding would lose: ``G(u) + G'(u) δ``."""
        position = bisect(term.along, 0)
        slope = Term(term.free, (*term.along[:position], 0, *term.along[position:]))
        along = [*directions[:position], remainder, *directions[position:]]
        vector = self.assemble(term, directions)
        return vector if self.vanishes(slope) else vector + self.assemble(slope, along)

    def jacobian_times(self, x: Floats, transposed: bool) -> Floats:
        """The product of the loaded state's Jacobian, or its transpose, with owned DOFs."""
        term = Term(0, (TEST,)) if transposed else Term(TEST, (0,))
        return np.zeros_like(x) if self.vanishes(term) else self.assemble(term, [x])

    def _compiled_term(self, term: Term) -> _CompiledTerm | None:
        with LOCK:
            if term not in self._compiled:
                self._compiled[term] = self._compile(term)
        return self._compiled[term]

    def _are_finite(self, arrays: Sequence[Floats]) -> bool:
        return not any_rank(self._equation.comm, not all(np.isfinite(a).all() for a in arrays))

    def _vector(self, form: CompiledForm, number: int) -> Floats:
        free = self._variable(number)
        if isinstance(free, NodeField):
            return free.owned_sums(form.local_vectors())
        if not isinstance(free, ConstantVariable):
            return form.owned_vector()
        if number == TEST:
            return np.array([form.local_scalar()])
        entries = np.concatenate([vector.array for vector in form.local_vectors().values()])
        return entries.reshape(-1, free.total).sum(axis=0)

    def _variable(self, number: int) -> Variable | BlockVariable:
        return self._test if number == TEST else self._equation.variable(number)

    def _holders_of(self, term: Term) -> list[Variable | BlockVariable]:
        """A variable for each direction of a term. All terms share them, to save memory."""
        holders = []
        for position, number in enumerate(term.along):
            key = number, term.along[:position].count(number)
            if key not in self._holders:
                self._holders[key] = self._variable(number).twin()
            holders.append(self._holders[key])
        return holders

    def _compile(self, term: Term) -> _CompiledTerm | None:
        equation = self._equation
        holders = self._holders_of(term)
        layout = self._layout(self._variable(term.free))
        steps: list[tuple[int, Sequence[classes.Expr]]]
        steps = [(number, holder.symbols) for number, holder in zip(term.along, holders)]
        if term.free != TEST:
            steps.append((term.free, layout.arguments(0)))
        form = self._form
        mesh_directions = []
        for number, directions in steps:
            variable = self._variable(number)
            if number == TEST:
                form = _tested_by(form, directions)
            elif isinstance(variable, NodeField):
                mesh_directions.append(directions)
            elif isinstance(variable, ConstantVariable):
                form = _in_constant(form, variable.symbol, directions, equation.meshes)
            else:
                form = gateaux(form, variable.symbols, directions)
            if form.empty():
                return None
        form = _with_finite_logarithms(form)
        if self._differences is not None:
            form = self._differences.substituted(form)
        # UFL takes derivatives in the coordinates only as the outermost ones.
        if mesh_directions:
            return _CompiledTerm(shape_derivative(form, mesh_directions, equation, layout), holders)
        return _CompiledTerm(equation.sites.compile(form, layout), holders)

    def _layout(self, free: Variable | BlockVariable) -> Layout:
        """The spaces of a term's test functions.

        For a Constant, these are functions that sum to one on each mesh, so that the vector's
        entries sum to the gradient. They are continuous, since a point load needs that.
        """
        if isinstance(free, ConstantVariable):
            element = "Lagrange", 1, free.symbol.ufl_shape
            return Layout([fem.functionspace(msh, element) for msh in self._equation.meshes])
        if isinstance(free, NodeField):
            return Layout([function.function_space for function in free.symbols])
        return free.layout


def _tested_by(form: ufl.Form, directions: Sequence[classes.Expr]) -> ufl.Form:
    """A residual with these in place of its test functions, or a multiple of a functional."""
    if form.arguments():
        return ufl.replace(form, {test: directions[test.part() or 0] for test in form.arguments()})
    return ufl.Form([i.reconstruct(directions[0] * i.integrand()) for i in form.integrals()])


def _in_constant(
    form: ufl.Form,
    constant: fem.Constant,
    directions: Sequence[classes.Expr],
    meshes: Sequence[mesh.Mesh],
) -> ufl.Form:
    """The derivative along one direction, or along one for each mesh."""
    on_mesh = {msh.ufl_domain(): direction for msh, direction in zip(meshes, cycle(directions))}
    marked = ufl.variable(constant)
    integrals = []
    for integral in ufl.replace(form, {constant: marked}).integrals():
        direction = on_mesh[integral.ufl_domain()]
        weight = direction("+") if integral.integral_type() == "interior_facet" else direction
        slope = ufl.inner(ufl.diff(integral.integrand(), marked), weight)
        integrals.append(integral.reconstruct(integrand=slope))
    return expand_derivatives(ufl.Form(integrals))


def _with_finite_logarithms(form: ufl.Form) -> ufl.Form:
    """Give the derivative of ``f**n`` in ``n`` its limit of 0 at ``f = 0``, and not ``0 ln 0``."""
    bases = {power.ufl_operands[0] for power in extract_type(form, classes.Power)}
    guarded = {
        logarithm: ufl.conditional(ufl.eq(logarithm.ufl_operands[0], 0), 0, logarithm)
        for logarithm in extract_type(form, classes.Ln)
        if logarithm.ufl_operands[0] in bases
    }
    return ufl.replace(form, guarded) if guarded else form
