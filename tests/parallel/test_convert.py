"""Whole networks under MPI."""

import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from dolfinx_nn._mpi import gather
from support import fields, meshes, oracle
from support.fields import distance

COMM = MPI.COMM_WORLD
pytestmark = pytest.mark.skipif(COMM.size == 1, reason="needs mpiexec")
GHOSTS = [mesh.GhostMode.none, mesh.GhostMode.shared_facet]


def everyones(u):
    """Points, values and gradients from all ranks' cells."""
    x, _, values, gradients = oracle.sample(u)
    return (np.concatenate(COMM.allgather(a)) for a in (x, values, gradients))


@pytest.mark.parametrize("ghost_mode", GHOSTS)
@pytest.mark.parametrize("cell", meshes.CELLS)
def test_every_rank_holds_the_whole_field(cell, ghost_mode):
    degree = meshes.HIGHEST.get(cell, 4)
    options = {
        "order": min(degree, 2),
        "warp": fields.bend,
        "shuffle": True,
        "ghost_mode": ghost_mode,
    }
    u = fields.random(
        meshes.box(COMM, cell, 8 if cell == "interval" else 2, **options), degree, (2,)
    )
    x, values, gradients = everyones(u)
    owned = 2 * u.function_space.dofmap.index_map.size_local
    u.x.array[owned:] = np.nan
    net = dnn.to_torch(u)
    assert distance(net(x), values) < 1e-12
    assert distance(net.grad(x), gradients) < 1e-10
    assert np.array_equal(
        net.coefficients.detach(), np.concatenate(COMM.allgather(u.x.array[:owned]))
    )
    assert dnn.verify(net, u).ok
    assert dnn.verify(net, u.function_space).ok


def test_mixed_discontinuous_complex_and_listed_fields():
    msh = meshes.box(COMM, "tetrahedron", 2, shuffle=True)
    w = fields.random(msh, fields.taylor_hood(msh, 3), dtype=np.complex128)
    for u in (w, w.sub(0), w.sub(1), fields.random(msh, 2, discontinuous=True)):
        x, values, _ = everyones(u)
        assert distance(dnn.to_torch(u)(x), values) < 1e-12
        assert distance(dnn.to_torch([u, u])(x)[1], values) < 1e-12


def test_ranks_without_cells():
    u = fields.random(meshes.box(COMM, "triangle", 1), 2)
    x, values, _ = everyones(u)
    net = dnn.to_torch(u)
    assert distance(net(x), values) < 1e-14
    reports = COMM.allgather(dnn.verify(dnn.to_sequential(net), u))
    assert reports[0].ok
    assert reports.count(reports[0]) == COMM.size


def test_an_error_on_one_rank_is_raised_on_all():
    u = fields.random(meshes.box(COMM, "triangle", 4), 1)
    net = dnn.to_torch(u)
    net.coefficients.data[0] += COMM.rank == 0
    net.coefficients.data[-1] += COMM.rank == COMM.size - 1
    assert not dnn.verify(net, u).ok
    with pytest.raises(ValueError, match="outside must be"):
        dnn.to_torch(u, outside="zero" if COMM.rank == 1 else "nan")
    if COMM.rank == 0:
        u.function_space.mesh.geometry.x[:] = np.nan
    for whole in (True, False):
        with pytest.raises(ValueError, match="non-finite"):
            dnn.to_torch(u, gather=whole)


def test_a_gather_that_cannot_fit_is_refused(monkeypatch):
    u = fields.random(meshes.box(COMM, "triangle", 8), 1)
    monkeypatch.setattr(gather, "available_memory", lambda _: 1e4 if COMM.rank == 1 else 1e9)
    with pytest.raises(MemoryError, match="gather=False"):
        dnn.to_torch(u)
    assert (dnn.to_torch(u, gather=False).gather(root=0) is None) == (COMM.rank > 0)


def test_entities():
    msh = meshes.box(COMM, "triangle", 4, ghost_mode=GHOSTS[1])
    net = dnn.to_torch(fem.functionspace(msh, ("Lagrange", 1)))
    middle = mesh.locate_entities(msh, 1, lambda x: np.isclose(x[0], 0.5))
    x, w = net.quadrature(1, facets=dnn.entities(msh, 1, middle))
    assert distance(w @ x, torch.tensor([0.5, 0.5])) < 1e-15
    left = mesh.locate_entities(msh, 2, lambda x: x[0] < 0.3)
    assert net.quadrature(0, cells=dnn.entities(msh, 2, left))[1].sum() == pytest.approx(0.25)


def test_all_ranks_save_one_file(shared_path):
    u = fields.random(meshes.box(COMM, "triangle", 3), 2)
    dnn.save(dnn.to_torch(u), shared_path / "u.safetensors")
    assert dnn.verify(dnn.load(shared_path / "u.safetensors"), u).ok
    assert [path.name for path in shared_path.iterdir()] == ["u.safetensors"]
