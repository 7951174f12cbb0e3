"""The boundary of a mesh, and the places where it touches itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, jit
from dolfinx_nn._jit.vectors import Vector
from dolfinx_nn._reference.cells import CELLS, Cell
from dolfinx_nn._search.cells import Cells
from dolfinx_nn._search.frames import Frames, all_neighbours, in_frame
from dolfinx_nn._search.ownership import normal
from dolfinx_nn._search.shapes import Shapes, box_of, span_of
from dolfinx_nn._search.splitting import build_tree
from dolfinx_nn._search.tree import Stack, Tree, begin, new_stack, next_leaf
from dolfinx_nn._space import Ints

_TOUCHING = 1e-6
"""Facets this close, relative to their coordinates, touch. It exceeds float32's rounding."""
_MOST_COMPARED = 128


class Boundary(NamedTuple):
    """The pieces on which the closest point to a point outside can lie.

    Those are the facets without a neighbour; or, on a curve or surface, the cells themselves.

    Attributes:
        tree: Over the pieces.
        cells: The cell of each.
        faces: Which of that cell's faces it is.
    """

    tree: Tree
    cells: Ints
    faces: Ints


def _facets(cell: Cell, cells: Cells) -> tuple[Shapes, Ints, Ints]:
    """The facets without a neighbour: as shapes, their cells, and their numbers in those."""
    owners, facets = np.nonzero(all_neighbours(cells.frames) < 0)
    width = cell.incidence.sum(axis=1).max()
    columns = np.array([np.resize(np.flatnonzero(row), width) for row in cell.incidence])
    x, nodes, _, bulge = cells.shapes
    shapes = Shapes(
        x,
        nodes[owners[:, None], columns[facets]],
        int(width),
        bulge[owners] if len(bulge) else bulge,
    )
    return shapes, owners.copy(), facets.copy()


def build_boundary(cell: Cell, cells: Cells) -> Boundary:
    """Collect the pieces, and sort them into a tree."""
    if cell.tdim < cells.frames.gdim:
        numbers = np.arange(len(cells.shapes.nodes))
        return Boundary(build_tree(cells.shapes, 1, cell), numbers, np.zeros_like(numbers))
    shapes, owners, facets = _facets(cell, cells)
    faces = np.log2(cells.faces.borders[0]).astype(np.int64)
    return Boundary(
        build_tree(shapes, 1, CELLS["triangle"] if cell.tdim == 3 else None), owners, faces[facets]
    )


def find_contacts(cell: Cell, cells: Cells, boundary: Boundary) -> Ints:
    """For each cell: whether a cell that no chain of facets joins to it there may touch it.

    That happens at a slit, at hanging nodes, and where two corners meet. A doubt counts as contact.
    """
    shapes, owners, facets = _facets(cell, cells)
    contacts = np.zeros(len(cells.shapes.nodes), np.uint8)
    if cell.tdim < cells.frames.gdim:
        contacts[owners] = 1
    else:
        _mark_contacts(cells.frames, shapes, boundary, facets, contacts, new_stack())
    if cells.maps:
        # A strongly bent cell's frame says little about the way its facets face.
        contacts[owners[cells.maps.spacing[owners] > 0.0]] = 1
    return contacts


@inline
def _inward(frames: Frames, cell: int, facet: int) -> Vector:
    return v.unit(v.combine(normal(frames, facet), in_frame(frames, cell, v.ZERO)[1]))


@jit
def _mark_contacts(
    frames: Frames, shapes: Shapes, boundary: Boundary, facets: Ints, contacts: Ints, stack: Stack
) -> None:
    """Where two parts of a mesh touch from outside, some of their facets face each other."""
    for piece in range(len(facets)):
        cell, (low, high) = boundary.cells[piece], box_of(shapes, piece)
        centre, radius = v.scaled(v.add(low, high), 0.5), 0.5 * v.norm(v.subtract(high, low))
        inward = _inward(frames, cell, facets[piece])
        least, most = span_of(shapes, piece, inward, True)
        gap = _TOUCHING * (v.largest(centre) + radius)
        top, compared = begin(boundary.tree, stack, centre, _TOUCHING), 0
        while top > 0 and not contacts[cell]:
            start, stop, top = next_leaf(boundary.tree, stack, top, centre, radius + gap, _TOUCHING)
            for other in boundary.tree.order[start:stop]:
                compared += 1
                facing = (
                    v.dot(inward, _inward(frames, boundary.cells[other], facets[other])) < -1e-9
                )
                near, far = span_of(shapes, other, inward, True)
                if compared > _MOST_COMPARED or (
                    facing and near <= most + gap and far >= least - gap
                ):
                    contacts[cell] = 1
