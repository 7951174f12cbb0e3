"""The careful search, for points that the walk left undecided: compare all cells at the point."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dolfinx_nn._core.geometry.approximation import vertex_edges
from dolfinx_nn._core.jit import vectors as v
from dolfinx_nn._core.jit.compile import device, expanded, inline, jit, signed
from dolfinx_nn._core.jit.vectors import Matrix, Vector
from dolfinx_nn._core.search.cells import CellTables, MapTables
from dolfinx_nn._core.search.closest import Closest, closest_affine
from dolfinx_nn._core.search.descent import (
    FULL_STRIDE,
    descend,
    invert_point,
    linearise,
    load_target,
)
from dolfinx_nn._core.search.frames import distortion_of, in_frame, neighbour, off_surface
from dolfinx_nn._core.search.newton import is_on_surface, next_iterate, sensitivity
from dolfinx_nn._core.search.ownership import (
    APEX,
    APEX_NODE,
    APEX_ROUNDING,
    BESIDE_APEX,
    CLEAR,
    CLEAR_CLAIM,
    HELD,
    TOUCHED,
    below_apex,
    claim,
    is_at_apex,
    margin,
    normal,
    preference,
    worst_facet,
)
from dolfinx_nn._core.search.shapes import Shapes, box_of, node_of, span_of
from dolfinx_nn._core.search.subdivision import subdivide
from dolfinx_nn._core.search.tables import INSIDE, NEAR, ON_WALL, OUTSIDE, Query
from dolfinx_nn._core.search.tree import Stack, Tree, begin, next_leaf
from dolfinx_nn._core.space import Floats, Ints

SCORE_SHIFT = -2.0 * TOUCHED
"""Added to a claim, it gives a positive score. Closest points have negative ones."""
_USABLE_GUESS = 0.1
"""A descent starts at a frame's guess if that is at most this far outside; else at the centre."""
_SURELY_BEYOND = 1e-3
"""A point this far beyond an affine cell's facet, and more than rounding, is not in the cell."""


class Answer(NamedTuple):
    """A cell, the strength of its claim on a point or ``-inf``, and the point's place in it."""

    cell: int
    strength: float
    X: Vector


@inline
def _is_separated(cells: CellTables, cell: int, K: Matrix, x: Vector, allowed: float) -> bool:
    """Whether a point is outside a cell's extent along one of the normals of its frame."""
    frames = cells.frames
    for k in range(frames.nfacets + frames.gdim - frames.tdim):
        if k < frames.nfacets:
            axis = v.combine(normal(frames, k), K)
        else:
            axis = K[frames.tdim + k - frames.nfacets]
        least, most = span_of(cells.shapes, cell, axis, True)
        beyond = abs(v.dot(axis, x) - 0.5 * (least + most)) - 0.5 * (most - least)
        if beyond > 2.0 * allowed * v.norm(axis):
            return True
    return False


@inline
def _ask_non_affine(
    cells: CellTables, maps: MapTables, values: Floats, guess: Answer, x: Vector, allowed: float
) -> Answer:
    """:func:`_ask_closely` for a non-affine cell."""
    frames = cells.frames
    cell, _, (i, j, k) = guess
    X = below_apex(frames, (i, j * (frames.tdim > 1), k * (frames.tdim > 2)))
    if not worst_facet(frames, X)[0] > -_USABLE_GUESS:
        X = v.load(cells.faces.centres[0], 0, 3)
    reach = allowed * maps.rows[cell, 0]
    remainder = v.load(cells.remainders[cell], 0, 3)
    load_target(cells, maps, values, cell, x)
    closest, _ = descend(cells, maps, values, X, signed(0), FULL_STRIDE)
    if frames.apex:
        from_apex = v.norm(v.subtract(node_of(cells.shapes, cell, APEX_NODE), x))
        if from_apex <= APEX_ROUNDING * (v.largest(x) + 1.0 / maps.rows[cell, 0]):
            closest = Closest(APEX, closest.face, v.ZERO)
    if not v.norm(closest.offset) <= reach and v.largest(remainder) > 0.0:
        closest = subdivide(cells, maps, values, signed(0), remainder, closest, reach)
    if not v.norm(closest.offset) <= reach:
        return guess
    at_apex = is_at_apex(frames, closest.X)
    linearise(maps, values, BESIDE_APEX if at_apex else closest.X, frames.tdim)
    X, converged = next_iterate(frames, maps.program, values)
    K, sizes = sensitivity(frames, maps.program, values, x)
    if at_apex:
        X = closest.X
    strength = TOUCHED
    if converged or at_apex:
        strength = max(claim(frames, X, K, sizes), TOUCHED)
    return Answer(cell, strength, closest.X)


@device
def _ask_closely(
    cells: CellTables, maps: MapTables | None, values: Floats, cell: int, x: Vector, rounding: float
) -> Answer:
    """:func:`_ask` by way of the cell's closest point."""
    frames = cells.frames
    low, high = box_of(cells.shapes, cell)
    allowed = rounding * (v.largest(x) + v.largest(v.subtract(high, low)))
    X, K, r = in_frame(frames, cell, x)
    unclaimed = Answer(cell, -np.inf, X)
    if _is_separated(cells, cell, K, x, allowed):
        return unclaimed
    if maps is not None and distortion_of(frames, cell) > 0.0:
        return _ask_non_affine(cells, maps, values, unclaimed, x, allowed)
    edges = vertex_edges(cells.shapes.x, cells.shapes.nodes[cell], cells.faces.axes)
    closest = closest_affine(frames, cells.faces, edges, Closest(v.ZERO, 0, r))
    if not v.norm(closest.offset) <= allowed:
        return unclaimed
    strength = claim(frames, X, K, v.add(v.magnitudes(r), v.magnitudes(x)))
    return Answer(cell, max(strength, TOUCHED), closest.X)


@inline
def _sensitivity_of(K: Matrix) -> float:
    """The most that a margin changes when each coordinate of a point changes by 1."""
    return v.dot(v.combine(v.ONES, v.absolute(K)), v.ONES)


@expanded
def _ask(cells: CellTables, values: Floats, cell: int, x: Vector, rounding: float) -> Answer:
    """Relate a point to one cell."""
    frames = cells.frames
    answer = Answer(cell, -np.inf, v.ZERO)
    if distortion_of(frames, cell) == 0.0:
        X, K, r = in_frame(frames, cell, x)
        sizes = v.add(v.magnitudes(r), v.magnitudes(x))
        if off_surface(frames, X) <= rounding * v.largest(x):
            answer = Answer(cell, claim(frames, X, K, sizes), X)
        if answer.strength < HELD:
            blur = 4.0 * rounding * v.largest(sizes) * _sensitivity_of(K)
            if worst_facet(frames, X)[0] < -_SURELY_BEYOND - blur:
                return answer
    if answer.strength < HELD:
        answer = _ask_closely(cells, cells.maps, values, cell, x, rounding)
    return _with_preference(cells.shapes, answer, x)


@inline
def _with_preference(shapes: Shapes, answer: Answer, x: Vector) -> Answer:
    inward = v.ZERO
    for node in range(shapes.nodes.shape[1]):
        inward = v.add(inward, v.subtract(node_of(shapes, answer.cell, node), x))
    return Answer(answer.cell, answer.strength + preference(inward), answer.X)


@inline
def _corner(vertex: int) -> Vector:
    """A vertex of the reference interval, triangle or quadrilateral."""
    return float(vertex & 1), float(vertex >> 1), 0.0


@inline
def _shared_point(shapes: Shapes, known: Answer, cell: int) -> Vector:
    """Where a point on the border of a surface's cell lies in a cell with the same vertices there.

    Along an edge, each end's weight falls from 1 to 0.
    """
    if cell == known.cell:
        return known.X
    X = v.ZERO
    for theirs in range(shapes.nvertices):
        weight = 1.0 - v.largest(v.subtract(known.X, _corner(theirs)))
        for ours in range(shapes.nvertices):
            shared = shapes.nodes[cell, ours] == shapes.nodes[known.cell, theirs]
            X = v.add(X, v.scaled(_corner(ours), weight * shared))
    return X


@inline
def _ask_on_surface(
    cells: CellTables,
    maps: MapTables | None,
    values: Floats,
    known: Answer,
    cell: int,
    x: Vector,
    rounding: float,
) -> Answer:
    """A shortcut of :func:`_ask` for a surface's non-affine cell that shares a point with another.

    The start is then exact, so one Newton step confirms it. A claim of ``-inf`` proves nothing.
    """
    frames = cells.frames
    unclaimed = Answer(cell, -np.inf, v.ZERO)
    if maps is None:
        return unclaimed
    if frames.tdim == frames.gdim or distortion_of(frames, cell) == 0.0:
        return unclaimed
    load_target(cells, maps, values, cell, x)
    invert_point(frames, maps, values, _shared_point(cells.shapes, known, cell))
    X, converged = next_iterate(frames, maps.program, values)
    if not (converged and is_on_surface(frames, maps.program, values, x, rounding)):
        return unclaimed
    K, sizes = sensitivity(frames, maps.program, values, x)
    return _with_preference(cells.shapes, Answer(cell, claim(frames, X, K, sizes), X), x)


@inline
def _record(cells: CellTables, query: Query, p: int, best: Answer) -> None:
    found = best.strength > -np.inf
    query.states[p] = INSIDE if found else OUTSIDE
    query.cells[p] = best.cell if found else -1
    v.store(query.X[p], 0, cells.frames.tdim, below_apex(cells.frames, best.X))
    if len(query.scores):
        query.scores[p] = best.strength + SCORE_SHIFT


@expanded
def compare_around(
    cells: CellTables, contacts: Ints, query: Query, p: int, values: Floats, queue: Ints
) -> None:
    """Decide a point that is ``ON_WALL`` or ``NEAR``, by the cells that facets connect there.

    It is left ``OUTSIDE`` where ``contacts`` says that others may hold it too.
    """
    frames = cells.frames
    x = v.load(query.points[p], 0, cells.frames.gdim)
    if query.states[p] == ON_WALL and not (contacts[query.cells[p]] or len(query.scores)):
        query.states[p] = INSIDE
        return
    best = Answer(-1, -np.inf, v.ZERO)
    first = Answer(signed(query.cells[p]), -np.inf, v.load(query.X[p], 0, frames.tdim))
    queue[0] = first.cell
    done = 0
    end = 1
    while done < end:
        cell = signed(queue[done])
        done += 1
        answer = _ask_on_surface(cells, cells.maps, values, first, cell, x, query.rounding)
        if not answer.strength > -np.inf:
            answer = _ask(cells, values, cell, x, query.rounding)
        if not answer.strength > -np.inf:
            continue
        if contacts[answer.cell] or end + frames.nfacets > len(queue):
            query.states[p] = OUTSIDE
            return
        best = answer if answer.strength > best.strength else best
        K = in_frame(frames, answer.cell, x)[1]
        blur = CLEAR + 8.0 * query.rounding * v.largest(x) * _sensitivity_of(K)
        for facet in range(frames.nfacets):
            ahead = neighbour(frames, answer.cell, facet)
            if (margin(frames, facet, answer.X) <= blur) & (ahead >= 0):
                queue[end] = ahead
                new = True
                for i in range(end):
                    new &= queue[i] != ahead
                end += new
    _record(cells, query, p, best)


@expanded
def compare_all(
    cells: CellTables, tree: Tree, query: Query, p: int, values: Floats, stack: Stack
) -> None:
    """Decide a point by all cells within rounding of it. The strongest claim wins."""
    x = v.load(query.points[p], 0, cells.frames.gdim)
    best = Answer(-1, -np.inf, v.ZERO)
    top = begin(tree, stack, x, query.rounding)
    while top > 0 and best.strength < CLEAR_CLAIM:
        start, stop, top = next_leaf(tree, stack, top, x, 0.0, query.rounding)
        for position in range(start, stop):
            answer = _ask(cells, values, signed(tree.order[position]), x, query.rounding)
            best = answer if answer.strength > best.strength else best
    _record(cells, query, p, best)


@jit
def settle_near(
    cells: CellTables, contacts: Ints, query: Query, values: Floats, queue: Ints
) -> None:
    """:func:`compare_around` for all points that need it."""
    for p in range(len(query.points)):
        if query.states[p] == NEAR or query.states[p] == ON_WALL:
            compare_around(cells, contacts, query, p, values, queue)


@jit
def settle_outside(
    cells: CellTables, tree: Tree, query: Query, values: Floats, stack: Stack
) -> None:
    """:func:`compare_all` for all points that are still ``OUTSIDE``."""
    for p in range(len(query.points)):
        if query.states[p] == OUTSIDE:
            compare_all(cells, tree, query, p, values, stack)
