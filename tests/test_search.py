"""No point of the mesh is lost, and no other point gets a value."""

import basix
import numpy as np
import pytest
import torch
from mpi4py import MPI

import dolfinx_nn as dnn
from support import fields, meshes, oracle
from support.fields import distance

COMM = MPI.COMM_SELF


@pytest.fixture(scope="module")
def u():
    return fields.random(meshes.lshape(COMM, 2, 0.1), 2)


@pytest.mark.parametrize("cell", meshes.CELLS)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_no_point_on_a_facet_is_lost(cell, order, dtype):
    order = min(order, meshes.HIGHEST.get(cell, 2))
    msh = meshes.box(
        COMM, cell, 3, jitter=0.1, order=order, warp=fields.bend, shift=3, shuffle=True
    )
    u = fields.random(msh, 1)
    X = basix.create_lattice(msh.basix_cell(), 3, basix.LatticeType.equispaced, True)
    x, _, values, _ = oracle.sample(u, X=X)
    assert distance(dnn.to_torch(u)(x.astype(dtype)), values) < 200 * np.finfo(dtype).eps


@pytest.mark.parametrize("cell", meshes.CELLS)
def test_points_next_to_a_facet_get_their_own_cell(cell):
    order = meshes.HIGHEST.get(cell, 2)
    msh = meshes.box(COMM, cell, 3, jitter=0.1, order=order, warp=fields.bend)
    u = fields.random(msh, 1)
    X = basix.create_lattice(msh.basix_cell(), 3, basix.LatticeType.equispaced, True)
    x, cells, *_ = oracle.sample(u, X=X + 1e-9 * (X.mean(axis=0) - X))
    assert np.array_equal(dnn.to_torch(u).locate(x), cells)


def test_the_facet_rule_ignores_numbering_and_batch():
    def centres(shuffle, points):
        u = fields.random(
            meshes.box(COMM, "triangle", 4, shuffle=shuffle), 0, (2,), discontinuous=True
        )
        u.interpolate(lambda x: x[:2])
        return dnn.to_torch(u)(points)

    x = np.indices((9, 9)).reshape(2, -1).T / 8
    expected = centres(False, x)
    assert distance(centres(True, x), expected) < 1e-15
    assert distance(centres(False, x[40]), expected[40]) == 0


def test_outside_points_raise_with_a_count_and_an_example(u):
    net = dnn.to_torch(u)
    x = [[-0.5, 0.5], [0.5, -0.5], [1 + 1e-13, 0.5]]
    with pytest.raises(ValueError, match=r"2 of 3 points lie outside.*\(0.5, -0.5\)"):
        net(x)
    assert (net.locate(x) >= 0).tolist() == [True, False, False]


def test_a_point_in_a_cells_box_is_not_in_the_cell():
    msh = meshes.from_arrays(COMM, "tetrahedron", np.eye(4)[:, 1:], [[0, 1, 2, 3]])
    assert dnn.to_torch(fields.random(msh, 1)).locate([0.9, 0.9, 0.9]) == -1


def test_nan_stays_with_its_point(u):
    net = dnn.to_torch(u, outside="nan")
    x = torch.tensor([[-0.5, 0.4], [0.5, -0.5], [np.nan, 0], [np.inf, 0]], requires_grad=True)
    y = net(x)
    assert y.isnan().tolist() == [False, True, True, True]
    assert net.grad(x).isnan().all(1).tolist() == [False, True, True, True]
    y[0].backward()
    assert net.coefficients.grad.sum().item() == pytest.approx(1)


@pytest.mark.parametrize("cell", meshes.CELLS)
def test_nearest_is_the_value_at_the_closest_point(cell):
    u = fields.random(meshes.box(COMM, cell, 3, jitter=0.1), 1)
    net = dnn.to_torch(u, outside="nearest")
    x = torch.from_numpy(np.random.default_rng(0).uniform(-1, 2, (100, net.gdim)))
    assert distance(net(x), net(x.clamp(0, 1))) < 1e-13
    x.requires_grad_()
    (expected,) = torch.autograd.grad(net(x.clamp(0, 1)).sum(), x)
    assert distance(torch.autograd.grad(net(x).sum(), x)[0], expected) < 1e-12
    assert distance(net.grad(x), expected) < 1e-12


@pytest.mark.parametrize("outside", ["raise", "nearest"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_points_that_are_not_finite_raise(u, outside, value):
    with pytest.raises(ValueError, match="not finite"):
        dnn.to_torch(u, outside=outside)([[value, 0.5]])


def test_forms_of_points(u):
    net = dnn.to_torch(u)
    x, _, values, _ = oracle.sample(u, 2)
    padded, wide = np.pad(x, ((0, 0), (0, 1))), torch.from_numpy(x.repeat(2, axis=1))
    for form in (x.tolist(), np.asfortranarray(x), padded, wide[:, ::2], x[::-1].copy()[::-1]):
        assert distance(net(form), values) < 1e-14
    assert distance(net(x.reshape(4, 2, -1, 2)), values.reshape(4, 2, -1)) < 1e-14
    assert distance(net(torch.tensor([[-1, 1]])), net([[-1.0, 1.0]])) == 0
    assert [net(p).shape for p in (x[0], x[:1], x[:0], [])] == [(), (1,), (0,), (0,)]


def test_bad_arguments(u):
    net = dnn.to_torch(u)
    with pytest.raises(ValueError, match="x.T"):
        net(np.zeros((2, 7)))
    with pytest.raises(ValueError, match="must be zero"):
        net([[0, 0, 1]])
    with pytest.raises(TypeError, match="float16"):
        net(torch.zeros(1, 2).half())
    with pytest.raises(ValueError, match=rf"\(..., {len(u.x.array)}\), not \(3,\)"):
        net([0, 0], torch.zeros(3))
    with pytest.raises(ValueError, match="outside must be"):
        dnn.to_torch(u, outside="zero")


def test_threads_change_no_value(u):
    net = dnn.to_torch(u)
    x, _, values, _ = oracle.sample(u, 2000)
    before, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(net(x))
            (total,) = torch.autograd.grad(results[-1].sum(), net.coefficients)
            assert (total @ net.coefficients).item() == pytest.approx(values.sum(), rel=1e-12)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
    assert distance(results[0], values) < 1e-13
