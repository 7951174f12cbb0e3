"""Fluxes, distances, grids and pictures of shards are those of the whole."""

import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import fields, meshes

COMM = MPI.COMM_WORLD


def parabola(cell, n):
    u = fem.Function(fem.functionspace(meshes.box(COMM, cell, n), ("Lagrange", 1)))
    u.interpolate(lambda x: x[0] ** 2)
    return u


def test_a_flux_through_the_boundary():
    shard = dnn.to_torch(parabola("triangle", 4), gather=False)
    x, weights, normals = shard.quadrature(1, boundary=True, normals=True)
    flux = weights @ (shard.grad(x) * normals).sum(1)
    assert COMM.allreduce(flux.item()) == pytest.approx(1.5, rel=1e-13)
    assert COMM.allreduce(weights.sum().item()) == pytest.approx(4, rel=1e-13)


def test_a_distance_leaves_out_slivers_but_no_strip():
    def shard(n, **options):
        V = fem.functionspace(meshes.box(COMM, "triangle", n, **options), ("Lagrange", 1))
        return dnn.to_torch(V, gather=False)

    def arch(x):
        return x + [0, 0.1] * x[:, 1:] * np.sin(np.pi * x[:, :1])

    assert dnn.distance(shard(8, warp=arch), shard(2, warp=arch)) == 0
    with pytest.raises(ValueError, match="more than slivers"):
        dnn.distance(shard(8), shard(1, scale=(0.95, 1)))


def test_distances():
    u = parabola("triangle", 4)
    shard, whole = dnn.to_torch(u, gather=False), dnn.to_torch(u)
    for net in (shard, whole):
        found = dnn.distance(net, lambda x: x[:, 0] ** 2, "H1")
        assert found.item() == pytest.approx((1 / 7680 + 1 / 48) ** 0.5, rel=1e-12)
        found.backward()
    gradient = np.concatenate(COMM.allgather(shard.coefficients.grad.numpy()))
    assert fields.distance(gradient, whole.coefficients.grad) < 1e-12
    # Of three ranks, one has no cell.
    v = parabola("triangle", 1)
    exact = dnn.distance(whole, dnn.to_torch(v)).item()
    for a, b in [(shard, dnn.to_torch(v, gather=False)), (whole, dnn.to_torch(v, gather=False))]:
        found = dnn.distance(a, b)
        found.backward()
        assert found.item() == pytest.approx(exact, rel=0.01)


def test_a_distance_s_derivative_at_a_kink():
    # Of three ranks, one has no cell.
    shard = dnn.to_torch(parabola("triangle", 1), gather=False)
    c = torch.tensor(0.4, dtype=torch.float64, requires_grad=True)

    def kink(x):
        return x[:, 0] + torch.relu(x[:, 0] - c)

    (share,) = torch.autograd.grad(dnn.distance(shard, kink) ** 2, c)
    assert COMM.allreduce(share.item()) == pytest.approx(-(0.6**2), rel=0.01)
    with pytest.raises(RuntimeError, match="jumps move"):
        dnn.distance(shard, kink, "H1").backward()


@pytest.mark.parametrize("gather", [True, False])
def test_a_distance_to_a_function_that_calls_a_shard(gather):
    # Of the four DOFs, the ranks have different numbers.
    b = dnn.to_torch(parabola("triangle", 1), gather=False)
    a = dnn.to_torch(parabola("triangle", 2), gather=gather)
    found = dnn.distance(a, lambda x: b(x) + 1) ** 2
    found.backward()
    # The difference is 1 plus a hat of height 1/4, and the basis functions add up to 1.
    assert found.item() == pytest.approx(1 + 1 / 4 + 1 / 48, rel=0.01)
    for net, sign in ((a, -1), (b, 1)):
        total = COMM.allreduce(net.coefficients.grad.sum().item())
        assert total == pytest.approx(sign * 2 * (1 + 1 / 8), rel=0.01)


def test_grids_and_pictures():
    u = parabola("tetrahedron", 2)
    shard, whole = dnn.to_torch(u, gather=False), dnn.to_torch(u)
    box = [(0, 0, 0), (2, 1, 1)]
    for ours, expected in zip(shard.grid(5, box), whole.grid(5, box)):
        assert torch.allclose(ours, expected)
    grid = shard.to_pyvista()
    assert COMM.allreduce(grid.n_cells) == 48
    assert not grid.n_cells or fields.distance(grid["f"], grid.points[:, 0] ** 2) < 1e-14
    assert shard.plot().axes[1].get_ylim() == pytest.approx((0, 1))
    within = shard.plot(bounds=[(0.2, 0.1, 0.1), (0.5, 0.9, 0.9)])
    assert within.axes[1].get_ylim() == pytest.approx((0.1, 0.25))


@pytest.mark.parametrize("gather", [True, False])
def test_an_interface_has_its_tags_on_both_sides(gather):
    u = parabola("triangle", 4)
    msh = u.function_space.mesh
    facets = mesh.locate_entities(msh, 1, lambda x: np.isclose(x[0], 0.5))
    msh.topology.create_connectivity(1, 2)
    for side in (-1, 1):
        cells = mesh.locate_entities(msh, 2, lambda x, side=side: side * (x[0] - 0.5) > -1e-9)
        tags = {"wall": mesh.meshtags(msh, 1, facets, 5), "half": mesh.meshtags(msh, 2, cells, 1)}
        model = dnn.to_torch({"u": u, **tags}, gather=gather)
        grid = model.to_pyvista(facets=model["wall"].find(5), cells=model["half"].find(1))
        found = grid["wall"].tolist() if grid.n_cells else []
        assert (found if gather else COMM.allreduce(found)) == [5] * 4


@pytest.mark.skipif(COMM.size == 1, reason="It needs ranks that differ.")
def test_a_local_copy_beside_a_shard_is_refused():
    shard = dnn.to_torch(parabola("triangle", 4), gather=False)
    with pytest.raises(ValueError, match="same whole model"):
        dnn.distance(shard.local(), lambda x: shard(x))
