"""Invert the maps of bent cells by Newton's method, many points at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from dolfinx_nn._cells import interpreter
from dolfinx_nn._cells.interpreter import Program
from dolfinx_nn._kernels import vectors as v
from dolfinx_nn._kernels.jit import inline, jit
from dolfinx_nn._kernels.ownership import CLEAR, below_apex, claim, worst_facet
from dolfinx_nn._kernels.simd import LANES, prefetch, vectors
from dolfinx_nn._kernels.tables import INSIDE, OUTSIDE, UNSURE, Index, Located, Reference
from dolfinx_nn._kernels.vectors import Matrix, Vector
from dolfinx_nn._kernels.walk import in_frame, neighbour
from dolfinx_nn._space import Floats, Ints

run = inline(interpreter.run)

CONVERGED = 1e-9
"""After a step this small, the next would be lost in rounding."""
ITERATIONS = 12
CROSSINGS = 32


@inline
def enter(index: Index, values: Any, cell: int, x: Vector, gdim: int, tdim: int) -> None:
    """Fill in the inputs of the Newton program for one point, all but its reference coordinates."""
    row = index.maps[np.uint64(cell)]
    offset = v.subtract(x, v.load(index.frames[np.uint64(cell)], gdim * gdim, gdim))
    v.store(values, 1 + tdim, gdim, v.scaled(offset, row[0]))
    for i in range(len(row)):
        values[np.uint64(1 + tdim + gdim + i)] = row[i]


@inline
def output(program: Program, values: Any, start: int, size: int) -> Vector:
    """Consecutive outputs of a program."""
    rows = program.outputs
    return (
        values[rows[start]],
        values[rows[start + 1]] if size > 1 else 0.0,
        values[rows[start + 2]] if size > 2 else 0.0,
    )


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
    least, facet = worst_facet(planes, X)
    if least > CLEAR:
        return 2.0, facet
    K = _output_matrix(program, values, tdim + gdim + gdim * tdim, tdim, gdim)
    sizes = v.apply(v.absolute(jacobian(program, values, gdim, tdim)), (2.0, 2.0, 2.0))
    return claim(planes, X, K, sizes)


@inline
def conclude(
    index: Index,
    reference: Reference,
    program: Program,
    values: Any,
    x: Vector,
    X: Vector,
    cell: int,
    rounding: float,
    gdim: int,
    tdim: int,
) -> tuple[int, int]:
    """After convergence: the point's state, and its cell or the next one to try."""
    strength, facet = bent_claim(program, values, reference.planes, X, gdim, tdim)
    if strength <= 0.0:
        ahead = neighbour(index.frames.view(np.int32), cell, facet, gdim)
        return (OUTSIDE, cell) if ahead < 0 else (UNSURE, ahead)
    if tdim < gdim:
        distance = v.norm(output(program, values, tdim, gdim)) / index.maps[cell, 0]
        if not distance <= rounding * v.largest(x):
            return OUTSIDE, cell
    return INSIDE, cell


@jit
def invert(
    index: Index,
    reference: Reference,
    program: Program,
    points: Floats,
    rounding: float,
    found: Located,
    table: Floats,
    lanes: Ints,
) -> int:
    """Decide the ``UNSURE`` points, and count those that are left ``OUTSIDE``.

    Each lane of ``table`` iterates on its own point, and takes the next when that is done.
    ``lanes`` is ``(LANES, 3)``, for each lane's point, iterations and crossings.
    """
    cells, X, states = found
    gdim, tdim = points.shape[1], X.shape[1]
    width = index.maps.shape[1]
    for lane in range(LANES):
        table[0, lane] = 1.0
        lanes[lane, 0] = -1
    following, outside, busy = 0, 0, True
    while busy:
        busy = False
        for lane in range(LANES):
            values, p = table[:, lane], lanes[lane, 0]
            if p >= 0:
                change = output(program, values, 0, tdim)
                here = below_apex(v.add(v.load(values, 1, tdim), change), reference.apex)
                v.store(values, 1, tdim, here)
                lanes[lane, 1] += 1
                converged = v.dot(change, change) < CONVERGED**2
                if not converged and lanes[lane, 1] < ITERATIONS:
                    busy = True
                    continue
                x, state = v.load(points[p], 0, gdim), OUTSIDE
                if converged:
                    state, cells[p] = conclude(
                        index, reference, program, values, x, here, cells[p], rounding, gdim, tdim
                    )
                lanes[lane, 2] += 1
                if state == UNSURE and lanes[lane, 2] < CROSSINGS:
                    here = below_apex(in_frame(index.frames[cells[p]], x, gdim)[0], reference.apex)
                else:
                    states[p] = INSIDE if state == INSIDE else OUTSIDE
                    outside += state != INSIDE
                v.store(X[p], 0, tdim, here)
            if p < 0 or states[p] != UNSURE:
                while following < len(points) and states[following] != UNSURE:
                    outside += states[following] == OUTSIDE
                    following += 1
                p = following if following < len(points) else -1
                lanes[lane, 0], lanes[lane, 2] = p, 0
                following += 1
                if following + 16 < len(points):
                    prefetch(index.frames, cells[following + 16] * index.frames.shape[1] + gdim**2)
                    for line in range(0, width + 7, 8):
                        prefetch(index.maps, cells[following + 16] * width + line)
            if p >= 0:
                enter(index, values, cells[p], v.load(points[p], 0, gdim), gdim, tdim)
                v.store(values, 1, tdim, v.load(X[p], 0, tdim))
                lanes[lane, 1] = 0
                busy = True
        if busy:
            run(program, vectors(table), 0, len(program.rows))
    return outside
