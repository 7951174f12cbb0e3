"""Empirical interpolation: a form as a short sum ``sum(theta[q](mu) * terms[q])``.

A form is linear in its integrand. So factors that reproduce the integrand at all points reproduce
the assembled form too. Let the rows of ``V`` be the integrand at the candidate points, for a few
parameters that a pivoted QR factorisation chooses, and let ``V.T = Q @ R``. A second one chooses as
many points ``P``. Then ``theta(mu) = solve(Q[P], integrand(mu)[P])``, and the terms are
``solve(R.T, forms)``, where the forms are assembled at the chosen parameters.

Sources: Barrault, Maday, Nguyen and Patera, "An 'empirical interpolation' method" (2004); for the
points, Drmač and Gugercin, "A new selection operator for the discrete empirical interpolation
method" (2016).
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr
from scipy.linalg.blas import dtrsm

from dolfinx_nn._core.expressions.graph import Input
from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._fenics.reduce.ranges import ParameterRanges
from dolfinx_nn._fenics.reduce.sampling.candidates import CandidatePoints
from dolfinx_nn._fenics.reduce.sampling.graphs import is_affine
from dolfinx_nn._fenics.reduce.sampling.integrands import FormVariables
from dolfinx_nn._fenics.reduce.sampling.sampled import at_points, evaluate, gather_integrand
from dolfinx_nn._fenics.reduce.zoom import zoom_in
from dolfinx_nn._mpi.collectives import allgather_rows, on_root
from dolfinx_nn._reduced.sampled import PARAMETER, ParameterFunctions, SampledIntegrand

EXACT = 1e-13
"""The tolerance at which only rounding errors are left."""

MAX_TERMS = 500
"""Each term of an operator is a sparse matrix that stays in memory."""

# The size of the first training set. An affine integrand hides nothing between the draws.
AFFINE_DRAWS = 16
OTHER_DRAWS = 256
DRAWS_PER_PARAMETER = 4

LEAST_DRAWS_PER_TERM = 3
"""With fewer, new parameters would not be reproduced as well as the drawn ones."""

# If so few further terms make the sum exact, they are taken.
SPARE_FACTOR = 1.2
SPARE_TERMS = 4


class EmpiricalInterpolant(NamedTuple):
    """A form as a short sum.

    Attributes:
        parameters: ``(nterms, nparameters)``: where the form is to be assembled.
        triangle: The assembled forms are this lower triangular matrix times the terms.
        factors: The functions ``theta``.
        improvable: Whether a smaller tolerance would give a better sum.
    """

    parameters: Floats
    triangle: Floats
    factors: ParameterFunctions
    improvable: bool = False

    def terms(self, assembled: Floats) -> Floats:
        """The terms, from any linear image of the assembled forms along the first axis."""
        if not assembled.size:
            return assembled
        flat = assembled.reshape(len(assembled), -1)
        # BLAS stores by columns, so it gets the transposed system, which needs no reordering.
        solved = dtrsm(1.0, self.triangle, flat.T, side=1, lower=True, trans_a=True)
        return solved.T.reshape(assembled.shape)


def empirical_interpolation(
    candidates: Sequence[CandidatePoints],
    variables: FormVariables,
    ranges: ParameterRanges,
    tol: float,
) -> EmpiricalInterpolant:
    """Choose parameters and points that reproduce the integrands to ``tol``. Collective."""
    comm = variables.mesh.comm
    integrands = [gather_integrand(comm, points.integrand) for points in candidates]
    groups = [allgather_rows(comm, points.groups) for points in candidates]
    return on_root(comm, partial(_interpolate, integrands, groups, variables, ranges, tol))


def concatenate_factors(functions: Sequence[ParameterFunctions]) -> ParameterFunctions:
    """Several lists of factors as one."""
    offset = np.concatenate([own.arrays["offset"] for own in functions])
    slope = np.hstack([own.arrays["slope"] for own in functions])
    integrands = []
    before = 0
    for own in functions:
        count = len(own.arrays["offset"])
        padding = (0, 0), (before, len(offset) - before - count)
        integrands += [
            i.replaced(matrix=np.pad(i.arrays["matrix"], padding)) for i in own.integrands
        ]
        before += count
    return ParameterFunctions(offset, slope, integrands)


def constant_factors(values: Sequence[float], nparameters: int) -> ParameterFunctions:
    """Factors that do not depend on the parameters."""
    return ParameterFunctions(np.array(values, float), np.zeros((nparameters, len(values))))


def _interpolate(
    integrands: list[SampledIntegrand],
    groups: list[Ints],
    variables: FormVariables,
    ranges: ParameterRanges,
    tol: float,
) -> EmpiricalInterpolant:
    no_factors = constant_factors([], ranges.count)
    zero = EmpiricalInterpolant(ranges.limits[:0], np.zeros((0, 0)), no_factors)
    if not integrands:
        return zero

    def unitless(mu: Floats) -> tuple[Floats, Floats]:
        """The ``(m, npoints)`` values, each divided by its group's largest; and those divisors."""
        geometry = variables.geometry_weights(mu)
        blocks = [evaluate(integrand, mu, geometry)[0] for integrand in integrands]
        units = np.concatenate(list(map(_largest_of_group, blocks, groups)))
        return np.hstack(blocks) / units, units

    affine = all(is_affine(integrand.formula.graph) for integrand in integrands)
    if not affine:
        zoom_in(ranges, lambda mu: unitless(mu)[0])
    count = DRAWS_PER_PARAMETER * ranges.count + (AFFINE_DRAWS if affine else OTHER_DRAWS)
    read = {scalar for integrand in integrands for scalar in integrand.formula.inputs}
    if not affine and Input(PARAMETER, ranges.count - 1) in read:
        count = max(count, ranges.least_draws)
    while True:
        mu = ranges.draw(count)
        values, units = unitless(mu)
        finite = np.isfinite(values).all(axis=1)
        if not finite.all():
            raise ValueError(f"The form is not finite for mu = {mu[finite.argmin()].tolist()}.")
        chosen, improvable = _choose_parameters(values, EXACT if affine else tol)
        if LEAST_DRAWS_PER_TERM * len(chosen) <= count:
            break
        count = (LEAST_DRAWS_PER_TERM + 1) * len(chosen)
    if not len(chosen):
        return zero

    Q, R = qr(values[chosen].T, mode="economic")
    _, pivots = qr(Q.T, mode="r", pivoting=True)
    points = np.sort(pivots[: len(chosen)])
    matrix = np.linalg.inv(Q[points]).T / units[points, None]
    factors = _as_factors(at_points(integrands, points, matrix), len(chosen), ranges)
    return EmpiricalInterpolant(mu[chosen], R.T, factors, improvable)


def _choose_parameters(values: Floats, tol: float) -> tuple[Ints, bool]:
    """The rows that span all others to a relative ``tol``, and whether more would do better."""
    norms = np.linalg.norm(values, axis=1, keepdims=True)
    R, pivots = qr((values / np.where(norms > 0, norms, 1.0)).T, mode="r", pivoting=True)
    remainders = np.abs(R.diagonal())
    exact_rank = int((remainders > EXACT).sum())
    rank = int((remainders > tol).sum())
    if exact_rank <= SPARE_FACTOR * rank + SPARE_TERMS:
        rank = exact_rank
    return pivots[: min(rank, MAX_TERMS)], rank < min(exact_rank, MAX_TERMS)


def _largest_of_group(values: Floats, groups: Ints) -> Floats:
    """For each point, the largest finite value in its group, or 1 if there is none but 0."""
    largest = np.zeros(groups.max(initial=0) + 1)
    np.maximum.at(largest, groups, np.abs(values).max(axis=0, where=np.isfinite(values), initial=0))
    return np.where(largest > 0, largest, 1.0)[groups]


def _as_factors(
    integrands: list[SampledIntegrand], nterms: int, ranges: ParameterRanges
) -> ParameterFunctions:
    """Integrands that are affine in the parameters become a table, which is faster."""
    sizes = np.abs(ranges.limits).max(axis=0)
    steps = np.where(sizes > 0, sizes, 1.0)
    probes = np.vstack([np.zeros_like(steps), np.diag(steps)])
    table = np.zeros((len(probes), nterms))
    others = []
    for integrand in integrands:
        if is_affine(integrand.formula.graph):
            at_rest = np.zeros((len(probes), len(integrand.arrays["geometry"]) - 1))
            table += evaluate(integrand, probes, at_rest)[0] @ integrand.arrays["matrix"]
        else:
            others.append(integrand)
    return ParameterFunctions(table[0], (table[1:] - table[0]) / steps[:, None], others)
