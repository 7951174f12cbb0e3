"""The derivative of a form in the positions of the nodes."""

from __future__ import annotations

from collections.abc import Sequence

import basix
import numpy as np
import ufl
from dolfinx import mesh
from ffcx.analysis import analyze_ufl_objects
from ufl import classes
from ufl.algorithms import extract_type
from ufl.algorithms.apply_geometry_lowering import apply_geometry_lowering
from ufl.corealg.map_dag import map_expr_dag
from ufl.corealg.multifunction import MultiFunction

from dolfinx_nn._fenics.assembly import CompiledForm
from dolfinx_nn._fenics.dofs import Layout
from dolfinx_nn._fenics.solve.equation import Equation
from dolfinx_nn._fenics.solve.meshes import is_affine, with_own_constants

_CELL_SIZES = (
    classes.CellDiameter,
    classes.Circumradius,
    classes.MinCellEdgeLength,
    classes.MaxCellEdgeLength,
)
_FROM_VERTICES = (
    *_CELL_SIZES,
    classes.MinFacetEdgeLength,
    classes.MaxFacetEdgeLength,
    classes.CellVertices,
    classes.CellEdgeVectors,
    classes.FacetEdgeVectors,
)


def shape_derivative(
    form: ufl.Form, directions: Sequence[Sequence[classes.Expr]], equation: Equation, layout: Layout
) -> CompiledForm:
    """The derivative along each direction in turn. Collective.

    Args:
        form: A form on the equation's meshes.
        directions: Each has a vector field for each mesh.
        equation: The equation.
        layout: That of the result's test functions.
    """
    meshes = equation.meshes
    form = with_own_constants(_with_differentiable_sizes(form, meshes))
    for fields in directions:
        on_mesh = {msh.ufl_domain(): field for msh, field in zip(meshes, fields)}
        form = ufl.Form([_moved(i, on_mesh[i.ufl_domain()], meshes) for i in form.integrals()])
    try:
        return CompiledForm(form, equation.entity_maps, layout)
    except (IndexError, RuntimeError):
        # Only rank 0 has seen the cause. UFL has no rule for the gradient of the cells' Jacobian.
        try:
            for integral in form.integrals():
                analyze_ufl_objects([ufl.Form([integral])], np.float64)
        except IndexError:
            raise NotImplementedError(
                "On non-affine cells, UFL cannot take the shape derivative of second derivatives, "
                "nor of derivatives of H(div) and H(curl) fields. Use affine simplices."
            ) from None
        raise


def _moved(
    integral: ufl.Integral, direction: classes.Expr, meshes: Sequence[mesh.Mesh]
) -> ufl.Integral:
    """The derivative of an integral along a field on its own mesh.

    A kernel has the nodes of that mesh's cell alone. They stand for those of all meshes that share
    the cell, so all these move. ``ufl.derivative`` would move only one.
    """
    cell = integral.ufl_domain().ufl_cell()
    coordinates = [ufl.SpatialCoordinate(msh) for msh in meshes if msh.ufl_cell() == cell]
    operands = classes.ExprList(*coordinates), classes.ExprList(*[direction] * len(coordinates))
    integrand = integral.integrand()
    if integral.integral_type() == "interior_facet":
        integrand = map_expr_dag(_RestrictedCoordinates(), integrand)
    slope = classes.CoordinateDerivative(integrand, *operands, classes.ExprMapping())
    return integral.reconstruct(slope)


class _RestrictedCoordinates(MultiFunction):
    """Gives coordinates a side. They need none, but their derivative, a test function, does."""

    expr = MultiFunction.reuse_if_untouched

    def restricted(self, e: classes.Expr) -> classes.Expr:
        return e

    coordinate_derivative = restricted

    def spatial_coordinate(self, x: classes.SpatialCoordinate) -> classes.Expr:
        return classes.PositiveRestricted(x)


def _with_differentiable_sizes(form: ufl.Form, meshes: Sequence[mesh.Mesh]) -> ufl.Form:
    """Write cell sizes in terms of the Jacobian, or UFL would take their derivatives for 0."""
    affine: dict[object, basix.CellType]
    affine = {msh.ufl_domain(): msh.basix_cell() for msh in meshes if is_affine(msh)}
    for size in extract_type(form, _CELL_SIZES):
        domain = ufl.domain.extract_unique_domain(size)
        if domain in affine:
            cell = affine[domain]
            ends = basix.geometry(cell)[np.array(basix.topology(cell)[1])]
            edges = ufl.as_matrix((ends[:, 1] - ends[:, 0]).tolist()) * ufl.Jacobian(domain).T
            lowered = apply_geometry_lowering(size, (classes.Jacobian,))
            moving = dict.fromkeys(extract_type(lowered, classes.CellEdgeVectors), edges)
            form = ufl.replace(form, {size: ufl.replace(lowered, moving)})
    for size in extract_type(form, _FROM_VERTICES):
        raise NotImplementedError(
            f"UFL cannot differentiate {type(size).__name__} in the displacement of this mesh. "
            "Use a size that is made of ufl.JacobianDeterminant, or a DG0 Function."
        )
    return form
