"""Invert the maps of non-affine cells by Newton's method, many points at a time."""

from __future__ import annotations

from dolfinx_nn._core.jit import vectors as v
from dolfinx_nn._core.jit.compile import expanded, inline, jit, unsigned
from dolfinx_nn._core.jit.simd import LANES, prefetch, prefetch_run, split_workspace
from dolfinx_nn._core.jit.tiles import load_lanes
from dolfinx_nn._core.jit.unrolled import execute
from dolfinx_nn._core.jit.vectors import EPS, Matrix, Vector
from dolfinx_nn._core.search.cells import MapTables
from dolfinx_nn._core.search.frames import (
    Constants,
    Frames,
    distortion_of,
    in_frame,
    neighbour,
    specialised,
)
from dolfinx_nn._core.search.ownership import (
    CLEAR,
    below_apex,
    is_at_apex,
    normal,
    worst_after_nudge,
    worst_facet,
)
from dolfinx_nn._core.search.tables import INSIDE, NEAR, OUTSIDE, UNSURE, Query
from dolfinx_nn._core.search.walk import LONG, stopped, walk_point
from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._core.symbolic.interpreter import Program

ITERATIONS = 10
"""From a frame's guess, 3 to 5 steps do. A point that needs more is left to the later stages."""
CROSSINGS = 16
"""The most cells in which the method is tried for one point. Likewise."""
LONGEST = 1.0
"""The squared length of the longest step that is taken."""
LAST_STEP = 1e-16
"""The squared length of a step after which the next, of about this length, is lost in rounding."""
BEYOND_FRAME = 0.25
"""From this distortion on, a cell's frame says little about which points the cell holds."""
NEAR_FRAME = 0.5
"""A point at most this far beyond a frame's facets is a good enough start."""
_MAP_REACH = 3.0
"""Farther beyond its facets than this, a cell's map says nothing of the cells there."""
_SLIDES = 4
"""How often a point slides along a wall. Each time, it passes a corner of the wall's frames."""
_STUCK = 0.01
"""A new start this close to the last one would fail in the same way."""


@inline
def negligible(frames: Frames, height: float) -> float:
    """``LAST_STEP``; but a pyramid's map curves ever more as the third coordinate nears 1."""
    return LAST_STEP * abs(1.0 - height) + 16.0 * EPS * EPS if frames.apex else LAST_STEP


@inline
def _output(program: Program, values: Floats, start: int, size: int) -> Vector:
    rows = program.outputs
    return (
        values[rows[start]],
        values[rows[start + 1]] if size > 1 else 0.0,
        values[rows[start + 2]] if size > 2 else 0.0,
    )


@inline
def _output_matrix(program: Program, values: Floats, start: int, rows: int, columns: int) -> Matrix:
    return (
        _output(program, values, start, columns),
        _output(program, values, start + columns, columns) if rows > 1 else v.ZERO,
        _output(program, values, start + 2 * columns, columns) if rows > 2 else v.ZERO,
    )


@inline
def target_offset(frames: Frames, program: Program, values: Floats) -> Vector:
    """After a run of the Newton program: the target, minus the image of the reference point."""
    return _output(program, values, frames.tdim, frames.gdim)


@inline
def tangents(frames: Frames, program: Program, values: Floats) -> Matrix:
    """Likewise: the images of the reference axes under the scaled map."""
    gdim = frames.gdim
    tdim = frames.tdim
    return v.transposed(_output_matrix(program, values, tdim + gdim, gdim, tdim))


@inline
def inverse_jacobian(frames: Frames, program: Program, values: Floats) -> Matrix:
    """Likewise: the derivative of the reference point with respect to the scaled target."""
    gdim = frames.gdim
    tdim = frames.tdim
    return _output_matrix(program, values, tdim + gdim + gdim * tdim, tdim, gdim)


@inline
def newton_step(frames: Frames, program: Program, values: Floats) -> Vector:
    """Likewise: the change of the reference point."""
    return _output(program, values, 0, frames.tdim)


@inline
def next_iterate(frames: Frames, program: Program, values: Floats) -> tuple[Vector, bool]:
    """Likewise: the reference point after the step, and whether that was the last one needed."""
    change = newton_step(frames, program, values)
    X = v.load(values, 1, frames.tdim)
    return v.add(X, change), v.dot(change, change) < negligible(frames, X[2])


@inline
def sensitivity(
    frames: Frames, program: Program, values: Floats, x: Vector
) -> tuple[Matrix, Vector]:
    """Likewise: the arguments ``K`` and ``sizes`` of :func:`claim`."""
    K = inverse_jacobian(frames, program, values)
    scale = values[1 + frames.tdim + frames.gdim]
    sizes = v.combine((2.0, 2.0, 2.0), v.absolute(tangents(frames, program, values)))
    return K, v.add(sizes, v.scaled(v.magnitudes(x), scale))


@inline
def is_on_surface(
    frames: Frames, program: Program, values: Floats, x: Vector, rounding: float
) -> bool:
    """Likewise: whether the target lies in the tangent plane, to rounding."""
    along = v.combine(newton_step(frames, program, values), tangents(frames, program, values))
    above = v.subtract(target_offset(frames, program, values), along)
    allowed = rounding * v.largest(x) * values[1 + frames.tdim + frames.gdim]
    return v.dot(above, above) <= allowed * allowed


@inline
def _straightened(frames: Frames, cell: int, X: Vector, offset: Vector, x: Vector) -> Vector:
    """Where ``x``, at an offset from the image of ``X``, would be if the cell were its frame."""
    here, K, _ = in_frame(frames, cell, x)
    return v.add(v.add(x, offset), v.combine(v.subtract(X, here), v.dual(K, frames.gdim)))


@inline
def _jump(
    frames: Frames, cell: int, X: Vector, offset: Vector, x: Vector
) -> tuple[int, int, Vector]:
    """Go on from a reference point that is far from the solution.

    A thin, curved cell bends by many times its thickness, and its map is of no use that far away.
    But the layers of such cells bend alike, so the straightened point lies in the right frame.
    """
    place = x
    if worst_facet(frames, X)[0] > -_MAP_REACH:
        place = _straightened(frames, cell, X, offset, x)
    _, target, start = walk_point(frames, place, cell, LONG, 1.0)
    for _ in range(_SLIDES):
        least, facet = worst_facet(frames, start)
        if least > -NEAR_FRAME:
            break
        # A wall is in the way: slide along it, to the place's projection.
        inward = v.combine(normal(frames, facet), in_frame(frames, target, place)[1])
        foot = v.subtract(place, v.scaled(inward, least / v.dot(inward, inward)))
        before = target
        _, target, start = walk_point(frames, foot, target, LONG, 1.0)
        if target == before:
            break
        _, ahead, there = walk_point(frames, place, target, LONG, 1.0)
        if ahead != target or worst_facet(frames, there)[0] > -NEAR_FRAME:
            target = ahead
            start = there
        elif worst_facet(frames, start)[0] <= -NEAR_FRAME:
            start = there
    stuck = target == cell and not v.largest(v.subtract(start, X)) > _STUCK
    return OUTSIDE if stuck else UNSURE, target, start


@inline
def judge(
    frames: Frames, program: Program, values: Floats, x: Vector, cell: int, rounding: float
) -> tuple[int, int, Vector]:
    """After the last iteration: the point's state, its cell or the next to try, and its place."""
    X, converged = next_iterate(frames, program, values)
    least, facet = worst_facet(frames, X)
    ties = 0
    if abs(least) <= CLEAR:
        if is_at_apex(frames, X):
            return NEAR, cell, below_apex(frames, X)
        K, sizes = sensitivity(frames, program, values, x)
        least, facet, ties = worst_after_nudge(frames, X, K, sizes)
    if frames.tdim < frames.gdim and least > -CLEAR:
        if ties:
            # At a crease, the nudged point may be over two cells, or over none.
            return NEAR, cell, X
        converged &= is_on_surface(frames, program, values, x, rounding)
    if least > 0.0 and converged:
        return INSIDE, cell, below_apex(frames, X)
    ahead = neighbour(frames, cell, facet) if least <= 0.0 else -1
    place = x
    if distortion_of(frames, cell) > BEYOND_FRAME:
        scale = values[1 + frames.tdim + frames.gdim]
        offset = v.scaled(target_offset(frames, program, values), 1.0 / scale)
        if not converged:
            return _jump(frames, cell, v.load(values, 1, frames.tdim), offset, x)
        place = _straightened(frames, cell, X, offset, x)
    if ahead < 0:
        return stopped(least, ties) if converged else OUTSIDE, cell, below_apex(frames, X)
    return UNSURE, ahead, below_apex(frames, in_frame(frames, ahead, place)[0])


@expanded
def _advance(frames: Frames, program: Program, table: Floats) -> bool:
    """Step in the lanes that have not converged, if any. So no lane's result depends on another."""
    # A lane steps if its ``excess``, the squared step beyond the negligible, is not negative.
    excess = table[-1]
    heights = table[3]
    busy = 0
    for lane in range(LANES):
        excess[lane] = -negligible(frames, heights[lane])
    for axis in range(frames.tdim):
        change = table[program.outputs[axis]]
        for lane in range(LANES):
            excess[lane] += change[lane] * change[lane]
    for lane in range(LANES):
        excess[lane] = excess[lane] if excess[lane] < LONGEST else -1.0
    for axis in range(frames.tdim):
        change = table[program.outputs[axis]]
        X = table[1 + axis]
        for lane in range(LANES):
            X[lane] += change[lane] if excess[lane] >= 0.0 else 0.0
    for lane in range(LANES):
        busy += excess[lane] >= 0.0
    for lane in range(LANES if frames.apex else 0):
        heights[lane] = below_apex(frames, (table[1, lane], table[2, lane], heights[lane]))[2]
    return busy > 0


@inline
def _load_inputs(
    frames: Frames, maps: MapTables, query: Query, table: Floats, ids: Ints, owners: Ints
) -> None:
    """Give each lane its start, its cell's map, and its target, moved and scaled like that."""
    gdim = frames.gdim
    tdim = frames.tdim
    width = maps.rows.shape[1]
    load_lanes(table, 1, tdim, query.X, ids, tdim, 0)
    load_lanes(table, 1 + tdim, gdim, query.points, ids, gdim, 0)
    load_lanes(table, 1 + tdim + gdim, width, maps.rows, owners, width, 0)
    load_lanes(table, len(table) - 3, gdim, maps.origins, owners, gdim, 0)
    for axis in range(gdim):
        target = table[1 + tdim + axis]
        origin = table[axis - 3]
        scale = table[1 + tdim + gdim]
        for lane in range(LANES):
            target[lane] = (target[lane] - origin[lane]) * scale[lane]


@jit
def invert(
    general: Frames,
    known: Constants,
    maps: MapTables,
    code: int,
    query: Query,
    scratch: Floats,
    queue: Ints,
) -> int:
    """Decide the ``UNSURE`` points, and count all that are not ``INSIDE``.

    ``scratch`` has three rows more than the program needs, and ``queue`` has room for all points.
    """
    frames = specialised(general, known)
    cells = query.cells
    states = query.states
    table, ids, owners = split_workspace(scratch)
    active = 0
    left = 0
    width = maps.rows.shape[1]
    for p in range(len(states)):
        queue[unsigned(active)] = p
        active += states[p] == UNSURE
        left += states[p] != INSIDE
    for _ in range(CROSSINGS):
        waiting = active
        active = 0
        for first in range(0, waiting, LANES):
            for lane in range(LANES):
                ids[lane] = p = queue[unsigned(min(first + lane, waiting - 1))]
                owners[lane] = cells[p]
                later = cells[queue[unsigned(min(first + lane + LANES, waiting - 1))]]
                prefetch(maps.origins, later * frames.gdim)
                prefetch_run(maps.rows, later * width, width)
            _load_inputs(frames, maps, query, table, ids, owners)
            for iteration in range(ITERATIONS + 1):
                execute(maps.program, code, table, 0)
                if iteration == ITERATIONS or not _advance(frames, maps.program, table):
                    break
            for lane in range(min(LANES, waiting - first)):
                p = unsigned(ids[lane])
                values = table[:, lane]
                x = v.load(query.points[p], 0, frames.gdim)
                state, cells[p], X = judge(
                    frames, maps.program, values, x, owners[lane], query.rounding
                )
                v.store(query.X[p], 0, frames.tdim, X)
                states[p] = state
                queue[unsigned(active)] = p
                active += state == UNSURE
                left -= state == INSIDE
    for p in queue[:active]:
        states[p] = OUTSIDE
    return left
