"""``adapt`` where a wall's values are imposed by a flux, or weakly."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

import dolfinx_nn as dnn
from support import meshes
from support.adaptive import DIRECT, corner

COMM = MPI.COMM_SELF


@pytest.mark.parametrize(
    ("cell", "norm", "height", "breadth"),
    [("triangle", "max", 0.1, 1e3), ("triangle", "max", 0.1, 0.03), ("interval", "H1", 1e-3, 1e3)],
)
def test_a_flux_causes_a_layer_that_no_cell_shows(cell, norm, height, breadth):
    width = 1e-6

    def solve(msh, degree):
        """Its solution is cos(πx) + height exp((x - 1) / width - ((y - 0.3) / breadth)²)."""
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, x = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.SpatialCoordinate(msh)
        flux = ufl.conditional(ufl.FacetNormal(msh)[0] > 0.5, height * width, 0.0)
        if cell == "triangle":
            flux *= ufl.exp(-(((x[1] - 0.3) / fem.Constant(msh, breadth)) ** 2))
        return LinearProblem(
            (width**2 * ufl.inner(ufl.grad(w), ufl.grad(v)) + w * v) * ufl.dx,
            (1 + (np.pi * width) ** 2) * ufl.cos(np.pi * x[0]) * v * ufl.dx + flux * v * ufl.ds,
            petsc_options_prefix="layer_",
            petsc_options=DIRECT,
        ).solve()

    net = dnn.adapt(solve, meshes.box(COMM, cell, 8), 1e-2, norm=norm).network
    depths = torch.logspace(-10, 0, 4000, dtype=torch.float64)
    for y in 0.25, 0.3, 0.32:
        x = torch.stack([1 - depths, 0 * depths + y], 1)[:, : net.gdim]
        layer = height * torch.exp(-depths / width - ((y - 0.3) / breadth) ** 2)
        if norm == "max":
            assert (net(x) - torch.cos(np.pi * x[:, 0]) - layer).abs().max() < 1e-2
        else:
            slopes = layer / width - np.pi * torch.sin(np.pi * x[:, 0])
            misses = net.grad(x)[:, 0] - slopes
            assert torch.trapezoid(misses**2, depths) < 1e-4 * torch.trapezoid(slopes**2, depths)


def test_a_singular_flux_without_divergence():
    """The highest degree of such a Raviart-Thomas field vanishes, however large its error."""

    def solve(msh, degree):
        parts = [("RT", degree), ("DG", degree - 1)]
        elements = [basix.ufl.element(family, "triangle", own) for family, own in parts]
        W = fem.functionspace(msh, basix.ufl.mixed_element(elements))
        (sigma, w), (tau, v) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
        g = fem.Function(fem.functionspace(msh, ("Lagrange", degree + 1)))
        g.interpolate(lambda x: corner(torch.tensor(x[:2].T)).numpy())
        return LinearProblem(
            (ufl.inner(sigma, tau) + w * ufl.div(tau) + v * ufl.div(sigma)) * ufl.dx,
            g * ufl.dot(tau, ufl.FacetNormal(msh)) * ufl.ds,
            petsc_options_prefix="mixed_",
            petsc_options=DIRECT | {"mat_mumps_icntl_14": 200},
        ).solve()

    result = dnn.adapt(solve, meshes.lshape(COMM), 3e-2)
    x, weights = result.network.quadrature(30)
    (exact,) = torch.autograd.grad(corner(x.requires_grad_()).sum(), x)
    misses = result.network(x)[:, :2] - exact
    true = (weights @ misses.square().sum(1) / (weights @ exact.square().sum(1))).sqrt()
    assert true < 3e-2
    assert 0.5 < result.error / true < 2
    assert sum(step.is_checked for step in result.history) < 6
