"""Split a residual into its parts that are constant, linear and nonlinear in the states."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import ufl
from dolfinx import fem
from ufl import classes
from ufl.algorithms.apply_algebra_lowering import apply_algebra_lowering
from ufl.algorithms.apply_derivatives import apply_derivatives
from ufl.core.expr import Expr
from ufl.corealg.traversal import unique_post_traversal

_LINEAR_IN_FIRST_OPERAND = (
    classes.Indexed,
    classes.ComponentTensor,
    classes.IndexSum,
    classes.Grad,
    classes.Restricted,
    classes.Conj,
    classes.Real,
    classes.Division,
)


class SplitResidual(NamedTuple):
    """``load(v) + sum(operators[j](u[j], v)) + nonlinear(u; v)``. A part that is zero is None."""

    load: ufl.Form | None
    operators: list[ufl.Form | None]
    nonlinear: ufl.Form | None


class _ByDegree(NamedTuple):
    """Three expressions whose sum is a given one."""

    constant: Expr
    linear: Expr
    nonlinear: Expr


def split(F: ufl.Form, states: Sequence[fem.Function], as_a_whole: bool = False) -> SplitResidual:
    """The parts, with the quadrature rules of the integrals that they come from.

    With ``as_a_whole``, all of each integrand that reads a state counts as nonlinear.
    """
    integrals: list[list[ufl.Integral]] = [[], [], []]
    for integral in apply_derivatives(apply_algebra_lowering(F)).integrals():
        integrand = integral.integrand()
        dependent: dict[Expr, _ByDegree] = {}
        for e in unique_post_traversal(integrand):
            if _is_among(e, states) or any(operand in dependent for operand in e.ufl_operands):
                dependent[e] = _split_operation(e, dependent)
        if as_a_whole and integrand in dependent:
            zero = _zero_like(integrand)
            dependent[integrand] = _ByDegree(zero, zero, integrand)
        for found, part in zip(integrals, _parts_of(integrand, dependent)):
            if not _vanish([part]):
                found.append(integral.reconstruct(part))
    load, linear, nonlinear = (ufl.Form(found) if found else None for found in integrals)
    operators: list[ufl.Form | None] = [None] * len(states)
    for number, state in enumerate(states):
        if linear is not None and state in linear.coefficients():
            zeros = {other: ufl.zero(state.ufl_shape) for other in states}
            trial = {state: ufl.TrialFunction(state.function_space)}
            operators[number] = ufl.replace(linear, zeros | trial)
    return SplitResidual(load, operators, nonlinear)


def is_quadratic(nonlinear: ufl.Form, states: Sequence[fem.Function]) -> bool:
    """Whether the nonlinear part of :func:`split` is a polynomial of degree 2 in the states."""
    degrees: dict[Expr, float] = {}
    for integral in nonlinear.integrals():
        for e in unique_post_traversal(integral.integrand()):
            own = [degrees[operand] for operand in e.ufl_operands]
            degrees[e] = _degree(e, own) if any(own) else float(_is_among(e, states))
    return all(degrees[integral.integrand()] == 2 for integral in nonlinear.integrals())


def _degree(e: Expr, of_operands: list[float]) -> float:
    if isinstance(e, classes.Product):
        return sum(of_operands)
    if _is_square(e):
        return 2 * of_operands[0]
    if isinstance(e, classes.Sum | classes.ListTensor | classes.Conditional):
        return max(of_operands)
    if isinstance(e, (*_LINEAR_IN_FIRST_OPERAND, classes.Variable)) and not any(of_operands[1:]):
        return of_operands[0]
    return math.inf


def _is_square(e: Expr) -> bool:
    exponent = e.ufl_operands[1] if isinstance(e, classes.Power) else None
    return isinstance(exponent, classes.ScalarValue) and exponent.value() == 2


def _is_among(e: Expr, states: Sequence[fem.Function]) -> bool:
    return any(e is state for state in states)


def _split_operation(e: Expr, dependent: dict[Expr, _ByDegree]) -> _ByDegree:
    """The parts of an expression that depends on the unknown, from those of its operands."""
    if isinstance(e, classes.Condition):
        # It has no parts, and only marks its conditional as nonlinear.
        return _ByDegree(e, e, e)
    zero = _zero_like(e)
    operands = e.ufl_operands
    rebuild = e._ufl_expr_reconstruct_

    def linear_in(chosen: slice) -> _ByDegree:
        parts = []
        for same_degree in zip(*(_parts_of(operand, dependent) for operand in operands[chosen])):
            new = list(operands)
            new[chosen] = same_degree
            parts.append(zero if _vanish(same_degree) else rebuild(*new))
        return _ByDegree(*parts)

    if not operands:
        return _ByDegree(zero, e, zero)
    if isinstance(e, classes.Variable):
        return dependent[operands[0]]
    if isinstance(e, classes.Sum | classes.ListTensor):
        return linear_in(slice(None))
    if isinstance(e, classes.Conditional) and operands[0] not in dependent:
        return linear_in(slice(1, None))
    if isinstance(e, _LINEAR_IN_FIRST_OPERAND) and dependent.keys().isdisjoint(operands[1:]):
        return linear_in(slice(1))
    if _is_square(e):
        operands = operands[0], operands[0]
        rebuild = classes.Product
    if isinstance(e, classes.Product) or _is_square(e):
        a, b = (_parts_of(operand, dependent) for operand in operands)
        constant = rebuild(a.constant, b.constant)
        linear = rebuild(a.constant, b.linear) + rebuild(a.linear, b.constant)
        if not _vanish([constant, linear]):
            rest = rebuild(a.nonlinear, operands[1]) + rebuild(a.constant + a.linear, b.nonlinear)
            return _ByDegree(constant, linear, rest + rebuild(a.linear, b.linear))
    return _ByDegree(zero, zero, e)


def _parts_of(e: Expr, dependent: dict[Expr, _ByDegree]) -> _ByDegree:
    return dependent[e] if e in dependent else _ByDegree(e, _zero_like(e), _zero_like(e))


def _vanish(expressions: Iterable[Expr]) -> bool:
    return all(isinstance(e, classes.Zero) for e in expressions)


def _zero_like(e: Expr) -> Expr:
    # UFL defines the free indices in each subclass of Expr, and not in Expr itself.
    return classes.Zero(e.ufl_shape, e.ufl_free_indices, e.ufl_index_dimensions)  # type: ignore[attr-defined]
