"""``adapt`` and ``approximate`` meet their tolerance, and report the true error."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI
from torch import nn

import dolfinx_nn as dnn
from dolfinx_nn._fenics.adapt.base import descendants
from dolfinx_nn._fenics.adapt.meshes import Mesher
from support import fields, meshes
from support.adaptive import DIRECT, assert_honest, corner, diffusion, kellogg, true_error, walls

COMM = MPI.COMM_SELF


def dofs(result):
    return len(result.function.x.array)


def interpolating(f):
    return lambda msh, degree: dnn.to_function(f, fem.functionspace(msh, ("Lagrange", degree)))


@pytest.mark.parametrize(("length", "unit", "offset"), [(1, 1, 0), (1e-6, 1e9, 3e11)])
def test_a_corner_in_any_units(length, unit, offset):
    def exact(x):
        return offset + unit * corner(x / length)

    x, cells = meshes.arrays(meshes.lshape(COMM))
    coarse = meshes.from_arrays(COMM, "triangle", length * x, cells)
    result = dnn.adapt(lambda msh, degree: diffusion(msh, degree, exact), coarse, 1e-2)
    assert_honest(result, 1e-2, true_error(result.function, exact))
    assert dofs(result) < 450
    assert (dofs(result), result.error, True) in [step[2:] for step in result.history]
    assert dnn.verify(result.network, result.function).ok


def test_the_layers_at_a_corner_widen_inwards():
    result = dnn.adapt(lambda *plan: diffusion(*plan, corner), meshes.lshape(COMM), 1e-3)
    assert_honest(result, 1e-3, true_error(result.function, corner))
    x = result.function.function_space.mesh.geometry.x
    on_edge = np.sort(x[(x[:, 1] == 0) & (x[:, 0] > 0), 0])
    assert (np.diff(on_edge[1:] / on_edge[:-1]) < 0).all()


def test_a_strong_singularity_between_tagged_materials():
    coarse = mesh.create_rectangle(COMM, [(-1, -1), (1, 1)], (2, 2))
    stiff = mesh.locate_entities(coarse, 2, lambda x: x[0] * x[1] >= 0)
    stiff = stiff[mesh.compute_midpoints(coarse, 2, stiff)[:, :2].prod(axis=1) > 0]

    def solve(msh, degree, cell_tags, facet_tags):
        kappa = np.ones(msh.topology.index_map(2).size_local)
        kappa[cell_tags.find(1)] = 161.4476387975881
        return diffusion(msh, degree, kellogg, facet_tags.find(7), kappa)

    cell_tags = mesh.meshtags(coarse, 2, stiff, 1)
    facet_tags = mesh.meshtags(coarse, 1, walls(coarse), 7)
    result = dnn.adapt(solve, coarse, 2e-2, cell_tags=cell_tags, facet_tags=facet_tags)
    assert_honest(result, 2e-2, true_error(result.function, kellogg, power=6))
    assert dofs(result) < 5000
    assert np.array_equal(result.facet_tags.find(7), walls(result.function.function_space.mesh))


@pytest.mark.parametrize(("norm", "width"), [("H1", 1e-4), ("max", 1e-4), ("max", 3e-3)])
def test_boundary_layers_get_thin_cells(norm, width):
    def exact(x):
        return torch.exp(-x / width).sum(1)

    def solve(msh, degree):
        return diffusion(msh, degree, exact, reaction=width**-2)

    result = dnn.adapt(solve, mesh.create_unit_square(COMM, 2, 2), 1e-2, norm=norm)
    assert_honest(result, 1e-2, true_error(result.function, exact, norm))
    assert dofs(result) < 3000
    assert max(step.dofs for step in result.history) < 60_000


@pytest.mark.slow
def test_a_tight_tolerance_halves_the_layers():
    """Bisection cannot lower the error across thin cells."""

    def exact(x):
        return torch.exp(-1e3 * x[:, 0])

    def solve(msh, degree):
        return diffusion(msh, degree, exact, reaction=1e6)

    result = dnn.adapt(solve, mesh.create_unit_square(COMM, 1, 1), 1e-7)
    assert_honest(result, 1e-7, true_error(result.function, exact))
    assert dofs(result) < 10_000


def test_a_layer_that_makes_the_coarse_solutions_oscillate_everywhere():
    def exact(x):
        return torch.exp(1e3 * (x[:, 0] - 1))

    def solve(msh, degree):
        return diffusion(msh, degree, exact, wind=1e3)

    result = dnn.adapt(solve, mesh.create_unit_square(COMM, 2, 2), 1e-2)
    assert_honest(result, 1e-2, true_error(result.function, exact))
    assert dofs(result) < 1500


def test_a_weak_singularity_that_shows_only_once_the_field_around_it_is_resolved():
    def f(x):
        r = (x - 0.5).norm(dim=1)
        return torch.atan(20 * (r - 0.25))

    result = dnn.approximate(f, mesh.create_unit_square(COMM, 1, 1), 1e-4)
    assert_honest(result, 1e-4, true_error(result.function, f))
    assert len(result.history) < 16


@pytest.mark.parametrize("background", [0, 1])
def test_a_peak_between_the_nodes_of_the_coarse_mesh(background):
    def f(x):
        distance = (x - torch.tensor([0.61, 0.13])).norm(dim=1)
        return background * x[:, 0] + (1 - (distance / 0.03) ** 2).clamp(min=0) ** 4

    result = dnn.approximate(f, mesh.create_unit_square(COMM, 1, 1), 3e-2)
    assert result.network([[0.61, 0.13]]).item() == pytest.approx(1 + 0.61 * background, abs=0.02)
    assert_honest(result, 3e-2, true_error(result.function, f, power=1))
    assert dofs(result) < 2000


def test_each_sub_field_meets_the_tolerance():
    fields = [lambda x: 1e9 * torch.sin(x[:, 0]), lambda x: 1e-9 * corner(x)]

    def solve(msh, degree):
        elements = [basix.ufl.element("P", "triangle", degree)] * 2
        W = fem.functionspace(msh, basix.ufl.mixed_element(elements))
        return dnn.to_function(lambda x: torch.stack([f(x) for f in fields], 1), W)

    result = dnn.adapt(solve, meshes.lshape(COMM), 1e-2)
    assert_honest(result, 1e-2, true_error(result.function.sub(1).collapse(), fields[1]))
    assert result.errors[0] < result.errors[1] == result.error
    smooth = dnn.adapt(solve, meshes.lshape(COMM), 1e-2, norm=["H1", None])
    assert list(smooth.errors) == [0]
    assert dofs(smooth) < dofs(result) / 2


@pytest.mark.parametrize("norm", ["H1", "L2", "max"])
def test_curved_cells_keep_their_shape(norm):
    def f(x):
        return x.square().sum(1) ** 0.3

    coarse = meshes.box(COMM, "triangle", 1, order=2, warp=lambda x: x + 0.2 * x[:, ::-1] ** 2)
    result = dnn.approximate(f, coarse, 1e-3, norm=norm)
    assert_honest(result, 1e-3, true_error(result.function, f, norm))
    area = dnn.to_torch(fem.functionspace(coarse, ("P", 1))).quadrature(0)[1].sum()
    assert result.network.quadrature(0)[1].sum() == pytest.approx(area, rel=1e-13)


def test_curved_cells_that_are_not_cut_keep_their_shape():
    coarse = meshes.box(COMM, "triangle", 3, order=2, warp=fields.bend, shuffle=True)
    result = dnn.approximate(lambda x: x.sin().sum(1), coarse, 1e-2)
    area = fem.assemble_scalar(fem.form(1 * ufl.dx(coarse)))
    assert result.network.quadrature(0)[1].sum() == pytest.approx(area, rel=1e-13)


def test_a_kink_across_the_cells_is_not_taken_for_a_layer():
    def f(x):
        return (x[:, 0] - 0.37).abs()

    result = dnn.approximate(f, mesh.create_unit_square(COMM, 2, 2), 1e-2)
    assert true_error(result.function, f) < 1e-2


@pytest.mark.parametrize("norm", ["H1", "L2"])
def test_a_layer_between_a_wall_and_the_first_points_stays_there(norm):
    def f(x):
        return torch.exp(-x[:, 0] / 1e-6) + torch.sin(x[:, 1])

    result = dnn.approximate(f, mesh.create_unit_square(COMM, 2, 2), 1e-2, norm=norm)
    x = torch.tensor([[0.01, 0.01], [0.06, 0.03]], dtype=torch.float64)
    assert (result.network(x) - f(x)).abs().max() < 1e-2


def test_a_fit_is_compared_with_the_field_itself():
    V = fem.functionspace(mesh.create_unit_square(COMM, 64, 64), ("Lagrange", 1))
    net = dnn.to_torch(dnn.to_function(lambda x: (-50 * x.square().sum(1)).exp(), V))
    result = dnn.approximate(net, mesh.create_unit_square(COMM, 2, 2), 0.08)
    x, weights = net.quadrature(6)
    squares = [
        weights @ g.square().sum(1) for g in (result.network.grad(x) - net.grad(x), net.grad(x))
    ]
    assert_honest(result, 0.08, (squares[0] / squares[1]).sqrt().item())
    assert result.error > 0.95 * (squares[0] / squares[1]).sqrt()


def test_a_singular_point_within_a_cell():
    centre = torch.tensor([0.3, 0.37], dtype=torch.float64)
    coarse = mesh.create_unit_square(COMM, 2, 2)
    net = dnn.approximate(lambda x: (x - centre).norm(dim=1) ** 0.25, coarse, 3e-2).network
    # The midpoint rule in the angle and in log r, on a disc. The error lies near its centre.
    angles = (torch.arange(64.0, dtype=torch.float64) + 0.5) * torch.pi / 32
    ways = torch.stack([angles.cos(), angles.sin()], 1)
    r = torch.logspace(-14, -0.53, 1000, dtype=torch.float64)[:, None, None]
    exact = 0.25 * r**-0.75 * ways
    assert (r * (net.grad(centre + r * ways) - exact)).norm() < 3e-2 * (r * exact).norm()


@pytest.mark.parametrize("power", [0.5, 1])
def test_the_maximum_norm_holds_at_the_tip_of_a_cusp(power):
    tip = torch.tensor([[0.3, 0.37]], dtype=torch.float64)

    def f(x):
        return (x - tip).norm(dim=1) ** power

    result = dnn.approximate(
        f, mesh.create_unit_square(COMM, 2, 2), 0.05 ** (2 * power), norm="max"
    )
    at_tip = result.network(tip).abs() / f(torch.ones(1, 2))
    assert at_tip.item() == pytest.approx(result.error, rel=0.02)


@pytest.mark.parametrize(("place", "is_tagged"), [(0.5005, False), (0.5, False), (0.5, True)])
def test_a_kink_just_beside_a_facet(place, is_tagged):
    def exact(x):
        return torch.minimum(x[:, 0], place + (x[:, 0] - place) / 10)

    def solve(msh, degree, **_):
        """Like a quadrature rule, it sees the material only within the cells."""
        centres = mesh.compute_midpoints(msh, 1, np.arange(msh.topology.index_map(1).size_local))
        lengths = msh.h(1, np.arange(len(centres)))
        seen = lengths[centres[:, 0] < place].sum()
        u = fem.Function(fem.functionspace(msh, ("Lagrange", degree)))
        u.interpolate(lambda x: np.minimum(x[0], seen + (x[0] - seen) / 10))
        return u

    coarse = mesh.create_unit_interval(COMM, 2)
    tags = mesh.meshtags(coarse, 1, np.arange(2), np.arange(2, dtype=np.int32))
    result = dnn.adapt(solve, coarse, 1e-2, cell_tags=tags if is_tagged else None)
    x = torch.linspace(0, 1, 100_000, dtype=torch.float64)[:, None].requires_grad_()
    (slopes,) = torch.autograd.grad(exact(x).sum(), x)
    assert (result.network.grad(x) - slopes).norm() < 1e-2 * slopes.norm()
    assert place != 0.5 or result.history[-1].cells == 2


@pytest.mark.parametrize(("place", "good", "norm"), [(0.7071, 3, "L2"), (0.37, 100, "max")])
def test_a_material_that_changes_within_the_cells(place, good, norm):
    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        u, x = fem.Function(V), ufl.SpatialCoordinate(msh)[0]
        k = ufl.conditional(x < fem.Constant(msh, place), 1.0, fem.Constant(msh, float(good)))
        ends = fem.locate_dofs_geometrical(V, lambda x: x[0] * (1 - x[0]) < 1e-14)
        bc = fem.dirichletbc(dnn.to_function(lambda x: x[:, 0], V), ends)
        F = k * u.dx(0) * ufl.TestFunction(V).dx(0) * ufl.dx
        u.x.array[:] = dnn.Solver(F, u, [], [bc])()
        return u

    result = dnn.adapt(solve, mesh.create_unit_interval(COMM, 2), 1e-3, norm=norm)
    x = torch.linspace(0, 1, 200_001, dtype=torch.float64)
    exact = torch.minimum(x, place + (x - place) / good) / (place + (1 - place) / good)
    order = 2 if norm == "L2" else torch.inf
    miss = (result.network(x[:, None]) - exact).norm(order) / exact.norm(order)
    assert miss < 1e-3 and miss < 2 * result.error


@pytest.mark.parametrize(
    ("cell", "place", "norm", "tol"),
    [
        ("interval", 0.411, "L2", 1e-4),
        ("interval", 0.896, "L2", 1e-3),
        ("interval", 0.489, "H1", 1e-2),
        ("triangle", 0.26, "L2", 5e-3),
        ("triangle", 0.427, "H1", 1e-2),
        ("triangle", 0.5, "H1", 1e-6),
    ],
)
def test_a_source_that_steps_within_the_cells_or_on_a_facet(cell, place, norm, tol):
    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, x = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.SpatialCoordinate(msh)[0]
        dim = msh.topology.dim - 1
        ends = mesh.locate_entities_boundary(msh, dim, lambda x: x[0] * (1 - x[0]) == 0)
        return LinearProblem(
            ufl.inner(ufl.grad(w), ufl.grad(v)) * ufl.dx,
            ufl.conditional(x > fem.Constant(msh, place), 1.0, 0.0) * v * ufl.dx,
            bcs=[fem.dirichletbc(0.0, fem.locate_dofs_topological(V, dim, ends), V)],
            petsc_options_prefix="step_",
            petsc_options=DIRECT,
        ).solve()

    result = dnn.adapt(solve, meshes.box(COMM, cell, 2), tol, norm=norm)
    x = torch.rand(400_000, result.network.gdim, dtype=torch.float64)
    beyond = (x[:, 0] - place).relu()
    if norm == "L2":
        found, exact = result.network(x), ((1 - place) ** 2 * x[:, 0] - beyond**2) / 2
    else:
        found, exact = result.network.grad(x)[:, 0], (1 - place) ** 2 / 2 - beyond
    miss = (found - exact).norm() / exact.norm()
    assert miss < tol and miss < 2 * result.error
    assert place != 0.5 or dofs(result) < 200


@pytest.mark.parametrize(
    ("start", "end", "norm"), [(0.0, 0.745, "L2"), (0.0, 0.628, "H1"), (0.524, 0.546, "L2")]
)
def test_a_wall_s_flux_that_steps_beside_a_new_vertex_or_in_a_narrow_gap(start, end, norm):
    """Heat enters the top wall, but for a gap."""
    width = 1 - (end - start)

    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, x = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.SpatialCoordinate(msh)
        bottom = mesh.locate_entities_boundary(msh, 1, lambda x: x[1] == 0)
        low, high = fem.Constant(msh, start), fem.Constant(msh, end)
        is_heated = ufl.And(ufl.FacetNormal(msh)[1] > 0.5, ufl.Or(x[0] < low, x[0] > high))
        return LinearProblem(
            ufl.inner(ufl.grad(w), ufl.grad(v)) * ufl.dx,
            ufl.conditional(is_heated, 1.0, 0.0) * v * ufl.ds,
            bcs=[fem.dirichletbc(0.0, fem.locate_dofs_topological(V, 1, bottom), V)],
            petsc_options_prefix="flux_",
            petsc_options=DIRECT,
        ).solve()

    result = dnn.adapt(solve, mesh.create_unit_square(COMM, 2, 2), 1e-2, norm=norm)
    # All heat crosses each height y, so the mean there is width y. Its error bounds the norm's.
    x, weights = result.network.quadrature(12)
    if norm == "L2":
        found, exact = result.network(x), width / 2
    else:
        found, exact = result.network.grad(x), width
    size = (weights @ found.reshape(len(x), -1).square().sum(1)).sqrt()
    mean = weights @ found.reshape(len(x), -1)[:, -1]
    assert abs(mean - exact) / size < min(result.error, 5e-3)


def test_a_faint_layer_that_is_far_thinner_than_the_cells():
    eps, height = 1e-7, 4e-5

    def exact(x):
        return x[:, 1] + height * torch.exp(-x[:, 0] / eps)

    def solve(msh, degree):
        """The layer solves -eps^2 Δw + w = 0."""
        u = diffusion(msh, degree, lambda x: exact(x) - x[:, 1], kappa=eps**2, reaction=1.0)
        u.x.array[:] += u.function_space.tabulate_dof_coordinates()[:, 1]
        return u

    net = dnn.adapt(solve, mesh.create_unit_square(COMM, 2, 2), 1e-2).network
    depths = torch.logspace(-12, 0, 4000, dtype=torch.float64)
    slopes = net.grad(torch.stack([depths, 0 * depths + 0.3], 1))[:, 0]
    misses = slopes + height / eps * torch.exp(-depths / eps)
    assert torch.trapezoid(misses**2, depths).sqrt() < 1e-2


def test_the_l2_error_that_a_strong_singularity_causes_far_away():
    contrast = 1000.0
    power = 2 / np.pi * np.arctan(contrast**-0.5)

    def exact(x):
        angle = torch.atan2(x[:, 1].abs(), x[:, 0])
        right = torch.sin(power * angle) / np.sin(power * np.pi / 2)
        left = torch.cos(power * (np.pi - angle)) / np.cos(power * np.pi / 2)
        return x.norm(dim=1) ** power * torch.where(x[:, 0] > 0, right, left)

    def solve(msh, degree):
        cells = np.arange(msh.topology.index_map(2).size_local)
        kappa = np.where(mesh.compute_midpoints(msh, 2, cells)[:, 0] > 0, 1, contrast)
        x, y, _ = mesh.compute_midpoints(msh, 1, walls(msh)).T
        return diffusion(msh, degree, exact, walls(msh)[(y != 0) | (x > 0)], kappa)

    result = dnn.adapt(
        solve, mesh.create_rectangle(COMM, [(-1, 0), (1, 1)], (2, 1)), 1e-2, norm="L2"
    )
    assert_honest(result, 1e-2, true_error(result.function, exact, "L2"))


def test_a_cusp_in_the_wall_s_values_just_beside_a_vertex():
    def exact(x):
        along = x[:, 0] - 0.253
        return torch.hypot(along, x[:, 1]).sqrt() * torch.sin(torch.atan2(x[:, 1].abs(), along) / 2)

    coarse = mesh.create_unit_square(COMM, 2, 2)
    net = dnn.adapt(lambda *plan: diffusion(*plan, exact), coarse, 1e-2).network
    true = dnn.distance(net, exact, "H1") / dnn.distance(net, lambda x: 0 * x[:, 0], "H1")
    assert true < 1e-2


def test_the_maximum_norm_holds_at_a_cusp_in_the_wall_s_values():
    def exact(x):
        along = x[:, 0] - 0.81
        return torch.hypot(along, x[:, 1]) ** 0.25 * (torch.atan2(x[:, 1].abs(), along) / 4).cos()

    coarse = mesh.create_unit_square(COMM, 2, 2)
    result = dnn.adapt(lambda *plan: diffusion(*plan, exact), coarse, 0.1, norm="max")
    at_tip = result.network([[0.81, 0.0]]).abs() / exact(torch.ones(1, 2))
    assert at_tip.item() < min(0.1, 2 * result.error)


def test_two_singular_walls_that_meet():
    def f(x):
        return torch.xlogy(x, x).sum(1)

    result = dnn.approximate(f, mesh.create_unit_square(COMM, 2, 2), 3e-3)
    assert_honest(result, 3e-3, true_error(result.function, f, power=2))
    assert dofs(result) < 2500


def test_a_layer_at_a_wall_in_3d():
    def f(x):
        return torch.exp(-100 * x[:, 2]) + x[:, 0]

    result = dnn.approximate(f, mesh.create_unit_cube(COMM, 1, 1, 1), 5e-2)
    assert_honest(result, 5e-2, true_error(result.function, f, power=1))
    assert dofs(result) < 2500


def test_each_side_of_a_slit_keeps_its_values():
    def f(x):
        return x.norm(dim=1) ** 0.5 * torch.sin(torch.atan2(x[:, 1], x[:, 0]) / 2)

    x = np.array([(0.0, 0), (-1, 0), (0, -1), (1, 0), (0, 1), (-1, 0)])
    cells = np.array([(0, k, k + 1) for k in range(1, 5)])
    result = dnn.approximate(f, meshes.from_arrays(COMM, "triangle", x, cells), 2e-2)
    assert_honest(result, 2e-2, true_error(result.function, f))
    again = dnn.approximate(result.network, meshes.from_arrays(COMM, "triangle", x, cells), 5e-2)
    assert true_error(again.function, f) < 7e-2


def test_the_maximum_norm_of_a_relu_network():
    layers = nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2)
    mlp = nn.Sequential(*layers)
    result = dnn.approximate(mlp, mesh.create_unit_square(COMM, 2, 2), 5e-3, norm="max")
    x = torch.rand(200_000, 2)
    assert (result.network(x) - mlp(x)).norm(dim=1).max() < 5e-3 * mlp(x).norm(dim=1).max()


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_tol_holds_for_a_relu_network(seed):
    torch.manual_seed(seed)
    layers = nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)
    mlp = nn.Sequential(*layers).double()
    result = dnn.approximate(mlp, mesh.create_unit_square(COMM, 2, 2), 0.04)
    x = torch.rand(500_000, 2, dtype=torch.float64, requires_grad=True)
    (slopes,) = torch.autograd.grad(mlp(x).sum(), x)
    assert (result.network.grad(x) - slopes).norm() < 0.04 * slopes.norm()


@pytest.mark.parametrize("norm", ["H1", "max"])
def test_an_edge_that_ends_where_two_others_meet(norm):
    def f(x):
        return x[:, :2].norm(dim=1) ** 0.6 * (1 + x[:, 2])

    result = dnn.approximate(f, mesh.create_unit_cube(COMM, 1, 1, 1), 1e-2, norm=norm)
    assert true_error(result.function, f, norm) < 1e-2 and dofs(result) < 8000


@pytest.mark.parametrize(
    ("cell", "f", "most"),
    [
        ("interval", lambda x: x[:, 0] ** 0.7 + torch.sin(20 * x[:, 0]), 100),
        ("tetrahedron", lambda x: x[:, :2].square().sum(1) ** (1 / 3) * (1 + x[:, 2]), 4000),
    ],
)
def test_other_dimensions(cell, f, most):
    result = dnn.approximate(f, meshes.box(COMM, cell, 1), 2e-2)
    assert_honest(result, 2e-2, true_error(result.function, f, power=2))
    assert dofs(result) < most


def test_a_taylor_hood_pair_on_a_module():
    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    velocity = dnn.approximate(mlp, mesh.create_unit_square(COMM, 1, 1), 1e-3).network
    x = torch.rand(50, 2)
    torch.testing.assert_close(velocity(x).float(), mlp(x), atol=1e-4, rtol=0)

    def solve(msh, degree):
        P = basix.ufl.element("P", "triangle", degree, shape=(2,))
        Q = basix.ufl.element("P", "triangle", degree - 1)
        W = fem.functionspace(msh, basix.ufl.mixed_element([P, Q]))
        return dnn.to_function(lambda x: torch.column_stack([x.sin(), 1e5 + corner(x)]), W)

    result = dnn.adapt(solve, meshes.lshape(COMM), 1e-3)
    pressure = result.function.sub(1).collapse()
    pressure.x.array[:] -= 1e5
    assert true_error(pressure, corner, "L2") < result.errors[1] <= 1e-3


def test_a_large_result_becomes_small():
    V = fem.functionspace(mesh.create_unit_square(COMM, 40, 40), ("Lagrange", 2))
    large = dnn.to_torch(dnn.to_function(lambda x: torch.sin(3 * x[:, 0] * x[:, 1]), V))
    result = dnn.approximate(large, mesh.create_unit_square(COMM, 1, 1), 1e-3, norm="L2")
    assert_honest(result, 1e-3, true_error(result.function, large, "L2", power=1))
    assert dofs(result) < 100


@pytest.mark.parametrize("value", [0.0, 300.0])
def test_a_constant(value):
    result = dnn.approximate(lambda x: 0 * x + value, mesh.create_unit_square(COMM, 1, 1), 1e-3)
    assert result.error < 1e-12
    assert result.network([[0.2, 0.3]]).tolist() == [pytest.approx([value, value])]


def test_noise_ends_the_loop_with_the_best_result():
    rng = np.random.default_rng(0)

    def solve(msh, degree):
        u = interpolating(lambda x: x.sin().sum(1))(msh, degree)
        u.x.array[:] *= 1 + 1e-2 * rng.random()
        return u

    with pytest.raises(dnn.ToleranceError, match="no longer falls") as caught:
        dnn.adapt(solve, meshes.box(COMM, "interval", 2), 1e-6)
    assert 1e-6 < caught.value.result.error < 1e-2


def test_the_best_result_within_max_dofs():
    with pytest.raises(dnn.ToleranceError, match="max_dofs=600") as caught:
        dnn.approximate(corner, meshes.lshape(COMM), 1e-5, max_dofs=600)
    result = caught.value.result
    assert 300 < dofs(result) <= 600
    assert_honest(result, 2e-2, true_error(result.function, corner))
    assert f"{result.error:.1e}" in str(caught.value)


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_any_layers_and_bisections_fill_the_body(cell):
    rng = np.random.default_rng(0)
    mesher = Mesher(meshes.box(COMM, cell, 1), None, None)
    plan = mesher.coarse.bisected(rng.integers(3, size=len(mesher.coarse.base.widths)))
    tdim = plan.base.width - 1
    gradings = plan.gradings.copy()
    chosen = (rng.random(len(gradings)) < 0.1) & np.isin(plan.base.dimensions, range(tdim))
    gradings["depth"][chosen] = rng.integers(1, 4, chosen.sum())
    plan = plan.with_gradings(gradings)
    volumes = np.linalg.det(descendants(plan.graded[1], plan.base.cells).weights)
    assert volumes.min() > 0
    net = dnn.to_torch(fem.functionspace(mesher.build(plan)[0].mesh, ("P", 1)))
    assert net.quadrature(0)[1].sum() == pytest.approx(1, rel=1e-12)
    assert net.quadrature(0, boundary=True)[1].sum() == pytest.approx(2 * tdim, rel=1e-12)


def test_refusals():
    coarse = meshes.lshape(COMM)
    solve = interpolating(corner)

    def not_finite(msh, degree):
        u = solve(msh, degree)
        u.x.array[0] = np.nan
        return u

    for wrong, kind, message in [
        (lambda msh, degree: solve(coarse, degree), ValueError, "another mesh"),
        (lambda msh, degree: solve(msh, 1), ValueError, "Function of degree 1"),
        (lambda msh, degree: None, TypeError, "not NoneType"),
        (not_finite, ValueError, "not finite"),
    ]:
        with pytest.raises(kind, match=message):
            dnn.adapt(wrong, coarse, 1e-2)
    with pytest.raises(ValueError, match="Cannot refine quadrilateral"):
        dnn.adapt(solve, meshes.box(COMM, "quadrilateral", 1), 1e-2)
    with pytest.raises(ValueError, match="between 0 and 1"):
        dnn.adapt(solve, coarse, 0)
    with pytest.raises(ValueError, match="norm must be"):
        dnn.adapt(solve, coarse, 1e-2, norm="energy")
    with pytest.raises(ValueError, match="a row for each point"):
        dnn.approximate(lambda x: x[0] * x[1], coarse, 1e-2)
    with pytest.raises(ValueError, match=r"^f has no finite value at \([^)]*\)\.$"):
        dnn.approximate(lambda x: x.sqrt(), coarse, 1e-2)
    part = dnn.to_torch(solve(mesh.create_unit_square(COMM, 1, 1), 1))
    with pytest.raises(ValueError, match=r'set f\.outside = "nearest"'):
        dnn.approximate(part, coarse, 1e-2)
    u = solve(coarse, 1)
    with pytest.raises(TypeError, match="named fields"):
        dnn.approximate(dnn.to_torch({"u": u, "v": u}), coarse, 1e-2)
    with pytest.raises(TypeError, match="list of fields"):
        dnn.approximate(dnn.to_torch([u, u]), coarse, 1e-2)
    part.outside = "nearest"
    assert dnn.approximate(part, coarse, 0.1, norm="L2").error <= 0.1
