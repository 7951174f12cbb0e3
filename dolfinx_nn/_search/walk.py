"""The quick search: start at a cell from a grid, and walk towards the point through facets.

It accepts only a cell that owns the point. What it cannot decide is left ``OUTSIDE``, for the
exhaustive search, so neither seeds nor neighbours can make a result wrong.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, jit, signed, unsigned
from dolfinx_nn._jit.simd import prefetch
from dolfinx_nn._jit.vectors import Matrix, Vector
from dolfinx_nn._search.ownership import CLEAR, below_apex, claim
from dolfinx_nn._search.tables import INSIDE, MOVING, OUTSIDE
from dolfinx_nn._space import Floats, Ints

BLOCK = 256
STEPS = 400


@inline
def bin_of(grid: Floats, x: Vector, gdim: int) -> int:
    """The bin of one grid that is closest to a point. Even NaN gets a valid one."""
    position = 0.0
    for axis in range(gdim):
        t, last = (x[axis] - grid[axis]) * grid[3 + axis], grid[6 + axis] - 1.0
        t = t if t > 0.0 else 0.0
        position = position * grid[6 + axis] + signed(t if t < last else last)
    return signed(position + grid[9])


@inline
def in_frame(frame: Floats, x: Vector, gdim: int) -> tuple[Vector, Matrix, Vector]:
    """A point's coordinates in a frame, the frame's matrix, and the offset from its origin."""
    K = v.load_matrix(frame, 0, gdim, gdim)
    r = v.subtract(x, v.load(frame, gdim * gdim, gdim))
    if gdim == 1:
        return (K[0][0] * r[0], 0.0, 0.0), K, r
    if gdim == 2:
        return (K[0][0] * r[0] + K[0][1] * r[1], K[1][0] * r[0] + K[1][1] * r[1], 0.0), K, r
    return v.apply(K, r), K, r


@inline
def off_surface(X: Vector, tdim: int) -> float:
    """The distance from a flat cell's plane or line, from the coordinates in its frame."""
    return v.norm((0.0, X[1] if tdim < 2 else 0.0, X[2] if tdim < 3 else 0.0))


@inline
def neighbour(links: Ints, cell: int, facet: int, gdim: int) -> int:
    """The cell across a facet, or -1."""
    return links[unsigned(cell), unsigned(2 * gdim * (gdim + 1) + facet)]


@inline
def _worst_barycentric(X: Vector, gdim: int) -> tuple[float, int]:
    """:func:`worst_facet` for a simplex, unrolled."""
    least, worst = 1.0, 0
    for axis in range(gdim):
        least -= X[axis]
    for axis in range(gdim):
        worst = axis + 1 if X[axis] < least else worst
        least = X[axis] if X[axis] < least else least
    return least, worst


@inline
def worst_plane(planes: Floats, X: Vector, tdim: int) -> tuple[float, int]:
    """:func:`worst_facet`, unrolled. It hides the facet in the margin's last bits, to sort both."""
    least = np.inf
    for turn in range(2 * tdim):
        facet = min(turn, len(planes) - 1)
        here = planes[unsigned(facet), 0]
        for axis in range(tdim):
            here += planes[unsigned(facet), 1 + axis] * X[axis]
        here = signed(np.float64(here).view(np.int64) & -8 | facet).view(np.float64)
        least = here if here < least else least
    return least, signed(np.float64(least).view(np.int64) & 7)


@inline
def step(
    frames: Floats,
    links: Ints,
    bend: Floats,
    planes: Floats,
    x: Vector,
    cell: int,
    taken: int,
    rounding: float,
    gdim: int,
    tdim: int,
    plain: bool,
) -> tuple[int, int, Vector]:
    """Test one cell.

    Args:
        frames: The cells' frames.
        links: The same table, viewed as int32.
        bend: How bent each cell is.
        planes: The reference cell.
        x: The point.
        cell: The cell to test.
        taken: Steps so far.
        rounding: The point's relative uncertainty.
        gdim: Number of coordinates.
        tdim: Dimension of the cells.
        plain: Whether all cells are affine simplices of dimension ``gdim``.

    Returns:
        The point's state, the cell that it is in or moves to, and its coordinates in the frame.
    """
    X, K, r = in_frame(frames[unsigned(cell)], x, gdim)
    least, facet = _worst_barycentric(X, gdim) if plain else worst_plane(planes, X, tdim)
    bent = 0.0 if plain or len(bend) == 0 else bend[unsigned(cell)]
    if bent > 0.0:
        # Frames of bent cells overlap and leave gaps. A growing slack ends a walk to and fro.
        ahead = neighbour(links, cell, facet, gdim)
        done = least > min(0.25 - bent, 0.0) - 0.02 * taken
        moving = (not done) & (ahead >= 0)
        lost = (not done) & (not least > -4.0 * bent - CLEAR)
        # MOVING, UNSURE and OUTSIDE are consecutive, and arithmetic cannot be mispredicted.
        return MOVING + (not moving) * (1 + lost), cell + moving * (ahead - cell), X
    if abs(least) <= CLEAR:
        least, facet = claim(planes, X, K, v.magnitudes(r))
    ahead = neighbour(links, cell, facet, gdim)
    done = least > 0.0
    state = INSIDE if done else (OUTSIDE if ahead < 0 else MOVING)
    if not plain and tdim < gdim:
        above = abs(X[gdim - 1]) + (abs(X[1]) if tdim + 1 < gdim else 0.0)
        state |= OUTSIDE * (done & (not above <= rounding * v.largest(x)))
    return state, ahead if state == MOVING else cell, X


@jit
def walk(
    frames: Floats,
    bend: Floats,
    grids: Floats,
    seeds: Ints,
    planes: Floats,
    apex: bool,
    kind: Any,
    points: Floats,
    rounding: float,
    steps: int,
    cells: Ints,
    X: Floats,
    states: Ints,
    queue: Ints,
) -> int:
    """Locate points, a block at a time, and count those that are not ``INSIDE``.

    All points of a block take one step before any takes the next. That hides the wait for memory
    and needs no branch on the outcome. Without ``grids``, the walks start at ``cells``.

    ``kind`` holds tuples of length ``gdim``, ``tdim`` and ``plain``, which makes those constants of
    the compiled code. ``queue`` has room for a block.
    """
    gdim, tdim, plain = len(kind[0]), len(kind[1]), len(kind[2]) > 0
    links = frames.view(np.int32)
    width = 2 << gdim
    inside = 0
    for start in range(0, len(points), BLOCK):
        count = min(BLOCK, len(points) - start)
        x, own = points[start:], cells[start:]
        own_X, own_states = X[start:], states[start:]
        for i in range(count):
            queue[unsigned(i)] = i
            own_states[unsigned(i)] = OUTSIDE
        active = count if len(grids) else 0
        for i in range(active):
            own[unsigned(i)] = -2
        while active:
            for i in range(active):
                p = queue[unsigned(i)]
                own[p] = bin_of(grids[unsigned(-2 - own[p])], v.load(x[p], 0, gdim), gdim)
                prefetch(seeds, own[p])
            waiting, active = active, 0
            for i in range(waiting):
                p = queue[unsigned(i)]
                own[p] = seed = seeds[unsigned(own[p])]
                queue[unsigned(active)] = p
                active += seed < -1
        for i in range(count):
            queue[unsigned(active)] = i
            active += own[unsigned(i)] >= 0
            for line in range(0, width, 8):
                prefetch(frames, own[unsigned(i)] * width + line)
            if not plain:
                prefetch(bend, own[unsigned(i)])
        for taken in range(steps):
            waiting, active = active, 0
            for i in range(waiting):
                p = queue[unsigned(i)]
                point = v.load(x[p], 0, gdim)
                state, cell, here = step(
                    frames, links, bend, planes, point, own[p], taken, rounding, gdim, tdim, plain
                )
                v.store(own_X[p], 0, tdim, here if plain else below_apex(here, apex and tdim == 3))
                own[p] = cell
                own_states[p] = OUTSIDE if state == MOVING else state
                for line in range(0, width, 8):
                    prefetch(frames, cell * width + line)
                if not plain:
                    prefetch(bend, cell)
                queue[unsigned(active)] = p
                active += state == MOVING
                inside += state == INSIDE
            if active == 0:
                break
    return len(points) - inside
