"""The search of one point from start to end, for a thread of a GPU.

The stages are those of ``index.py``, where the CPU takes each for a block of points at a time.
"""

from __future__ import annotations

from dolfinx_nn._core.jit import vectors as v
from dolfinx_nn._core.jit.compile import inline
from dolfinx_nn._core.search.boundary import Boundary
from dolfinx_nn._core.search.cells import CellTables, MapTables
from dolfinx_nn._core.search.descent import invert_point, load_target
from dolfinx_nn._core.search.exhaustive import compare_all, compare_around
from dolfinx_nn._core.search.frames import Constants, specialised
from dolfinx_nn._core.search.grid import Grids
from dolfinx_nn._core.search.nearest import Limits, move_to_closest
from dolfinx_nn._core.search.newton import CROSSINGS, judge
from dolfinx_nn._core.search.tables import MOVING, NEAR, ON_WALL, OUTSIDE, UNSURE, Query
from dolfinx_nn._core.search.tree import Stack, Tree, shape_by_planes
from dolfinx_nn._core.search.walk import LONG, SHORT, seed_point, walk_point
from dolfinx_nn._core.space import Floats, Ints


@inline
def _walk(
    p: int,
    values: Floats,
    cells: CellTables,
    maps: MapTables | None,
    query: Query,
    cell: int,
    steps: int,
) -> None:
    """A walk from a cell, if there is one, and Newton's method."""
    frames = cells.frames
    state = OUTSIDE
    X = v.ZERO
    x = v.load(query.points[p], 0, frames.gdim)
    if cell >= 0:
        state, cell, X = walk_point(frames, x, cell, steps, query.rounding)
    if maps is not None:
        for _ in range(CROSSINGS):
            if state != UNSURE:
                break
            load_target(cells, maps, values, cell, x)
            invert_point(frames, maps, values, X)
            state, cell, X = judge(frames, maps.program, values, x, cell, query.rounding)
    query.cells[p] = cell
    undecided = state == MOVING or state == UNSURE
    query.states[p] = OUTSIDE if undecided else state
    v.store(query.X[p], 0, frames.tdim, X)


@inline
def find(
    p: int, values: Floats, cells: CellTables, known: Constants, grids: Grids, query: Query
) -> None:
    """Stage 1 of the search."""
    frames = specialised(cells.frames, known)
    cells = CellTables(frames, cells.shapes, cells.faces, cells.maps, cells.remainders)
    x = v.load(query.points[p], 0, cells.frames.gdim)
    _walk(p, values, cells, cells.maps, query, seed_point(grids, x, cells.frames.gdim), SHORT)


@inline
def settle(
    p: int,
    values: Floats,
    stack: Stack,
    cells: CellTables,
    tree: Tree,
    contacts: Ints,
    query: Query,
) -> None:
    """Stages 2 to 4."""
    if query.states[p] == OUTSIDE:
        x = v.load(query.points[p], 0, cells.frames.gdim)
        _walk(p, values, cells, cells.maps, query, shape_by_planes(tree, x, query.rounding), LONG)
    if query.states[p] == NEAR or query.states[p] == ON_WALL:
        compare_around(cells, contacts, query, p, values, stack.nodes)
    if query.states[p] == OUTSIDE:
        compare_all(cells, tree, query, p, values, stack)


@inline
def project(
    p: int,
    values: Floats,
    stack: Stack,
    cells: CellTables,
    boundary: Boundary,
    limits: Limits,
    query: Query,
) -> None:
    """Stage 5."""
    if query.states[p] == OUTSIDE:
        move_to_closest(cells, boundary, limits, query, p, values, stack)
