"""Solve on the Fichera corner in parallel, keep one shard on each rank, and fit sensor data.

Run with ``mpiexec -n 2 python demos/demo_shards.py``.
"""

import torch
import ufl
from common import QUICK, boundary_values, diffusion, fichera, panels, save
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn

comm = MPI.COMM_WORLD
msh = fichera()
for _ in range(1 if QUICK else 2):
    msh.topology.create_entities(1)
    msh = mesh.refine(msh)[0]
msh = dnn.refine_geometric(msh, (0, 0, 0), layers=4).mesh
V = fem.functionspace(msh, ("Lagrange", 2))
bcs = boundary_values(V)

# The model has a uniform source. In truth, the source grows with x.
uh = diffusion(V, bcs).solve()
net = dnn.to_torch(uh, bcs=bcs, gather=False)
report = dnn.verify(net, uh)
assert report.ok
truth = diffusion(V, bcs, 1 + 0.8 * ufl.SpatialCoordinate(msh)[0]).solve()
truth = dnn.to_torch(truth, gather=False).requires_grad_(False)

# Each rank has sensors all over the domain. They are searched for once.
generator = torch.Generator().manual_seed(comm.rank)
sensors = 2 * torch.rand(2000 // comm.size, 3, generator=generator, dtype=torch.float64) - 1
sensors = sensors[net.locate(sensors) >= 0]
data = truth(sensors) + 1e-3 * torch.randn(len(sensors), generator=generator)
at_sensors = net.at(sensors)

# A shard's quadrature covers its own cells, so the ranks' sums add up to the integral.
x, w = net.quadrature(1)
inside, start = net.at(x), net.coefficients.detach().clone()
fine_x, fine_w = net.quadrature(4)


def error():
    with torch.no_grad():
        return comm.allreduce((fine_w @ (net(fine_x) - truth(fine_x)).square()).item()) ** 0.5


before, history = error(), []
optimiser = torch.optim.Adam(net.parameters(), 2e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.01, steps := 40 if QUICK else 200)
for _ in range(steps):
    optimiser.zero_grad()
    misfit = (at_sensors() - data).square().sum()
    roughness = w @ (inside.grad() - inside.grad(start)).square().sum(1)
    # Each rank differentiates its own terms. The gradients are summed to the DOFs' owners.
    (misfit + roughness).backward()
    optimiser.step()
    schedule.step()
    history.append(comm.allreduce(misfit.item()))
after = error()
assert after < 0.5 * before

line = torch.tensor([[t, -0.4, -0.4] for t in torch.linspace(-1, 1, 200)])
with torch.no_grad():
    profiles = {"model": net(line, start), "fitted": net(line), "truth": truth(line)}
if comm.rank == 0:
    print(f"{net}\n{report}\nL2 error: {before:.1e} before the fit, {after:.1e} after")
    figure, (left, right) = panels(2)
    left.semilogy(history)
    left.set(xlabel="step", title=f"misfit at the sensors of {comm.size} ranks")
    for (label, values), style in zip(profiles.items(), ("-", "-", "k:")):
        right.plot(line[:, 0], values, style, label=label)
    right.set(xlabel="x", title="u(x, -0.4, -0.4)")
    right.legend()
    save(figure, "shards")
