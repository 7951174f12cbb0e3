"""Expressions, named fields, series and moved models, spread over ranks."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import meshes
from support.fields import distance
from support.series import TIMES, tagged

COMM = MPI.COMM_WORLD


def convert(comm, n=4, **options):
    """The same result on any number of ranks."""
    msh = meshes.box(comm, "triangle", n, ghost_mode=mesh.GhostMode.shared_facet)
    u, k = fem.Function(fem.functionspace(msh, ("P", 2, (2,)))), fem.Constant(msh, 0.0)
    named = {"u": u, "flux": k * ufl.grad(u) * u * ufl.SpatialCoordinate(msh)[0]}
    for t in TIMES:
        u.interpolate(lambda x, t=t: 0.1 * np.sin(2 * x[:2] + x[1] + t))
        k.value = 2 + t
        if t == TIMES[0]:
            first = {name: [field] for name, field in named.items()}
            result = dnn.to_torch(
                first | tagged(msh), times=[t], outside=3.0, tolerance=0.05, **options
            )
        else:
            result.append(named, t)
    return result


def own_points():
    """The last rank has none, and some are outside."""
    count = 0 if COMM.rank == COMM.size - 1 > 0 else 30
    points = np.random.default_rng(COMM.rank).uniform([-0.1, 0, -1], [1, 1, 2], (count, 3))
    return torch.tensor(points[:, :2], requires_grad=True), torch.tensor(
        points[:, 2], requires_grad=True
    )


def compare(model, serial, x, t, spread):
    losses = []
    for m in (model, serial):
        y = m(x, t=t)
        losses.append(y["u"].square().sum() + y["flux"].square().sum())
    for name, y in model(x, t=t).items():
        np.testing.assert_allclose(y.detach(), serial(x, t=t)[name].detach(), atol=1e-12)
    ours, theirs = (
        torch.autograd.grad(loss, [x, t, *m.parameters()], materialize_grads=True)
        for loss, m in zip(losses, (model, serial))
    )
    assert distance(ours[0], theirs[0]) < 1e-11 and distance(ours[1], theirs[1]) < 1e-11
    # The DOFs' order differs, so compare the derivatives along the parameters themselves.
    for k, (a, b) in enumerate(zip(model.parameters(), serial.parameters()), 2):
        difference = (ours[k] * a).sum().item() - (theirs[k] * b).sum().item()
        assert abs(COMM.allreduce(difference) if spread else difference) < 1e-10


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize("gather", [True, False])
def test_results(gather, n, shared_path):
    result, serial = convert(COMM, n, gather=gather), convert(MPI.COMM_SELF, n)
    x, t = own_points()
    for times in (
        t,
        torch.tensor(0.5, requires_grad=True),
        torch.tensor(0.4 * COMM.rank - 0.5, requires_grad=True),
    ):
        compare(result, serial, x, times, not gather)
    if gather:
        return
    dnn.save(result, path := shared_path / "result.safetensors")
    loaded = dnn.load(path, comm=COMM)
    compare(loaded, serial, x, t, True)
    for whole in (result.gather(), dnn.load(path)):
        compare(whole, serial, x, t, False)
    if n == 4:
        for region, measure in [
            ({"facets": loaded["walls"].find(1, 2)}, 2.0),
            ({"cells": loaded["material"].find(70_001)}, 0.5),
        ]:
            assert (
                abs(COMM.allreduce(loaded.quadrature(1, **region)[1].sum().item()) - measure)
                < 1e-13
            )
    own = result.sample(5)[0]
    assert distance(result.local()(own, 1.0)["flux"], serial(own, 1.0)["flux"]) < 1e-12


@pytest.mark.parametrize("n", [1, 4])
def test_moved_shards(n):
    results = convert(COMM, n, gather=False), convert(MPI.COMM_SELF, n)
    compare(*(result.moved(result["u"][2]) for result in results), *own_points(), True)


def test_errors_reach_all_ranks():
    result = convert(COMM, gather=False)
    result.outside, x = "raise", torch.full((2, 2), 0.4)
    with pytest.raises(ValueError, match="outside the steps"):
        result(x, t=0.0 if COMM.rank else 9.0)
    with pytest.raises(ValueError, match="do not broadcast"):
        result(x, t=np.zeros(2 if COMM.rank else 3))
    with pytest.raises(ValueError, match="folds"):
        result.moved(lambda x: 0.4 * (x == 0.25).all(1, keepdim=True).double().expand(-1, 2))
    assert result(x, t=np.zeros(2 if COMM.rank else (3, 1)))["u"].shape[-2:] == (2, 2)
