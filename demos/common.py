"""What the demos share: coarse meshes, a Poisson solver and pictures."""

import sys
from itertools import permutations
from pathlib import Path

import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from matplotlib.figure import Figure
from mpi4py import MPI
from torch import nn

QUICK = "--quick" in sys.argv
"""A smaller run, as in the tests."""
DIRECT = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"}


def from_arrays(comm, cell, x, cells):
    x, cells = np.array(x, float), np.array(cells, np.int64)
    element = basix.ufl.element("Lagrange", cell, 1, shape=x.shape[1:])
    count = None if comm.rank == 0 else 0
    return mesh.create_mesh(comm, cells[:count], element, x[:count])


def lshape(comm=MPI.COMM_WORLD):
    """(-1, 1)² without the quadrant x > 0, y < 0, as six triangles around the origin."""
    x = [(0, 0), (1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1)]
    return from_arrays(comm, "triangle", x, [(0, k, k + 1) for k in range(1, 7)])


def fichera(comm=MPI.COMM_WORLD):
    """(-1, 1)³ without the octant x, y, z > 0, as 42 tetrahedra around the origin."""
    signs = [2 * np.array(s) - 1 for s in np.ndindex(2, 2, 2)][:-1]
    paths = [np.cumsum([(0, 0, 0), *p], axis=0) for p in permutations(np.eye(3))]
    corners = np.array([path * sign for sign in signs for path in paths]) + 0.0
    x, cells = np.unique(corners.reshape(-1, 3), axis=0, return_inverse=True)
    return from_arrays(comm, "tetrahedron", x, cells.reshape(-1, 4))


def boundary_values(V, values=None):
    """Dirichlet conditions on the whole boundary: zero, or a function of ``(3, n)`` points."""
    topology = V.mesh.topology
    topology.create_connectivity(topology.dim - 1, topology.dim)
    dofs = fem.locate_dofs_topological(V, topology.dim - 1, mesh.exterior_facet_indices(topology))
    g = fem.Function(V)
    if values:
        g.interpolate(values)
    return [fem.dirichletbc(g, dofs)]


def diffusion(V, bcs, f=1.0, kappa=1.0, dx=ufl.dx):
    """The problem -div(kappa grad u) = f."""
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    a = kappa * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx
    return LinearProblem(a, f * v * dx, bcs=bcs, petsc_options_prefix="demo_", petsc_options=DIRECT)


def mlp(*widths, seed=0):
    torch.manual_seed(seed)
    layers = [m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def with_gradient(f, x):
    """A scalar field and its gradient by autograd, side by side."""
    x = x.detach().requires_grad_()
    y = f(x).reshape(-1, 1)
    return torch.cat([y, *torch.autograd.grad(y.sum(), x)], 1).detach()


def panels(count, height=3.4):
    figure = Figure(figsize=(4 * count, height), layout="constrained")
    return figure, figure.subplots(1, count)


def paint(axes, net, title, f=None, **style):
    """Colour a network's 2D domain by its values, or by those of ``f``."""
    nodes = net.space.mesh.x
    lines = [np.linspace(*ends, 400) for ends in zip(nodes.min(axis=0), nodes.max(axis=0))]
    x = torch.tensor(np.stack(np.meshgrid(*lines), axis=-1))
    inside, values = net.locate(x) >= 0, torch.full(x.shape[:2], np.nan, dtype=torch.float64)
    with torch.no_grad():
        values[inside] = (f or net)(x[inside]).double().flatten()
    axes.figure.colorbar(axes.pcolormesh(*lines, values, **style), shrink=0.8)
    axes.set(title=title, aspect="equal")


def save(figure, name):
    Path("out").mkdir(exist_ok=True)
    figure.savefig(f"out/{name}.png", dpi=80)
    print(f"picture: out/{name}.png")
