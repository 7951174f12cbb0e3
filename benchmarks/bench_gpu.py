"""Test and time the GPU path. It needs PyTorch with CUDA and numba-cuda, but no DOLFINx.

Usage: bench_gpu.py [DEVICE [POINTS [CELLS]]]; by default cuda, 10 million and 1 million.
"""

import copy
import math
import sys
from contextlib import nullcontext
from itertools import permutations

import numpy as np
import torch
from timing import seconds, table

from dolfinx_nn import Network
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._space import Block, Element, Mesh, Space
from dolfinx_nn._symbolic.tabulate import modes


def polynomial(x, degree):
    return (0.3 + x @ x.new_tensor([0.4, 0.2, 0.1][: x.shape[1]])) ** degree


def network(dim, degree, ncells):
    """A Lagrange space on jittered simplices in the unit cube, and the positions of its DOFs."""
    cell, n = (
        ("triangle", "tetrahedron")[dim - 2],
        round((ncells / math.factorial(dim)) ** (1 / dim)),
    )
    paths = [
        np.cumsum([[0] * dim, *order], axis=0) for order in permutations(np.eye(dim, dtype=int))
    ]
    corners = (np.indices((n,) * dim).reshape(dim, -1).T[:, None, None] + paths).reshape(
        -1, dim + 1, dim
    )

    def lagrange(p):
        X = CELLS[cell].lattice(p)
        X = CELLS[cell].vertices if p == 1 else X
        weights = np.column_stack([1 - X.sum(axis=1), X])
        places = np.rint(p * weights @ corners).astype(int).transpose(2, 0, 1)
        numbers = np.ravel_multi_index(places, (p * n + 1,) * dim).astype(np.int32)
        return (
            Element(p, np.linalg.inv(modes(cell, p, X)), True),
            np.ascontiguousarray(numbers),
            weights,
        )

    (linear, nodes, _), (element, dofs, weights) = lagrange(1), lagrange(degree)
    x = np.indices((n + 1,) * dim).reshape(dim, -1).T
    x = (
        np.ascontiguousarray(
            x + np.random.default_rng(0).uniform(-0.15, 0.15, x.shape) * (x % n > 0)
        )
        / n
    )
    positions = np.empty((dofs.max() + 1, dim))
    positions[dofs] = weights @ x[nodes]
    space = Space(
        Mesh(cell, x, nodes, linear, 2.0**-52),
        (Block(element, dofs[:, None]),),
        len(positions),
        (),
        (0,),
    )
    return Network(space, polynomial(torch.from_numpy(positions), degree))


def check(net, on_device, x, degree):
    """Compare with the polynomial, and with the CPU for random coefficients, on a side stream."""
    x = x[:100_000].clone().requires_grad_()
    assert (on_device(x) - polynomial(x, degree)).abs().max() < 1e-12
    c = torch.rand_like(net.coefficients)

    def results(model, x, c):
        y = model(x, c.requires_grad_())
        return y, model.grad(x, c), model.locate(x), *torch.autograd.grad(y.sum(), (x, c))

    expected = results(net, x.detach().cpu().requires_grad_(), c)
    with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda else nullcontext():
        found = results(on_device, x, c.detach().to(x.device))
        assert all(result.device == x.device for result in found)
        torch.testing.assert_close(found, expected, check_device=False, rtol=1e-10, atol=1e-10)
    assert (on_device.locate(x + 2) == -1).all()


def main(device="cuda", npoints=10**7, ncells=10**6):
    def rate(call):
        def finished():
            call()
            if device != "cpu":
                torch.cuda.synchronize()

        return int(npoints) / seconds(finished, 0.1) / 1e6

    row = table("Case", "Cells", "`net(x)`, M points/s", "`grad`", "`grid_sample`")
    for dim in (2, 3):
        x = torch.rand(int(npoints), dim, dtype=torch.float64, device=device)
        image = x.new_ones((1, 1, *[round(int(ncells) ** (1 / dim))] * dim))
        grid = (2 * x - 1).reshape(*[1] * dim, -1, dim)
        baseline = rate(
            lambda i=image, g=grid: torch.nn.functional.grid_sample(i, g, align_corners=True)
        )
        for degree in (1, 2, 3):
            net = network(dim, degree, int(ncells))
            moved = copy.deepcopy(net).to(device)
            check(net, moved, x, degree)
            rates = [rate(lambda f=f, x=x: f(x)) for f in (moved, moved.grad)]
            row(f"{dim}D P{degree}", f"{net.space.mesh.ncells:,}", *rates, baseline)


if __name__ == "__main__":
    main(*sys.argv[1:])
