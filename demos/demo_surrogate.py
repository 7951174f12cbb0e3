"""A surrogate of the thermal block from its weak form, beside two that learn from snapshots.

The unit square has four blocks, each with a conductivity between 0.1 and 1.
"""

import time

import numpy as np
import torch
import ufl
from common import QUICK, boundary_values, diffusion, mlp, paint, panels, save, with_gradient
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.stats import qmc

import dolfinx_nn as dnn

torch.set_num_threads(1)
n = 8 if QUICK else 40
msh = mesh.create_unit_square(MPI.COMM_SELF, n, n)
V = fem.functionspace(msh, ("Lagrange", 2))
u, v, bcs = fem.Function(V), ufl.TestFunction(V), boundary_values(V)
mu, (x, y) = fem.Constant(msh, np.ones(4)), ufl.SpatialCoordinate(msh)
lower, upper = (ufl.conditional(x < 0.5, mu[k], mu[k + 1]) for k in (0, 2))
kappa = ufl.conditional(y < 0.5, lower, upper)
F = (kappa * ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx

surrogate = dnn.Surrogate.from_form(F, u, {mu: (0.1, 1)}, bcs, tol=1e-6)
print(surrogate)

# The truth for unseen parameters, and the snapshots of the baselines, come from DOLFINx.
problem = diffusion(V, bcs, 1.0, kappa)


def solve(parameters):
    mu.value = parameters
    return problem.solve().copy()


unseen = np.random.default_rng(1).uniform(0.1, 1, (10 if QUICK else 50, 4))
truth = dnn.to_torch([solve(row) for row in unseen]).requires_grad_(False)
points, weights = truth.quadrature(4)
exact = torch.cat([truth(points)[..., None], truth.grad(points)], 2)


def errors(model):
    """The relative H1 errors of a function of parameters and points."""
    found = torch.stack([with_gradient(lambda x, m=m: model(m[None], x), points) for m in unseen])
    return ((found - exact).square().sum(2) @ weights / (exact.square().sum(2) @ weights)).sqrt()


# A Halton sequence in the logarithms, drawn towards the faces as Chebyshev's points are.
seen = 0.1 ** (np.sin(0.5 * np.pi * qmc.Halton(4, seed=0).random(60 if QUICK else 100)) ** 2)
snapshots = [solve(row) for row in seen]
interpolating = dnn.Surrogate.from_snapshots(seen, snapshots, bcs=bcs)
interpolating.extrapolate = True


def deeponet(lr, seconds):
    """Train on the logarithms of the parameters, and on the snapshots' values at all DOFs."""
    branch, trunk = mlp(4, 64, 64, 48), mlp(2, 64, 64, 64, 48)
    nodes = torch.tensor(V.tabulate_dof_coordinates()[:, :2])
    data = torch.tensor(np.array([f.x.array for f in snapshots])).float()

    def model(parameters, x):
        scaled = torch.tensor(2 * np.log10(parameters) + 1).float()
        return branch(scaled) @ trunk(6 * x.float() - 3).T / 50

    optimiser = torch.optim.Adam([*branch.parameters(), *trunk.parameters()], lr)
    start = time.process_time()
    while (used := (time.process_time() - start) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = lr * np.cos(0.5 * np.pi * used) ** 2
        batch = torch.randint(len(nodes), (256,))
        optimiser.zero_grad()
        ((model(seen, nodes[batch]) - data[:, batch]) / data.std()).square().mean().backward()
        optimiser.step()
    return model


runs = [deeponet(3e-3, 0.3)] if QUICK else [deeponet(lr, 10) for lr in (1e-3, 3e-3, 1e-2)]
results = {
    f"from_form, {surrogate.solves} solves": errors(surrogate),
    f"from_snapshots, {len(seen)} solves": errors(interpolating),
    f"DeepONet, {len(seen)} solves": min(map(errors, runs), key=torch.max),
}
for name, found in results.items():
    print(f"{name}: worst relative H1 error {found.max():.1e}, median {found.median():.1e}")
ours, *others = results.values()
ratios = surrogate.error(unseen) / ours
print(f"its own estimate is {ratios.min():.1f} to {ratios.max():.1f} times its error")
assert ours.max() < 1e-6 and surrogate.solves <= 25
assert all(found.max() > 1e4 * ours.max() for found in others)
assert 0.5 < ratios.min() and ratios.max() < 10

figure, axes = panels(3)
paint(axes[0], surrogate.network(unseen[0]), "the surrogate, for unseen parameters")
for name, found in results.items():
    axes[1].semilogy(found.sort()[0], ".", label=name)
axes[1].set(title="relative $H^1$ errors", xlabel="unseen parameters, sorted")
axes[1].legend()
axes[2].loglog(ours, surrogate.error(unseen), ".")
axes[2].loglog(*[ours.aminmax()] * 2, "k", linewidth=0.5)
axes[2].set(title="the surrogate's own estimate", xlabel="true error")
save(figure, "surrogate")
