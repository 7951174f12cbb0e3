"""The point of one cell that is closest to a given point."""

from __future__ import annotations

from typing import Any

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import device, inline, signed
from dolfinx_nn._jit.vectors import EPS, Matrix, Vector
from dolfinx_nn._search.newton import enter, iterate, jacobian, linearise, negligible, output
from dolfinx_nn._search.ownership import below_apex, margin, worst_facet
from dolfinx_nn._search.tables import Index, Reference
from dolfinx_nn._search.walk import in_frame
from dolfinx_nn._symbolic.interpreter import Program


@device
def closest_affine(
    reference: Reference, edges: Matrix, X: Vector, offset: Vector
) -> tuple[Vector, int, Vector]:
    """Project onto an affine cell, by trying its faces.

    Args:
        reference: The reference cell.
        edges: The images of the reference axes.
        X: Any reference point.
        offset: The given point, minus the image of ``X``.

    Returns:
        The closest point in reference coordinates, the face inside which it lies, and the given
        point's offset from it.
    """
    best, best_face, best_offset = X, -1, offset
    violated = -1
    for face in range(len(reference.faces)):
        row = reference.faces[face]
        # The closest point lies in one of the facets that separate the given point from the cell.
        if face > 0 and (signed(row[0]) & violated) == 0:
            continue
        here = v.load(row, 2, 3)
        rest = v.subtract(offset, v.combine(v.subtract(here, X), edges))
        if row[1] > 0:
            spans = v.load_matrix(row, 5, 3, 3)
            images = (
                v.combine(spans[0], edges),
                v.combine(spans[1], edges),
                v.combine(spans[2], edges),
            )
            K = v.dual(images, signed(row[1]))
            # In a thin cell, the first pass errs along the long edges by far more than rounding.
            for _ in range(2):
                along = v.apply(K, rest)
                here = v.add(here, v.combine(along, spans))
                rest = v.subtract(rest, v.combine(along, images))
        feasible = worst_facet(reference.planes, here)[0] >= -4.0 * EPS
        if face == 0:
            if feasible:
                return here, 0, rest
            violated = 0
            for facet in range(len(reference.planes)):
                violated |= (not margin(reference.planes, facet, here) >= 0.0) << facet
        elif feasible:
            # The difference of two squared distances, without their cancellation.
            gain = v.dot(v.combine(v.subtract(here, best), edges), v.add(rest, best_offset))
            if best_face < 0 or gain > 0.0:
                best, best_face, best_offset = here, face, rest
    return best, max(best_face, 0), best_offset


@inline
def _near_node(index: Index, cell: int, x: Vector) -> Vector:
    """A reference point close to the cell's nearest node. The map may be singular right there."""
    centre, X, nearest = v.ZERO, v.ZERO, np.inf
    for node in range(len(index.points)):
        point = v.load(index.points[node], 0, index.points.shape[1])
        centre = v.add(centre, v.scaled(point, 1.0 / len(index.points)))
        position = v.load(index.x[index.nodes[cell, node]], 0, index.x.shape[1])
        distance = v.norm(v.subtract(x, position))
        if distance < nearest:
            X, nearest = point, distance
    return v.add(v.scaled(X, 0.9), v.scaled(centre, 0.1))


@inline
def closest_bent(
    index: Index, reference: Reference, program: Program, values: Any, cell: int, x: Vector
) -> tuple[Vector, int, Vector]:
    """Like :func:`closest_affine`, for a bent cell, by projecting onto its tangent cells in turn.

    After the start, the iterates stay in the cell, where the map is one to one. ``values`` is left
    as the Newton program leaves it at the result.
    """
    gdim, tdim = index.x.shape[1], len(reference.axes)
    values[0] = 1.0
    enter(index, values, cell, x, gdim, tdim)
    # Distances mislead in a thin cell. Newton's method does not, for a point in or at the cell.
    X = below_apex(in_frame(index.frames[cell], x, gdim)[0], reference.apex)
    X = iterate(program, values, X, tdim, reference.apex)
    change = output(program, values, 0, tdim)
    if not (v.largest(change) < 1e-6 and worst_facet(reference.planes, X)[0] > -0.01):
        X = _near_node(index, cell, x)
        linearise(program, values, X, tdim)
    face, previous = 0, np.inf
    for iteration in range(200):
        offset = output(program, values, tdim, gdim)
        edges = v.transposed(jacobian(program, values, gdim, tdim))
        goal, face, _ = closest_affine(reference, edges, X, offset)
        change = v.subtract(goal, X)
        size = v.largest(change)
        if not size > 4.0 * EPS or previous <= size < negligible(X[2], reference.apex) ** 0.5:
            break
        previous, start = size, X
        before = v.dot(offset, v.combine(change, edges))
        X = below_apex(goal, reference.apex)
        linearise(program, values, X, tdim)
        tangent = v.apply(jacobian(program, values, gdim, tdim), change)
        after = v.dot(output(program, values, tdim, gdim), tangent)
        # Far from a curved face the step overshoots. Go back to where the slope would vanish,
        # unless the step came from outside the cell.
        if iteration > 0 and size > 1e-6 and before > 0.0 and after < -0.1 * before:
            X = v.add(start, v.scaled(change, before / (before - after)))
            linearise(program, values, X, tdim)
    return X, face, v.scaled(output(program, values, tdim, gdim), 1.0 / index.maps[cell, 0])
