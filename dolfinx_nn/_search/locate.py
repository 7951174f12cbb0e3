"""Prepare a mesh, and locate points in it."""

from __future__ import annotations

from functools import cache

import numpy as np

from dolfinx_nn._geometry.frames import build_maps
from dolfinx_nn._geometry.geometry import Geometry, build_geometry
from dolfinx_nn._jit.simd import workspace
from dolfinx_nn._jit.threads import in_chunks
from dolfinx_nn._jit.unrolled import unrolled
from dolfinx_nn._jit.vectors import EPS
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._search.exhaustive import settle
from dolfinx_nn._search.grid import build_grids, plant_seeds
from dolfinx_nn._search.newton import invert
from dolfinx_nn._search.tables import Hints, Index, Located, height, packed, reference_tables
from dolfinx_nn._search.tree import STACK, build_tree, cell_boxes, fit_boxes
from dolfinx_nn._search.walk import BLOCK, STEPS, walk
from dolfinx_nn._space import Floats, Ints, Mesh
from dolfinx_nn._symbolic.programs import MeshKind, newton_program

_GRAIN = 2048
_NO_SCORES = np.empty(0)


def build_index(mesh: Mesh, hints: Hints | None = None) -> tuple[Index, MeshKind]:
    """Prepare a mesh. An affine one gets no table of maps.

    Args:
        mesh: The mesh.
        hints: Tables of an earlier index, which save most of the work.

    Raises:
        ValueError: If a cell is degenerate or folded, or has a coordinate that is not finite.
    """
    geometry = build_geometry(mesh)
    return index_of(geometry, hints), geometry.kind


def index_of(geometry: Geometry, hints: Hints | None) -> Index:
    """The tables of the search."""
    mesh, shape, points, frames = geometry.mesh, geometry.kind, geometry.points, geometry.frames
    bend, bulge = geometry.bend, geometry.bulge
    maps = np.empty((0, 0)) if shape.affine else geometry.maps
    boxes, centres = cell_boxes(mesh.x, mesh.nodes, bulge)
    known = mesh.x, mesh.nodes, points, frames, bend, bulge, maps
    if hints:
        hints.check(mesh.ncells)
        return Index(*known, fit_boxes(boxes, hints.order), *hints)
    index = Index(*known, *build_tree(boxes, centres), *build_grids(boxes, centres))
    seeded = index._replace(grids=index.grids[:0])

    def walk_from(x: Floats, cells: Ints, steps: int) -> Ints:
        found = _allocate(shape, len(x))._replace(cells=cells)
        _walk(seeded, shape, x, 0.0, found, steps)
        return found.states

    plant_seeds(index, walk_from)
    return index


def with_maps(mesh: Mesh, index: Index) -> Index:
    """The same index, with a table of maps."""
    if index.maps.shape[1]:
        return index
    return index._replace(maps=build_maps(mesh, index.points, index.frames, index.bend)[0])


def relative_rounding(shape: MeshKind, eps: float) -> float:
    """How far from a cell a point is still in it, relative to its coordinates and the cell's size.

    Args:
        shape: The kind of mesh.
        eps: Machine epsilon of the points or of the mesh, whichever is coarser.
    """
    return 2.0 * eps + 14.0 * shape.degree * EPS


def locate(
    index: Index,
    shape: MeshKind,
    x: Floats,
    eps: float,
    nearest: bool,
    scores: Floats = _NO_SCORES,
    quick: bool = False,
) -> tuple[Located, bool]:
    """Find the cells of ``(n, gdim)`` C-contiguous points.

    Args:
        index: The mesh.
        shape: Its kind.
        x: The points.
        eps: Machine epsilon of the points or of the mesh, whichever is coarser.
        nearest: Whether a finite point outside gets the closest point of the mesh.
        scores: ``(n,)``, for the scores of the exhaustive search. A clear hit keeps infinity.
        quick: Skip that search, and leave all doubtful points ``OUTSIDE``.

    Returns:
        Where the points lie, and whether any of them may be other than ``INSIDE``.
    """
    return locate_within(index, shape, x, eps, np.inf if nearest else 0.0, scores, quick)


def locate_within(
    index: Index,
    shape: MeshKind,
    x: Floats,
    eps: float,
    reach: float,
    scores: Floats | None,
    quick: bool,
) -> tuple[Located, bool]:
    """:func:`locate`, with a distance for ``nearest``."""
    ranks, reach = _NO_SCORES if scores is None else scores, float(reach)
    found = _allocate(shape, len(x))
    if len(index.grids) == 0:
        found.cells.fill(-1)
    rounding = relative_rounding(shape, eps)
    settled: list[int] = []

    def work(_: int, start: int, stop: int) -> None:
        points, part = x, found
        if stop - start < len(x):
            points, part = x[start:stop], found.select(slice(start, stop))
        if _walk(index, shape, points, rounding, part) == 0:
            return
        reference, program = reference_tables(shape.cell), packed(newton_program, shape)
        if not shape.affine:
            code, kind = unrolled(len(x), newton_program, shape), constants(shape)[:2]
            space = workspace(height(program) + 3), np.empty(len(points) + 1, np.uint32)
            if invert(index, reference, program, code, kind, points, rounding, part, *space) == 0:
                return
        if not quick:
            values, stack = np.empty(height(program)), np.empty(STACK, np.int64)
            results = part, ranks[start:stop]
            settle(index, reference, program, points, rounding, reach, *results, values, stack)
        settled.append(start)

    in_chunks(work, len(x), _GRAIN // 8 if reach else _GRAIN)
    return found, bool(settled)


def _allocate(shape: MeshKind, n: int) -> Located:
    X = np.empty((n, CELLS[shape.cell].tdim))
    return Located(np.empty(n, np.int32), X, np.empty(n, np.uint8))


@cache
def constants(shape: MeshKind) -> tuple[tuple[int, ...], ...]:
    """Tuples whose lengths compiled code takes as constants.

    They are ``gdim``, ``tdim``, and whether all cells are affine simplices of full dimension.
    """
    cell = CELLS[shape.cell]
    plain = shape.affine and cell.simplex and cell.tdim == shape.gdim
    return (0,) * shape.gdim, (0,) * cell.tdim, (0,) * plain


def _walk(
    index: Index, shape: MeshKind, x: Floats, rounding: float, found: Located, steps: int = STEPS
) -> int:
    reference, kind = reference_tables(shape.cell), constants(shape)
    tables = index.frames, index.bend, index.grids, index.seeds, reference.planes, reference.apex
    return walk(*tables, kind, x, rounding, steps, *found, np.empty(BLOCK, np.uint32))
