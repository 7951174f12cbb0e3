"""Training on shards gives the serial result, or raises on all ranks."""

import copy

import numpy as np
import pytest
import torch
from mpi4py import MPI
from torch.utils.checkpoint import checkpoint

import dolfinx_nn as dnn
from support import fields, meshes, problems
from support.fields import distance

COMM = MPI.COMM_WORLD
FIRST = COMM.rank == 0
pytestmark = pytest.mark.skipif(COMM.size == 1, reason="needs mpiexec")


def joined(tensor):
    return torch.cat(COMM.allgather(tensor.detach()))


@pytest.fixture(scope="module", params=[1, 4])
def shard(request):
    u = fields.random(meshes.box(COMM, "triangle", request.param), 2)
    bcs = [problems.dirichlet(u.function_space, 2.0, lambda x: x[0] < 1e-9)]
    return dnn.to_torch(u, bcs=bcs, gather=False)


@pytest.fixture
def net(shard):
    return copy.deepcopy(shard)


@pytest.fixture
def x():
    return torch.from_numpy(np.random.default_rng(COMM.rank).random((20, 2)))


def assert_still_works(net, x):
    whole, net.coefficients.grad = net.gather(), None
    net(x).square().sum().backward()
    whole(joined(x)).square().sum().backward()
    assert distance(joined(net.coefficients.grad), whole.coefficients.grad) < 1e-12


@pytest.mark.parametrize("options", [{}, {"norm_type": np.inf}, {"norm_type": 1, "foreach": True}])
def test_clipping_takes_the_serial_steps(net, x, options):
    whole, norms = net.gather(), []
    for model, points in ((net, x), (whole, joined(x))):
        optimiser = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        for step in range(3):
            optimiser.zero_grad(set_to_none=step == 1)
            (model(points) - 1).square().sum().backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, **options)
            optimiser.step()
        norms.append(norm.item())
    assert norms[0] == pytest.approx(norms[1], 1e-13)
    assert distance(joined(net.coefficients), whole.coefficients) < 1e-13
    # A user's own arithmetic stays local.
    gradient = net.coefficients.grad
    assert torch.linalg.vector_norm(gradient) == pytest.approx(np.linalg.norm(gradient.numpy()))
    assert type(COMM.bcast(gradient)) is type(copy.deepcopy(gradient)) is torch.Tensor


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adafactor])
@pytest.mark.parametrize("given", [False, True])
def test_optimisers_that_mix_entries_are_refused(net, x, kind, given):
    c = net.coefficients.detach().clone().requires_grad_() if given else net.coefficients
    before, optimiser = c.detach().clone(), kind([c])

    def closure():
        (loss := net(x, c if given else None).square().sum()).backward()
        return loss

    for _ in range(2):
        with pytest.raises(TypeError, match=f"{kind.__name__} would see only .* TAO"):
            optimiser.step(closure)
    assert torch.equal(c, before)


LOSSES = {
    "swapped": lambda net, a, b: (a if FIRST else b).sum(),
    "the earlier one too": lambda net, a, b: (a + b if FIRST else b).sum(),
    "the later one too": lambda net, a, b: (a + b if FIRST else a).sum(),
    "no call": lambda net, a, b: (a if FIRST else 0 * net.coefficients).sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_that_use_different_calls(net, x, loss):
    value = LOSSES[loss](net, net(x), net(x / 2))
    with pytest.raises(RuntimeError, match="out of step"):
        value.backward()
    assert_still_works(net, x)


@pytest.mark.parametrize("instead", ["call", "step", "gather", "graph"])
def test_a_rank_that_skips_the_backward_pass(net, x, instead):
    loss = net(x).square().sum()
    others = {
        "call": lambda: net(x),
        "step": torch.optim.SGD(net.parameters(), 0.1).step,
        "gather": net.gather,
        "graph": lambda: torch.autograd.grad(loss, net.coefficients, create_graph=True),
    }
    with pytest.raises(RuntimeError, match="out of step"):
        loss.backward() if FIRST else others[instead]()
    assert_still_works(net, x)


def test_no_grad_or_frozen_coefficients_on_one_rank(net, x):
    with pytest.raises(RuntimeError, match="some ranks"), torch.set_grad_enabled(FIRST):
        net(x)
    with pytest.raises(RuntimeError, match="some ranks"):
        net.requires_grad_(FIRST)(x)
    with pytest.raises(RuntimeError, match="some ranks"), torch.set_grad_enabled(FIRST):
        net.requires_grad_(False)(x.clone().requires_grad_())
    with pytest.raises(RuntimeError, match="out of step"):
        net(x) if FIRST else net.grad(x)
    assert_still_works(net.requires_grad_(True), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(net, x, reentrant):
    whole = net.gather()
    for model, points in ((net, x), (whole, joined(x))):
        points = points.clone().requires_grad_()
        y = checkpoint(lambda x, f=model: f(x).sin(), points, use_reentrant=reentrant)
        (y * model(points / 2)).sum().backward()
    assert distance(joined(net.coefficients.grad), whole.coefficients.grad) < 1e-12


def test_a_probe_follows_points_that_one_rank_trains(net, x):
    whole, probe = net.gather(), net.at(x.requires_grad_(FIRST))
    for step in range(4):
        x.grad = None
        (y := probe()).sum().backward()
        assert distance(y, whole(x)) < 1e-13
        assert not FIRST or distance(x.grad, whole.grad(x)) < 1e-12
        if FIRST and step % 2:
            x.data = 1 - x.data


@pytest.mark.parametrize("empty", [False, True])
def test_higher_derivatives_in_the_coefficients(net, x, empty):
    whole, x, results = net.gather(), x[: 0 if empty and FIRST else None], []
    for model, points in ((net, x), (whole, joined(x))):
        y = model(points) ** 4 + model.grad(points).square().sum(1)
        for _ in range(3):
            (y,) = torch.autograd.grad(y.sin().sum(), model.coefficients, create_graph=True)
            y = y / 1000
        results.append(y)
    assert distance(joined(results[0]), results[1]) < 1e-10 * results[1].abs().max()
