"""Describe Basix's Lagrange elements, and refuse all others."""

from __future__ import annotations

from functools import cache
from typing import Any

import basix
import numpy as np

from dolfinx_nn._reference.cells import CELLS, check_degree
from dolfinx_nn._space import Element, Ints
from dolfinx_nn._symbolic.tabulate import modes

_FAMILIES = {
    "N1E": "Nédélec",
    "N2E": "Nédélec",
    "RT": "Raviart-Thomas",
    "BDM": "Brezzi-Douglas-Marini",
    "CR": "Crouzeix-Raviart",
    "iso": "macro (iso)",
    "custom": "enriched or custom",
}


def scalar_element(ufl_element: Any) -> basix.finite_element.FiniteElement:
    """The element of one component, in double precision and with Basix's default DOF order.

    Raises:
        ValueError: If it is not a Lagrange element, or its degree is beyond the limit.
    """
    if ufl_element.is_quadrature:
        raise ValueError(
            "A quadrature element has values at its points only. Project the function, or "
            "interpolate the expression that it came from, into a Discontinuous Lagrange space."
        )
    if ufl_element.family_name == "real":
        raise ValueError(_refusal("Real", ufl_element, 0))
    e = ufl_element.basix_element
    if e.family != basix.ElementFamily.P or e.polyset_type != basix.PolysetType.standard:
        name = _FAMILIES.get(e.family.name, e.family.name)
        message = _refusal(name, ufl_element, e.embedded_superdegree)
        if e.polyset_type != basix.PolysetType.standard:
            message += (
                " That is exact only on a mesh that is split as the element splits its cells."
            )
        raise ValueError(message)
    if e.cell_type.name not in CELLS:
        raise ValueError(f"Cells of type {e.cell_type.name} are not supported.")
    check_degree(e.cell_type.name, e.degree)
    if e.dtype == np.float64 and not len(e.dof_ordering):
        return e
    return _create(e.cell_type, e.degree, e.lagrange_variant, e.discontinuous)


def in_default_order(ufl_element: Any, dofs: Ints) -> Ints:
    """Rearrange the last axis of a dofmap as :func:`scalar_element` numbers the DOFs."""
    ordering = ufl_element.basix_element.dof_ordering
    return dofs[..., ordering] if len(ordering) else dofs


_described: dict[tuple[Any, ...], Element] = {}


def describe(ufl_element: Any) -> Element:
    """The record of :func:`scalar_element`."""
    e = scalar_element(ufl_element)
    key = e.cell_type, e.degree, e.lagrange_variant, e.discontinuous
    if key not in _described:
        _described[key] = Element(e.degree, _fit(e), continuous=not e.discontinuous)
    return _described[key]


def _fit(e: Any) -> np.ndarray:
    """Expand the basis in the modes, by a projection that is well conditioned at any degree."""
    X, weights = basix.make_quadrature(
        e.cell_type, 2 * e.degree + 2, basix.QuadratureType.gauss_jacobi
    )
    X = np.asarray(X)
    A = modes(e.cell_type.name, e.degree, X)
    weighted = A.T * np.asarray(weights)
    weighted /= np.einsum("mp,pm->m", weighted, A)[:, None]
    matrix = np.linalg.solve(weighted @ A, weighted @ e.tabulate(0, X)[0, :, :, 0])
    # Where the modes are the basis itself, evaluation skips the product.
    rounded = np.round(matrix)
    return rounded + 0.0 if np.abs(matrix - rounded).max() < 1e-13 else matrix


@cache
def _create(
    cell: Any, degree: int, variant: Any, broken: bool
) -> basix.finite_element.FiniteElement:
    return basix.create_element(basix.ElementFamily.P, cell, degree, variant, discontinuous=broken)


def _refusal(name: str, ufl_element: Any, degree: int) -> str:
    continuous = ufl_element.sobolev_space.name in ("H1", "H2")
    family = "Lagrange" if continuous else "Discontinuous Lagrange"
    shape = ", u.ufl_shape" if ufl_element.reference_value_shape else ""
    return (
        f"Only Lagrange elements can be converted, and this is a {name} element. "
        f'Interpolate into functionspace(msh, ("{family}", {degree}{shape})) first.'
    )
