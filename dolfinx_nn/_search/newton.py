"""Invert the maps of bent cells by Newton's method, many points at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import device, inline, jit, unsigned
from dolfinx_nn._jit.simd import LANES, carve, prefetch, prefetch_run
from dolfinx_nn._jit.tiles import fetch
from dolfinx_nn._jit.unrolled import execute, run
from dolfinx_nn._jit.vectors import EPS, Matrix, Vector
from dolfinx_nn._search.ownership import CLEAR, below_apex, claim
from dolfinx_nn._search.tables import INSIDE, OUTSIDE, UNSURE, Index, Located, Reference
from dolfinx_nn._search.walk import in_frame, neighbour, worst_plane
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.interpreter import Program

ITERATIONS = 10
CROSSINGS = 32


@inline
def negligible(height: float, apex: bool) -> float:
    """The squared length of a step after which the next would be lost in rounding.

    A pyramid's map bends ever more sharply as the third coordinate, ``height``, nears 1.
    """
    return 1e-16 * abs(1.0 - height) + 16.0 * EPS * EPS if apex else 1e-16


@inline
def enter(index: Index, values: Any, cell: int, x: Vector, gdim: int, tdim: int) -> None:
    """Fill in the inputs of the Newton program for one point, all but its reference coordinates."""
    row = index.maps[unsigned(cell)]
    offset = v.subtract(x, v.load(index.frames[unsigned(cell)], gdim * gdim, gdim))
    v.store(values, 1 + tdim, gdim, v.scaled(offset, row[0]))
    for i in range(len(row)):
        values[unsigned(1 + tdim + gdim + i)] = row[i]


@inline
def output(program: Program, values: Any, start: int, size: int) -> Vector:
    """Consecutive outputs of a program."""
    rows = program.outputs
    return (
        values[rows[start]],
        values[rows[start + 1]] if size > 1 else 0.0,
        values[rows[start + 2]] if size > 2 else 0.0,
    )


@device
def linearise(program: Program, values: Any, X: Vector, tdim: int) -> None:
    """Run the Newton program at one reference point."""
    v.store(values, 1, tdim, X)
    run(program, values, 0, len(program.rows))


@inline
def iterate(program: Program, values: Any, X: Vector, tdim: int, apex: bool) -> Vector:
    """Newton's method for one point. Its last step is left in ``values``, and not taken."""
    for iteration in range(ITERATIONS + 1):
        linearise(program, values, X, tdim)
        change = output(program, values, 0, tdim)
        if iteration == ITERATIONS or v.dot(change, change) < negligible(X[2], apex):
            break
        X = below_apex(v.add(X, change), apex)
    return X


@inline
def _output_matrix(program: Program, values: Any, start: int, rows: int, columns: int) -> Matrix:
    return (
        output(program, values, start, columns),
        output(program, values, start + columns, columns) if rows > 1 else v.ZERO,
        output(program, values, start + 2 * columns, columns) if rows > 2 else v.ZERO,
    )


@inline
def jacobian(program: Program, values: Any, gdim: int, tdim: int) -> Matrix:
    """The Jacobian of the scaled map, after a run of the Newton program."""
    return _output_matrix(program, values, tdim + gdim, gdim, tdim)


@inline
def bent_claim(
    program: Program, values: Any, planes: Floats, X: Vector, gdim: int, tdim: int
) -> tuple[float, int]:
    """:func:`claim`, where the Newton program has converged to ``X``."""
    least, facet = worst_plane(planes, X, tdim)
    if least > CLEAR:
        return 2.0, facet
    K = _output_matrix(program, values, tdim + gdim + gdim * tdim, tdim, gdim)
    sizes = v.apply(v.absolute(jacobian(program, values, gdim, tdim)), (2.0, 2.0, 2.0))
    return claim(planes, X, K, sizes)


@inline
def conclude(
    index: Index,
    links: Ints,
    reference: Reference,
    program: Program,
    values: Any,
    x: Vector,
    cell: int,
    rounding: float,
    gdim: int,
    tdim: int,
) -> tuple[int, int, Vector]:
    """After the last iteration: the point's state, its cell or the next to try, and its place."""
    change, X = output(program, values, 0, tdim), v.load(values, 1, tdim)
    converged = v.dot(change, change) < negligible(X[2], reference.apex)
    X = v.add(X, change)
    strength, facet = bent_claim(program, values, reference.planes, X, gdim, tdim)
    if strength <= 0.0:
        ahead = neighbour(links, cell, facet, gdim)
        if ahead < 0:
            return OUTSIDE, cell, X
        X = in_frame(index.frames[ahead], x, gdim)[0]
        return UNSURE, ahead, below_apex(X, reference.apex)
    if tdim < gdim:
        along = v.apply(jacobian(program, values, gdim, tdim), change)
        distance = v.norm(v.subtract(output(program, values, tdim, gdim), along))
        converged &= distance <= rounding * v.largest(x) * index.maps[cell, 0]
    return INSIDE if converged else OUTSIDE, cell, below_apex(X, reference.apex)


@inline
def _advance(program: Program, table: Floats, tdim: int, apex: bool) -> bool:
    """Step in the lanes that have not converged, if any. So no lane's result depends on another."""
    sizes, heights, busy = table[-1], table[3], 0
    for lane in range(LANES):
        sizes[lane] = -negligible(heights[lane], apex)
    for axis in range(tdim):
        change = table[program.outputs[axis]]
        for lane in range(LANES):
            sizes[lane] += change[lane] * change[lane]
    for axis in range(tdim):
        change, X = table[program.outputs[axis]], table[1 + axis]
        for lane in range(LANES):
            X[lane] += change[lane] if sizes[lane] >= 0.0 else 0.0
    for lane in range(LANES):
        busy += sizes[lane] >= 0.0
    for lane in range(LANES if apex else 0):
        heights[lane] = below_apex((table[1, lane], table[2, lane], heights[lane]), True)[2]
    return busy > 0


@jit
def invert(
    index: Index,
    reference: Reference,
    program: Program,
    code: int,
    kind: Any,
    points: Floats,
    rounding: float,
    found: Located,
    scratch: Floats,
    queue: Ints,
) -> int:
    """Decide the ``UNSURE`` points, and count those that are left ``OUTSIDE``.

    ``kind`` is a pair of tuples of length ``gdim`` and ``tdim``. ``scratch`` has three rows more
    than the program needs, and ``queue`` has room for all points.
    """
    cells, X, states = found
    gdim, tdim, width = len(kind[0]), len(kind[1]), index.maps.shape[1]
    table, ids, owners = carve(scratch)
    links, apex = index.frames.view(np.int32), reference.apex and tdim == 3
    active = inside = 0
    for p in range(len(points)):
        queue[active] = p
        active += states[p] == UNSURE
        inside += states[p] == INSIDE
    for _ in range(CROSSINGS):
        waiting, active = active, 0
        for first in range(0, waiting, LANES):
            for lane in range(LANES):
                ids[lane] = queue[min(first + lane, waiting - 1)]
                owners[lane] = cells[ids[lane]]
                later = cells[queue[min(first + lane + LANES, waiting - 1)]]
                prefetch(index.frames, later * index.frames.shape[1] + gdim * gdim)
                prefetch_run(index.maps, later * width, width)
            fetch(table, 1, tdim, X, ids, tdim, 0)
            fetch(table, 1 + tdim, gdim, points, ids, gdim, 0)
            fetch(table, 1 + tdim + gdim, width, index.maps, owners, width, 0)
            fetch(table, len(table) - 3, gdim, index.frames, owners, 2 << gdim, gdim * gdim)
            for axis in range(gdim):
                target, origin, scale = (
                    table[1 + tdim + axis],
                    table[axis - 3],
                    table[1 + tdim + gdim],
                )
                for lane in range(LANES):
                    target[lane] = (target[lane] - origin[lane]) * scale[lane]
            for iteration in range(ITERATIONS + 1):
                execute(program, code, table, 0)
                if iteration == ITERATIONS or not _advance(program, table, tdim, apex):
                    break
            for lane in range(min(LANES, waiting - first)):
                p, values = ids[lane], table[:, lane]
                x = v.load(points[p], 0, gdim)
                state, cells[p], here = conclude(
                    index, links, reference, program, values, x, owners[lane], rounding, gdim, tdim
                )
                v.store(X[p], 0, tdim, here)
                states[p] = INSIDE if state == INSIDE else OUTSIDE
                inside += state == INSIDE
                queue[active] = p
                active += state == UNSURE
    return len(points) - inside
