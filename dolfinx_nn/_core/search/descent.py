"""From a start in a non-affine cell, descend to a point that is closest among those nearby.

This is Newton's method for the squared distance, with the cell's facets as constraints: each step
goes to the closest point of an affine model of the cell. Lengths are in the units of the scaled
map.
"""

from __future__ import annotations

import math

import numpy as np

from dolfinx_nn._core.jit import vectors as v
from dolfinx_nn._core.jit.compile import device, inline
from dolfinx_nn._core.jit.unrolled import execute_scalar
from dolfinx_nn._core.jit.vectors import EPS, Matrix, Vector
from dolfinx_nn._core.search.cells import CellTables, MapTables
from dolfinx_nn._core.search.closest import GRAZING, Closest, closest_affine
from dolfinx_nn._core.search.frames import Frames, origin
from dolfinx_nn._core.search.newton import (
    ITERATIONS,
    LONGEST,
    next_iterate,
    tangents,
    target_offset,
)
from dolfinx_nn._core.search.ownership import below_apex, worst_facet
from dolfinx_nn._core.space import Floats

DESCENT_STEPS = 60
"""Most descents take under 6 steps. Those that start at a singular point converge linearly."""
FULL_STRIDE, SHORT_STRIDE = 1.0, 0.15
"""The longest step, in reference coordinates: of a first descent, and of one that should stay in
the valley where it starts."""
PATIENCE = 8.0
"""After this many steps, the stride has halved. A shrinking stride ends cycles in thin cells."""
RETREAT = 0.25
"""What is kept of a step that leads farther away."""
BLUR = 1e-13
"""The rounding of a map of high degree. Smaller changes of a distance say nothing."""
NEARLY_ON = 1e-3
"""This close to a face, its curvature hardly slows the convergence of a first descent."""
_DIFFERENCE = 2.0**-20
"""The step of the difference quotients for the curvature. They only steer, so 6 digits suffice."""
_STALE_AFTER, _STALE_BEYOND = 4, 1e-3
"""The curvature is measured again after this many steps, or after a step this long."""
_DOUBLINGS = 60
"""By then, the flat part of a Hessian outweighs any curvature that float64 can resolve."""
Curvature = tuple[Vector, Vector]


@inline
def load_target(cells: CellTables, maps: MapTables, values: Floats, cell: int, x: Vector) -> None:
    """Fill in the inputs of the Newton program, all but the reference point."""
    gdim = cells.frames.gdim
    tdim = cells.frames.tdim
    row = maps.rows[cell]
    values[0] = 1.0
    v.store(values, 1 + tdim, gdim, v.scaled(v.subtract(x, origin(cells.frames, cell)), row[0]))
    for i in range(len(row)):
        values[1 + tdim + gdim + i] = row[i]


@inline
def linearise(maps: MapTables, values: Floats, X: Vector, tdim: int) -> None:
    """Run the Newton program at one reference point."""
    v.store(values, 1, tdim, X)
    execute_scalar(maps.program, maps.code, values)


@inline
def invert_point(frames: Frames, maps: MapTables, values: Floats, X: Vector) -> None:
    """Plain Newton steps from ``X``, after :func:`load_target`. ``values`` keeps the last run."""
    for _ in range(ITERATIONS + 1):
        linearise(maps, values, X, frames.tdim)
        goal, converged = next_iterate(frames, maps.program, values)
        if converged or not v.norm(v.subtract(goal, X)) ** 2 < LONGEST:
            break
        X = below_apex(frames, goal)


@inline
def _curvature(
    cells: CellTables, maps: MapTables, values: Floats, here: Closest, edges: Matrix
) -> Curvature:
    """What a face's curvature adds to the Hessian of half the squared distance, by rows."""
    frames = cells.frames
    spans = v.load_matrix(cells.faces.spans[here.face], 3, 3, 3)
    rows = v.ZERO, v.ZERO
    for k in range(cells.faces.dimensions[here.face]):
        linearise(maps, values, v.add(here.X, v.scaled(spans[k], _DIFFERENCE)), frames.tdim)
        moved = tangents(frames, maps.program, values)
        changes = (
            v.subtract(moved[0], edges[0]),
            v.subtract(moved[1], edges[1]),
            v.subtract(moved[2], edges[2]),
        )
        row = v.scaled(v.apply(spans, v.apply(changes, here.offset)), -1.0 / _DIFFERENCE)
        rows = (row, v.ZERO) if k == 0 else (rows[0], row)
    return rows


@inline
def _curved_model(
    cells: CellTables, here: Closest, edges: Matrix, curvature: Curvature, last_face: int
) -> tuple[Matrix, Vector]:
    """Edges and an offset whose squared distance has a curved face's own slope and Hessian.

    Far from the face, projecting onto its tangent would overshoot. The edges are the Hessian's
    Cholesky factor. If it is not positive definite, more of its flat part is added until it is.
    """
    dim = cells.faces.dimensions[here.face]
    spans = v.load_matrix(cells.faces.spans[here.face], 3, 3, 3)
    along_spans = v.dual(spans, dim)
    a = v.combine(spans[0], edges)
    b = v.combine(spans[1], edges)
    flat = a, b
    if dim == 2 and cells.faces.dimensions[last_face] == 1:
        # The last step ended on an edge. Adding only across that keeps the fast rate along it.
        shares = v.apply(along_spans, v.load(cells.faces.spans[last_face], 3, 3))
        edge = v.combine(shares, (a, b, v.ZERO))
        along_edge = v.dot(shares, v.combine(shares, (curvature[0], curvature[1], v.ZERO)))
        if v.dot(edge, edge) + along_edge > 0.0:
            flat = v.cross(a, v.unit(edge)), v.cross(b, v.unit(edge))
    weight = 0.0
    for _ in range(_DOUBLINGS):
        aa = v.dot(a, a) + curvature[0][0] + weight * v.dot(flat[0], flat[0])
        ab = v.dot(a, b) + curvature[0][1] + weight * v.dot(flat[0], flat[1])
        bb = v.dot(b, b) + curvature[1][1] + weight * v.dot(flat[1], flat[1])
        pivot = bb - ab * ab / aa if dim == 2 else 1.0
        if aa > 0.0 and pivot > 0.0:
            p = math.sqrt(aa), 0.0, 0.0
            q = ab / p[0], math.sqrt(pivot), 0.0
            first = v.dot(a, here.offset) / p[0]
            second = (v.dot(b, here.offset) - q[0] * first) / q[1]
            factor = p, q if dim == 2 else v.ZERO, v.ZERO
            x, y, z = v.transposed(along_spans)
            model = v.combine(x, factor), v.combine(y, factor), v.combine(z, factor)
            return model, (first, second, 0.0)
        weight = 2.0 * weight + 1.0
    return edges, here.offset


@device
def descend(
    cells: CellTables, maps: MapTables, values: Floats, X: Vector, face: int, stride: float
) -> tuple[Closest, bool]:
    """Descend on a face, after :func:`load_target`, and tell whether the steps have converged.

    The iterates stay in the cell, where the map is one to one.
    """
    frames = cells.frames
    curved = 0 < cells.faces.dimensions[face] < frames.gdim
    flat_within = NEARLY_ON if stride == FULL_STRIDE else 10.0 * BLUR
    found = face
    offset = v.ZERO
    curvature = v.ZERO, v.ZERO
    last_X = X
    last_size = np.inf
    farthest = np.inf
    for step in range(DESCENT_STEPS + 1):
        linearise(maps, values, X, frames.tdim)
        offset = target_offset(frames, maps.program, values)
        edges = tangents(frames, maps.program, values)
        distance = v.norm(offset)
        if distance > farthest and step < DESCENT_STEPS:
            X = v.add(last_X, v.scaled(v.subtract(X, last_X), RETREAT))
            continue
        model = edges
        start = Closest(X, face, offset)
        if curved and distance > flat_within:
            if step % _STALE_AFTER == 0 or v.largest(v.subtract(X, last_X)) > _STALE_BEYOND:
                curvature = _curvature(cells, maps, values, start, edges)
            model, rest = _curved_model(cells, start, edges, curvature, found)
            start = Closest(X, face, rest)
        goal, found, _ = closest_affine(frames, cells.faces, model, start)
        change = v.subtract(goal, X)
        size = v.norm(v.combine(change, edges))
        if not size > 2.0 * EPS or last_size <= size < BLUR * (10.0 + distance):
            return Closest(X, found, offset), found >= 0
        if step < DESCENT_STEPS:
            # Inside a solid cell that is thin, a good step may lead farther away.
            if curved and worst_facet(frames, X)[0] > -GRAZING:
                farthest = distance + BLUR * (1.0 + distance)
            longest = stride * PATIENCE / (PATIENCE + step)
            last_X = X
            last_size = size
            share = min(longest / v.largest(change), 1.0)
            X = below_apex(frames, v.add(X, v.scaled(change, share)))
    return Closest(X, found, offset), False
