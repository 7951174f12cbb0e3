"""Situations that need a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

NETWORK = Path(__file__).parent / "fixtures" / "network-1.safetensors"


def run(script):
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parent)


@pytest.mark.parametrize("imports", ["torch, dolfinx.fem.petsc", "dolfinx.fem.petsc, torch"])
def test_either_import_order_then_mumps(imports):
    run(f"""
import {imports}
import dolfinx_nn as dnn
from mpi4py import MPI
from support import fields, meshes, problems
u = fields.random(meshes.box(MPI.COMM_SELF, "triangle", 24), 2)
torch.rand(300, 300) @ dnn.to_torch(u)(torch.rand(300, 300, 2)).float()
uh = problems.diffusion(u.function_space, [problems.dirichlet(u.function_space)])([1, 0])
assert abs(dnn.to_torch(uh)([0.5, 0.5]) - 0.0736713) < 1e-6
""")


def test_ctrl_c_stops_long_work_and_leaves_the_network_usable():
    run(f"""
import signal, torch, dolfinx_nn as dnn
torch.set_num_threads(2)
net = dnn.load({str(NETWORK)!r})
x = torch.rand(10**6, 2, dtype=torch.float64)
layers, expected = dnn.to_sequential(net), net(x)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for model in (net, layers):
    model(x[:9])
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while True:
            model(x)
    except KeyboardInterrupt:
        assert (model(x[:10000]).flatten() - expected[:10000]).abs().max() < 1e-12
""")


def test_limits_are_refused_before_allocating():
    run("""
import psutil, pytest, resource, dolfinx_nn as dnn
from mpi4py import MPI
from support import fields, meshes
net = dnn.to_torch(fields.random(meshes.box(MPI.COMM_SELF, "tetrahedron", 8), 10, (3,)))
probe = net.at(net.sample(10**6)[0])
high = fields.random(meshes.box(MPI.COMM_SELF, "interval", 1), 41)
dnn.to_sequential
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20,) * 2)
for call in (
    probe.matrix,
    lambda: dnn.to_sequential(net, basis=True),
    lambda: dnn.to_torch(high),
    lambda: net.sample(10**10),
    lambda: net.quadrature(1000),
):
    with pytest.raises(ValueError, match="limit"):
        call()
""")
