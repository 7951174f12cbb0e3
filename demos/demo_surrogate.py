"""A surrogate of a diffusion problem with four parameters, against a plain DeepONet.

The parameters are the conductivities of the L-shape's three squares, and the slope of the source.
"""

import itertools
import time
import timeit

import numpy as np
import torch
import ufl
from common import (
    QUICK,
    boundary_values,
    diffusion,
    lshape,
    mlp,
    paint,
    panels,
    save,
    with_gradient,
)
from dolfinx import fem
from mpi4py import MPI
from scipy.stats import qmc

import dolfinx_nn as dnn

torch.set_num_threads(1)
corners = [(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (0, -1)]
msh = dnn.refine_geometric(lshape(MPI.COMM_SELF), corners, layers=2 if QUICK else 6).mesh
V = fem.functionspace(msh, ("Lagrange", 2 if QUICK else 5))
bcs, mu, x = boundary_values(V), fem.Constant(msh, np.ones(4)), ufl.SpatialCoordinate(msh)
kappa = ufl.conditional(x[0] > 0, mu[0], ufl.conditional(x[1] > 0, mu[1], mu[2]))
problem = diffusion(V, bcs, 1 + mu[3] * x[0], kappa)


def solve(parameters):
    mu.value = parameters
    return problem.solve().copy()


low, high = [1, 1, 1, -0.5], [2, 2, 2, 0.5]
# A Halton sequence, drawn towards the faces of the box as Chebyshev's points are.
seen = qmc.scale(np.sin(0.5 * np.pi * qmc.Halton(4, seed=0).random(100)) ** 2, low, high)
unseen = np.random.default_rng(1).uniform(low, high, (20, 4))

start = time.perf_counter()
snapshots = [solve(row) for row in seen]
surrogate = dnn.Surrogate.from_snapshots(seen, snapshots, bcs=bcs).requires_grad_(False)
seconds = time.perf_counter() - start
print(f"rank {surrogate.rank}, in {seconds:.1f} s with the {len(seen)} solves")

truth = dnn.to_torch([solve(row) for row in unseen]).requires_grad_(False)
points, weights = truth.quadrature(10)
exact = torch.cat([truth(points)[..., None], truth.grad(points)], 2)


def h1_error(model):
    """The root mean square of the relative H1 errors for the unseen parameters."""
    found = torch.stack(
        [with_gradient(lambda x, row=row: model(row[None], x), points) for row in unseen]
    )
    return (
        ((found - exact).square().sum(2) @ weights / (exact.square().sum(2) @ weights))
        .mean()
        .sqrt()
    )


def deeponet(lr, budget):
    """Train on the snapshots' values at all DOFs, for so many seconds."""
    branch, trunk = mlp(4, 64, 64, 48), mlp(2, 64, 64, 64, 48)
    nodes = torch.tensor(V.tabulate_dof_coordinates()[:, :2])
    data = torch.tensor(np.array([u.x.array for u in snapshots])).float()
    unit = data.std()

    def model(parameters, x):
        return unit * branch(surrogate.scaled(parameters).float()) @ trunk(3 * x.float()).T / 7

    optimiser = torch.optim.Adam([*branch.parameters(), *trunk.parameters()], lr)
    start = time.perf_counter()
    while (used := (time.perf_counter() - start) / budget) < 1:
        optimiser.param_groups[0]["lr"] = lr * np.cos(0.5 * np.pi * used) ** 2
        batch = torch.randint(len(nodes), (256,))
        optimiser.zero_grad()
        ((model(seen, nodes[batch]) - data[:, batch]) / unit).square().mean().backward()
        optimiser.step()
    return model


# The DeepONet gets ten times the time, and the best of three learning rates.
ours = h1_error(surrogate)
rates, budget = ([3e-3], 1) if QUICK else ([1e-3, 3e-3, 1e-2], 10 * seconds)
baseline = min((deeponet(lr, budget) for lr in rates), key=h1_error)
theirs = h1_error(baseline)
print(
    f"relative H1 error: surrogate {ours:.1e} (leave-one-out {surrogate.leave_one_out_error:.1e})"
)
print(f"DeepONet {theirs:.1e}, which is {theirs / ours:.0f} times as much")
assert ours < 1e-4 and theirs > 100 * ours

# A query at 1,000 fixed points, whose cells both sides know already.
sensors, _ = truth.sample(1000, generator=torch.Generator().manual_seed(0))
query, cells, padded = (
    surrogate.at(sensors),
    truth.locate(sensors).numpy(),
    np.pad(sensors, ((0, 0), (0, 1))),
)
rows = itertools.cycle(unseen)
fast = min(timeit.repeat(lambda: query(next(rows)[None]), number=1, repeat=50))
slow = min(timeit.repeat(lambda: solve(next(rows)).eval(padded, cells), number=1, repeat=10))
print(
    f"query {1e6 * fast:.0f} µs; solve and eval {1e3 * slow:.1f} ms, {slow / fast:.0f} times that"
)

figure, axes = panels(3)
paint(axes[0], truth, "surrogate, for unseen parameters", lambda x: surrogate(unseen[:1], x))
for own, name, model in ((axes[1], "surrogate", surrogate), (axes[2], "DeepONet", baseline)):
    paint(
        own,
        truth,
        f"error of the {name}",
        lambda x, f=model: f(unseen[:1], x) - truth(x)[0],
        cmap="RdBu",
    )
save(figure, "surrogate")
