"""The programs that evaluate fields, their derivatives, and the inverse of a cell's map."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import combinations_with_replacement
from typing import NamedTuple

from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._reference.polynomials import expand
from dolfinx_nn._symbolic.cell_map import Map
from dolfinx_nn._symbolic.interpreter import Program
from dolfinx_nn._symbolic.tape import Symbol, Tape


class MeshKind(NamedTuple):
    """What the programs need to know of a mesh.

    Attributes:
        cell: The cell type.
        gdim: Number of coordinates of a point.
        degree: Degree of the coordinate element.
        affine: Whether all cells are affine.
    """

    cell: str
    gdim: int
    degree: int
    affine: bool


@cache
def partials(gdim: int, order: int) -> list[tuple[int, ...]]:
    """The distinct partial derivatives of one order, each as its sorted axes."""
    return list(combinations_with_replacement(range(gdim), order))


@cache
def field_program(shape: MeshKind, degree: int, order: int, transposed: bool = False) -> Program:
    """From one cell's modal coefficients to the :func:`partials` of the field at one point.

    The inputs are the reference point and, for derivatives, the cell's row of the table of frames
    or, if the mesh is not affine, of maps. Any inputs after those are zero. The transposed program
    goes from a weight for each partial derivative to one for each mode.
    """
    cell, tape = CELLS[shape.cell], Tape()
    X = tape.inputs(cell.tdim)
    modal = tape.inputs(cell.nmodes(degree))
    value = expand(cell.factors, X, degree, iter(modal)).stored()
    derivatives: dict[tuple[int, ...], Symbol] = {(): value}
    inputs = X
    if order > 0:
        geometry, differentiate = _chain_rule(shape, X)
        inputs = X + geometry
        for k in range(1, order + 1):
            for axes in partials(shape.gdim, k):
                derivatives[axes] = differentiate(derivatives[axes[:-1]], axes[-1])
    outputs = [derivatives[axes] for axes in partials(shape.gdim, order)]
    if not transposed:
        return tape.program(inputs, modal, outputs)
    weights = tape.inputs(len(outputs))
    return tape.program(inputs, weights, tape.transpose(outputs, modal, weights))


def _chain_rule(
    shape: MeshKind, X: list[Symbol]
) -> tuple[list[Symbol], Callable[[Symbol, int], Symbol]]:
    """The inputs that describe a cell, and differentiation along a physical axis."""
    tape, gdim, tdim = X[0].tape, shape.gdim, len(X)
    variables = X
    if shape.affine:
        inputs = tape.inputs(tdim * gdim)
        rates = [inputs[a * gdim : (a + 1) * gdim] for a in range(tdim)]
    else:
        # Off a curved surface, the field continues as its value at the closest point. Higher
        # derivatives then involve the offset from the surface, although that is zero.
        cell_map = Map(CELLS[shape.cell], shape.degree, gdim, X)
        offset = tape.inputs(gdim if tdim < gdim else 0)
        K = cell_map.inverse_jacobian(offset)
        normal = [
            [float(i == j) - tape.dot(cell_map.jacobian[i], [k[j] for k in K]) for j in range(gdim)]
            for i in range(len(offset))
        ]
        inputs, variables = cell_map.inputs + offset, X + offset
        rates = [[rate * inputs[0] for rate in row] for row in K + normal]

    def differentiate(f: Symbol, axis: int) -> Symbol:
        return tape.dot([f.derivative(v) for v in variables], [row[axis] for row in rates]).stored()

    return inputs, differentiate


@cache
def newton_program(shape: MeshKind, projected: bool = False) -> Program:
    """One Newton step towards the reference point whose image is closest to a target.

    The inputs are the reference point, the target (moved and scaled like the map), the cell's row
    of the table of maps and, if ``projected``, the projector onto a face. The outputs are the
    step, the offset of the target, and the Jacobian and its inverse, row by row.
    """
    cell, tape = CELLS[shape.cell], Tape()
    X, target = tape.inputs(cell.tdim), tape.inputs(shape.gdim)
    cell_map = Map(cell, shape.degree, shape.gdim, X)
    projector = [tape.inputs(cell.tdim) for _ in X] if projected else None
    offset = [(y - x).stored() for y, x in zip(target, cell_map.position, strict=True)]
    K = cell_map.inverse_jacobian(offset, projector)
    return tape.program(
        X + target + cell_map.inputs + [p for row in projector or () for p in row],
        [],
        [tape.dot(row, offset) for row in K]
        + offset
        + [entry for row in cell_map.jacobian + K for entry in row],
    )


@cache
def identity_program(size: int) -> Program:
    """Hand the linear inputs on as they are."""
    tape = Tape()
    values = tape.inputs(size)
    return tape.program([], values, values)
