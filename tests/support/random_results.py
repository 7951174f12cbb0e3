"""Random meshes, fields and formulas, with true values from Basix and NumPy alone."""

from collections import Counter
from typing import NamedTuple

import basix
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import elements, fields, meshes, oracle

STEP = 1e-3
_OFFSETS, _WEIGHTS = np.array([-2, -1, 1, 2]) * STEP, np.array([1, -8, 8, -1]) / (12 * STEP)


class Placed(NamedTuple):
    """A mesh that is about ``unit @ matrix + shift`` for points of the unit cube."""

    msh: mesh.Mesh
    matrix: np.ndarray
    shift: float

    def unit(self, x):
        return (x - self.shift) @ np.linalg.inv(self.matrix)

    def displacement(self, x):
        """A smooth one, which folds no cell."""
        unit = self.unit(x)
        return (0.04 * np.sin(2 * np.roll(unit, 1, axis=1) + 1) + 0.3 * unit) @ self.matrix


def random_mesh(rng, comm, cell):
    """Shuffled, and perhaps distorted, curved, lifted, holed, graded, sheared, scaled, shifted."""
    tdim = len(basix.topology(basix.CellType[cell])) - 1
    order = min(int(rng.choice([1, 1, 2])), meshes.HIGHEST.get(cell, 2))
    warp = rng.choice([None, None, fields.bend, fields.dome if tdim < 3 else None])
    n = rng.integers(1, 6 - tdim, tdim) + (tdim < 3)
    options = {"jitter": rng.choice([0, 0.1]), "order": order, "warp": warp, "shuffle": True}
    x, cells = meshes.arrays(meshes.box(MPI.COMM_SELF, cell, n, seed=rng.integers(99), **options))
    kept = rng.random(len(cells)) >= rng.choice([0, 0.3])
    kept[0] = True
    x, cells = meshes.merged((x, cells[kept]))
    gdim = x.shape[1]
    turn = np.linalg.qr(rng.normal(size=(gdim, gdim)))[0] if rng.random() < 0.6 else np.eye(gdim)
    stretch = 10 ** rng.uniform(rng.choice([0, -2]) * (gdim == tdim), 0, gdim)
    shear = np.eye(gdim) + rng.choice([0, 1]) * np.triu(rng.uniform(-1, 1, (gdim, gdim)), 1)
    scale = 10.0 ** rng.choice([0, 0, -6, 6])
    matrix, shift = scale * shear * stretch @ turn, scale * rng.choice([0, 1.1, 100])
    x, ghosts = x @ matrix + shift, rng.choice([mesh.GhostMode.none, mesh.GhostMode.shared_facet])
    msh = meshes.from_arrays(comm, cell, x, cells, order, ghost_mode=ghosts, scattered=True)
    if cell in meshes.SIMPLICES and order == 1 and rng.random() < 0.4:
        corner, layers = x[rng.integers(len(x), size=1)], int(rng.integers(1, 4))
        msh = dnn.refine_geometric(msh, corner, layers, sigma=rng.uniform(0.15, 0.7)).mesh
    return Placed(msh, matrix, shift)


def random_element(rng, msh):
    """Lagrange, or any other element of the mesh's cell."""
    cell, solid = msh.topology.cell_name(), msh.geometry.dim == msh.topology.dim
    names = [name for name, own in elements.CASES if own == cell]
    names = [name for name in names if solid or name not in ("mixed", "vector MINI")]
    if names and rng.random() < 0.75:
        return elements.make(str(rng.choice(names)), cell)
    degree = int(rng.integers(1, meshes.HIGHEST.get(cell, 2) + 1))
    shape = [None, (2,), (2, 2)][rng.integers(3)]
    return fields.lagrange(msh, degree, shape, discontinuous=bool(rng.random() < 0.3))


def jacobians(msh, X):
    """``(owned cells, len(X), gdim, tdim)``."""
    element = msh.ufl_domain().ufl_coordinate_element().basix_element
    owned = msh.topology.index_map(msh.topology.dim).size_local
    nodes = msh.geometry.x[meshes.geometry_dofmap(msh)[:owned], : msh.geometry.dim]
    return np.einsum("dpn,cng->cpgd", element.tabulate(1, X)[1:, ..., 0], nodes - nodes[:, :1])


def stencil(X):
    """``X``, and four neighbours along each axis."""
    steps = np.eye(X.shape[1])[:, None] * _OFFSETS[:, None]
    return np.vstack([X, (X + steps[:, :, None]).reshape(-1, X.shape[1])])


def differences(values, J):
    """Values and gradients at ``X`` from ``(cells, stencil, ...)`` values, to about nine digits."""
    cells, n, _, tdim = J.shape
    around = values[:, n:].reshape(cells, tdim, 4, n, *values.shape[2:])
    slopes = np.einsum("cdkp...,k,cpdg->cp...g", around, _WEIGHTS, np.linalg.pinv(J))
    return values[:, :n], slopes


def exits(msh):
    """The centres of the reference cell's facets, which of them are on the boundary in each owned
    cell, and there the directions ``(cells, facets, gdim)`` in which they stay the closest points.
    """
    cell, tdim = msh.basix_cell(), msh.topology.dim
    facets, vertices = basix.topology(cell)[-2], basix.geometry(cell)
    X = np.array([vertices[facet].mean(axis=0) for facet in facets])
    J = jacobians(msh, X)
    nodes = msh.geometry.input_global_indices[meshes.geometry_dofmap(msh)[: len(J)]]
    keys = [frozenset(own[facet].tolist()) for own in nodes for facet in facets]
    counts = Counter(key for part in msh.comm.allgather(keys) for key in part)
    boundary = np.array([counts[key] == 1 for key in keys], bool).reshape(len(J), len(X))
    normals = basix.cell.facet_outward_normals(cell) if tdim > 1 else 2 * X - 1
    out = np.einsum("cpdg,pd->cpg", np.linalg.pinv(J), normals)
    out /= np.linalg.norm(out, axis=2, keepdims=True)
    if msh.geometry.dim > tdim:
        out = 0.6 * out + 0.8 * np.linalg.svd(J)[0][..., -1]
    return X, boundary, out


# Each operation in UFL and in NumPy. They keep values of about one, and are smooth.
_OPERATIONS = [
    (lambda a, b: a * b,) * 2,
    (lambda a, b: a - b / 2,) * 2,
    (lambda a, b: a / (4 + b),) * 2,
    (lambda a, b: (3 + a) ** (b / 3) / 2,) * 2,
    (lambda a, b: ufl.sin(a) * ufl.cos(b), lambda a, b: np.sin(a) * np.cos(b)),
    (lambda a, b: ufl.exp(a / 2) - ufl.ln(4 + b), lambda a, b: np.exp(a / 2) - np.log(4 + b)),
    (lambda a, b: ufl.sqrt(4 + a) * ufl.tanh(b / 2), lambda a, b: (4 + a) ** 0.5 * np.tanh(b / 2)),
    (lambda a, b: abs(4 + a) * ufl.conj(b) / 4, lambda a, b: abs(4 + a) * np.conj(b) / 4),
]


class Formula:
    """A random vector of two entries, of a Function, its gradient, a Constant and the point.

    A piecewise constant Function chooses between two branches.
    """

    def __init__(self, rng, u, placed):
        msh, comm = placed.msh, placed.msh.comm
        self.u, self.switch, self.placed = u, fields.random(msh, 0, discontinuous=True), placed
        self.constant = fem.Constant(msh, u.dtype.type(0.7))
        lattice = basix.create_lattice(msh.basix_cell(), 3, basix.LatticeType.equispaced, True)
        seen = oracle.sample(u, X=0.9 * lattice + 0.1 * lattice.mean(axis=0))
        sizes = [max(comm.allgather(np.abs(a).max(initial=0))) for a in seen[2:]]
        self.scales = [0.25 / float(size) for size in sizes]
        self.entry = tuple(int(rng.integers(n)) for n in u.ufl_shape)
        self.axis = int(rng.integers(msh.geometry.dim))
        self.steps = [(rng.integers(8), *rng.integers(4 + k, size=2)) for k in range(4)]

    def _run(self, leaves, side):
        for operation, a, b in self.steps:
            leaves.append(_OPERATIONS[operation][side](leaves[a], leaves[b]))
        return leaves[-1], leaves[-2], leaves[0] + leaves[1] * leaves[2] + leaves[3]

    def _leaves(self, value, slope, x, constant):
        size = float(np.abs(self.placed.matrix).sum())
        position = (x - float(self.placed.shift)) / size
        return [self.scales[0] * value, self.scales[1] * slope, position, constant]

    def ufl(self):
        value = self.u[self.entry] if self.entry else self.u
        x = ufl.SpatialCoordinate(self.placed.msh)[self.axis]
        a, b, c = self._run(self._leaves(value, value.dx(self.axis), x, self.constant), 0)
        return ufl.as_vector([ufl.conditional(ufl.gt(self.switch, 0), a, b), c])

    def numpy(self, seen):
        """The values for a sample of the Function."""
        value, slope = (a[(slice(None), *self.entry)] for a in seen[2:])
        constant = np.full(len(value), self.constant.value)
        leaves = self._leaves(value, slope[:, self.axis], seen.x[:, self.axis], constant)
        a, b, c = self._run(leaves, 1)
        switch = self.switch.x.array[self.switch.function_space.dofmap.list[seen.cells, 0]]
        return np.stack([np.where(switch > 0, a, b), c], axis=1)
