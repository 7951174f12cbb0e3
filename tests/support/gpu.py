"""Checks of the CUDA kernels without a GPU. Run as a script: ``simulate`` or ``ptx``."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numba
import numpy as np
import torch
from mpi4py import MPI

import dolfinx_nn as dnn
from dolfinx_nn._evaluate import backend, cuda, cuda_launch, search
from support import elements, fields, meshes, oracle
from support.fields import distance


def pretend():
    """Send the CPU's tensors to the CUDA kernels."""
    backend.uses_cuda_kernels = search.uses_cuda_kernels = lambda tensor: True
    cuda_launch.view = lambda tensor: tensor.detach().numpy()
    cuda_launch.current_stream = lambda device: nullcontext(0)
    cuda_launch._THREADS, cuda_launch._FEWEST_BLOCKS = 4, 1


def simulate():
    cases = [("interval", 1, None), ("triangle", 1, None), ("tetrahedron", 1, None)]
    cases += [("quadrilateral", 2, fields.bend), ("triangle", 1, fields.dome)]
    us = [
        fields.random(meshes.box(MPI.COMM_SELF, cell, 2, order=order, warp=warp), 3, (2,))
        for cell, order, warp in cases
    ]
    shuffled = meshes.box(MPI.COMM_SELF, "tetrahedron", 1, shuffle=True)
    us.append(fields.random(shuffled, elements.make("N1curl", "tetrahedron")))
    nets = [dnn.to_torch(u, outside="nan") for u in us]
    corners = [u.function_space.mesh.geometry.x[:8] for u in us]
    owners = [net.locate(x) for net, x in zip(nets, corners)]
    pretend()
    launch, launches = cuda.launch, []
    cuda.launch = lambda function, *rest: (launches.append(function), launch(function, *rest))
    for u, net, vertices, cells in zip(us, nets, corners, owners):
        x, _, values, gradients = (array[:12] for array in oracle.sample(u, 2))
        x = torch.tensor(x, requires_grad=True)
        y = net(x)
        assert distance(y, values) < 1e-12
        by_x, by_c = torch.autograd.grad(y.sum(), (x, net.coefficients))
        assert distance(by_x, gradients.sum(1)) < 1e-11
        assert abs(by_c.numpy() @ u.x.array - values.sum()) < 1e-12
        assert torch.equal(net.locate(vertices), cells)
        assert net(np.full(net.gdim, 7.0)).isnan().all()
    assert len(set(launches)) == 3


def ptx():
    from numba.cuda import dispatcher
    from numba.cuda.typing.typeof import typeof

    # All that the compiler asks of a GPU is its generation.
    dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(9, 0))
    u = fields.random(meshes.box(MPI.COMM_SELF, "triangle", 2, order=2, warp=fields.bend), 3)
    net = dnn.to_torch(u, outside="nan")
    net.tolerance = 1.0
    pretend()
    compiled = []

    class Compiler:
        """Stands in for a kernel, and compiles it instead of running it."""

        def __init__(self, *arguments):
            self.function = cuda_launch.thread(*arguments)

        def __getitem__(self, configuration):
            return self

        def __call__(self, *arguments):
            signature = tuple(map(typeof, arguments))
            compiled.append(numba.cuda.compile_ptx(self.function, signature, cc=(9, 0))[0])

    cuda_launch._kernel = Compiler
    net([[0.5, 0.5]])
    assert len(compiled) == 4 and all("sm_90" in code and ".entry" in code for code in compiled)


if __name__ == "__main__":
    {"simulate": simulate, "ptx": ptx}[sys.argv[1]]()
