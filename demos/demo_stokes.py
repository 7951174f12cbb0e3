"""Stokes flow past a cylinder on curved cells: a whole Taylor-Hood Function as one network."""

import numpy as np
import torch
import ufl
from channel import channel_mesh, taylor_hood
from common import DIRECT, QUICK, paint, panels, save
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

import dolfinx_nn as dnn

# The standard test of creeping flow: a cylinder in the middle of a channel that is twice as wide.
# With a viscosity and a mean velocity of 1, its drag is known.
LENGTH, CENTRE, RADIUS, DRAG = 3.0, (1.5, 0.5), 0.25, 132.358

# Quadratic triangles, which get smaller towards the cylinder.
sizes = {
    "Mesh.MeshSizeMax": 0.1 if QUICK else 0.05,
    "Mesh.MeshSizeFromCurvature": 100 if QUICK else 300,
}
msh = channel_mesh(MPI.COMM_WORLD, LENGTH, 1, CENTRE, RADIUS, sizes)
W, V, bc = taylor_hood(msh, LENGTH, 1)
(u, p), (v, q) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
a = (ufl.inner(ufl.grad(u), ufl.grad(v)) - p * ufl.div(v) - q * ufl.div(u)) * ufl.dx
L = fem.Constant(msh, 0.0) * q * ufl.dx
wh = LinearProblem(a, L, bcs=[bc], petsc_options_prefix="stokes_", petsc_options=DIRECT).solve()

# The network gives (u_x, u_y, p).
net = dnn.to_torch(wh, outside="nearest").requires_grad_(False)
report = dnn.verify(net, wh)
assert report.ok
cylinder = mesh.locate_entities_boundary(
    msh, 1, lambda x: np.hypot(*(x[:2].T - CENTRE).T) < 1.01 * RADIUS
)
cylinder = dnn.entities(msh, 1, cylinder)

if msh.comm.rank == 0:
    print(f"{net}\n{report}")
    x, w = net.quadrature(4, facets=cylinder)
    normal = (x - torch.tensor(CENTRE)) / RADIUS
    traction = (net.grad(x)[:, :2] @ normal[:, :, None])[..., 0] - net(x)[:, 2:] * normal
    drag = w @ traction[:, 0]
    print(f"drag {drag:.3f}, against the reference {DRAG}")
    assert abs(w.sum() - 2 * np.pi * RADIUS) < 1e-6
    assert abs(drag / DRAG - 1) < (2e-3 if QUICK else 3e-4)

    # Follow particles by the midpoint rule.
    paths = [torch.column_stack([torch.zeros(25), torch.linspace(0.02, 0.98, 25)]).double()]
    for _ in range(600):
        middle = paths[-1] + 0.005 * net(paths[-1])[:, :2]
        paths.append((paths[-1] + 0.01 * net(middle)[:, :2]).clamp(max=LENGTH))
    figure, (left, right) = panels(2, height=1.6)
    paint(left, net, "speed and particle paths", lambda x: net(x)[:, :2].norm(dim=1))
    left.plot(*torch.stack(paths).permute(2, 0, 1), color="white", linewidth=0.5)
    paint(right, net, "pressure", lambda x: net(x)[:, 2])
    save(figure, "stokes")
