"""The maps of a mesh's cells, as a function of its nodes."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from dolfinx_nn._geometry.frames import build_frames, build_maps
from dolfinx_nn._reference.cells import CELLS, check_degree
from dolfinx_nn._space import Floats, Mesh
from dolfinx_nn._symbolic.programs import MeshKind
from dolfinx_nn._symbolic.tabulate import node_points


class Geometry:
    """Each cell's map, and an affine approximation of it. Nobody writes to the arrays.

    Attributes:
        mesh: The cells.
        kind: What the programs need to know of them.
        origins: ``(ncells, gdim)`` the image of the reference origin; approximately in a bent cell.
        inverse_jacobians: ``(ncells, tdim * gdim)`` matrices ``K``, by rows. ``K @ (x - origin)``
            gives reference coordinates; approximately in a bent cell.
        bend: ``(ncells,)`` how far a cell's map is from that approximation, in reference
            coordinates. It is 0 for an affine cell. Empty if all are.
        bulge: ``(ncells, gdim)`` how far a cell may reach beyond its nodes. Empty if none does.
    """

    def __init__(self, mesh: Mesh) -> None:
        check_degree(mesh.cell, mesh.element.degree, geometry=True)
        gdim, tdim = mesh.gdim, CELLS[mesh.cell].tdim
        self.mesh, self.points = mesh, node_points(mesh.cell, mesh.element)
        self.frames, self.bend = build_frames(mesh, self.points)
        self.kind = MeshKind(mesh.cell, gdim, mesh.element.degree, affine=len(self.bend) == 0)
        self.origins = self.frames[:, gdim * gdim : gdim * gdim + gdim].copy()
        self.inverse_jacobians = self.frames[:, : tdim * gdim].copy()
        self.bulge = np.empty((0, 0))
        if not self.kind.affine:
            self.maps, self.bulge = build_maps(mesh, self.points, self.frames, self.bend)

    @cached_property
    def maps(self) -> Floats:
        """``(ncells, 1 + gdim * nodes per cell)`` the inputs of :class:`Map`, about the origins."""
        return build_maps(self.mesh, self.points, self.frames, self.bend)[0]


def build_geometry(mesh: Mesh) -> Geometry:
    """Compute the maps of a mesh's cells.

    Raises:
        ValueError: If a cell is degenerate or folded, or has a coordinate that is not finite.
    """
    return Geometry(mesh)
