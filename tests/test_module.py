"""A network is an ordinary PyTorch module."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from mpi4py import MPI
from torch.utils.data import DataLoader

import dolfinx_nn as dnn
from support import fields, meshes, oracle
from support.fields import assert_equals, distance

COMM = MPI.COMM_SELF


@pytest.fixture(scope="module")
def u():
    return fields.random(meshes.box(COMM, "triangle", 3, jitter=0.1), 3)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_copies_are_independent(u, duplicate):
    net = dnn.to_torch(u)
    other = duplicate(net)
    net.coefficients.data.zero_()
    assert_equals(other, u)


def test_state_dict(u):
    file = io.BytesIO()
    torch.save(dnn.to_torch(u).state_dict(), file)
    net = dnn.to_torch(u.function_space)
    net.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_equals(net, u)


@pytest.mark.parametrize(("seed", "variant"), [(1, "unset"), (0, "equispaced")])
def test_state_dict_of_another_space_is_refused(u, seed, variant):
    other = fields.random(
        meshes.box(COMM, "triangle", 3, jitter=0.1, seed=seed), 3, variant=variant
    )
    net = dnn.to_torch(u)
    with pytest.raises(RuntimeError, match="another mesh, element"):
        net.load_state_dict(dnn.to_torch(other.function_space).state_dict())
    assert_equals(net, u)


def test_one_parameter(u):
    net = dnn.to_torch(u)
    assert [name for name, _ in net.named_parameters()] == ["coefficients"]
    assert "P3 on 18 triangle cells" in repr(net)
    assert all(buffer.is_meta for buffer in net.to("meta").buffers())


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_dtype_changes_keep_the_imaginary_part():
    u = fields.random(meshes.box(COMM, "triangle", 2), 1, dtype=np.complex128)
    for dtype in (torch.float32, torch.complex64):
        net = dnn.to_torch(u).to(dtype)
        assert net.coefficients.dtype == torch.complex64
        assert_equals(net, u, 1e-6)


def test_inference_mode(u):
    with torch.inference_mode():
        assert_equals(dnn.to_torch(u), u)


def test_several_threads(u):
    net = dnn.to_torch(u)
    x, _, values, _ = oracle.sample(u, 500)
    with ThreadPoolExecutor(4) as pool:
        assert max(distance(y, values) for y in pool.map(net, [x] * 16)) < 1e-13


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers(u, method):
    net = dnn.to_torch(u).requires_grad_(False)
    x, _, values, _ = oracle.sample(u, 400)
    net(x)
    loader = DataLoader(
        [x, x], batch_size=None, collate_fn=net, num_workers=1, multiprocessing_context=method
    )
    assert max(distance(y, values) for y in loader) < 1e-13


def test_export_survives_save_and_load(u, tmp_path):
    x, _, values, _ = oracle.sample(u)
    x = torch.from_numpy(x)
    shapes = ({0: torch.export.Dim("n")},)
    program = torch.export.export(dnn.to_torch(u), (x[:5],), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "u.pt2")
    assert distance(torch.export.load(tmp_path / "u.pt2").module()(x), values) < 1e-13


def test_importing_changes_nothing():
    script = """
import sys, torch
before = torch.get_num_threads(), torch.get_default_dtype(), torch.random.get_rng_state().tolist()
from dolfinx_nn import Network
assert before == (
    torch.get_num_threads(), torch.get_default_dtype(), torch.random.get_rng_state().tolist()
)
assert not {"dolfinx", "basix", "mpi4py"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
