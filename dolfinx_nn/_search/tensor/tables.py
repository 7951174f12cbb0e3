"""The tensors that the search reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._geometry.geometry import Geometry
from dolfinx_nn._reference.cells import CELLS, Cell
from dolfinx_nn._search.frames import all_neighbours
from dolfinx_nn._search.index import build_index
from dolfinx_nn._search.tensor.boxes import build_levels
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.programs import MeshKind
from dolfinx_nn._torch import untraced


class Level(NamedTuple):
    """One level of a tree of boxes. Each table is ``(parents, entries, children of a parent)``.

    Attributes:
        boxes: The centre, the half widths and, if any box is turned, its axes by rows.
        anchors: A point of the mesh in each box.
    """

    boxes: Tensor
    anchors: Tensor


class TensorIndex(NamedTuple):
    """A mesh, prepared for the search.

    Attributes:
        kind: The kind of mesh.
        x: ``(nnodes, gdim)`` coordinates.
        nodes: ``(ncells, nodes per cell)`` rows of ``x``.
        frames: For each cell: the origin and the inverse Jacobian of its affine approximation;
            then, unless all cells are affine, its bend.
        maps: The inputs of :class:`Map` for each cell. None if all are affine.
        neighbours: ``(ncells * nfacets,)`` the cell across each facet, or -1.
        grids: For each of the nested grids: corner, bins per length, bins per axis, first bin.
        seeds: For each bin, a cell to start from, -1 for none, or ``-2 - grid``.
        levels: The tree of boxes, from the top. The last level holds the cells' own boxes.
        leaves: The cell in each box of the last level.
        sizes: ``(ncells,)`` the longest side of each cell's box.
        planes: ``(1 + tdim, nfacets, 1)``. The reference cell is where ``(1, *X) @ planes >= 0``.
        faces: For each face onto which a point can be projected, along the second axis: its
            number, its dimension, a vertex, and edges that span it, padded with zeros.
        points: ``(nodes per cell, tdim)`` the reference nodes, drawn a little towards the centre.
    """

    kind: MeshKind
    x: Tensor
    nodes: Tensor
    frames: Tensor
    maps: Tensor | None
    neighbours: Tensor
    grids: Tensor
    seeds: Tensor
    levels: tuple[Level, ...]
    leaves: Tensor
    sizes: Tensor
    planes: Tensor
    faces: Tensor
    points: Tensor

    @property
    def cell(self) -> Cell:
        """The reference cell."""
        return CELLS[self.kind.cell]


def build_tensor_index(geometry: Geometry, device: torch.device | str) -> TensorIndex:
    """Prepare the search. The tensors are real ones even during a trace, so they can be kept."""
    mesh, cell, gdim = geometry.mesh, CELLS[geometry.kind.cell], geometry.kind.gdim
    index = build_index(geometry)
    hints, neighbours = index.hints, all_neighbours(index.frames)
    grids = hints.grids[:, [*range(gdim), *range(3, 3 + gdim), *range(6, 6 + gdim), 9]]
    levels, leaves, sizes = build_levels(geometry, neighbours)
    frames = [geometry.origins, geometry.inverse_jacobians]
    if not geometry.kind.affine:
        frames.append(geometry.bend[:, None])

    def tensor(array: Floats | Ints) -> Tensor:
        with untraced():
            return torch.tensor(np.ascontiguousarray(array), device=device)

    return TensorIndex(
        kind=geometry.kind,
        x=tensor(mesh.x),
        nodes=tensor(mesh.nodes),
        frames=tensor(np.hstack(frames)),
        maps=None if geometry.kind.affine else tensor(geometry.maps),
        neighbours=tensor(neighbours.ravel()),
        grids=tensor(grids),
        seeds=tensor(hints.seeds),
        levels=tuple(Level(*map(tensor, level)) for level in levels),
        leaves=tensor(leaves),
        sizes=tensor(sizes),
        planes=tensor(cell.planes.T[:, :, None]),
        faces=tensor(_faces(cell, min(cell.tdim, gdim - 1)).T[:, :, None]),
        points=tensor(0.9 * geometry.points + 0.1 * geometry.points.mean(axis=0)),
    )


def _faces(cell: Cell, highest: int) -> Floats:
    """A row for each face of at most this dimension."""
    return np.array(
        [
            [k, len(edges), *vertex, *edges.ravel(), *np.zeros((highest - len(edges)) * cell.tdim)]
            for k, (_, vertex, edges) in enumerate(cell.faces)
            if len(edges) <= highest
        ]
    )
