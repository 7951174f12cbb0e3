"""``adapt`` where the error arises at walls: from fluxes, layers, sources and clamped ends."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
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


def test_a_source_that_is_singular_along_a_free_wall():
    """Quadrature misses a part of it that falls only like the fifth root of the cells' size."""

    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, x = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.SpatialCoordinate(msh)[0]
        held = mesh.locate_entities_boundary(msh, 1, lambda x: x[0] == 1)
        return LinearProblem(
            ufl.inner(ufl.grad(w), ufl.grad(v)) * ufl.dx,
            0.2 * x**-0.8 * v * ufl.dx,
            bcs=[fem.dirichletbc(0.0, fem.locate_dofs_topological(V, 1, held), V)],
            petsc_options_prefix="source_",
            petsc_options=DIRECT,
        ).solve()

    result = dnn.adapt(solve, mesh.create_unit_square(COMM, 1, 1), 0.1)
    x = torch.logspace(-14, 0, 4000, dtype=torch.float64)
    misses = result.network.grad(torch.stack([x, 0 * x + 0.3], 1))[:, 0] + x**0.2
    true = (torch.trapezoid(misses**2, x) * 1.4).sqrt()
    assert true < min(0.1, 2 * result.error)


@pytest.mark.parametrize(("width", "tol"), [(1e-5, 1e-2), (7.5e-6, 3.5e-3)])
def test_merged_layers_are_measured_on_their_own_cells(width, tol):
    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        hot = mesh.locate_entities_boundary(msh, 1, lambda x: x[0] == 0)
        return LinearProblem(
            (fem.Constant(msh, width**2) * ufl.inner(ufl.grad(w), ufl.grad(v)) + w * v) * ufl.dx,
            293 * v * ufl.dx,
            bcs=[fem.dirichletbc(793.0, fem.locate_dofs_topological(V, 1, hot), V)],
            petsc_options_prefix="shock_",
            petsc_options=DIRECT,
        ).solve()

    u = dnn.adapt(solve, mesh.create_rectangle(COMM, [[0, 0], [1, 0.25]], [4, 1]), tol).function
    msh = u.function_space.mesh
    miss = ufl.grad(u - 500 * ufl.exp(-ufl.SpatialCoordinate(msh)[0] / fem.Constant(msh, width)))
    square = fem.assemble_scalar(fem.form(ufl.inner(miss, miss) * ufl.dx(degree=40)))
    assert square < tol**2 * 500**2 * 0.25 / (2 * width)


def test_steps_in_a_wall_s_values_just_beside_vertices():
    def exact(x):
        return (np.arctan2(x[1], x[0] - 0.49) - np.arctan2(x[1], x[0] - 0.02)) / np.pi

    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, g = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V)
        g.interpolate(lambda x: exact(abs(x)))
        walls = mesh.locate_entities_boundary(msh, 1, lambda x: x[2] == 0)
        return LinearProblem(
            ufl.inner(ufl.grad(w), ufl.grad(v)) * ufl.dx,
            fem.Constant(msh, 0.0) * v * ufl.dx,
            bcs=[fem.dirichletbc(g, fem.locate_dofs_topological(V, 1, walls))],
            petsc_options_prefix="steps_",
            petsc_options=DIRECT,
        ).solve()

    net = dnn.adapt(solve, mesh.create_unit_square(COMM, 2, 2), 2.7e-2, norm="L2").network
    x = (np.indices((500, 500)).reshape(2, -1) + 0.5) / 500
    misses = net(x.T.copy()).detach().numpy() - exact(x)
    assert np.linalg.norm(misses) < 2.7e-2 * np.linalg.norm(exact(x))


@pytest.mark.slow
def test_a_fin_whose_cells_are_thousands_of_times_as_long_as_thick():
    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        hot = mesh.locate_entities_boundary(msh, 1, lambda x: x[0] == 0)
        return LinearProblem(
            (ufl.inner(ufl.grad(w), ufl.grad(v)) + w * v) * ufl.dx,
            fem.Constant(msh, 0.0) * v * ufl.dx,
            bcs=[fem.dirichletbc(1.0, fem.locate_dofs_topological(V, 1, hot), V)],
            petsc_options_prefix="fin_",
            petsc_options=DIRECT,
        ).solve()

    coarse = mesh.create_rectangle(COMM, [[0, 0], [1e4, 1]], [2, 1])
    net = dnn.adapt(solve, coarse, 2e-2, norm="L2").network
    x = torch.logspace(-6, 3.99, 4000, dtype=torch.float64)
    misses = net(torch.stack([x, 0 * x + 0.3], 1)) - torch.exp(-x)
    assert torch.trapezoid(misses**2, x) < 2e-2**2 / 2


def test_a_point_support_has_no_finite_solution():
    """Each halving of the cells there adds the same small offset."""

    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, x = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.SpatialCoordinate(msh)
        pin = fem.locate_dofs_geometrical(V, lambda x: x[0] + x[1] == 0)
        return LinearProblem(
            ufl.inner(ufl.grad(w), ufl.grad(v)) * ufl.dx,
            (x[0] - 4.99) * v * ufl.dx,
            bcs=[fem.dirichletbc(0.0, pin, V)],
            petsc_options_prefix="pin_",
            petsc_options=DIRECT,
        ).solve()

    with pytest.raises(dnn.ToleranceError, match="point support"):
        dnn.adapt(solve, mesh.create_rectangle(COMM, [[0, 0], [10, 1]], [1, 1]), 4e-3, norm="L2")


def test_the_corners_of_a_clamped_wall_turn_a_whole_beam():
    """In L2, their error is a thousand times what their cells show."""

    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree, (2,)))
        w, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        held = mesh.locate_entities_boundary(msh, 1, lambda x: x[0] == 0)
        shear = ufl.inner(ufl.sym(ufl.grad(w)), ufl.sym(ufl.grad(v)))
        return LinearProblem(
            (shear + 0.75 * ufl.div(w) * ufl.div(v)) * ufl.dx,
            ufl.conditional(ufl.FacetNormal(msh)[0] > 0.5, 1.0, 0.0) * v[1] * ufl.ds,
            bcs=[fem.dirichletbc(np.zeros(2), fem.locate_dofs_topological(V, 1, held), V)],
            petsc_options_prefix="beam_",
            petsc_options=DIRECT,
        ).solve()

    result = dnn.adapt(
        solve, mesh.create_rectangle(COMM, [[0, 0], [50, 1]], [4, 1]), 1e-3, norm="L2"
    )
    fine = mesh.create_rectangle(COMM, [[0, 0], [1, 1]], [40, 16])
    x = fine.geometry.x
    x[:, 0] = 50 * x[:, 0] ** 3
    x[:, 1] = np.sin(np.pi * x[:, 1] / 2) ** 2
    exact = dnn.to_torch(solve(fine, 4))
    points, weights = exact.quadrature(8)
    y = exact(points)
    true = (
        weights @ (result.network(points) - y).square().sum(1) / (weights @ y.square().sum(1))
    ).sqrt()
    assert true < 1e-3
    assert 0.5 < result.error / true < 2
    assert result.network.coefficients.numel() < 2500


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
