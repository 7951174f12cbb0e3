"""Meshes for the tests, the same on any number of ranks."""

import functools
import itertools

import basix
import basix.ufl
import dolfinx
import numpy as np
from dolfinx import graph, mesh
from dolfinx.mesh import GhostMode

SIMPLICES = ("interval", "triangle", "tetrahedron")
CELLS = (*SIMPLICES, "quadrilateral", "hexahedron", "prism", "pyramid")
OLD = dolfinx.__version__.startswith("0.10")
# The highest degrees that DOLFINx itself can build without crashing.
HIGHEST = dict.fromkeys(["prism", "pyramid"], 1 if OLD else 2)

# The cells that fill a unit cube, by its corners (bit k of a corner is coordinate k; 8 is the
# centre).
_FILLINGS = {
    "interval": [[0, 1]],
    "triangle": [[0, 1, 3], [0, 2, 3]],
    "quadrilateral": [[0, 1, 2, 3]],
    "tetrahedron": [[0, a, a + b, 7] for a, b in itertools.permutations((1, 2, 4), 2)],
    "hexahedron": [list(range(8))],
    "prism": [[0, 1, 3, 4, 5, 7], [0, 2, 3, 4, 6, 7]],
    "pyramid": [
        [c for c in range(8) if c & bit == side * bit] + [8] for bit in (1, 2, 4) for side in (0, 1)
    ],
}


def from_arrays(
    comm,
    cell_name,
    x,
    cells,
    degree=1,
    dtype=np.float64,
    ghost_mode=GhostMode.none,
    scattered=False,
):
    """Build a mesh from nodes ``(n, gdim)`` and cells that every rank gives whole.

    The nodes of a cell are equispaced and in Basix's order. ``scattered`` cells may be isolated.
    """
    x = np.asarray(x, dtype=dtype).reshape(len(x), -1)
    cells = np.asarray(cells, dtype=np.int64)
    variant = basix.LagrangeVariant.equispaced if degree > 2 else basix.LagrangeVariant.unset
    element = basix.ufl.element(
        "Lagrange", cell_name, degree, lagrange_variant=variant, shape=x.shape[1:], dtype=dtype
    )
    # ParMETIS, the default, fails on a rank whose cells have no neighbours.
    method = graph.partitioner_scotch if len(cells) == 1 or scattered else graph.partitioner
    if comm.rank != 0:
        x, cells = x[:0], cells[:0]
    partitioner = cell_partitioner(method(), ghost_mode, 2) if comm.size > 1 else None
    return mesh.create_mesh(comm, cells, element, x, partitioner=partitioner)


def cell_partitioner(method, ghost_mode, links):
    """In DOLFINx 0.10 too, which takes no number of links."""
    more = [] if OLD else [links]
    return mesh.create_cell_partitioner(method, ghost_mode, *more)


def box(
    comm,
    cell_name,
    n,
    *,
    jitter=0.0,
    order=1,
    warp=None,
    shuffle=False,
    scale=1.0,
    shift=0.0,
    seed=0,
    dtype=np.float64,
    ghost_mode=GhostMode.none,
):
    """Mesh ``scale * warp([0, 1]^tdim) + shift``.

    Args:
        comm: The communicator.
        cell_name: One of ``CELLS``.
        n: Cubes along each axis, one number or one per axis.
        jitter: Largest move of a vertex along an axis, in units of the spacing. Boundary vertices
            slide along the boundary. Up to 0.15 keeps every kind of cell valid.
        order: Degree of the geometry.
        warp: Maps nodes ``(n, tdim)`` to ``(n, gdim)``.
        shuffle: Renumber nodes and cells, and turn or mirror each cell at random.
        scale: Factor, one number or one per axis.
        shift: Offset, one number or one per axis.
        seed: Seed of the jitter and the shuffle.
        dtype: Type of the coordinates.
        ghost_mode: DOLFINx's ghost mode.
    """
    rng = np.random.default_rng(seed)
    n = np.broadcast_to(n, basix.geometry(basix.CellType[cell_name]).shape[1])
    lattice, cells = _fill(cell_name, np.indices(n).reshape(len(n), -1).T)
    x = lattice + jitter * rng.uniform(-1, 1, lattice.shape) * ((lattice > 0) & (lattice < n))
    if shuffle:
        turns = _symmetries(cell_name)
        cells = np.take_along_axis(cells, turns[rng.integers(len(turns), size=len(cells))], axis=1)
    if order > 1:
        x, cells = _raise_order(cell_name, lattice, x, cells, order)
    x = x / n
    if warp is not None:
        x = np.asarray(warp(x))
    if shuffle:
        numbers = rng.permutation(len(x))
        x, cells = x[np.argsort(numbers)], rng.permutation(numbers[cells])
    return from_arrays(comm, cell_name, scale * x + shift, cells, order, dtype, ghost_mode)


def lshape(comm, n=1, jitter=0.0, *, seed=0, **options):
    """Mesh ``(-1, 1)^2`` without the quadrant ``x > 0, y < 0``, with ``6 n^2`` triangles."""
    return _notched(comm, "triangle", (1, -1), n, jitter, seed, options)


def fichera(comm, n=1, jitter=0.0, *, seed=0, **options):
    """Mesh ``(-1, 1)^3`` without the octant ``x, y, z > 0``, with ``42 n^3`` tetrahedra."""
    return _notched(comm, "tetrahedron", (1, 1, 1), n, jitter, seed, options)


def arrays(msh):
    """The nodes ``(n, gdim)`` and cells of a mesh on one rank."""
    return msh.geometry.x[:, : msh.geometry.dim].copy(), geometry_dofmap(msh).copy()


def geometry_dofmap(msh):
    """The nodes of each cell, in DOLFINx 0.10 too."""
    return msh.geometry.dofmaps[0] if hasattr(msh.geometry, "dofmaps") else msh.geometry.dofmap


def merged(*parts):
    """Join pairs of nodes and cells. Nodes at the same place become one, and unused ones go."""
    corners = np.concatenate([x[cells] for x, cells in parts]) + 0.0
    x, cells = np.unique(corners.reshape(-1, corners.shape[2]), axis=0, return_inverse=True)
    return x, cells.reshape(corners.shape[:2])


def _notched(comm, cell_name, notch, n, jitter, seed, options):
    cubes = np.indices((2 * n,) * len(notch)).reshape(len(notch), -1).T - n
    x, cells = _fill(cell_name, cubes[((cubes + 0.5) * notch < 0).any(axis=1)])
    on_notch = (x * notch >= 0).all(axis=1, keepdims=True)
    free = (np.abs(x) < n) & ~(on_notch & (x == 0))
    x = x + jitter * np.random.default_rng(seed).uniform(-1, 1, x.shape) * free
    return from_arrays(comm, cell_name, x / n, cells, **options)


def _fill(cell_name, cubes):
    """Return the vertices and cells that fill the unit cubes with these lowest corners."""
    tdim = cubes.shape[1]
    corners = np.vstack([2 * (np.arange(8)[:, None] >> np.arange(tdim) & 1), np.ones(tdim, int)])
    doubled = 2 * cubes[:, None, None] + corners[_FILLINGS[cell_name]]
    first, cells = _merge(doubled.reshape(-1, *doubled.shape[2:]))
    return doubled.reshape(-1, tdim)[first] / 2, cells


def _merge(keys):
    """Number equal integer points ``(cells, nodes, tdim)`` alike; also give a place of each."""
    flat = keys.reshape(-1, keys.shape[2]) - keys.min()
    codes = np.ravel_multi_index(flat.T, flat.max(axis=0) + 1)
    _, first, numbers = np.unique(codes, return_index=True, return_inverse=True)
    return first, numbers.reshape(keys.shape[:2])


def _raise_order(cell_name, lattice, x, cells, order):
    cell, family = basix.CellType[cell_name], basix.ElementFamily.P
    nodes = basix.create_element(family, cell, order, basix.LagrangeVariant.equispaced).points
    weights = basix.create_element(family, cell, 1).tabulate(0, nodes)[0, :, :, 0]
    first, numbers = _merge(np.rint(2 * order * weights @ lattice[cells]).astype(int))
    return (weights @ x[cells]).reshape(-1, x.shape[1])[first], numbers


@functools.cache
def _symmetries(cell_name):
    """Return the orders of a cell's vertices that keep its edges."""
    vertices, edges = basix.topology(basix.CellType[cell_name])[:2]
    a, b = np.array(edges).T
    joined = np.zeros((len(vertices),) * 2, bool)
    joined[a, b] = joined[b, a] = True
    orders = np.array(list(itertools.permutations(range(len(vertices)))))
    return orders[joined[orders[:, a], orders[:, b]].all(axis=1)]
