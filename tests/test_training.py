"""Constraints, corrections, fitting, and the way back into DOLFINx."""

import copy
import os

import numpy as np
import pytest
import torch
from dolfinx import fem
from mpi4py import MPI
from torch import nn

import dolfinx_nn as dnn
from support import fields, meshes, oracle, problems
from support.fields import distance

COMM = MPI.COMM_SELF


def mlp(outputs=1, *more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 24), nn.Tanh(), *more, nn.Linear(24, outputs))


def left(x):
    return x[0] < 1e-9


WALL = np.column_stack([np.zeros(17), np.linspace(0.013, 0.99, 17)])


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.01, weight_decay=1),
        lambda p: torch.optim.AdamW(p, 0.1, weight_decay=1),
        lambda p: torch.optim.LBFGS(p, line_search_fn="strong_wolfe"),
    ],
)
def test_dirichlet_values_survive_any_optimiser(make):
    msh = meshes.box(COMM, "triangle", 2)
    w = fields.random(msh, fields.taylor_hood(msh, 3))
    bc = problems.dirichlet(w.function_space.sub(0).sub(1), 0.7, left)
    net = copy.deepcopy(dnn.to_torch(w, bcs=[bc]))
    x, optimiser, before = net.quadrature(4)[0], make(net.parameters()), net(WALL)

    def closure():
        optimiser.zero_grad()
        (loss := net(x).square().sum()).backward()
        return loss

    for _ in range(3):
        optimiser.step(closure)
    assert (net.coefficients[bc.dof_indices()[0]] == 0.7).all()
    moved = (net(WALL) - before).abs().amax(0)
    assert moved[1] < 1e-14 and moved[0] > 1e-3 and moved[2] > 1e-3
    assert (before[:, 1] - 0.7).abs().max() < 1e-14
    part = dnn.to_torch(w.sub(0), bcs=[bc])
    assert (part(WALL, 0 * part.coefficients)[:, 1] - 0.7).abs().max() < 1e-14


@pytest.mark.parametrize("norm", ["L2", "H1"])
def test_fit(norm):
    u = fields.random(meshes.box(COMM, "triangle", 3), 3)
    u.interpolate(lambda x: x[0] * x[1] + 1)
    model = mlp()
    history = dnn.fit(model, dnn.to_torch(u), norm, steps=1000, batch_size=64, lr=0.05)
    assert len(history) == 1000
    assert history[-1] < 0.03 < history[0]
    x, _, values, _ = oracle.sample(u)
    assert distance(model(torch.tensor(x).float())[:, 0], values) < 0.1
    with pytest.raises(ValueError, match="must give values of shape"):
        dnn.fit(mlp(3), dnn.to_torch(u))


def train(rank, size, net, x, folder):
    """Three steps on a share of the points."""
    model = wrapped = dnn.Corrected(net, mlp().double()).requires_grad_()
    model.start.requires_grad_(False)
    if size > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{folder}/store", rank=rank, world_size=size
        )
        wrapped = nn.parallel.DistributedDataParallel(model)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        wrapped(x[rank::size]).square().mean().backward()
        optimiser.step()
    torch.save(model(x).detach(), folder / f"{size}-{rank}.pt")
    if size > 1:
        # Gloo's threads can abort a process while the interpreter shuts down.
        torch.distributed.barrier()
        os._exit(0)


def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    u = fields.random(meshes.box(COMM, "triangle", 3), 2)
    net = dnn.to_torch(u, bcs=[problems.dirichlet(u.function_space, 1.0, left)])
    x = net.sample(64)[0]
    train(0, 1, net, x, tmp_path)
    torch.multiprocessing.spawn(train, (2, net, x, tmp_path), nprocs=2)
    serial, *others = (torch.load(tmp_path / f"{name}.pt") for name in ("1-0", "2-0", "2-1"))
    assert distance(serial, net(x)) > 1e-2
    assert max(distance(y, serial) for y in others) < 1e-13


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variant": "bernstein"},
        {"variant": "legendre", "discontinuous": True},
        {"discontinuous": True},
    ],
)
def test_to_function_interpolates_any_callable(options):
    V = fields.random(
        meshes.box(COMM, "triangle", 2, shuffle=True), 3, (2,), **options
    ).function_space
    expected = fem.Function(V, dtype=np.complex128)
    expected.interpolate(lambda x: np.exp(1j * x[:2]))
    assert (
        distance(dnn.to_function(lambda x: torch.exp(1j * x), V).x.array, expected.x.array) < 1e-13
    )


def test_to_function_keeps_jumps_in_a_larger_space():
    msh = meshes.box(COMM, "triangle", 3)
    u = fields.random(msh, 1, discontinuous=True)
    larger = dnn.to_function(dnn.to_torch(u), fem.functionspace(msh, ("DG", 3)))
    assert distance(oracle.sample(larger).values, oracle.sample(u).values) < 1e-13


def test_to_function_gives_no_zeros_for_uncovered_points():
    u = fields.random(meshes.box(COMM, "triangle", 2), 1)
    V = fem.functionspace(meshes.box(COMM, "triangle", 2, shift=2), ("Lagrange", 1))
    net = dnn.to_torch(u)
    layers = dnn.to_sequential(net)
    for model in (net, dnn.to_torch(u, outside="nan"), layers):
        with pytest.raises(ValueError, match="9 of 9 points"):
            dnn.to_function(model, V)
    assert distance(dnn.to_function(layers, u.function_space).x.array, u.x.array) < 1e-14
