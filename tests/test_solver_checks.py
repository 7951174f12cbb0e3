"""A solve gives one answer for all units, offsets, guesses, solvers and histories, or raises."""

import gc
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

import dolfinx_nn as dnn
from support import solves
from support.solves import error

MULTIGRID = {"ksp_type": "gmres", "pc_type": "hypre"}
NULL_PIVOTS = {"mat_mumps_icntl_24": 1, "mat_mumps_cntl_3": 1e-12}
SOLVERS = [None, MULTIGRID, {"pc_type": "jacobi"}, {"snes_linesearch_type": "none"}]


class Square:
    """P1 on the unit square, with a Constant, and the DOFs of the left and right sides."""

    def __init__(self):
        self.msh = solves.square(MPI.COMM_SELF, 6)
        self.V = V = fem.functionspace(self.msh, ("P", 1))
        self.u, self.v, self.k = fem.Function(V), ufl.TestFunction(V), fem.Constant(self.msh, 1.0)
        self.left = solves.side(V, solves.left)
        self.right = solves.side(V, lambda x: x[0] > 1 - 1e-9)
        self.diffusion = ufl.inner(ufl.grad(self.u), ufl.grad(self.v))
        self.x = torch.tensor(V.tabulate_dof_coordinates()[:, 0])

    def held(self, left, right):
        return [
            fem.dirichletbc(left, self.left, self.V),
            fem.dirichletbc(right, self.right, self.V),
        ]

    def poisson(self):
        return (self.k * self.diffusion - self.v) * ufl.dx


@pytest.fixture
def s():
    return Square()


def scalar(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("options", SOLVERS)
def test_the_unit_of_a_diffusivity_does_not_matter(s, options):
    F = s.k * (1 + 10 * s.u**2) * s.diffusion * ufl.dx
    expected = solves.Plain(solves.Case(F, s.u, [s.k], s.held(1.0, 0.0)))(torch.ones(1))
    solve = dnn.Solver(F, s.u, [s.k], s.held(1.0, 0.0), petsc_options=options)
    for k in (1e-15, 1e-9, 1e12):
        assert error(solve(k), expected) < 1e-10


@pytest.mark.parametrize("options", SOLVERS[:3])
def test_a_far_guess_does_not_matter(s, options):
    F = (s.diffusion + (ufl.exp(s.u) - s.k) * s.v) * ufl.dx
    solve = dnn.Solver(F, s.u, [s.k], petsc_options=options)
    for guess in (30.0, -5.0):
        assert error(solve(2.0, guess=np.full(49, guess)), np.log(2) + 0 * s.x) < 1e-10
    assert solve(1.0, guess=s.x).abs().max() < 1e-14


@pytest.mark.parametrize("options", SOLVERS[:3])
@pytest.mark.parametrize("blocked", [False, True])
def test_a_field_is_right_beside_a_huge_one(s, options, blocked):
    P1 = s.V.ufl_element()
    element = basix.ufl.blocked_element(P1, (2,)) if blocked else basix.ufl.mixed_element([P1, P1])
    W = fem.functionspace(s.msh, element)
    w, (a, b), x = fem.Function(W), ufl.TestFunctions(W), ufl.SpatialCoordinate(s.msh)[0]
    n, p = ufl.split(w)
    k = fem.Constant(s.msh, np.ones(2))
    F = (n - k[0] * (1 + x)) * a + ufl.inner(ufl.grad(p), ufl.grad(b)) + (ufl.exp(p) - k[1]) * b
    solve = dnn.Solver(F * ufl.dx, w, [k], petsc_options=options)
    density, potential = (np.unique(W.sub(i).dofmap.list) for i in (0, 1))
    w.x.array[density] = 1e24
    values = scalar([1e24, 5.0])
    c = solve(values)
    assert (c[potential] - np.log(5)).abs().max() < 1e-10
    (gradient,) = torch.autograd.grad(c[potential].mean() + 1e24 * c[density].mean(), values)
    assert gradient[1].item() == pytest.approx(1 / 5, rel=1e-9)
    _, tangent = torch.func.jvp(solve, (values.detach(),), (values.detach(),))
    assert (tangent[potential] - 1).abs().max() < 1e-9


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"ksp_type": "cg", "pc_type": "hypre"},
        MULTIGRID,
        {"ksp_type": "minres", "pc_type": "gamg"},
        {"ksp_type": "gmres", "pc_type": "svd"},
        {"ksp_type": "preonly", "pc_type": "ilu"},
        NULL_PIVOTS,
    ],
)
def test_a_problem_without_a_solution_raises_with_every_solver(s, options):
    with pytest.raises(RuntimeError, match="singular"):
        dnn.Solver(s.poisson(), s.u, [s.k], petsc_options=options)(1.0)


@pytest.mark.parametrize(
    "loose",
    [{"ksp_atol": 1.0}, {"ksp_type": "preonly"}, {"ksp_convergence_test": "skip", "ksp_max_it": 3}],
)
def test_a_solver_that_stops_early_is_corrected_in_every_mode(s, loose):
    options = {"ksp_type": "cg", "pc_type": "hypre", **loose}
    solve = dnn.Solver(s.poisson(), s.u, [s.k], s.held(0.0, 0.0), petsc_options=options)
    expected, k = dnn.Solver(s.poisson(), s.u, [s.k], s.held(0.0, 0.0))(1.0), scalar(1.0)
    c, tangent = torch.func.jvp(solve, (k.detach(),), (k.detach(),))
    assert error(c, expected) < 1e-10 and error(tangent, -expected) < 1e-10
    assert error(torch.autograd.grad(solve(k).sum(), k)[0], -expected.sum()) < 1e-10


@pytest.mark.parametrize("options", SOLVERS[:2])
def test_an_offset_costs_only_its_own_rounding(s, options):
    def solution(offset):
        bcs = s.held(offset, offset + 1)
        return dnn.Solver(s.poisson(), s.u, [s.k], bcs, petsc_options=options)(1.0) - offset

    assert error(solution(2.0**30), solution(0.0)) < 2.0**30 * 1e-15


@pytest.mark.parametrize(
    "options",
    [
        None,
        NULL_PIVOTS,
        {"ksp_type": "minres", "pc_type": "jacobi"},
        {"ksp_type": "bcgs", "pc_type": "ilu"},
    ],
)
def test_a_floating_conductor_is_right_or_singular(options):
    V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 6, 6), ("P", 1))
    u, k = fem.Function(V), fem.Function(fem.functionspace(V.mesh, ("DG", 0)))
    F = k * ufl.inner(ufl.grad(u), ufl.grad(ufl.TestFunction(V))) * ufl.dx
    u.interpolate(lambda x: x[0])
    x = u.x.array.copy()
    bcs = [fem.dirichletbc(u, solves.side(V, lambda x: abs(x[0] - 0.5) > 0.499))]
    solve = dnn.Solver(F, u, [k], bcs, petsc_options=options)

    def layers(contrast):
        return solve(lambda x: 1 + (contrast - 1) * ((x[:, 0] - 0.5).abs() < 1 / 6).double())

    level = 1 / (2 + 1e-9)
    expected = np.interp(x, [0, 1 / 3, 2 / 3, 1], [0, level, 1 - level, 1])
    assert error(layers(1e9), torch.tensor(expected)) < 1e-10
    for contrast in (1e17, 1e20):
        with pytest.raises(RuntimeError, match="singular"):
            layers(contrast)


def test_a_power_of_zero_has_a_gradient_in_its_exponent_or_raises(s):
    density = fem.Function(s.V)
    density.interpolate(lambda x: np.maximum(x[0] - 0.5, 0))
    F = ((1e-2 + density**s.k) * s.diffusion - s.v) * ufl.dx(degree=2)
    solve, k = dnn.Solver(F, s.u, [s.k], s.held(0.0, 0.0)), scalar(2.0)
    expected = solves.differences(solve, [k.detach()], [1.0])[0].sum()
    assert error(torch.autograd.grad(solve(k).sum(), k)[0], expected) < 1e-9
    with pytest.raises(RuntimeError, match=r"derivative of F in inputs\[0\] is not finite"):
        solve(scalar(0.0)).sum().backward()


@pytest.mark.parametrize("linear", [False, True])
def test_null_pivots_solve_an_enclosed_flow_only_if_it_has_a_solution(linear):
    case = solves.channel(solves.square(MPI.COMM_SELF), linear)
    W, inflow = case.u.function_space, case.inputs[1]
    walls = solves.side(W.sub(0), lambda x: x[0] < 2, inflow.function_space)
    enclosed = case._replace(bcs=[fem.dirichletbc(inflow, walls, W.sub(0))])
    solve, nu = dnn.Solver(*enclosed, petsc_options=NULL_PIVOTS), scalar(0.2)
    # Poiseuille flow.
    left, right = dnn.to_torch(case.u)([[0.0, 0.5], [1.0, 0.5]], solve(nu, inflow.x.array))
    assert torch.autograd.grad(left[2] - right[2], nu)[0].item() == pytest.approx(8, rel=1e-9)
    with pytest.raises(RuntimeError, match="no solution"):
        solve(nu, lambda x: 1e-3 * x + dnn.to_torch(inflow)(x))


def test_melting_has_the_same_gradient_in_kelvin(s):
    last, melt = fem.Function(s.V), fem.Constant(s.msh, 0.0)

    def enthalpy(T):
        return T - melt + ufl.tanh((T - melt) / 0.1)

    F = ((enthalpy(s.u) - enthalpy(last) - 0.3) * s.v + s.k * s.diffusion) * ufl.dx
    step = dnn.Solver(F, s.u, [last, s.k])

    def gradient(melting_point):
        melt.value, k = melting_point, scalar(0.01)
        c = melting_point - 0.15 + 0.05 * s.x
        for _ in range(5):
            c = step(c, k, guess=c)
        return torch.autograd.grad((c - melting_point).square().sum(), k)[0]

    assert error(gradient(273.15), gradient(0.0)) < 1e-9


def test_slow_steps_with_old_factors_are_not_taken_for_rounding(s):
    k = fem.Constant(s.msh, np.ones(2))
    F = (s.diffusion + (s.u**3 - k[0] * s.u - k[1]) * s.v) * ufl.dx
    solve = dnn.Solver(F, s.u, [k], s.held(0.0, 0.0))
    plain = solves.Plain(solves.Case(F, s.u, [k], s.held(0.0, 0.0)))
    for values in torch.linspace(11, 40, 150).double()[:, None] * torch.tensor([1, 0.005]):
        s.u.x.array[:] = 8 * torch.sin(np.pi * s.x)
        c = solve(values)
        s.u.x.array[:] = c
        assert error(c, plain(values)) < 1e-10


def test_a_contact_that_opens_is_not_held_by_its_old_stiffness(s):
    F = (s.diffusion + (s.k * ufl.min_value(s.u, 0) - 1) * s.v) * ufl.dx
    solve = dnn.Solver(F, s.u, [s.k], s.held(0.0, 0.0))
    assert error(solve(1e14, guess=np.full(49, -1e-3)), solve(0.0)) < 1e-10


def test_a_switch_that_leaves_no_solution_is_not_taken_for_rounding(s):
    F = (s.u - s.k - ufl.conditional(s.u > s.k, -1e-3, 1e-3)) * s.v * ufl.dx
    for offset in (0.0, 273.15):
        with pytest.raises(RuntimeError, match="did not converge"):
            dnn.Solver(F, s.u, [s.k])(offset)


def test_rounding_inside_a_form_is_not_taken_for_failure(s):
    """A finite strain rounds a small one away, and a prestress cancels only up to rounding."""
    k, stretch = fem.Constant(s.msh, np.zeros(2)), 1 + s.u.dx(0)
    stress = (stretch - 1 / stretch) / 2 + k[1]
    F = (stress * s.v.dx(0) + s.u.dx(1) * s.v.dx(1) - k[0] * s.v) * ufl.dx
    solve = dnn.Solver(F, s.u, [k], s.held(0.0, 0.0))
    linear = dnn.Solver(s.poisson(), s.u, [s.k], s.held(0.0, 0.0))(1.0)
    assert error(solve([1e-9, 0]), 1e-9 * linear) < 1e-6
    assert not solve([0, 0], guess=linear).any()
    assert solve([0, 0.7]).abs().max() < 1e-15


@pytest.mark.parametrize("options", [None, {"pc_type": "gamg"}])
def test_equal_calls_give_equal_bits_whatever_came_between(options):
    case = solves.conduction(solves.square(MPI.COMM_SELF, 12))
    m, c, g = solves.values(case)

    def results(*others):
        solve = dnn.Solver(*case, petsc_options=options)
        for other in others:
            solve(other, c, g)
        result = solve(m.requires_grad_(), c, g)
        for other in others:
            solve(other, c, g)
        return torch.cat([result, *torch.autograd.grad(result.square().sum(), m)])

    assert torch.equal(results(), results(9 * m.detach(), 1.0001 * m.detach()))


def test_u_in_a_linear_problem_is_its_value_before_the_solve(s):
    w, bcs = ufl.TrialFunction(s.V), s.held(0.0, 0.0)
    a = (w * s.v + (1 + s.u**2) * ufl.inner(ufl.grad(w), ufl.grad(s.v))) * ufl.dx
    L = s.u * s.v * ufl.dx
    reading, taking = (dnn.Solver(a == L, s.u, inputs, bcs) for inputs in ([], [s.u]))
    plain = LinearProblem(a, L, bcs=bcs, petsc_options_prefix="u_", petsc_options=solves.DIRECT)
    for before in (s.x, 3 * s.x):
        taken = taking(before)
        s.u.x.array[:] = before.numpy()
        expected = torch.tensor(plain.solve().x.array)
        assert error(reading(), expected) < 1e-12 and error(taken, expected) < 1e-12
    assert torch.autograd.gradcheck(taking, s.x.requires_grad_(), fast_mode=True)


def test_a_condition_whose_value_is_u_holds_its_values(s):
    bcs = [fem.dirichletbc(s.u, np.union1d(s.left, s.right))]
    for F in (s.poisson(), s.k * (1 + 10 * s.u**2) * s.diffusion * ufl.dx):
        solve, loss = dnn.Solver(F, s.u, [s.k], bcs), dnn.residual_loss(F, s.u, bcs)
        s.u.x.array[:] = 1 + s.x.numpy()
        c = solve(1.0, guess=0 * s.x)
        assert error(c, dnn.Solver(F, s.u, [s.k], s.held(1.0, 2.0))(1.0)) < 1e-12
        assert loss(c) < 1e-20 and loss(c + 1) > 0.1


def test_an_input_whose_condition_is_overridden_has_no_gradient(s):
    first, second = fem.Constant(s.msh, 0.0), fem.Constant(s.msh, 0.0)
    bcs = [fem.dirichletbc(value, s.left, s.V) for value in (first, second)]
    values = scalar([0.3, 0.7])
    dnn.Solver(s.poisson(), s.u, [first, second], bcs)(*values).sum().backward()
    assert values.grad.tolist() == pytest.approx([0, 49], abs=1e-10)


def test_the_gradient_in_a_point_load(s):
    s.msh.topology.create_connectivity(0, 2)
    s.msh.topology.create_connectivity(2, 0)
    tip = mesh.locate_entities(s.msh, 0, lambda x: x[0] + x[1] > 1.99)
    dP = ufl.Measure("dP", s.msh, subdomain_data=mesh.meshtags(s.msh, 0, tip, 1))
    F = s.diffusion * ufl.dx - s.k**2 * s.v * dP(1)
    case, k = solves.Case(F, s.u, [s.k], s.held(0.0, 0.0)[:1]), scalar(3.0)
    (gradient,) = torch.autograd.grad(dnn.Solver(*case)(k).sum(), k)
    assert error(gradient, 6 * solves.Plain(case)(torch.ones(1)).sum()) < 1e-12


def test_a_one_point_rule_beside_another(s):
    """The oracle assembles each term on its own, since FFCx can mix up the two rules' values."""
    k = fem.Function(s.V)
    terms = [(s.diffusion + k * k * s.u * s.v) * ufl.dx, (k * s.u - k) * s.v * ufl.dx(degree=1)]
    solve = dnn.Solver(sum(terms), s.u, [k])
    matrices = [fem.form(ufl.derivative(term, s.u)) for term in terms]
    loads = [fem.form(term) for term in terms]

    def plain(values):
        k.x.array[:] = values.numpy()
        A = sum(fem.assemble_matrix(a).to_dense() for a in matrices)
        return torch.tensor(np.linalg.solve(A, -sum(fem.assemble_vector(b).array for b in loads)))

    value = torch.linspace(1, 2, 49).double()
    (direction,), t = solves.noise([value], size=1), scalar(0.0)
    first, second = solves.differences(plain, [value], [direction])
    c = solve(value + t * direction)
    (slope,) = torch.autograd.grad(c.sum(), t, create_graph=True)
    assert error(c, plain(value)) < 1e-12 and error(slope, first.sum()) < 1e-9
    assert error(torch.autograd.grad(slope, t)[0], second.sum()) < 1e-8


def test_the_residual_loss_does_not_depend_on_the_unit_of_length(s):
    nodes, bcs = s.msh.geometry.x.copy(), s.held(0.0, 0.0)
    source = fem.Constant(s.msh, 1.0)
    F = (s.diffusion - source * s.v) * ufl.dx
    exact, losses = dnn.Solver(F, s.u, [], bcs)(), []
    for length in (1.0, 1e-9, 1e9):
        s.msh.geometry.x[:], source.value = length * nodes, length**-2
        loss = dnn.residual_loss(F, s.u, bcs)
        losses.append([loss(exact + 1).item(), loss(0 * exact).item()])
    assert losses[0][0] > 0.5
    assert losses[1:] == [pytest.approx(losses[0], rel=1e-9)] * 2


@pytest.mark.parametrize("linear", [False, True])
def test_a_material_constant_only_scales_the_residual_loss(s, linear):
    bcs, model = s.held(0.0, 0.0), 1 + s.x**2
    F = s.k * ((1 if linear else 1 + 10 * s.u**2) * s.diffusion - s.v) * ufl.dx
    loss = dnn.residual_loss(F, s.u, bcs, inputs=[s.k])
    for k in (scalar(1e-10), scalar(2e11)):
        value = loss(model, k)
        assert error(value, k**2 * loss(model, 1.0)) < 1e-12
        assert error(torch.autograd.grad(value, k)[0], 2 * value / k) < 1e-12


def test_the_residual_loss_of_the_p_laplacian_sees_a_miss_in_any_units(s):
    F = (ufl.sqrt(ufl.grad(s.u) ** 2) * s.diffusion - s.k * s.v) * ufl.dx
    loss = dnn.residual_loss(F, s.u, s.held(0.0, 0.0), inputs=[s.k])

    def ratio(load):
        """The loss of a constant miss of the solution's size, over that of no solution at all."""
        exact = load.sqrt() * 2 / 3 * (0.5**1.5 - (s.x - 0.5).abs() ** 1.5)
        return loss(exact + exact.max(), load) / loss(0 * s.x, load)

    loads = torch.tensor([1e-20, 1.0, 3e15], dtype=torch.float64)
    ratios = torch.func.vmap(ratio)(loads)
    assert error(ratios, torch.stack([ratio(load) for load in loads])) < 1e-12
    assert 0.01 < ratios.min() and ratios.max() < min(1.2 * ratios.min(), 1)


@pytest.mark.parametrize(
    "options", [{"ksp_type": "minres", "pc_type": "none"}, {"ksp_type": "gmres", "pc_type": "ilu"}]
)
def test_petsc_has_no_absolute_limits(s, options):
    solve = dnn.Solver(
        s.k * s.diffusion * ufl.dx, s.u, [s.k], s.held(0.0, 1.0), petsc_options=options
    )
    assert error(solve(1e-15), s.x) < 1e-8


@pytest.mark.parametrize("poor", [1.0, 1e-4, 1e-8, 1e-10])
def test_null_pivots_hide_no_imbalance_beside_a_poor_conductor(s, poor):
    x = ufl.SpatialCoordinate(s.msh)[0]
    flux = ufl.conditional(x > 1 - 1e-9, 1, 0) - s.k * ufl.conditional(x < 1e-9, 1, 0)
    F = ufl.conditional(abs(x - 0.5) < 1 / 6, poor, 1) * s.diffusion * ufl.dx - flux * s.v * ufl.ds
    solve = dnn.Solver(F, s.u, [s.k], petsc_options={"mat_mumps_icntl_24": 1})
    held = dnn.Solver(F, s.u, [s.k], [fem.dirichletbc(0.0, s.left[:1], s.V)])
    assert np.ptp(solve(1.0).numpy()) == pytest.approx(np.ptp(held(1.0).numpy()))
    with pytest.raises(RuntimeError, match="singular"):
        solve(0.999)


@pytest.mark.parametrize(
    "options", [{"ksp_type": "minres", "pc_type": "jacobi"}, {"mat_mumps_icntl_24": 1}]
)
def test_the_rounding_of_an_offset_hides_no_imbalance(options):
    """Only a faint radiation sets the level of this copper foil, which is 0.306 K."""
    msh = mesh.create_interval(MPI.COMM_SELF, 20, [0, 1e-3])
    T = fem.Function(fem.functionspace(msh, ("P", 2)))
    v = ufl.TestFunction(T.function_space)
    F = (400 * T.dx(0) * v.dx(0) - 1e-6 * v) * ufl.dx + 5.67e-8 * T**4 * v * ufl.ds
    with pytest.raises(RuntimeError, match="singular"):
        dnn.Solver(F, T, [], petsc_options=options)(guess=np.full(41, 0.3))


@pytest.mark.parametrize("options", [{"ksp_type": "cg", "pc_type": "jacobi"}, NULL_PIVOTS])
def test_a_singular_problem_with_an_offset_has_solutions(s, options):
    F = (1 + 1e-9 * s.u**2) * s.diffusion * ufl.dx
    F -= s.k * (ufl.SpatialCoordinate(s.msh)[0] - 0.5) * s.v * ufl.dx
    solve = dnn.Solver(F, s.u, [s.k], petsc_options=options)
    spreads = [np.ptp(solve(k, guess=np.full(49, 293.0)).numpy()) / k for k in (1e-2, 1e-7)]
    assert spreads[1] == pytest.approx(spreads[0], rel=1e-4)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_derivatives_in_a_conductor_that_varies_less_than_its_rounding(mixed):
    """A unit flux crosses three layers from a wall at 293 K. Each cell adds its resistance."""
    msh = mesh.create_unit_interval(MPI.COMM_SELF, 6)
    P3 = basix.ufl.element("P", "interval", 3)
    V = fem.functionspace(msh, basix.ufl.mixed_element([P3, P3]) if mixed else P3)
    u, v, k = fem.Function(V), ufl.TestFunction(V), fem.Function(fem.functionspace(msh, ("DG", 0)))
    on_right = ufl.conditional(ufl.SpatialCoordinate(msh)[0] > 1 - 1e-9, 1, 0)
    inflow = on_right * (v[1] if mixed else v) * ufl.ds
    F = k * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx - inflow
    wall = fem.Function(V)
    wall.x.array[:] = 293.0
    dofs = fem.locate_dofs_topological(V, 0, mesh.locate_entities_boundary(msh, 0, solves.left))
    solve = dnn.Solver(F, u, [k], [fem.dirichletbc(wall, dofs)])
    weights = torch.tensor(fem.assemble_vector(fem.form(inflow)).array)
    is_poor = abs(k.function_space.tabulate_dof_coordinates()[:, 0] - 0.5) < 1 / 6

    def end(values):
        return weights @ solve(values)

    for jacobian, contrast, tolerance in (
        (torch.func.jacfwd, 1e4, 1e-8),
        (torch.func.jacrev, 1e4, 1e-9),
        (torch.func.jacrev, 6e10, 5e-4),
    ):
        values = torch.tensor(np.where(is_poor, 1e13 / contrast, 1e13))
        assert (6 * values**2 * jacobian(end)(values) + 1).abs().max() < tolerance


def test_a_stiff_body_that_hangs_on_a_void_is_not_singular():
    msh = mesh.create_rectangle(MPI.COMM_SELF, [[0, 0], [3, 1]], [60, 20])
    V, void = fem.functionspace(msh, ("P", 1, (2,))), fem.Constant(msh, 1.0)
    u, v, x = fem.Function(V), ufl.TestFunction(V), ufl.SpatialCoordinate(msh)[0]
    modulus = ufl.conditional(abs(x - 1.5) < 0.1, void, 1.0)
    F = modulus * ufl.inner(ufl.sym(ufl.grad(u)), ufl.grad(v)) * ufl.dx(degree=0)
    F -= ufl.conditional(x > 2.999, 1.0, 0.0) * v[0] * ufl.ds
    solve = dnn.Solver(F, u, [void], [fem.dirichletbc(np.zeros(2), solves.side(V, solves.left), V)])
    k = scalar(1e-9)
    stretch = solve(k)[::2].max()
    assert stretch.item() == pytest.approx(2.8 + 0.2e9, rel=1e-9)
    assert torch.autograd.grad(stretch, k)[0].item() == pytest.approx(-0.2e18, rel=1e-7)
    with pytest.raises(RuntimeError, match="singular"):
        solve(0.0)


def test_snes_may_start_at_the_solution(s):
    F = s.k * (1 + 10 * s.u**2) * s.diffusion * ufl.dx
    options = {"snes_type": "vinewtonrsls", "snes_atol": 0, "snes_max_it": 8}
    solve = dnn.Solver(F, s.u, [s.k], s.held(1.0, 0.0), petsc_options=options)
    c = dnn.Solver(F, s.u, [s.k], s.held(1.0, 0.0))(1.0)
    assert error(solve(1.0, guess=c), c) < 1e-12


def test_threads_share_solvers_and_their_functions(s):
    solvers = [dnn.Solver(s.poisson(), s.u, [s.k], s.held(0.0, 0.0)) for _ in range(2)]
    unit = solvers[0](1.0)

    def miss(n):
        k = scalar(1.0 + n)
        c = solvers[n % 3 % 2](k)
        slope = torch.autograd.grad(c.sum(), k)[0]
        return max(error(k * c, unit), error(k**2 * slope, -unit.sum()))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert max(pool.map(miss, range(60))) < 1e-12
    finally:
        sys.setswitchinterval(interval)
    assert s.k.value == 1 and not s.u.x.array.any()


@pytest.mark.parametrize("options", [None, {"snes_linesearch_type": "none"}])
def test_an_interrupt_anywhere_leaves_all_as_it_was(s, options):
    F = s.k * (1 + 10 * s.u**2) * s.diffusion * ufl.dx
    solve = dnn.Solver(F, s.u, [s.k], s.held(0.01, 0.0), petsc_options=options)
    expected, interrupted = solve(2.0), set()

    def interrupt_at_a_new_line(frame, event, _):
        if "solve" not in frame.f_code.co_filename and "matrices" not in frame.f_code.co_filename:
            return None
        # Python takes no signal between a lock's block and its release.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        if (frame.f_code, frame.f_lineno) not in interrupted and "with LOCK" not in source:
            interrupted.add((frame.f_code, frame.f_lineno))
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    tracer = sys.gettrace()
    while True:
        # The collector would lose an interrupt that strikes before a callback's own first line.
        gc.disable()
        sys.settrace(interrupt_at_a_new_line)
        try:
            result = solve(2.0)
            break
        except KeyboardInterrupt:
            assert s.k.value == 1 and not s.u.x.array.any()
        finally:
            sys.settrace(tracer)
            gc.enable()
    assert len(interrupted) > 100 and torch.equal(result, expected)
