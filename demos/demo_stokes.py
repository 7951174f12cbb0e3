"""Stokes flow past a cylinder on curved cells: a whole Taylor-Hood Function as one network."""

import basix.ufl
import gmsh
import numpy as np
import torch
import ufl
from common import DIRECT, QUICK, paint, panels, save
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from dolfinx.io.gmsh import model_to_mesh
from mpi4py import MPI

import dolfinx_nn as dnn

# The standard test of creeping flow: a cylinder in the middle of a channel that is twice as wide.
# With a viscosity and a mean velocity of 1, its drag is known.
LENGTH, CENTRE, RADIUS, DRAG = 3.0, (1.5, 0.5), 0.25, 132.358

# Quadratic triangles, which get smaller towards the cylinder.
gmsh.initialize(interruptible=False)
gmsh.option.setNumber("General.Terminal", 0)
occ = gmsh.model.occ
occ.cut([(2, occ.addRectangle(0, 0, 0, LENGTH, 1))], [(2, occ.addDisk(*CENTRE, 0, RADIUS, RADIUS))])
occ.synchronize()
gmsh.model.addPhysicalGroup(2, [tag for _, tag in gmsh.model.getEntities(2)])
gmsh.option.setNumber("Mesh.MeshSizeMax", 0.1 if QUICK else 0.05)
gmsh.option.setNumber("Mesh.MeshSizeFromCurvature", 100 if QUICK else 300)
gmsh.model.mesh.generate(2)
gmsh.model.mesh.setOrder(2)
msh = model_to_mesh(gmsh.model, MPI.COMM_WORLD, 0, gdim=2).mesh
gmsh.finalize()

velocity = basix.ufl.element("Lagrange", "triangle", 2, shape=(2,))
W = fem.functionspace(
    msh, basix.ufl.mixed_element([velocity, basix.ufl.element("Lagrange", "triangle", 1)])
)
V = fem.functionspace(msh, velocity)
inflow = fem.Function(V)
inflow.interpolate(lambda x: np.array([6 * x[1] * (1 - x[1]) * (x[0] < 1e-9), 0 * x[0]]))
walls = mesh.locate_entities_boundary(
    msh, 1, lambda x: (x[0] < LENGTH - 1e-9) | (x[1] * (1 - x[1]) < 1e-9)
)
bc = fem.dirichletbc(inflow, fem.locate_dofs_topological((W.sub(0), V), 1, walls), W.sub(0))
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
