"""The closest point of the mesh to a point outside it."""

from __future__ import annotations

import numpy as np

from dolfinx_nn._geometry.approximation import vertex_edges
from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import expanded, inline, jit
from dolfinx_nn._jit.vectors import EPS, Vector
from dolfinx_nn._search.bent import closest_bent, linearise, load_target
from dolfinx_nn._search.boundary import Boundary
from dolfinx_nn._search.cells import Cells, Maps
from dolfinx_nn._search.closest import Closest, closest_affine
from dolfinx_nn._search.exhaustive import preference
from dolfinx_nn._search.frames import bend_of, origin
from dolfinx_nn._search.newton import target_offset
from dolfinx_nn._search.ownership import below_apex
from dolfinx_nn._search.tables import OUTSIDE, Query
from dolfinx_nn._search.tree import Stack, begin, next_leaf
from dolfinx_nn._space import Floats

Limits = tuple[float, Vector, Vector]
"""How far to look, and the corners of a box around the whole mesh, on all ranks."""
_NOISE = 16.0 * EPS


@inline
def _closest_on(
    cells: Cells,
    maps: Maps | None,
    values: Floats,
    piece: tuple[int, int],
    x: Vector,
    anchor: Vector,
    reach: float,
) -> tuple[Closest, Vector, float]:
    """The closest point of a cell's face, the anchor's offset from it, and the cell's size."""
    frames, (cell, face) = cells.frames, piece
    if maps is not None and bend_of(frames, cell) > 0.0:
        closest, size = closest_bent(cells, maps, values, cell, face, x), 1.0 / maps.rows[cell, 0]
        load_target(cells, maps, values, cell, anchor)
        linearise(maps.program, values, closest.X, frames.tdim)
        return closest, v.scaled(target_offset(frames, maps.program, values), size), size
    edges = vertex_edges(cells.shapes.x, cells.shapes.nodes[cell], cells.faces.axes)
    start = Closest(v.ZERO, face, v.subtract(x, origin(frames, cell)))
    size = v.largest(v.combine(v.ONES, v.absolute(edges)))
    closest = closest_affine(frames, cells.faces, edges, start, reach + _NOISE * (reach + size))
    return (
        closest,
        v.subtract(v.subtract(anchor, origin(frames, cell)), v.combine(closest.X, edges)),
        size,
    )


@expanded
def move_to_closest(
    cells: Cells,
    boundary: Boundary,
    limits: Limits,
    query: Query,
    p: int,
    values: Floats,
    stack: Stack,
) -> None:
    """Give one point the closest point of the mesh, if that is within reach.

    Far away, the distances to different places round to the same number. So candidates are ranked
    by their excess: how much farther they are, in squares, than the closest point of the box.
    """
    x, dimensions = v.load(query.points[p], 0, cells.frames.gdim), cells.faces.dimensions
    reach, anchor = limits[0], v.lower(v.upper(x, limits[1]), limits[2])
    beyond = v.scaled(v.subtract(x, anchor), 2.0)
    best, owner, least, noise = Closest(v.ZERO, -1, v.ZERO), -1, np.inf, 0.0
    top = begin(boundary.tree, stack, x, _NOISE)
    while top > 0:
        start, stop, top = next_leaf(boundary.tree, stack, top, x, reach, _NOISE)
        for piece in boundary.tree.order[start:stop]:
            cell, face = boundary.cells[piece], boundary.faces[piece]
            here, apart, size = _closest_on(
                cells, cells.maps, values, (cell, face), x, anchor, reach
            )
            distance = v.norm(here.offset)
            if here.face < 0 or not distance <= limits[0]:
                continue
            excess = v.dot(apart, v.add(beyond, apart))
            blur = _NOISE * (abs(excess) + size * distance)
            better = excess < least
            if abs(excess - least) <= max(blur, noise):
                # The inside of a face is a true minimum, while its border may only come close.
                higher = dimensions[here.face] - dimensions[best.face]
                better = (
                    higher > 0
                    if higher
                    else preference(cells.shapes, cell, x) > preference(cells.shapes, owner, x)
                )
            if better:
                best, owner, least, noise, reach = here, cell, excess, blur, min(reach, distance)
    if owner >= 0:
        query.cells[p], query.states[p] = owner, 1 + best.face
        v.store(query.X[p], 0, cells.frames.tdim, below_apex(cells.frames, best.X))
        if len(query.scores):
            query.scores[p] = -least - noise * (cells.frames.gdim - 1 - dimensions[best.face])


@jit
def settle_far(
    cells: Cells, boundary: Boundary, limits: Limits, query: Query, values: Floats, stack: Stack
) -> None:
    """:func:`move_to_closest` for all points that are ``OUTSIDE``."""
    for p in range(len(query.points)):
        if query.states[p] == OUTSIDE:
            move_to_closest(cells, boundary, limits, query, p, values, stack)
