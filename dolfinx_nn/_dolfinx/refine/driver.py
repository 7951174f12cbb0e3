"""``refine_geometric``: check the input, cut the cells, and build the new mesh."""

from numbers import Integral, Real
from typing import Any, NamedTuple

import basix.ufl
import dolfinx
import numpy as np
import ufl
from dolfinx import graph
from dolfinx.mesh import GhostMode, Mesh, MeshTags, create_cell_partitioner, create_mesh
from numpy.typing import ArrayLike, NDArray

from dolfinx_nn._dolfinx.extract import geometry_dofmap
from dolfinx_nn._dolfinx.refine.routing import Nodes
from dolfinx_nn._dolfinx.refine.subdivision import Cells, Patches, grade, separate, uncut
from dolfinx_nn._dolfinx.refine.tags import carry, check_tags
from dolfinx_nn._dolfinx.refine.vertices import check_precision, find_singular, read_points
from dolfinx_nn._mpi.collectives import raise_together


class Refinement(NamedTuple):
    """A refined mesh and its tags, which are None where none were given."""

    mesh: Mesh
    cell_tags: MeshTags | None
    facet_tags: MeshTags | None


def refine_geometric(
    msh: Mesh,
    points: ArrayLike,
    layers: int,
    *,
    sigma: float = 0.25,
    cell_tags: MeshTags | None = None,
    facet_tags: MeshTags | None = None,
) -> Refinement:
    """Grade a mesh geometrically towards some of its vertices. Collective.

    Each cell at a point becomes ``1 + tdim * layers`` cells, and all others stay as they are. An
    edge that joins two of the points is halved first. The result conforms, and has the same cells
    on any number of ranks.

    Args:
        msh: A mesh of straight intervals, triangles or tetrahedra. It is left unchanged.
        points: Coordinates of vertices, ``(n, gdim)`` or padded with zeros to ``(n, 3)``, or one
            point. The ranks may give different points: all are used.
        layers: How often the cells at each point shrink.
        sigma: The factor by which they shrink, in (0, 1).
        cell_tags: Tags that the parts of each cell inherit.
        facet_tags: Tags that the parts of each facet inherit.

    Returns:
        ``.mesh``, newly partitioned, with the dtype and ghost mode of ``msh``, and its
        ``.cell_tags`` and ``.facet_tags``.

    Raises:
        ValueError: On all ranks, if a point is no vertex, the mesh cannot be refined, or the
            precision of its coordinates cannot hold that many layers.
    """
    if not isinstance(msh, Mesh):
        raise TypeError(f"msh must be a DOLFINx Mesh, not {type(msh).__name__}.")
    comm, tdim, gdim = msh.comm, msh.topology.dim, msh.geometry.dim
    with raise_together(comm):
        _check_mesh(msh)
        _check_grading(layers, sigma)
        check_tags("cell_tags", cell_tags, msh, tdim)
        check_tags("facet_tags", facet_tags, msh, tdim - 1)
        rows = read_points(points, gdim)
    layers, sigma = int(layers), float(sigma)
    if len(set(comm.allgather((layers, sigma, cell_tags is None, facet_tags is None)))) > 1:
        raise ValueError(
            "All ranks must give the same layers and sigma, and the same kinds of tags."
        )

    index_map = msh.geometry.index_map()
    numbers = np.concatenate([np.arange(*index_map.local_range), index_map.ghosts])
    x = msh.geometry.x[:, :gdim].astype(np.float64)
    coarse = geometry_dofmap(msh)[: msh.topology.index_map(tdim).size_local]
    singular = find_singular(msh, rows)[coarse]
    touched = singular.any(axis=1) & (layers > 0)
    cut, kept = np.flatnonzero(touched), np.flatnonzero(~touched)

    table = Nodes(comm, x[: index_map.size_local])
    parts = [uncut(numbers[coarse[kept]], kept)]
    if comm.allreduce(len(cut)):
        patches = Patches(uncut(numbers[coarse[cut]], cut), x[coarse[cut]], singular[cut])
        patches = separate(patches, table)
        check_precision(msh, patches, layers, sigma)
        parts.append(grade(patches, table, layers, sigma))
    cells = Cells(*(np.concatenate(arrays) for arrays in zip(*parts)))

    fine = _create_like(msh, *table.in_rank_order(cells.nodes))
    return Refinement(fine, carry(cell_tags, msh, fine, cells), carry(facet_tags, msh, fine, cells))


def _check_mesh(msh: Mesh) -> None:
    geometry, tdim = msh.geometry, msh.topology.dim
    cmaps = geometry.cmaps if hasattr(geometry, "cmaps") else [geometry.cmap]
    name = msh.topology.cell_name() if len(cmaps) == 1 else "mixed"
    if name not in ("interval", "triangle", "tetrahedron"):
        raise ValueError(
            f"Cannot refine {name} cells: only intervals, triangles and tetrahedra can be refined."
        )
    if cmaps[0].degree != 1:
        raise ValueError(
            f"Cannot refine a curved mesh: its geometry has degree {cmaps[0].degree}, not 1."
        )
    if not np.isfinite(msh.geometry.x).all():
        raise ValueError("Cannot refine a mesh whose coordinates are not all finite.")
    vertices, nodes = msh.topology.connectivity(tdim, 0).array, geometry_dofmap(msh).ravel()
    node_of_vertex = np.empty(vertices.max(initial=0) + 1, nodes.dtype)
    node_of_vertex[vertices] = nodes
    if (node_of_vertex[vertices] != nodes).any():
        raise ValueError("Cannot refine a periodic mesh: a vertex has more than one position.")


def _check_grading(layers: int, sigma: float) -> None:
    if not isinstance(layers, Integral):
        raise TypeError(f"layers must be an integer, not {layers!r}.")
    if layers < 0:
        raise ValueError(f"layers must be at least 0, not {layers}.")
    if not isinstance(sigma, Real):
        raise TypeError(f"sigma must be a number, not {sigma!r}.")
    if not 0 < sigma < 1:
        raise ValueError(f"sigma must lie strictly between 0 and 1, not {sigma}.")


def _create_like(msh: Mesh, cells: NDArray, x: NDArray) -> Mesh:
    """Build a mesh with the cell type, dtype, ghost mode and name of ``msh``. Collective."""
    comm, topology, gdim = msh.comm, msh.topology, msh.geometry.dim
    # On a manifold, any number of cells may meet in a facet.
    links = 2 if gdim == topology.dim else 2**30
    partitioner = None
    if comm.size > 1:
        # A mesh shows its ghost mode only where ranks meet. If none do, ghosts are the safe choice.
        ghost_cells, ghost_vertices = (
            comm.allreduce(topology.index_map(dim).num_ghosts) for dim in (topology.dim, 0)
        )
        mode = GhostMode.none if ghost_vertices and not ghost_cells else GhostMode.shared_facet
        # ParMETIS, the default, fails on a rank whose cells have no neighbours.
        method = getattr(graph, "partitioner_scotch", graph.partitioner)
        more: list[Any] = [] if dolfinx.__version__.startswith("0.10") else [links]
        partitioner = create_cell_partitioner(method(), mode, *more)
    dtype = msh.geometry.x.dtype
    element = basix.ufl.element("Lagrange", topology.cell_name(), 1, shape=(gdim,), dtype=dtype)
    fine = create_mesh(comm, cells, ufl.Mesh(element), x, partitioner, links)
    fine.name = msh.name
    return fine
