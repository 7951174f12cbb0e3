"""PyTorch functions inside forms, against the same laws in UFL, closed forms and differences."""

import copy
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from ufl import grad, inner

import dolfinx_nn as dnn
from support import laws, solves
from support.laws import tensor
from support.solves import error

dx = ufl.dx(degree=2)
P = 0.4, 0.7, 0.3, 0.2


@pytest.fixture(scope="module")
def msh():
    return mesh.create_unit_square(MPI.COMM_SELF, 3, 3)


@pytest.fixture(scope="module")
def heat(msh):
    return [laws.Heat(msh, in_torch, facets=False) for in_torch in (True, False)]


@pytest.fixture
def u(msh):
    u = fem.Function(fem.functionspace(msh, ("P", 1)))
    u.interpolate(lambda x: 1 + x[0] * x[1])
    return u


def gradient(loss, p, **options):
    return torch.autograd.grad(loss, p, **options)[0]


def assert_alike(cases, results, tol=1e-10):
    for found, expected in zip(*map(results, cases), strict=True):
        assert error(found, expected) < tol


def test_cells_and_facets_give_the_solution_and_gradient_of_ufl(msh):
    def results(case):
        p = tensor(*P)
        c = case.solve(p)
        return c, gradient(c.square().sum(), p)

    assert_alike([laws.Heat(msh, in_torch) for in_torch in (True, False)], results)


def test_hessian_products_and_forward_mode_are_exact(heat):
    def loss(p):
        return heat[0].solve(p).square().sum()

    p = tensor(*P)
    d = tensor(1.0, 0.0, -0.5, 0.3).detach()
    slope = gradient(loss(p), p, create_graph=True)
    product = gradient(slope @ d, p, create_graph=True)
    ahead, behind = (gradient(loss(p + h * d), p) for h in (1e-5, -1e-5))
    assert error(product, (ahead - behind) / 2e-5) < 1e-7
    assert error(torch.func.jvp(loss, (p.detach(),), (d,))[1], slope @ d) < 1e-10
    assert error(torch.func.hessian(loss)(p.detach()) @ d, product) < 1e-10
    with pytest.raises(NotImplementedError, match="no third"):
        gradient(product @ d, p)


def test_a_backward_pass_has_the_law_of_its_own_call(heat):
    def results(case):
        p = tensor(*P)
        return [gradient((case.solve(p) * case.solve(2 * p)).sum(), p)]

    assert_alike(heat, results)


def test_vmap_runs_over_inputs(heat):
    heat[0].a = tensor(*P[:2])
    m = torch.rand(2, 16, dtype=torch.float64)
    found = torch.vmap(lambda m: heat[0].solver(m, 0.1))(m)
    assert error(found, torch.stack([heat[1].solver(row, 0.1, P[:2]) for row in m])) < 1e-10


def test_the_residual_loss_is_that_of_ufl(heat):
    def results(case):
        loss = dnn.residual_loss(case.F, case.u, case.bcs, inputs=case.inputs)
        p = tensor(*P)
        value = loss(lambda x: p[0] * x[:, 0] ** 2, *case.values(p))
        return value, gradient(value, p)

    assert_alike(heat, results)


class NeoHooke(nn.Module):
    def __init__(self):
        super().__init__()
        self.moduli = nn.Parameter(tensor(1.0, 2.0))

    def forward(self, C):
        log_J = torch.logdet(C) / 2
        trace = C.diagonal(dim1=1, dim2=2).sum(1)
        return self.moduli[0] * (trace / 2 - log_J) + self.moduli[1] * log_J**2 / 2


def test_a_module_can_be_an_energy(msh):
    V = fem.functionspace(msh, ("P", 1, (2,)))
    u = fem.Function(V)
    v = ufl.TestFunction(V)
    F = ufl.variable(ufl.Identity(2) + grad(u))
    law = NeoHooke()
    energy = dnn.to_ufl(law, F.T * F)
    bcs = [laws.left_wall(V, np.zeros(2))]
    work = (0.5 * v[0] + 0.2 * v[1]) * dx
    moduli = fem.Constant(msh, np.ones(2))
    log_J = ufl.ln(ufl.det(F))
    stress = moduli[0] * F + (moduli[1] * log_J - moduli[0]) * ufl.inv(F).T
    expected = dnn.Solver(inner(stress, grad(v)) * dx - work, u, [moduli], bcs)(law.moduli)
    slope = gradient(expected.square().sum(), law.moduli)
    for form in ufl.derivative(energy * dx, u, v), inner(ufl.diff(energy, F), grad(v)) * dx:
        found = dnn.Solver(form - work, u, [], bcs)()
        assert error(found, expected) < 1e-10
        assert error(gradient(found.square().sum(), law.moduli), slope) < 1e-10

    u.x.array[:] = expected.detach()
    moduli.value = law.moduli.detach()
    x = torch.rand(9, 2, dtype=torch.float64)
    model = dnn.to_torch(ufl.diff(energy, F))
    assert error(model(x), dnn.to_torch(stress)(x)) < 1e-12
    assert any(p is law.moduli for p in model.parameters())


def test_to_torch_has_gradients_in_space_and_nested_functions(u):
    x = ufl.SpatialCoordinate(u.function_space.mesh)
    a = tensor(0.7)
    inside = dnn.to_ufl(lambda u, x: (a * u * x[:, 0]).sin(), u, x)
    found = dnn.to_torch(grad(dnn.to_ufl(torch.exp, inside) * u))
    expected = dnn.to_torch(grad(ufl.exp(ufl.sin(0.7 * u * x[0])) * u))
    points = torch.rand(9, 2, dtype=torch.float64)
    assert error(found(points), expected(points)) < 1e-12
    assert error(found.grad(points), expected.grad(points)) < 1e-12
    assert found(points[:0]).shape == (0, 2)


def test_a_functional_has_tags_nested_functions_and_shape_derivatives(u):
    msh = u.function_space.mesh
    tags = mesh.meshtags(msh, 2, np.arange(5, dtype=np.int32), 1)
    part = dx(1, subdomain_data=tags)
    nested = dnn.to_ufl(torch.exp, dnn.to_ufl(torch.sin, u.dx(0)))

    def results(integrand):
        t = tensor(0.1)
        value = dnn.Functional(integrand * part, [])(displacement=lambda x: t * x**2)
        return value, gradient(value, t)

    assert_alike([nested, ufl.exp(ufl.sin(u.dx(0)))], results)


def test_plasticity_reaches_the_limit_pressure_and_has_gradients_through_its_history():
    p = tensor(1.0, 0.0)
    tube = laws.Cylinder(MPI.COMM_SELF, lambda *operands: laws.von_mises(*operands, *p))
    with torch.no_grad():
        limit = tube.pressures([0.002, 0.005, 0.01, 0.02])[-1]
    assert limit.item() == pytest.approx(2 / np.sqrt(3) * np.log(2), rel=1e-3)

    # After unloading, the pressure depends on the law through the history alone.
    widenings = [0.0015, 0.003, 0.002]
    p = start = tensor(1.0, 50.0)
    found = gradient(tube.pressures(widenings)[-1], p)
    for step in torch.diag(1e-6 * start.detach()):
        ends = []
        for sign in 1, -1:
            p = start.detach() + sign * step
            ends.append(tube.pressures(widenings)[-1])
        assert error(found @ step, (ends[0] - ends[1]) / 2) < 1e-6


def test_many_points_reach_a_function_in_pieces():
    msh = mesh.create_unit_square(MPI.COMM_SELF, 60, 60)
    u = fem.Function(fem.functionspace(msh, ("P", 1)))
    u.interpolate(lambda x: x[0])
    a = tensor(2.0)
    power = 2
    counts = []

    def law(u):
        counts.append(len(u))
        return a**2 * u**power

    J = dnn.Functional(dnn.to_ufl(law, u) * dx, [])
    assert gradient(J(), a).item() == pytest.approx(4 / 3, rel=1e-12)
    assert max(counts) < 3 * 2 * 60**2
    value = J()
    power = 3
    with pytest.raises(RuntimeError, match="changed since the forward pass"):
        value.backward()
    # The backward pass runs after functional_call has put the frozen parameter back.
    holder = nn.Linear(1, 1).double().requires_grad_(False)
    holder.forward = dnn.Functional(dnn.to_ufl(lambda u: holder.bias**2 * u**2, u) * dx, [])
    value = torch.func.functional_call(holder, {"bias": a}, ())
    assert gradient(value, a).item() == pytest.approx(4 / 3, rel=1e-12)
    assert holder.bias.abs() < 1 and not holder.bias.requires_grad


@pytest.mark.parametrize(
    ("law", "message"),
    [
        (lambda u: u - u.mean(), "mixes points"),
        (lambda u: u.flip(0), "mixes points"),
        (lambda u: u + torch.rand_like(u), "is random"),
        (lambda u: u.sum(), "first axis"),
        (lambda u: u.float(), "must give float64"),
        (nn.Linear(1, 1), "Call its double"),
        (lambda u: (u - 1.5).log(), "NaN or infinite, for instance at the operands"),
    ],
)
def test_a_wrong_function_is_named(u, law, message):
    with pytest.raises(ValueError, match=message):
        dnn.Functional(dnn.to_ufl(law, u) * dx, [])()
    with pytest.raises(ValueError, match=message):
        dnn.to_torch(dnn.to_ufl(law, u))(torch.rand(20, 2, dtype=torch.float64))


def test_a_solve_names_a_function_that_mixes_points(u):
    k = dnn.to_ufl(lambda u: 1 + u.mean() + 0 * u, u)
    v = ufl.TestFunction(u.function_space)
    bcs = [laws.left_wall(u.function_space, 0.0)]
    with torch.no_grad(), pytest.raises(ValueError, match="mixes points"):
        dnn.Solver((k * inner(grad(u), grad(v)) - v) * dx, u, [], bcs)()


def test_a_solve_names_a_function_that_is_not_finite_and_recovers(heat):
    with pytest.raises(RuntimeError, match="NaN or infinite"):
        heat[0].solve(tensor(np.nan, *P[1:]))
    assert error(*(case.solve(tensor(*P)) for case in heat)) < 1e-10


def test_what_cannot_evaluate_it_refuses_it_by_name(heat):
    case = heat[0]
    with pytest.raises(ValueError, match="DOLFINx cannot evaluate to_ufl"):
        fem.form(case.F)
    with pytest.raises(ValueError, match="DOLFINx cannot evaluate to_ufl"):
        fem.Expression(case.k, np.zeros((1, 2)))
    with pytest.raises(ValueError, match="from_form cannot reduce a form that holds to_ufl"):
        dnn.Surrogate.from_form(case.F, case.u, {case.inputs[1]: (0, 1)}, case.bcs)
    with pytest.raises(ValueError, match="test or trial function"):
        dnn.to_ufl(torch.exp, ufl.TrialFunction(case.u.function_space))


def conduction(u, k):
    v = ufl.TestFunction(u.function_space)
    source = 9 * ufl.SpatialCoordinate(u.function_space.mesh)[0]
    return dnn.Solver((k * inner(grad(u), grad(v)) + (u - source) * v) * dx, u, [])


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_law_may_use_torch_func(u, transform, checkpointed):
    p = tensor(0.5)

    def results(law):
        solve = conduction(u, dnn.to_ufl(law, u))
        c = checkpoint(solve, use_reentrant=False) if checkpointed else solve()
        return c, gradient(c.square().sum(), p)

    slope = torch.func.vmap(transform(lambda z: p[0] * z**3))
    assert_alike([lambda z: 1 + slope(z), lambda z: 1 + 3 * p * z**2], results)
    assert error(results(lambda z: 1 + slope(z))[0], conduction(u, 1 + 1.5 * u**2)()) < 1e-10


@pytest.mark.parametrize("enclosed", [False, True])
def test_a_deep_copy_has_its_own_law(u, enclosed):
    model = nn.Module()
    model.law = nn.Sequential(
        nn.Unflatten(0, (-1, 1)), nn.Linear(1, 1), nn.Sigmoid(), nn.Flatten(0)
    ).double()
    model.solve = conduction(u, dnn.to_ufl((lambda z: model.law(z)) if enclosed else model.law, u))
    before = model.solve()
    best = copy.deepcopy(model)
    model.law[1].bias.data += 1
    assert error(model.solve(), before) > 1e-3 and torch.equal(best.solve(), before)
    best.solve().square().sum().backward()
    assert model.law[1].bias.grad is None and best.law[1].bias.grad.abs() > 0


def test_a_maximum_over_the_points_and_a_batch_of_laws_are_refused(u):
    with pytest.raises(ValueError, match="mixes points"):
        conduction(u, dnn.to_ufl(lambda z: 2 + z / (1 + z.max()), u))()
    held = [1.0]
    solve = conduction(u, dnn.to_ufl(lambda z: 1 + held[0] * z**2, u))

    def member(p):
        held[0] = p
        return solve()

    with pytest.raises(NotImplementedError, match="under vmap"):
        torch.func.vmap(member)(tensor(1.0, 2.0))


def test_a_checkpointed_step_may_set_the_time_of_its_law(u):
    p, time = tensor(0.5), [1.0]
    solve = conduction(u, dnn.to_ufl(lambda z: 1 + time[0] * p * z**2, u))

    def step(t):
        time[0] = t
        return solve()

    def results(run):
        slope = gradient((run(1.0) * run(3.0)).sum(), p, create_graph=True)
        return slope, gradient(slope.sum(), p)

    assert_alike([partial(checkpoint, step, use_reentrant=False), step], results)


def test_torch_func_within_a_law_and_around_its_solve_is_refused(u):
    solve = conduction(u, dnn.to_ufl(lambda z: 1 + torch.func.jvp(torch.square, (z,), (z,))[1], u))
    with pytest.raises(NotImplementedError, match="in one of the two places"):
        torch.func.grad(lambda p: (p * solve()).sum())(tensor(1.0))


@pytest.mark.parametrize(("offset", "unit"), [(0.0, 1.0), (300.0, 1.0), (0.0, 1e-7)])
def test_what_autograd_cannot_follow_is_refused(u, offset, unit):
    p = tensor(0.1)

    def law(z):
        return 1 + p * ((z.detach() - offset) / unit).clamp(0, 9) ** 2

    k = dnn.to_ufl(law, offset + unit * u)
    solve = conduction(u, k)
    with torch.no_grad():
        c = solve()
    assert error(c, conduction(u, 1 + 0.1 * u**2)()) < 1e-8
    u.x.array[:] = c.numpy()
    for call in (
        solve,
        lambda: torch.func.grad(lambda s: (s * solve()).sum())(tensor(1.0)),
        lambda: dnn.Functional(k * dx, [u])(c.clone().requires_grad_()),
        lambda: dnn.to_torch(k).grad([[0.3, 0.4]]),
    ):
        with pytest.raises(ValueError, match=r"order 1 .* disagrees with differences"):
            call()


def test_a_detached_energy_is_refused_without_any_gradient(u):
    z = ufl.variable(u)
    energy = dnn.to_ufl(lambda z: z + z.detach() ** 2, z)
    with torch.no_grad(), pytest.raises(ValueError, match="disagrees with differences"):
        conduction(u, ufl.diff(energy, z))()


def test_eigenvalues_give_the_right_gradient_or_are_refused():
    msh = mesh.create_unit_cube(MPI.COMM_SELF, 1, 1, 1)
    stretch = fem.Constant(msh, np.eye(3))
    C = ufl.variable(stretch.T * stretch)
    turn = torch.linalg.qr(torch.arange(9.0, dtype=torch.float64).reshape(3, 3).cos() ** 3)[0]

    def slope(energy, stretches):
        F = (torch.diag(torch.tensor(stretches, dtype=torch.float64)) @ turn).requires_grad_()
        return gradient(dnn.Functional(ufl.diff(energy, C)[0, 1] * dx(msh), [stretch])(F), F)

    ogden = dnn.to_ufl(lambda C: torch.linalg.eigvalsh(C).pow(3).sum(1), C)
    apart = [1.3, 0.9, 0.8]
    assert error(slope(ogden, apart), slope(ufl.tr(C * C * C), apart)) < 1e-12
    with pytest.raises(ValueError, match="eigenvalues"):
        slope(ogden, [1.3, 0.9, 0.9 + 2e-16])


def test_equal_eigenvalues_at_a_single_point_are_refused(msh):
    C = fem.Function(fem.functionspace(msh, ("DG", 0, (2, 2))))
    total = dnn.Functional(dnn.to_ufl(lambda C: torch.linalg.eigvalsh(C)[:, 1], C) * dx, [C])
    c = torch.tensor([1.0, 0.0, 0.0, 2.0], dtype=torch.float64).repeat(18)
    c[8] = 2 + 1e-12
    assert total(c) == pytest.approx(2.0)
    with pytest.raises(ValueError, match="almost equal"):
        total(c.requires_grad_())


@pytest.mark.parametrize("as_stress", [False, True])
def test_a_law_that_adds_a_small_strain_to_one_is_not_refused(msh, as_stress):
    def neo_hooke(H):
        F = torch.eye(2) + H
        if as_stress:
            return (F - F.inverse().mT).sum((1, 2))
        return F.square().sum((1, 2)) / 2 - 1 - F.det().log() + H[:, 0, 0] ** 2

    H = fem.Function(fem.functionspace(msh, ("DG", 0, (2, 2))))
    total = dnn.Functional(dnn.to_ufl(neo_hooke, H) * dx, [H])
    generator = torch.Generator().manual_seed(0)
    for strain in torch.logspace(-20, -2, 55, dtype=torch.float64):
        c = strain * torch.randn(72, dtype=torch.float64, generator=generator)
        c.requires_grad_()
        expected = gradient(neo_hooke(c.reshape(-1, 2, 2)).mean(), c)
        assert (gradient(total(c), c) - expected).abs().max() < 1e-14


def test_an_inner_solve_has_its_right_derivatives_or_raises(u):
    def root(z):
        """Solves k + k^3 = z, with one differentiable step at the end."""
        k = torch.ones_like(z)
        with torch.no_grad():
            for _ in range(30):
                k -= (k + k**3 - z) / (1 + 3 * k**2)
        return k - (k + k**3 - z) / (1 + 3 * k**2)

    p = tensor(0.5)
    solve = conduction(u, dnn.to_ufl(lambda z: root(1 + p * z**2), u))
    slope = gradient(solve().square().sum(), p, create_graph=True)
    sums = []
    for value in (0.4999, 0.5001):
        p.data.fill_(value)
        sums.append(solve().square().sum().item())
    p.data.fill_(0.5)
    assert slope.item() == pytest.approx((sums[1] - sums[0]) / 2e-4, rel=1e-6)
    with pytest.raises(ValueError, match=r"order 2 .* disagrees with differences"):
        gradient(slope.sum(), p)
    total = dnn.Functional(dnn.to_ufl(lambda z: root(1 + p * z**2), u) * dx, [])
    slope = gradient(total(), p, create_graph=True)
    with pytest.raises(ValueError, match=r"order 2 .* disagrees with differences"):
        gradient(slope.sum(), p)


def test_forward_mode_through_the_derivative_of_a_determinant(msh):
    A = fem.Constant(msh, np.eye(2))
    F = ufl.variable(A)
    value = torch.tensor([[1.2, 0.1], [0.3, 0.9]], dtype=torch.float64)

    def tangent(energy):
        total = dnn.Functional(ufl.diff(energy, F)[0, 0] * dx(msh), [A])
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(total(forward_ad.make_dual(value, value.T))).tangent

    assert_alike([dnn.to_ufl(torch.logdet, F), ufl.ln(ufl.det(F))], lambda W: [tangent(W)])


@pytest.mark.parametrize("size", [2, 3])
def test_determinants_and_solves_in_nested_forward_mode(msh, size):
    def law(A):
        solved = torch.linalg.solve(A, A[:, 0] ** 2).sum(1) + torch.linalg.solve(A, A.mT)[:, 0, 1]
        return A.det() ** 2 + torch.logdet(A) * torch.linalg.slogdet(A).logabsdet + solved

    A = fem.Constant(msh, np.eye(size))
    value = torch.eye(size) + 0.2 * torch.rand(size, size, dtype=torch.float64)
    total = dnn.Functional(dnn.to_ufl(law, A) * dx(msh), [A])
    expected = torch.autograd.functional.hessian(lambda A: law(A[None])[0], value)
    assert error(torch.func.jacfwd(torch.func.jacfwd(total))(value), expected) < 1e-12


class RunningSoftMaximum(nn.Module):
    def forward(self, z):
        return z.logcumsumexp(dim=1)


@pytest.mark.filterwarnings("ignore:input's size")
@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.InstanceNorm1d(1), RunningSoftMaximum()])
def test_second_derivatives_through_replaced_operations(u, layer):
    mlp = nn.Sequential(nn.Linear(2, 4), nn.Identity(), nn.Tanh(), nn.Linear(4, 1)).double()
    z = ufl.variable(grad(u))
    energy = dnn.to_ufl(lambda z: mlp(z)[:, 0], z)
    total = dnn.Functional(ufl.diff(energy, z)[0] * dx, [])
    # The function did not use these at first.
    mlp[1] = layer.double()
    v = nn.utils.parametrizations.weight_norm(mlp[0]).parametrizations.weight.original1
    direction = torch.randn_like(v)
    product = gradient((gradient(total(), v, create_graph=True) * direction).sum(), v)
    slopes = []
    for step in (1e-5, -2e-5):
        v.data += step * direction
        slopes.append(gradient(total(), v))
    assert error(product, (slopes[0] - slopes[1]) / 2e-5) < 1e-6
    x = torch.tensor([[0.3, 0.4]], dtype=torch.float64)
    assert error(dnn.to_torch(energy)(x), mlp(dnn.to_torch(u).grad(x))[:, 0]) < 1e-13


def test_forward_mode_needs_no_grad_mode(u):
    held = {"p": tensor(0.5)}
    k = dnn.to_ufl(lambda z: 1 + held["p"] * z**2, u)
    solve, flux = conduction(u, k), dnn.to_torch(k)
    for call in (solve, lambda: flux([[0.3, 0.4]]), lambda: flux.grad([[0.3, 0.4]])):
        held["p"] = tensor(0.5)
        expected = gradient(call().sum(), held["p"])
        with torch.no_grad(), forward_ad.dual_level():
            held["p"] = forward_ad.make_dual(tensor(0.5).detach(), tensor(1.0).detach())
            assert error(forward_ad.unpack_dual(call().sum()).tangent, expected[0]) < 1e-10


@pytest.mark.parametrize(
    "law",
    [
        torch.abs,
        torch.relu,
        torch.square,
        lambda z: nn.functional.softshrink(z, 1e-6),
        lambda z: torch.tanh(1e9 * z),
        lambda z: z.float().exp().double() + z,
        lambda z: (z + 1) * (z - 1) - z * z + 1,
    ],
)
@pytest.mark.parametrize("value", [0.0, 1e-9, 0.7])
def test_kinks_and_rounding_are_not_taken_for_wrong_slopes(u, law, value):
    c = torch.full(u.x.array.shape, value, dtype=torch.float64, requires_grad=True)
    total = dnn.Functional(dnn.to_ufl(law, u) * dx, [u])(c)
    z = tensor(value)
    expected = float(gradient(law(z).sum(), z))
    assert gradient(total, c).sum() == pytest.approx(expected, rel=1e-6)


def test_a_reentrant_checkpoint_refuses_a_law_that_has_changed(u):
    p, time = tensor(0.5), [1.0]
    solve = conduction(u, dnn.to_ufl(lambda z: 1 + time[0] * p * z**2, u))
    checkpoint(lambda s: s * solve(), tensor(1.0), use_reentrant=True).square().sum().backward()
    assert error(p.grad, gradient(solve().square().sum(), p)) < 1e-10
    c = checkpoint(lambda s: s * solve(), tensor(1.0), use_reentrant=True)
    time[0] = 2.0
    with pytest.raises(RuntimeError, match="nodes or laws"):
        c.sum().backward()


def test_a_copy_and_a_repeat_that_read_other_numbers_are_refused(u):
    model = nn.Module()
    model.p = nn.Parameter(tensor(1.0).detach())
    held = {"p": model.p, "time": 1.0}
    model.solve = conduction(u, dnn.to_ufl(lambda z: held["time"] + held["p"] * z**2, u))
    with pytest.raises(RuntimeError, match="still reads the original's"):
        copy.deepcopy(model).solve()
    with pytest.raises(RuntimeError, match="still reads the original's"):
        copy.deepcopy(model.requires_grad_(False)).solve()
    model.requires_grad_(True)
    c = checkpoint(model.solve, use_reentrant=False)
    held["time"] = 2.0
    with pytest.raises(RuntimeError, match="since the checkpoint's first run"):
        c.sum().backward()


def test_a_residual_loss_follows_its_law_and_takes_a_checkpoint(u):
    a, v, V = tensor(1.0), ufl.TestFunction(u.function_space), u.function_space
    k = fem.Constant(V.mesh, 1.0)
    bcs = [fem.dirichletbc(0.0, solves.side(V, solves.left), V)]

    def loss(factor, **options):
        F = (factor * ufl.inner(grad(u), grad(v)) - v) * dx
        return dnn.residual_loss(F, u, bcs, **options)

    by_law, by_ufl = loss(dnn.to_ufl(lambda u: a + u**2, u)), loss(k + u**2, inputs=[k])
    c = torch.linspace(0.2, 0.4, len(u.x.array), dtype=torch.float64)
    for _ in range(2):
        found = gradient(checkpoint(by_law, c, use_reentrant=False), a)
        assert error(found, gradient(by_ufl(c, a), a)) < 1e-10
        a.data += 1


@pytest.mark.parametrize(
    "law",
    [
        lambda T: torch.tanh((T.detach() - 293.05) / 0.03),
        lambda T: torch.relu(T.detach() - 293.098),
    ],
)
def test_a_lost_slope_is_noticed_in_kelvin_and_in_a_corner(law):
    T = fem.Function(fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 30, 30), ("P", 1)))
    T.interpolate(lambda x: 293 + 0.1 * np.sin(np.pi * x[0]) * np.sin(np.pi * x[1] ** 2))
    total = dnn.Functional(dnn.to_ufl(law, T) * dx, [T])
    with pytest.raises(ValueError, match="disagrees with differences"):
        total(torch.tensor(T.x.array, requires_grad=True))


def test_an_operand_may_be_a_number(u):
    assert error(conduction(u, dnn.to_ufl(torch.exp, 0.3))(), conduction(u, np.exp(0.3))()) < 1e-12


def test_only_a_derivative_that_is_asked_for_must_be_finite(u):
    p, weight = tensor(2.0), fem.Function(u.function_space)
    weight.interpolate(lambda x: np.maximum(x[0] - 0.5, 0))
    root = dnn.to_ufl(lambda z, w: z * (p * w).sqrt(), u, weight)
    J, c = dnn.Functional(root * dx, [u]), torch.tensor(u.x.array, requires_grad=True)
    expected = dnn.Functional(u * ufl.sqrt(2 * weight) * dx, [u])
    assert error(gradient(J(c), c), gradient(expected(c), c)) < 1e-12
    with pytest.raises(ValueError, match="derivative of <lambda> is NaN"):
        gradient(J(c), p)
    with pytest.raises(ValueError, match="derivative of <lambda> is NaN"):
        gradient(conduction(u, 1 + root)().sum(), p)
    # The loss's own NaN is not the function's fault.
    assert gradient(J(c) * torch.nan, c).isnan().any()


def test_a_second_derivative_that_is_nan_raises(u):
    J = dnn.Functional(dnn.to_ufl(lambda g: g.norm(dim=1) ** 2, grad(u)) * dx, [u])
    x = torch.tensor(u.function_space.tabulate_dof_coordinates()[:, 0])
    c = (x - 0.5).relu().requires_grad_()
    slope = gradient(J(c), c, create_graph=True)
    assert abs(slope @ c - 2 * J(c)) < 1e-12
    with pytest.raises(ValueError, match="derivative of <lambda> is NaN"):
        gradient(slope @ x, c)


@pytest.mark.parametrize("unit", [1e2, 4e6, 1e15])
def test_a_large_entry_does_not_hide_a_lost_slope(u, unit):
    p = tensor(0.7)
    k = dnn.to_ufl(lambda z: torch.stack([unit * (1 + z), 1 + p * z.detach()], 1), u)
    with pytest.raises(ValueError, match="disagrees with differences"):
        conduction(u, k[1])()


def test_a_branch_for_the_whole_batch_is_refused(u):
    law = dnn.to_ufl(lambda z: z * z if z.max() > 0.2 else z, u)
    with pytest.raises(ValueError, match="mixes points"):
        dnn.Functional(law * dx, [u])(lambda x: x[:, 0])


def test_a_copy_that_shares_its_parameters_is_refused(u):
    held = [tensor(0.5)]
    k = dnn.to_ufl(lambda z: 1 + held[0] * z**2, u)
    with pytest.raises(RuntimeError, match="still reads the original's"):
        copy.deepcopy(conduction(u, k))()
    with pytest.raises(RuntimeError, match="still reads the original's"):
        copy.deepcopy(dnn.to_torch(k))([0.5, 0.5])


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_an_energy_s_inner_solve_has_its_parameters_derivatives_or_raises(u, steps):
    p = tensor(0.5)

    def energy(z):
        stiffness = 1 + p**2
        y = (z / stiffness).detach()
        for _ in range(steps):
            y = y - (stiffness * y - z) / stiffness.detach()
        return y * z / 2

    v = ufl.TestFunction(u.function_space)
    solve = dnn.Solver(ufl.derivative(dnn.to_ufl(energy, u) * dx, u, v) - v * dx, u, [])
    with pytest.raises(ValueError, match="in its parameters") if steps < 3 else nullcontext():
        # The solution is 1 + p^2.
        slope = gradient(solve().mean(), p, create_graph=True)
        assert abs(slope - 1) < 1e-10
        assert abs(gradient(slope, p) - 2) < 1e-10


def test_parameters_that_are_constant_related_or_in_a_custom_function_pass(u):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            ctx.save_for_backward(a)
            return a * a

        @staticmethod
        def backward(ctx, g):
            return 2 * ctx.saved_tensors[0] * g

    p, fixed = tensor(0.5), tensor(2.0)
    derived = p.exp()
    law = dnn.to_ufl(lambda z: 0 * z + fixed.detach() * (Square.apply(p) + p + derived), u)
    slope = gradient(dnn.Functional(law * dx, [])(), p, create_graph=True)
    assert abs(slope - 2 * (2 + derived)) < 1e-12
    assert abs(gradient(slope, p) - 2 * (2 + derived)) < 1e-12


@pytest.mark.parametrize("measure", [ufl.dx, ufl.ds])
def test_vertex_quadrature(u, measure):
    lumped = measure(scheme="vertex", degree=1)
    found = dnn.Functional(dnn.to_ufl(torch.exp, u) * lumped, [])()
    assert abs(found - fem.assemble_scalar(fem.form(ufl.exp(u) * lumped))) < 1e-13
