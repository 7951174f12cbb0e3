"""Vector elements on shuffled meshes, on any number of ranks."""

from pathlib import Path

import basix.ufl
import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import elements, fields, meshes, oracle
from support.fields import distance

COMM = MPI.COMM_WORLD


@pytest.mark.parametrize(
    ("name", "cell", "n", "ghosts"),
    [("mixed", "tetrahedron", 2, "shared_facet"), ("N1curl", "hexahedron", (2, 1, 1), "none")],
)
def test_networks_shards_and_files(name, cell, n, ghosts, tmp_path):
    options = {"jitter": 0.1, "shuffle": True}
    msh = meshes.box(COMM, cell, n, ghost_mode=mesh.GhostMode[ghosts], **options)
    u = fields.random(msh, elements.make(name, cell))
    net, shard = dnn.to_torch(u), dnn.to_torch(u, gather=False)
    path = Path(COMM.bcast(str(tmp_path))) / "shards.safetensors"
    dnn.save(shard, path)
    for model in (net, shard, shard.gather(), dnn.load(path), dnn.load(path, comm=COMM)):
        fields.assert_equals(model, u, 1e-11)
    assert dnn.verify(shard, u).ok
    assert np.array_equal(dnn.to_function(shard, u.function_space).x.array, u.x.array)

    x, _ = net.sample(20, generator=torch.manual_seed(COMM.rank))
    assert distance(shard.at(x).matrix() @ net.coefficients, net(x).flatten()) < 1e-11
    (owned,), (whole,) = (torch.autograd.grad(m(x).sum(), m.coefficients) for m in (shard, net))
    assert distance(np.concatenate(COMM.allgather(owned)), COMM.allreduce(whole)) < 1e-11

    # Another partition turns some edges and faces the other way.
    V = fem.functionspace(meshes.box(MPI.COMM_SELF, cell, n, **options), u.ufl_element())
    fields.assert_equals(net, dnn.to_function(net, V), 1e-10)


def test_uncovered_dofs_are_kept():
    half = fields.random(meshes.box(COMM, "triangle", 2, scale=(0.5, 1.0)), 1, (2,))
    half.interpolate(lambda x: np.ones_like(x[:2]))
    u = fem.Function(fem.functionspace(meshes.box(COMM, "triangle", 4, shuffle=True), ("RT", 2)))
    dnn.to_function(dnn.to_torch(half, gather=False), u, uncovered="keep")
    x, _, values, _ = oracle.sample(u)
    assert np.abs(values[x[:, 0] < 0.5] - 1).max(initial=0) < 1e-13
    assert not values[x[:, 0] > 0.75].any()


def test_overlapping_blocks_on_different_ranks_verify():
    x, cells = meshes.arrays(meshes.box(MPI.COMM_SELF, "triangle", 3))
    blocks = meshes.merged((x, cells), (x + [1 - 7e-9, 0.013], cells))
    u = fields.random(meshes.from_arrays(COMM, "triangle", *blocks, scattered=True), 2)
    for gather in (True, False):
        report = dnn.verify(dnn.to_torch(u, gather=gather), u)
        assert report.ok, report
        # A shard answers for its own cells' points itself.
        assert report.overlaps > 0 or not gather


def test_separate_spaces_are_judged_alike_on_all_ranks():
    msh = meshes.box(COMM, "triangle", 1)
    steps = [fields.random(msh, 2, seed=seed) for seed in range(2)]
    assert dnn.verify(dnn.to_torch(steps), steps).ok
    w = fields.random(msh, basix.ufl.mixed_element([fields.lagrange(msh, 1)] * 2))
    with pytest.raises(ValueError, match="not in the space of the first"):
        dnn.to_torch([w.sub(0), w.sub(1)])


def test_a_wrong_model_fails_on_all_ranks_also_without_cells():
    u = fields.random(meshes.box(COMM, "triangle", 1), elements.make("RT", "triangle"))
    net = dnn.to_torch(u)
    assert dnn.verify(dnn.to_torch(2 * u), 2 * u).ok
    net.coefficients.data[0] += 1e-9
    for truth in (u, 2 * u):
        assert not dnn.verify(net, truth).ok
