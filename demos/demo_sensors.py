"""Recover a field from noisy sensors: correct an imperfect model's solution, or learn it anew."""

import copy

import torch
import ufl
from common import QUICK, boundary_values, diffusion, lshape, mlp, paint, panels, save
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn

coarse = lshape(MPI.COMM_SELF)
for _ in range(2):
    coarse.topology.create_entities(1)
    coarse = mesh.refine(coarse)[0]
msh = dnn.refine_geometric(coarse, (0, 0), layers=4).mesh
V = fem.functionspace(msh, ("Lagrange", 3))
bcs, x = boundary_values(V), ufl.SpatialCoordinate(msh)

# The model misses a patch that conducts better.
kappa = 1 + 1.5 * ufl.exp(-4 * ((x[0] + 0.5) ** 2 + (x[1] - 0.3) ** 2))
truth = dnn.to_torch(diffusion(V, bcs, kappa=kappa).solve()).requires_grad_(False)
net = dnn.to_torch(diffusion(V, bcs).solve(), bcs=bcs)

generator = torch.Generator().manual_seed(0)
sensors, _ = net.sample(40, generator=generator)
data = truth(sensors) + 0.002 * torch.randn(40, generator=generator)
wall, _ = net.sample(200, boundary=True, generator=generator)
points, weights = net.quadrature(6)


def train(make, lr):
    """Fit 30 sensors, and keep the state that suits the other 10 best."""
    model = make(mlp(2, 32, 32, 1).double())
    optimiser, best = torch.optim.Adam(model.parameters(), lr), (torch.inf, None)
    for _ in range(300 if QUICK else 3000):
        misfits = (model(sensors).flatten() - data).square()
        if misfits[30:].mean() < best[0]:
            best = misfits[30:].mean().item(), copy.deepcopy(model)
        # The plain MLP is told the boundary values too. The corrected field has them built in.
        penalty = 0 if isinstance(model, dnn.Corrected) else model(wall).square().mean()
        optimiser.zero_grad()
        (misfits[:30].mean() + penalty).backward()
        optimiser.step()
    return best


makers = {
    "corrected": lambda model: dnn.Corrected(net, model),
    "MLP from scratch": lambda model: model,
}
models = {"imperfect model": net}
for name, make in makers.items():
    runs = [train(make, lr) for lr in ([3e-3] if QUICK else [1e-3, 3e-3, 1e-2, 3e-2])]
    models[name] = min(runs, key=lambda run: run[0])[1]

figure, axes = panels(3)
errors = []
for own, (name, model) in zip(axes, models.items()):

    def difference(x, model=model):
        return model(x).flatten() - truth(x)

    errors.append(
        (weights @ difference(points).square() / (weights @ truth(points).square())).sqrt()
    )
    print(f"{name}: relative L2 error {errors[-1]:.3f}")
    paint(own, net, f"error: {name}", difference, cmap="RdBu", vmin=-0.04, vmax=0.04)
    own.plot(*sensors.T, "k.", markersize=3)
assert errors[1] < min(errors[0], errors[2])
save(figure, "sensors")
