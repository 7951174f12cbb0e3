"""From the user's mesh to a plan, and from a plan to a DOLFINx mesh with its tags."""

import numpy as np
from dolfinx.mesh import Mesh, MeshTags

from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt.base import Limits, descendants
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.simplex import dimensions
from dolfinx_nn._fenics.compat import coordinate_maps
from dolfinx_nn._fenics.refine.build import build
from dolfinx_nn._fenics.refine.cells import ChildCells
from dolfinx_nn._fenics.refine.distributed import NodeTable
from dolfinx_nn._fenics.refine.driver import Refinement
from dolfinx_nn._fenics.refine.marks import mark
from dolfinx_nn._fenics.refine.singularities import singularities
from dolfinx_nn._fenics.refine.tags import carry
from dolfinx_nn._fenics.refine.topology import owned_cells, vertex_nodes
from dolfinx_nn._mpi.collectives import allgather_rows

MARGIN = 256
"""The thinnest cell is at least this many roundings of its coordinates thick."""


class Mesher:
    """Builds the meshes of plans. Every rank holds a whole plan, but only its part of a mesh.

    Collective.

    Attributes:
        coarse: The plan of the user's mesh. It is the same on any number of ranks.
    """

    def __init__(self, msh: Mesh, cell_tags: MeshTags | None, facet_tags: MeshTags | None) -> None:
        self._msh = msh
        self._tags = cell_tags, facet_tags
        self.comm = comm = msh.comm
        precision = np.finfo(msh.geometry.x.dtype)
        # The squares of the cells' volumes must not underflow.
        smallest = MARGIN * float(precision.tiny) ** (0.5 / msh.topology.dim)
        curved = coordinate_maps(msh)[0].degree > 1
        limits = Limits(MARGIN * float(precision.eps), smallest, curved)
        local = vertex_nodes(msh)[: owned_cells(msh)]
        numbers = allgather_rows(comm, msh.geometry.input_global_indices[local])
        corners = allgather_rows(comm, msh.geometry.x[local, : msh.geometry.dim])
        _, first, nodes = np.unique(numbers, return_index=True, return_inverse=True)
        nodes = nodes.reshape(numbers.shape)
        x = corners.reshape(-1, msh.geometry.dim)[first].astype(np.float64)
        order = np.lexsort(nodes.T)
        is_singular = _singular_edges(msh, cell_tags, facet_tags)
        tags = _cell_values(msh, cell_tags)
        is_tagged = _tagged_facets(msh, facet_tags)
        self.coarse = Plan.coarse(
            x, nodes[order], is_singular[order], tags[order], is_tagged[order], limits
        )
        # For each cell of that plan, its local number if this rank owns it.
        self._local = order - sum(comm.allgather(len(local))[: comm.rank])

    def build(self, plan: Plan) -> tuple[Refinement, Ints]:
        """The mesh, and for each of its cells in global order, the place in ``plan.graded``."""
        msh = self._msh
        comm = msh.comm
        x, graded = plan.graded
        cells = descendants(graded, plan.base.cells)
        parents = self._local[cells.parents]
        own = np.flatnonzero((parents >= 0) & (parents < owned_cells(msh)))
        cells = ChildCells(cells.nodes[own], parents[own], cells.weights[own])
        fine = build(msh, cells, NodeTable(comm, np.array_split(x, comm.size)[comm.rank]))
        original = allgather_rows(comm, fine.topology.original_cell_index[: owned_cells(fine)])
        cell_tags, facet_tags = (carry(tags, msh, fine, cells) for tags in self._tags)
        return Refinement(fine, cell_tags, facet_tags), allgather_rows(comm, own)[original]


def _singular_edges(msh: Mesh, cell_tags: MeshTags | None, facet_tags: MeshTags | None) -> Mask:
    """``(cells of all ranks, columns)``: the edges that ``singularities`` finds. Collective."""
    tdim = msh.topology.dim
    edges = singularities(msh, cell_tags=cell_tags, facet_tags=facet_tags)["edges"]
    marks = mark(msh, np.zeros(len(msh.geometry.x), bool), edges, facets=np.empty(0, np.int32))
    return (allgather_rows(msh.comm, marks) < tdim) & (dimensions(tdim + 1) == 1)


def _cell_values(msh: Mesh, cell_tags: MeshTags | None) -> Floats:
    """``(cells of all ranks,)``: their tags, or minus infinity. Collective."""
    values = np.full(len(vertex_nodes(msh)), -np.inf)
    if cell_tags is not None:
        values[cell_tags.indices] = cell_tags.values
    return allgather_rows(msh.comm, values[: owned_cells(msh)])


def _tagged_facets(msh: Mesh, facet_tags: MeshTags | None) -> Mask:
    """``(cells of all ranks, columns)``: the tagged facets, and their sides. Collective."""
    none = np.empty(0, np.int32)
    facets = none if facet_tags is None else facet_tags.indices
    marks = mark(msh, np.zeros(len(msh.geometry.x), bool), none, facets)
    return allgather_rows(msh.comm, marks) < msh.topology.dim
