"""Sharded networks."""

import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import fields, meshes, oracle, problems
from support.fields import distance

COMM = MPI.COMM_WORLD
pytestmark = pytest.mark.skipif(COMM.size == 1, reason="needs mpiexec")


def own_points(gdim, n=40, low=0.0, high=1.0):
    """Points anywhere in a box. The last rank has none."""
    count = 0 if COMM.rank == COMM.size - 1 > 0 else n + COMM.rank
    return torch.from_numpy(np.random.default_rng(COMM.rank).uniform(low, high, (count, gdim)))


def joined(tensor):
    return torch.cat(COMM.allgather(tensor.detach()))


@pytest.fixture(scope="module")
def u():
    return fields.random(meshes.box(COMM, "triangle", 4, jitter=0.1, shuffle=True), 4)


@pytest.mark.parametrize("ghost_mode", [mesh.GhostMode.none, mesh.GhostMode.shared_facet])
@pytest.mark.parametrize(
    ("cell", "n"), [("interval", 9), ("triangle", 1), ("tetrahedron", 2), ("hexahedron", 2)]
)
def test_each_rank_gets_its_values(cell, n, ghost_mode):
    msh = meshes.box(COMM, cell, n, order=2, warp=fields.bend, ghost_mode=ghost_mode)
    u = fields.random(msh, 3, (2,), np.complex128)
    # Each rank asks for the points of the next.
    x, cells, values, gradients = oracle.sample(u)
    cells = cells + msh.topology.index_map(msh.topology.dim).local_range[0]
    x, cells, values, gradients = COMM.allgather((x, cells, values, gradients))[COMM.rank - 1]
    net = dnn.to_torch(u, gather=False)
    assert len(net.coefficients) == 2 * u.function_space.dofmap.index_map.size_local
    assert distance(net(x), values) < 1e-12
    assert distance(net.grad(x), gradients) < 1e-10
    assert np.array_equal(net.locate(x), cells)
    assert dnn.verify(net, u).ok
    assert dnn.verify(net, u.function_space).ok


def test_points_on_borders_follow_the_serial_rule():
    u = fields.random(meshes.box(COMM, "triangle", 4), 0, discontinuous=True)
    x = np.indices((9, 9)).T / 8
    assert distance(dnn.to_torch(u, gather=False)(x), dnn.to_torch(u)(x)) == 0


def test_outside_points(u):
    x = own_points(2, low=-0.5, high=1.5)
    count = COMM.allreduce(int(((x < 0) | (x > 1)).any(1).sum()))
    with pytest.raises(ValueError, match=f"{count} of {COMM.allreduce(len(x))} points lie outside"):
        dnn.to_torch(u, gather=False)(x)
    with pytest.raises(ValueError, match="3e-07 away. Set tolerance"):
        dnn.to_torch(u, gather=False)([[0.4, -3e-7 * (COMM.rank == 1)]])
    for outside, tolerance in (("nan", 0), ("nearest", 0), ("nan", 0.2), (7.0, 0.2)):
        net, whole = (dnn.to_torch(u, outside=outside, gather=g) for g in (False, True))
        net.tolerance = whole.tolerance = tolerance
        assert torch.equal(net.bounds, whole.bounds)
        x.requires_grad_()
        results = [(y := f(x), *torch.autograd.grad(y.sum(), x)) for f in (net, whole)]
        torch.testing.assert_close(*results, equal_nan=True, rtol=0, atol=1e-11)


@pytest.mark.parametrize(("cell", "n"), [("triangle", 1), ("triangle", 9), ("tetrahedron", 3)])
def test_many_scattered_points(cell, n):
    u = fields.random(meshes.box(COMM, cell, n, jitter=0.1), 1, discontinuous=True)
    net, whole = (dnn.to_torch(u, outside=-1.0, gather=g) for g in (False, True))
    x = own_points(net.gdim, 5000, -0.05, 1.05)
    x[::7], x[:1] = (2 * x[::7]).round() / 2, np.nan
    net.tolerance = whole.tolerance = 0.01
    assert net.search(x)._assignment.dispatch is not None
    assert torch.equal(net.locate(x), whole.locate(x).long())
    assert distance(net(x), whole(x)) < 1e-13
    x.requires_grad_()
    ours, theirs = (
        torch.autograd.grad(f(x).square().sum(), (x, f.coefficients)) for f in (net, whole)
    )
    assert distance(ours[0], theirs[0]) < 1e-11
    assert distance(joined(ours[1]), COMM.allreduce(theirs[1])) < 1e-10


def test_nearest_points_far_away():
    u = fields.random(meshes.box(COMM, "triangle", 8), 1)
    u.interpolate(lambda x: x[1])
    y = own_points(1, 200)
    x = torch.cat([torch.full_like(y, 1e9), y], 1)
    assert distance(dnn.to_torch(u, outside="nearest", gather=False)(x), y[:, 0]) < 1e-12


def test_bad_input_on_one_rank_is_raised_on_all(u):
    net = dnn.to_torch(u, gather=False)
    with pytest.raises(ValueError, match="Points must have shape"):
        net(np.zeros((3, 5 if COMM.rank == 0 else 2)))
    with pytest.raises(ValueError, match="Coefficients must have shape"):
        net(own_points(2), net.coefficients[COMM.rank == 0 :])
    with pytest.raises(ValueError, match="leading shape"):
        net(own_points(2), net.coefficients.expand(1 + COMM.rank, -1))


def test_batches_and_the_matrix(u):
    net, whole, x = dnn.to_torch(u, gather=False), dnn.to_torch(u), own_points(2)
    probe, factors = net.at(x), torch.tensor([[1.0], [2.0]])
    for _ in range(3):
        assert distance(probe(factors * net.coefficients), factors * whole(x)) < 1e-13
    assert distance(probe.matrix().to_dense(), whole.at(x).matrix().to_dense()) < 1e-14


@pytest.mark.parametrize("n", [1, 4])
def test_training_takes_the_serial_steps(n):
    u = fields.random(meshes.box(COMM, "triangle", n, jitter=0.1), 3)
    bcs = [problems.dirichlet(u.function_space, 2.0, lambda x: x[0] < 1e-9)]

    def train(net, x):
        optimiser = torch.optim.AdamW(net.parameters(), 0.01, eps=1e-3)
        for _ in range(3):
            x = x.detach().requires_grad_()
            y = net(x)
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
            optimiser.zero_grad()
            (y.square().sum() + slope.square().sum() + 1e-3 * curvature.square().sum()).backward()
            optimiser.step()
        return net, x.grad

    x = own_points(2)
    net, by_x = train(dnn.to_torch(u, bcs=bcs, gather=False), x)
    whole, expected = train(dnn.to_torch(u, bcs=bcs), joined(x))
    assert distance(joined(net.coefficients), whole.coefficients) < 1e-11
    assert distance(joined(by_x), expected) < 1e-10 * expected.abs().max()
    assert distance(net([[0, 0.3]]), [2.0]) < 1e-14
    assert torch.equal(net.gather().coefficients, joined(net.coefficients))


def test_a_rank_whose_points_need_no_gradient(u):
    net, x = dnn.to_torch(u, gather=False), own_points(2).requires_grad_(COMM.rank == 0)
    net(x).sum().backward()
    expected = net.grad(x)
    assert COMM.rank > 0 or distance(x.grad, expected) < 1e-11


def test_local_networks_and_their_layers(u):
    net = dnn.to_torch(u, gather=False)
    net.coefficients.data *= 2
    local = net.local()
    x, _, values, _ = oracle.sample(u)
    assert distance(local(x), 2 * values) < 1e-13
    assert distance(dnn.to_sequential(local).field(x), 2 * values) < 1e-10
    assert COMM.allreduce(net.quadrature(1)[1].sum().item()) == pytest.approx(1)
    x, _ = net.sample(5, cells=[3])
    assert joined(net.locate(x)).tolist() == [3] * 5


def test_no_shard_passes_for_the_whole(u):
    net = dnn.to_torch(u, gather=False)
    with pytest.raises(TypeError, match="one part"):
        pickle.dumps(net)
    with pytest.raises(TypeError, match="net.local"):
        dnn.to_sequential(net)
    with pytest.raises(RuntimeError, match="another mesh"):
        dnn.to_torch(u).load_state_dict(net.state_dict())
    other = copy.deepcopy(net)
    net.coefficients.data.zero_()
    assert dnn.verify(other, u).ok


def test_subcommunicators_and_no_leak():
    half = COMM.Split(COMM.rank % 2)
    u = fields.random(meshes.box(half, "interval", 8), 1, seed=COMM.rank % 2)
    # More than MPICH's 2,048 communicators, but not on more ranks than a small machine has cores.
    kept = [dnn.to_torch(u, gather=False) for _ in range(3000 if COMM.size == 2 else 3)]
    assert dnn.verify(kept[-1], u).ok
    half.Free()


@pytest.mark.parametrize("n", [1, 3])
def test_files_load_on_any_number_of_ranks(n, shared_path):
    msh = meshes.box(COMM, "triangle", n, shuffle=True)
    u = fields.random(msh, fields.taylor_hood(msh, 4), dtype=np.complex128)
    net, whole, x = dnn.to_torch(u, gather=False), dnn.to_torch(u), own_points(2)
    for model, path in ((net, shared_path / "parts.st"), (whole, shared_path / "whole.st")):
        dnn.save(model, path)
        COMM.barrier()
        assert torch.equal(dnn.load(path).coefficients, whole.coefficients)
        assert distance(dnn.load(path)(x), whole(x)) == 0
        fewer = COMM.Split(COMM.rank == 0)
        for comm in (COMM, fewer):
            loaded = dnn.load(path, comm=comm)
            assert distance(loaded(x), whole(x)) < 1e-14
            assert torch.equal(loaded.gather().coefficients, whole.coefficients)
        fewer.Free()
    assert torch.equal(dnn.load(shared_path / "parts.st", comm=COMM).coefficients, net.coefficients)


def test_failed_saves_and_copied_checkpoints(u, shared_path, monkeypatch):
    net, last, best = dnn.to_torch(u, gather=False), shared_path / "la:st", shared_path / "best"
    net.outside, net.tolerance, net.metadata = -1, 1e-3, {"units": "K"}
    dnn.save(net, last)
    if COMM.rank == 0:
        shutil.copy(last, best)
    net.coefficients.data *= 2
    dnn.save(net, last)
    for rank, name in ((0, "os.fsync"), (1, "dolfinx_nn._mpi.files._write_rows")):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            if COMM.rank == rank:
                patch.setattr(name, lambda *_: problems.full_disk(0))
            dnn.save(copy.deepcopy(net).float(), last)
    COMM.barrier()
    assert sorted(shared_path.iterdir()) == [best, last]
    assert torch.equal(dnn.load(last, comm=COMM).coefficients, net.coefficients)
    loaded = dnn.load(best, comm=COMM)
    assert dnn.verify(loaded, u).ok
    assert (loaded.outside, loaded.tolerance, loaded.metadata) == (-1, 1e-3, {"units": "K"})
    COMM.barrier()
    if COMM.rank == 0:
        data = best.read_bytes()
        best.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    COMM.barrier()
    for comm in (None, COMM):
        with pytest.raises(ValueError, match="checksum"):
            dnn.load(best, comm=comm)


def test_shards_of_version_1(shared_path):
    fixtures, x = Path(__file__).parents[1] / "fixtures", own_points(2)
    net = dnn.load(fixtures / "shards-1.safetensors", comm=COMM)
    assert distance(net(x), x[:, 0] ** 3 - 2 * x[:, 0] * x[:, 1]) < 1e-13
    if COMM.rank == 0:
        shutil.copy(fixtures / "shards-1.safetensors", shared_path)
    COMM.barrier()
    with pytest.raises(ValueError, match="Shard 0 .* is missing"):
        dnn.load(shared_path / "shards-1.safetensors", comm=COMM)


def test_to_function(u):
    net = dnn.to_torch(u, gather=False)
    assert np.array_equal(dnn.to_function(net, u.function_space).x.array, u.x.array)
    V = fem.functionspace(meshes.box(COMM, "quadrilateral", 3), ("Lagrange", 2))
    expected = dnn.to_torch(u)(V.tabulate_dof_coordinates())
    assert distance(dnn.to_function(net, V).x.array, expected) < 1e-13
