"""Carrying cell and facet tags from parents to children."""

import basix
import numpy as np
from dolfinx.mesh import Mesh, MeshTags, meshtags
from numpy.typing import NDArray

from dolfinx_nn._dolfinx.refine.routing import fetch, route_to_rows
from dolfinx_nn._dolfinx.refine.subdivision import Cells
from dolfinx_nn._mpi.collectives import allgather_rows


def check_tags(name: str, tags: MeshTags | None, msh: Mesh, dim: int) -> None:
    """Refuse anything but None and tags of this mesh's entities of dimension ``dim``."""
    if tags is None:
        return
    if not isinstance(tags, MeshTags):
        raise TypeError(f"{name} must be MeshTags or None, not {type(tags).__name__}.")
    if getattr(tags.topology, "_cpp_object", tags.topology) is not msh.topology._cpp_object:
        raise ValueError(f"{name} belong to another mesh.")
    if tags.dim != dim:
        raise ValueError(f"{name} must have dimension {dim}, not {tags.dim}.")
    index_map = msh.topology.index_map(dim)
    values = np.empty(index_map.size_local + index_map.num_ghosts, tags.values.dtype)
    if ((tags.indices < 0) | (tags.indices >= len(values))).any():
        raise ValueError(f"{name} have indices that are no entities of the mesh.")
    values[tags.indices] = tags.values
    if not np.array_equal(values[tags.indices], tags.values, equal_nan=True):
        raise ValueError(f"{name} give one entity two different values.")


def carry(tags: MeshTags | None, coarse: Mesh, fine: Mesh, cells: Cells) -> MeshTags | None:
    """Tag the entities of ``fine`` that are part of a tagged one, ghosts included. Collective.

    Args:
        tags: Cell or facet tags of ``coarse``.
        coarse: The mesh before refinement.
        fine: The mesh after it.
        cells: The cells that this rank passed to ``create_mesh``.
    """
    if tags is None:
        return None
    # A child's entity is part of its parent's if both are spanned by the same vertices.
    vertices = np.array(basix.topology(coarse.basix_cell())[tags.dim])
    entity_of_support = np.full(2 ** cells.nodes.shape[1], -1, np.int8)
    entity_of_support[(1 << vertices).sum(axis=1)] = np.arange(len(vertices))
    entity = entity_of_support[np.bitwise_or.reduce(cells.supports[:, vertices], axis=2)]
    inherited = _table(tags, coarse)[_entities(coarse, tags.dim)[cells.parents[:, None], entity]]
    inherited["tagged"] &= entity >= 0

    arrived = fetch(fine.comm, inherited, fine.topology.original_cell_index)
    tagged = arrived["tagged"]
    indices, first = np.unique(_entities(fine, tags.dim)[tagged], return_index=True)
    result = meshtags(fine, tags.dim, indices, arrived["value"][tagged][first])
    result.name = tags.name
    return result


def _entities(msh: Mesh, dim: int) -> NDArray:
    """Return each local cell's entities of dimension ``dim``. Collective."""
    tdim = msh.topology.dim
    msh.topology.create_connectivity(tdim, dim)
    msh.topology.create_connectivity(dim, tdim)
    return msh.topology.connectivity(tdim, dim).array.reshape(-1, 1 if dim == tdim else tdim + 1)


def _table(tags: MeshTags, msh: Mesh) -> NDArray:
    """Return ``(tagged, value)`` for each local entity, whichever rank tagged it. Collective."""
    comm, index_map = msh.comm, msh.topology.index_map(tags.dim)
    dtype = allgather_rows(comm, tags.values[:1]).dtype
    table = np.zeros(
        index_map.size_local + index_map.num_ghosts, [("tagged", bool), ("value", dtype)]
    )
    table["tagged"][tags.indices] = True
    table["value"][tags.indices] = tags.values

    owned, ghosts = np.split(table, [index_map.size_local])
    route, rows = route_to_rows(comm, owned, index_map.ghosts)
    offered = route.send(ghosts)
    news = offered["tagged"] & ~owned["tagged"][rows]
    owned[rows[news]] = offered[news]
    ghosts[:] = route.answer(owned[rows])
    return table
