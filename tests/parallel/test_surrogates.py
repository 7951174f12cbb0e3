"""Surrogates of distributed snapshots. The serial suite runs these too."""

import numpy as np
import pytest
import torch
from dolfinx import fem
from mpi4py import MPI
from torch import nn

import dolfinx_nn as dnn
from support import fields, meshes, oracle, problems
from support.fields import distance

COMM = MPI.COMM_WORLD


@pytest.fixture(scope="module")
def family():
    V = fem.functionspace(meshes.box(COMM, "triangle", 3, jitter=0.1), ("Lagrange", 2))
    bcs = [problems.dirichlet(V, 0.25)]
    solve = problems.diffusion(V, bcs)
    mu = np.random.default_rng(0).uniform([1, -0.3], [3, 0.3], (30, 2))
    return mu, [solve(row) for row in mu], bcs, solve


def relative_error(s, mu, u):
    other = u.copy()
    first = u.function_space.dofmap.index_map.local_range
    other.x.array[: first[1] - first[0]] = s.coefficients(mu[None])[0, slice(*first)].detach()
    other.x.scatter_forward()
    return np.sqrt(problems.squared_h1(other - u) / problems.squared_h1(u))


@pytest.mark.parametrize("tol", [1e-3, 1e-9])
def test_a_surrogate_reproduces_its_snapshots(family, tol):
    mu, snapshots, bcs, _ = family
    s = dnn.Surrogate.from_snapshots(mu, snapshots, bcs=bcs, tol=tol)
    assert max(relative_error(s, *pair) for pair in zip(mu[::3], snapshots[::3])) <= tol
    assert s.rank <= 3 if tol == 1e-3 else 5 <= s.rank < 15
    x, _, values, _ = oracle.sample(snapshots[4])
    for y in (s(mu, x)[4], s(mu[4:5], x)[0], s.at(x)(mu)[4]):
        assert distance(y, values) < tol


def test_it_predicts_and_knows_its_error(family):
    mu, snapshots, bcs, solve = family
    s = dnn.Surrogate.from_snapshots(mu, snapshots, bcs=bcs)
    unseen = np.random.default_rng(1).uniform([1, -0.3], [3, 0.3], (10, 2))
    error = np.sqrt(np.mean([relative_error(s, row, solve(row)) ** 2 for row in unseen]))
    assert error < 1e-3
    assert 0.03 < error / s.leave_one_out_error < 30
    inputs = [torch.tensor(a, requires_grad=True) for a in (unseen[:2], np.array([[0.4, 0.55]]))]
    assert torch.autograd.gradcheck(s, inputs, eps=1e-4)


def test_training_keeps_the_dirichlet_values(family):
    mu, snapshots, bcs, _ = family
    s = dnn.Surrogate.from_snapshots(mu, snapshots, bcs=bcs).requires_grad_()
    s.branch = nn.Linear(2, s.rank)
    optimiser = torch.optim.AdamW(s.parameters(), 0.1)
    s(mu, s.trunk.sample(50)[0]).square().sum().backward()
    optimiser.step()
    assert (s(mu, s.trunk.sample(50, boundary=True)[0]) - 0.25).abs().max() < 1e-13


def test_varying_dirichlet_data(family):
    mu, snapshots, bcs, _ = family
    snapshots = [u.copy() for u in snapshots]
    for row, u in zip(mu, snapshots):
        u.x.array[:] += row[1]
    with pytest.raises(ValueError, match="vary with the parameters"):
        dnn.Surrogate.from_snapshots(mu, snapshots, bcs=bcs)
    s = dnn.Surrogate.from_snapshots(mu, snapshots)
    assert distance(s(mu, [0, 0.3]), 0.25 + mu[:, 1]) < 1e-6
    with pytest.raises(ValueError, match="one for each snapshot"):
        dnn.Surrogate.from_snapshots(mu[:-1], snapshots)


@pytest.mark.parametrize("cell", ["triangle", "hexahedron"])
def test_to_function_copies_a_network_on_any_partition(cell):
    serial, spread = (
        meshes.box(comm, cell, 2, jitter=0.1, shuffle=True) for comm in (MPI.COMM_SELF, COMM)
    )
    for element in (fields.taylor_hood(serial, 3), fields.lagrange(serial, 2, discontinuous=True)):
        net = dnn.to_torch(fields.random(serial, element))
        u = dnn.to_function(net, fem.functionspace(spread, element))
        assert torch.equal(dnn.to_torch(u).coefficients.sort()[0], net.coefficients.sort()[0])
        fields.assert_equals(net, u)


def test_to_function_raises_on_all_ranks(family):
    V = family[1][0].function_space
    with pytest.raises(ValueError, match="no finite value"):
        dnn.to_function(lambda x: 1 / x.sum(1), V)
