"""What each way of calling a network costs, on the standard cases. One thread unless stated."""

import sys

import cases
import numpy as np
import peers
import scipy.sparse
import torch
from timing import seconds, table

import dolfinx_nn as dnn


def laplacian(net, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    columns = enumerate(slope.unbind(1))
    return sum(torch.autograd.grad(s.sum(), x, create_graph=True)[0][:, i] for i, s in columns)


def as_scipy(matrix):
    parts = matrix.values(), matrix.col_indices(), matrix.crow_indices()
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), matrix.shape)


def large(net):
    """Times for a million points, as multiples of that of ``net(x)``."""
    x, weights = net.sample(10**6)
    c = net.coefficients
    forward = seconds(lambda: net(x))

    def both():
        probe = net.at(x)
        return probe(), probe.grad()

    batch, many = c.detach().repeat(16, 1), x.repeat(10, 1)
    optimiser = torch.optim.Adam(net.parameters(), 1e-6)

    def step():
        optimiser.zero_grad()
        net(x).square().mean().backward()
        optimiser.step()

    calls = [
        both,
        lambda: torch.autograd.grad(net(x), c, weights),
        step,
        lambda: torch.autograd.grad(laplacian(net, x), c, weights),
        lambda: net(x, batch),
        lambda: net(many),
    ]
    ratios = [seconds(call) / forward for call in calls]
    torch.set_num_threads(2)
    speedup = forward / seconds(lambda: net(x))
    torch.set_num_threads(1)
    return 1e3 * forward, *ratios, speedup


def small(net, u):
    """Our time over DOLFINx's for few points, and that of ``at(x)`` over SciPy's for many."""
    theirs, ratios = peers.dolfinx(u), []
    for n in (1, 10, 100, 10_000):
        x = net.sample(n)[0]
        padded = np.pad(x.numpy(), ((0, 0), (0, 3 - net.gdim)))
        ratios.append(seconds(lambda x=x: net(x), 0.2) / seconds(lambda p=padded: theirs(p), 0.2))
    for n in (10**4, 10**6):
        probe, c = net.at(net.sample(n)[0]), net.coefficients.numpy(force=True)
        matrix = as_scipy(probe.matrix())
        assert np.allclose(matrix @ c, probe().detach(), atol=1e-12)
        ratios.append(seconds(probe, 0.2) / seconds(lambda A=matrix, c=c: A @ c, 0.2))
    return ratios


def main(names):
    torch.set_num_threads(1)
    fields = {name: cases.field(name) for name in names}
    row = table(
        *("Case", "`net(x)`, ms", "Value and gradient", "Forward and backward", "Adam step"),
        *(
            "Laplacian and backward",
            "16 coefficient vectors",
            "10 million points",
            "Speed-up on 2 threads",
        ),
    )
    for name, u in fields.items():
        row(name, *large(dnn.to_torch(u)))
    row = table(
        *("Case", "1 point", "10 points", "100 points", "10,000 points"),
        *("`at(x)` of 10,000", "`at(x)` of a million"),
    )
    for name, u in fields.items():
        row(name, *small(dnn.to_torch(u), u))


if __name__ == "__main__":
    main(sys.argv[1:] or cases.STANDARD)
