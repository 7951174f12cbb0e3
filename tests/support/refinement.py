"""Judging a refined mesh from its gathered coordinates alone."""

import itertools
import math
from collections import Counter

import numpy as np
from dolfinx import mesh
from mpi4py import MPI

from support import meshes


def simplices(msh, dim=None, entities=None):
    """Return the corners ``(n, dim + 1, gdim)`` of all ranks' owned entities, or of those given."""
    dim = msh.topology.dim if dim is None else dim
    msh.topology.create_connectivity(dim, msh.topology.dim)
    owned = msh.topology.index_map(dim).size_local
    entities = np.arange(owned, dtype=np.int32) if entities is None else entities[entities < owned]
    x = _corners(msh, dim, entities)[:, :, : msh.geometry.dim]
    return np.concatenate(msh.comm.allgather(x)).astype(np.float64)


def as_set(corners):
    return {frozenset(map(tuple, simplex)) for simplex in corners.tolist()}


def widths(corners):
    """Return the singular values of each simplex's edges from its first corner."""
    return np.linalg.svd(corners[:, 1:] - corners[:, :1], compute_uv=False)


def volumes(corners):
    return widths(corners).prod(axis=1) / math.factorial(corners.shape[1] - 1)


def boundary(msh):
    """Return the corners of the facets that DOLFINx's topology gives a single cell.

    ``exterior_facet_indices`` would add the points where ranks meet in 1D, unless there are ghosts.
    """
    topology, dim = msh.topology, msh.topology.dim - 1
    topology.create_connectivity(dim + 1, dim)
    index_map, owned = topology.index_map(dim), topology.index_map(dim + 1).size_local
    facets = index_map.local_to_global(
        topology.connectivity(dim + 1, dim).array[: owned * (dim + 2)]
    )
    counts = msh.comm.allreduce(np.bincount(facets, minlength=index_map.size_global))
    return simplices(msh, dim, np.flatnonzero(counts[slice(*index_map.local_range)] == 1))


def assert_conforming(fine, coarse, rtol=1e-12):
    """A hanging or doubled vertex would add boundary, and an overlap or a gap changes volume."""
    cells = simplices(fine)
    assert volumes(cells).min() > 0
    np.testing.assert_allclose(volumes(cells).sum(), volumes(simplices(coarse)).sum(), rtol=rtol)
    outside = boundary(fine)
    np.testing.assert_allclose(volumes(outside).sum(), volumes(boundary(coarse)).sum(), rtol=rtol)

    # Sums cannot see the smallest cells, but Euler's number and counts of facets can.
    assert _euler(cells) == _euler(simplices(coarse))
    facets = _faces(cells, cells.shape[1] - 1)
    assert {facet for facet, count in facets.items() if count == 1} == as_set(outside)


def _corners(msh, dim, entities):
    return msh.geometry.x[mesh.entities_to_geometry(msh, dim, entities)[:, : dim + 1]]


def _faces(corners, size):
    cells = as_set(corners)
    assert len(cells) == len(corners)
    return Counter(frozenset(f) for cell in cells for f in itertools.combinations(cell, size))


def _euler(corners):
    return sum((-1) ** k * len(_faces(corners, k)) for k in range(1, corners.shape[1] + 1))


def where(msh, dim, rule):
    """Return the local entities whose corners ``(n, dim + 1, 3)`` the rule accepts."""
    msh.topology.create_connectivity(dim, msh.topology.dim)
    index_map = msh.topology.index_map(dim)
    entities = np.arange(index_map.size_local + index_map.num_ghosts, dtype=np.int32)
    return entities[rule(_corners(msh, dim, entities))]


def at_random(msh, dim, share, seed):
    """Choose entities by their coordinates, so alike on any number of ranks."""
    weights = np.random.default_rng(seed).uniform(100, 200, 3)
    return where(msh, dim, lambda x: (x.sum(axis=1) @ weights + 0.123 * seed) % 1 < share)


def tag(msh, dim, rule, dtype=np.int32):
    """Tag each local entity by its midpoint, unless the rule gives 0."""
    entities = where(msh, dim, lambda x: slice(None))
    values = rule(_corners(msh, dim, entities).mean(axis=1)).astype(dtype)
    return mesh.meshtags(msh, dim, entities[values != 0], values[values != 0])


def thick_l(comm, height=1, **options):
    """The L-shape times (0, 1), with the re-entrant edge on the z axis."""
    x, cells = meshes.arrays(meshes.box(MPI.COMM_SELF, "tetrahedron", (1, 1, height)))
    parts = [(x * signs, cells) for signs in [(1, 1, 1), (-1, 1, 1), (-1, -1, 1)]]
    return meshes.from_arrays(comm, "tetrahedron", *meshes.merged(*parts), **options)
