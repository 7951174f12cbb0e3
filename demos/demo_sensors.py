"""Calibrate a surrogate to noisy sensors, then learn the physics that its form lacks.

An L-shaped plate of two materials is heated by a source whose tilt each experiment sets. The two
conductivities are unknown, and the form misses a patch that loses heat.
"""

import copy

import numpy as np
import torch
import ufl
from common import DIRECT, QUICK, boundary_values, lshape, mlp, paint, panels, save
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

import dolfinx_nn as dnn

torch.set_num_threads(1)
coarse = lshape(MPI.COMM_SELF)
for _ in range(2):
    coarse.topology.create_entities(1)
    coarse = mesh.refine(coarse)[0]
msh = dnn.refine_geometric(coarse, (0, 0), layers=4).mesh
V = fem.functionspace(msh, ("Lagrange", 2))
u, v, bcs, (x, y) = (
    ufl.TrialFunction(V),
    ufl.TestFunction(V),
    boundary_values(V),
    ufl.SpatialCoordinate(msh),
)
kappa, tilt = fem.Constant(msh, [0.5, 2.0]), fem.Constant(msh, 0.0)
a = ufl.conditional(x < 0, kappa[0], kappa[1]) * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx
L = (1 + tilt * y) * v * ufl.dx
parameters = {kappa: (0.1, 10), tilt: (-1, 1)}
surrogate = dnn.Surrogate.from_form(a == L, fem.Function(V), parameters, bcs, tol=1e-4)

loss = 30 * ufl.exp(-40 * ((x + 0.6) ** 2 + (y - 0.6) ** 2)) * u * v * ufl.dx
reality = LinearProblem(a + loss, L, bcs=bcs, petsc_options_prefix="real_", petsc_options=DIRECT)


def experiments(tilts):
    solutions = [reality.solve().copy() for tilt.value in tilts]
    return torch.tensor(tilts)[:, None], dnn.to_torch(solutions).requires_grad_(False)


(tilts, measured), (new_tilts, truth) = map(
    experiments, (np.linspace(-1, 1, 4), np.array([-0.7, 0.1, 0.6]))
)
generator = torch.Generator().manual_seed(0)
sensors, wall = (
    surrogate.sample(n, boundary=b, generator=generator)[0] for n, b in ((60, False), (100, True))
)
data = measured(sensors) + 0.001 * torch.randn(4, 60, generator=generator)

# Calibration. The robust loss keeps the sensors that the form cannot explain from spoiling it.
logarithms = torch.zeros(2, dtype=torch.float64, requires_grad=True)
at_sensors, optimiser = surrogate.at(sensors), torch.optim.Adam([logarithms], 0.03)


def rows(tilts):
    return torch.cat([logarithms.exp().expand(len(tilts), 2), tilts], 1)


for _ in range(300):
    optimiser.zero_grad()
    ((at_sensors(rows(tilts)) - data) / 0.003).square().log1p().mean().backward()
    optimiser.step()
found = logarithms.detach().exp().numpy()
print(f"conductivities {found.round(2)}; the true ones are {kappa.value}")
assert np.allclose(found, kappa.value, rtol=0.2)
mu, new_mu = rows(tilts).detach(), rows(new_tilts).detach()


class Model(torch.nn.Module):
    """An MLP of the tilt and the point."""

    def __init__(self):
        super().__init__()
        self.mlp = mlp(3, 32, 32, 1).double()

    def forward(self, mu, x):
        inputs = [mu[:, None, 2:].expand(-1, len(x), -1), 2 * x.expand(len(mu), -1, -1)]
        return 0.1 * self.mlp(torch.cat(inputs, 2))[..., 0]


def train(model, lr):
    """Fit 48 sensors, and keep the state that suits the other 12 best."""
    optimiser, best = torch.optim.Adam(model.parameters(), lr), (torch.inf, None)
    for _ in range(300 if QUICK else 3000):
        misfits = (model(mu, sensors) - data).square()
        if misfits[:, 48:].mean() < best[0]:
            best = misfits[:, 48:].mean().item(), copy.deepcopy([*model.parameters()])
        # The plain MLP is told the boundary values too. The corrected one has them built in.
        penalty = 0 if isinstance(model, dnn.Corrected) else model(mu, wall).square().mean()
        optimiser.zero_grad()
        (misfits[:, :48].mean() + penalty).backward()
        optimiser.step()
    torch.nn.utils.vector_to_parameters(
        torch.nn.utils.parameters_to_vector(best[1]), model.parameters()
    )
    return best[0], model


models = {"calibrated": surrogate}
for name, make in {
    "corrected": lambda: dnn.Corrected(surrogate, Model()),
    "from scratch": Model,
}.items():
    runs = [train(make(), lr) for lr in ([1e-2] if QUICK else [1e-3, 3e-3, 1e-2, 3e-2])]
    models[name] = min(runs, key=lambda run: run[0])[1]

(figure, axes), (points, weights), errors = panels(3), truth.quadrature(4), []
for own, (name, model) in zip(axes, models.items()):

    def difference(x, model=model):
        return model(new_mu, x) - truth(x)

    errors.append(
        (difference(points).square() @ weights / (truth(points).square() @ weights)).max().sqrt()
    )
    print(f"{name}: worst relative L2 error for new tilts {errors[-1]:.3f}")
    paint(
        own,
        truth,
        f"error: {name}",
        lambda x, f=difference: f(x)[-1],
        cmap="RdBu",
        vmin=-0.04,
        vmax=0.04,
    )
    own.plot(*sensors.T, "k.", markersize=3)
assert errors[1] < min(errors[0], errors[2])
save(figure, "sensors")
