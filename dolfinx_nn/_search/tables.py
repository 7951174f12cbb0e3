"""The arrays that the kernels read."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.interpreter import Program

# The state of a point. One that was moved to the closest face of the mesh has 1 + that face.
INSIDE, MOVING, UNSURE, OUTSIDE = 0, 253, 254, 255


class Index(NamedTuple):
    """A mesh, prepared for search and evaluation.

    Attributes:
        x: ``(nnodes, gdim)`` coordinates.
        nodes: ``(ncells, nodes per cell)`` rows of ``x``.
        points: ``(nodes per cell, tdim)`` the nodes in the reference cell.
        frames: ``(ncells, 2**gdim * 2)``: a matrix ``K`` and an origin. ``K @ (x - origin)`` gives
            reference coordinates, then distances along normals; approximately in a bent cell.
            The rest of the row holds the neighbour across each facet, or -1, as int32. A search
            step thus reads one cache line, or two in 3D.
        bend: ``(ncells,)`` how far a cell's map is from its frame, in reference coordinates. It is
            0 for an affine cell. Empty if all are.
        bulge: ``(ncells, gdim)`` how far a cell may reach beyond its vertices. Empty if none does.
        maps: ``(ncells, 1 + gdim * nodes per cell)`` the inputs of :class:`Map`, about the frame's
            origin. Empty if nothing needs them.
        boxes: ``(2 * nleaves, 2 * gdim)`` bounding boxes of a complete binary tree, from row 1.
        order: The cells, in the order of the leaves.
        grids: ``(ngrids, 10)`` nested grids: corner, bins per length, bins per axis, first bin.
        seeds: For each bin, a cell to start from, -1 for none, or ``-2 - grid``.
    """

    x: Floats
    nodes: Ints
    points: Floats
    frames: Floats
    bend: Floats
    bulge: Floats
    maps: Floats
    boxes: Floats
    order: Ints
    grids: Floats
    seeds: Ints


class Hints(NamedTuple):
    """The costly tables of an :class:`Index`. Poor ones slow a search, and change no result."""

    order: Ints
    grids: Floats
    seeds: Ints

    def check(self, ncells: int) -> None:
        """Refuse tables that would lead a kernel out of bounds, or round in circles."""
        order, grids, seeds = self
        seen = np.zeros(ncells + 1, bool)
        seen[np.minimum(order.view(np.uint32), ncells)] = True
        counts = grids[:, 6:9]
        ends = np.cumsum([0.0, *counts.prod(axis=1)])
        nested = np.flatnonzero(seeds < -1)
        children = -2 - seeds[nested].astype(np.int64)
        if not (
            len(order) == ncells
            and seen[:ncells].all()
            and ((counts >= 1) & (counts == np.floor(counts))).all()
            and np.array_equal(ends, [*grids[:, 9], len(seeds)])
            and (len(grids) > 0) == (ncells > 0)
            and seeds.max(initial=-1) < ncells
            and (children < len(grids)).all()
            and (ends[children] > nested).all()
        ):
            raise ValueError("The search tables are inconsistent.")


class Reference(NamedTuple):
    """A reference cell, padded to three dimensions.

    Attributes:
        planes: ``(nfacets, 4)``. The cell is where ``planes @ (1, *X) >= 0``.
        faces: ``(nfaces, 14)``: bit mask of facets, dimension, a vertex, and three edges.
        axes: ``(tdim,)`` the vertex at the end of each unit vector.
        apex: Whether the cell is a pyramid.
    """

    planes: Floats
    faces: Floats
    axes: Ints
    apex: bool


class Located(NamedTuple):
    """Where points lie.

    Attributes:
        cells: ``(n,)`` int32, or -1 for a point that has no cell.
        X: ``(n, tdim)`` reference coordinates.
        states: ``(n,)`` uint8: ``INSIDE``, ``OUTSIDE``, or 1 + the closest face of the cell.
    """

    cells: Ints
    X: Floats
    states: Ints

    def select(self, rows: Ints | slice) -> Located:
        """Some of the points. A slice gives views."""
        X = self.X[rows] if isinstance(rows, slice) else self.X.take(rows, axis=0)
        return Located(self.cells[rows], X, self.states[rows])


@cache
def reference_tables(name: str) -> Reference:
    """The tables of one cell type."""
    cell = CELLS[name]
    faces = np.zeros((len(cell.faces), 14))
    for row, (mask, vertex, edges) in zip(faces, cell.faces, strict=True):
        row[:2] = mask, len(edges)
        row[2:].reshape(4, 3)[: 1 + len(edges), : cell.tdim] = np.vstack([vertex, edges])
    planes = np.pad(cell.planes, ((0, 0), (0, 3 - cell.tdim)))
    return Reference(planes, faces, cell.axis_vertices, name == "pyramid")


@cache
def packed(make: Any, *arguments: Any) -> Program:
    """The program ``make(*arguments)``, with arrays for tables."""
    program: Program = make(*arguments)
    return program._replace(
        weights=np.array(program.weights, np.float64),
        factors=np.array(program.factors, np.uint32).reshape(-1, 2),
        rows=np.array(program.rows, np.int32).reshape(-1, 3),
        outputs=np.array(program.outputs, np.uint32),
    )


def height(program: Program) -> int:
    """The number of rows that a program uses."""
    return 1 + program.ninputs + program.nlinear + len(program.rows)
