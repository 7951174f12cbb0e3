"""Random meshes, elements and coefficients against the oracle, on any number of ranks.

``DOLFINX_NN_CASES`` sets the number of cases. Each follows from its seed and the rank count. In
serial, every fourth case also goes through ONNX Runtime, or each one if that variable is set.
"""

import os

import basix
import numpy as np
import pytest
from dolfinx.mesh import GhostMode
from mpi4py import MPI

import dolfinx_nn as dnn
from support import fields, meshes, oracle
from support.exported import Exported, flat

COMM = MPI.COMM_WORLD
EPS = 2.0**-52
# The added cases have points just inside or outside thin, turned cells.
CASES = {*range(int(os.environ.get("DOLFINX_NN_CASES", 30))), 112, 124, 266, 663, 1174, 1876, 2813}
HIGHEST = meshes.HIGHEST | {"hexahedron": 3, "tetrahedron": 5}


def random_mesh(rng):
    """A mesh, and points in the holes that were cut out of it."""
    cell = str(rng.choice([*meshes.CELLS, "triangle", "tetrahedron"]))
    order = min(int(rng.choice([1, 1, 1, 2, 3])), HIGHEST.get(cell, 3))
    tdim = len(basix.topology(basix.CellType[cell])) - 1
    warp = rng.choice([None, None, fields.bend, fields.dome if tdim < 3 else None])
    options = {"jitter": rng.choice([0, 0.1]), "order": order, "warp": warp, "shuffle": True}
    whole = meshes.box(
        MPI.COMM_SELF, cell, rng.integers(2, 7 - tdim, tdim), seed=rng.integers(99), **options
    )
    x, cells = meshes.arrays(whole)
    gdim = x.shape[1]
    kept = rng.random(len(cells)) >= rng.choice([0, 0.3])
    kept[0] = True
    holes = oracle.sample(fields.random(whole, 1), 1).x[~kept]
    parts = [(x, cells[kept])]
    if rng.random() < 0.3:
        gap = np.ptp(x[:, 0]) + 10 ** rng.uniform(-6, -1)
        parts.append((x + gap * np.eye(gdim)[0], cells))
    x, cells = meshes.merged(*parts)
    turn = np.linalg.qr(rng.normal(size=(gdim, gdim)))[0] if rng.random() < 0.6 else np.eye(gdim)
    # Squeezing a curved surface would bend it more sharply than its cells resolve.
    stretch = 10 ** rng.uniform(rng.choice([0, -3]) * (gdim == tdim), 0, gdim)
    shear = np.eye(gdim) + rng.choice([0, 1]) * np.triu(rng.uniform(-1, 1, (gdim, gdim)), 1)
    scale = 10.0 ** rng.choice([0, 0, -9, -6, 9])
    matrix, shift = scale * shear * stretch @ turn, scale * rng.choice([0, 1.1, 1e3])
    x, holes = x @ matrix + shift, holes @ matrix + shift
    ghost_mode = rng.choice([GhostMode.none, GhostMode.shared_facet])
    msh = meshes.from_arrays(COMM, cell, x, cells, order, ghost_mode=ghost_mode, scattered=True)
    if cell in meshes.SIMPLICES and order == 1 and rng.random() < 0.5:
        corners = x[rng.integers(len(x), size=2)]
        msh = dnn.refine_geometric(
            msh, corners, int(rng.integers(1, 6)), sigma=rng.uniform(0.15, 0.7)
        ).mesh
    return msh, holes


def random_function(rng, msh):
    highest = HIGHEST.get(msh.topology.cell_name(), 8)
    broken = bool(rng.random() < 0.25)
    degree = int(rng.integers(1 - broken, highest + 1))
    variants = ["gll_warped", "equispaced"] + ["gll_isaac", "bernstein"] * (
        msh.topology.cell_name() in meshes.SIMPLICES
    )
    variant = rng.choice(variants[: 3 if broken else 4]) if degree > 2 else "unset"
    shape = [None, None, (2,), (2, 2)][rng.integers(4)]
    element = fields.lagrange(msh, degree, shape, variant, discontinuous=broken)
    if shape != (2, 2) and rng.random() < 0.15:
        element = basix.ufl.mixed_element([element, fields.lagrange(msh, 1)])
    return fields.random(msh, element, dtype=rng.choice([np.float64] * 4 + [np.complex128]))


@pytest.mark.parametrize("case", sorted(CASES))
def test_random_field(case, shared_path):
    rng = np.random.default_rng([case, COMM.size])
    msh, holes = random_mesh(rng)
    u = random_function(rng, msh)
    net = dnn.to_torch(u, gather=rng.random() < 0.6)
    if rng.random() < 0.2:
        dnn.save(net, shared_path / "u")
        net = dnn.load(shared_path / "u", comm=COMM if rng.random() < 0.5 else None)
    x, cells, values, gradients = oracle.sample(u)
    first = msh.topology.index_map(msh.topology.dim).local_range[0]
    assert np.array_equal(net.locate(x), cells + first)
    assert (net.locate(holes) == -1).all()
    X = basix.create_lattice(msh.basix_cell(), 2, basix.LatticeType.equispaced, True)
    assert (net.locate(oracle.sample(u, X=X).x) >= 0).all()

    # Rounding x moves a point by eps |x|, which costs that times the steepest slope in its cell.
    def in_cell(array):
        return (
            np.abs(array).reshape(len(x) // 3, -1 if len(x) else 0).max(axis=1, initial=0).repeat(3)
        )

    def errors(y, expected):
        return in_cell(y.numpy(force=True) - expected)

    size = COMM.allreduce(np.abs(msh.geometry.x).max(initial=0), MPI.MAX)
    nodes = msh.geometry.x[meshes.geometry_dofmap(msh)[cells], : net.gdim]
    thinnest = np.linalg.svd(nodes - nodes[:, :1], compute_uv=False)[:, msh.topology.dim - 1]
    degree = u.function_space.ufl_element().embedded_superdegree
    slope = in_cell(gradients) + degree**2 / thinnest
    rounding = 8 * EPS * size * slope
    steep = 1e-11 * slope + 8 * degree**2 * rounding / thinnest
    assert (errors(net(x), values) <= 1e-12 + rounding).all()
    assert (errors(net.grad(x), gradients) <= steep).all()
    report = dnn.verify(net, u)
    assert report.ok, report
    continuous = all(block.element.continuous for block in net.space.blocks)
    whole = net.gather() if net.is_shard else net
    if COMM.size == 1 and (case % 4 == 0 or "DOLFINX_NN_CASES" in os.environ):
        exported = Exported(whole, shared_path, grad=True)
        y, grad = exported(x).values()
        assert (in_cell(y - flat(values)) <= 1e-12 + rounding).all()
        assert (in_cell(grad - flat(gradients, True)) <= steep).all()
        assert np.isnan(exported(holes)["y"]).all()
        assert np.isfinite(exported(oracle.sample(u, X=X).x)["y"]).all()
    if (
        whole.affine
        and continuous
        and net.gdim == msh.topology.dim
        and msh.topology.cell_name() in meshes.SIMPLICES
    ):
        layers = dnn.to_sequential(whole)
        assert (errors(layers.field(x), values) <= 1e-10 + 8 * rounding).all()
        report = dnn.verify(layers, u)
        assert report.ok, report
