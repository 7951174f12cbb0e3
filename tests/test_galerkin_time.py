"""Surrogates in time, and outputs, against a plain loop in DOLFINx."""

import copy
import os
import signal

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from dolfinx_nn._fenics.reduce import scalars
from dolfinx_nn._fenics.reduce.full_problem import FullProblem
from support import meshes, parametric, problems, transient

COMM = MPI.COMM_SELF
X = torch.tensor([[0.31, 0.43], [0.83, 0.12], [0.55, 0.95]], dtype=torch.float64)


@pytest.fixture(scope="module")
def heat():
    case = transient.heat(COMM)
    return case, case.build(tol=1e-5)


@pytest.fixture(scope="module")
def burgers():
    case = transient.burgers(COMM)
    return case, case.build(tol=1e-4)


def assert_accurate(case, s, tol):
    errors = case.errors(s, mu := case.draw(3))
    ratios = s.error(mu).numpy() / errors
    assert errors.max() <= tol and s.worst_error <= tol
    assert (1 < ratios).all() and (ratios < 3).all()
    assert all(error <= tol for error in case.output_errors.values())


def test_a_two_step_scheme_with_data_in_time(heat):
    case, s = heat
    assert_accurate(case, s, 1e-5)
    assert list(case.output_errors) == ["loss", "energy"]
    assert s.weights(case.draw(2)).shape == (2, 13, s.rank)
    assert not case.u.x.array.any() and not case.options["previous"][0].x.array.any()


def test_a_quadratic_scheme_and_a_nonlinear_output(burgers):
    assert_accurate(*burgers, 1e-4)


def test_a_scheme_that_needs_a_rule():
    case = transient.burgers(COMM, n=16, nsteps=4, reaction=True)
    assert_accurate(case, case.build(tol=1e-3), 1e-3)


def test_a_flow_is_solved_without_its_pressure(tmp_path):
    case = transient.flow(COMM)
    s = case.build(tol=1e-3)
    assert_accurate(case, s, 1e-3)
    mu = torch.tensor(case.draw(2), requires_grad=True)
    assert torch.autograd.gradcheck(s.weights, mu, fast_mode=True)
    dnn.export_onnx(s, tmp_path / "s.onnx")
    whole = copy.deepcopy(s)
    assert whole.branch.coarse._elimination.equations.size < s.rank / 2
    whole.branch.coarse._elimination = None
    assert torch.allclose(whole.weights(mu), s.weights(mu), rtol=0, atol=1e-11)


def test_a_wave_in_two_fields_keeps_its_energy():
    case = transient.string(COMM)
    s = case.build(tol=1e-2)
    assert s.rank < 0.7 * case.u.x.array.size
    assert_accurate(case, s, 1e-2)


def test_fields_and_expressions_at_any_times(heat):
    case, s = heat
    mu = np.array([[0.7, 0.8]])
    states, _ = case.trajectory(mu[0])
    steps = [fem.Function(case.u.function_space) for _ in states]
    for step, values in zip(steps, states):
        step.x.array[:] = values
    true = dnn.to_torch(steps, times=case.options["times"])
    for t in (0.0, 0.07, 0.24, torch.tensor([[0.01], [0.2]], dtype=torch.float64)):
        assert torch.allclose(s(mu, X, t=t)[0], true(X, t), atol=1e-5)
        assert torch.allclose(s.network(mu)(X, t), s.at(X)(mu, t)[0], atol=1e-12)
        flux = (0.1 + 0.7 * X[:, 1:]) * true.grad(X, t)
        assert torch.allclose(s["flux"](mu, X, t=t)[0], flux, atol=1e-4)
    rate = (1.5 * true(X, 0.1) - 2 * true(X, 0.08) + 0.5 * true(X, 0.06)) / 0.02
    assert torch.allclose(s["rate"](mu, X, t=0.1)[0], rate, atol=1e-3)
    with pytest.raises(ValueError, match="outside the steps' range"):
        s(mu, X, t=0.3)
    with pytest.raises(TypeError, match="t is missing"):
        s(mu, X)


def test_many_points_with_their_own_times_agree_with_single_calls(heat):
    case, s = heat
    s = copy.deepcopy(s)
    s.outside = "nan"
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(400, 2, generator=generator, dtype=torch.float64)
    t = 0.24 * torch.rand(400, generator=generator, dtype=torch.float64)
    x[1], t[2] = 2.0, 1.0
    inputs = [tensor.requires_grad_() for tensor in (torch.tensor(case.draw(2)), x, t)]
    mu = inputs[0]
    for call in (s, s.grad, s["rate"]):
        many = call(mu, x, t)[:, :5]
        few = torch.stack([call(mu, x[i], t[i]) for i in range(5)], 1)
        torch.testing.assert_close(many, few, rtol=1e-10, atol=1e-10, equal_nan=True)
        slopes = [torch.autograd.grad(y[:, [0, 3, 4]].sum(), inputs) for y in (many, few)]
        torch.testing.assert_close(*slopes, rtol=1e-9, atol=1e-9, equal_nan=True)
    along = torch.func.jvp(lambda t: s(mu, x, t)[0], (t,), (torch.ones_like(t),))[1]
    assert torch.allclose(along[3:], torch.autograd.grad(s(mu, x, t)[0, 3:].sum(), t)[0][3:])


def test_a_masked_point_outside_leaves_an_output_s_gradient_finite(heat):
    flux = copy.deepcopy(heat[1])["flux"]
    flux.outside = "nan"
    mu = torch.tensor([[0.7, 0.8]], dtype=torch.float64, requires_grad=True)
    values = (flux(mu, x, 0.1)[0, 0, 0] for x in (X, torch.cat([X, 2 + X])))
    assert torch.allclose(*(torch.autograd.grad(y, mu)[0] for y in values))


def test_a_moved_copy_would_have_the_wrong_outputs(heat):
    with pytest.raises(TypeError, match="needs the original mesh"):
        heat[1].moved(lambda x: x, formulas="deformed").frozen()


def test_a_state_dict_brings_its_times():
    V = fem.functionspace(meshes.box(COMM, "interval", 2), ("Lagrange", 1))
    u, k, v = fem.Function(V), fem.Constant(V.mesh, 1.0), ufl.TestFunction(V)
    rising = ufl.TrialFunction(V) * v * ufl.dx == (u + k) * v * ufl.dx
    fast, slow = (
        dnn.Surrogate.from_form(rising, u, {k: (1, 2)}, previous=[u], times=dt * np.arange(4))
        for dt in (1, 2)
    )
    fast.load_state_dict(slow.state_dict())
    assert fast([[1.5]], [0.3], t=2.0).item() == pytest.approx(1.5)


def test_derivatives_in_time(heat, burgers):
    t = torch.tensor(0.13, dtype=torch.float64, requires_grad=True)
    for (case, s), name, x in ((heat, "energy", X), (burgers, "peak", X[:, :1])):
        mu = torch.tensor(case.draw(1), requires_grad=True)

        def query(mu, t, s=s, name=name, x=x):
            return s(mu, x, t=t).sum() + s.outputs(mu)[name].sum()

        assert torch.autograd.gradcheck(query, (mu, t), fast_mode=True)
        assert torch.autograd.gradgradcheck(query, (mu, t), fast_mode=True)
        (slope,) = torch.autograd.grad(query(mu, t), mu)
        assert torch.allclose(torch.func.jacfwd(query)(mu.detach(), t.detach()), slope)


@pytest.mark.parametrize("name", ["heat", "burgers"])
def test_files_in_time(name, request, tmp_path):
    case, s = request.getfixturevalue(name)
    mu, x = case.draw(2), X[:, : s.gdim]
    dnn.save(s, tmp_path / "s.safetensors")
    loaded = dnn.load(tmp_path / "s.safetensors")
    assert torch.equal(loaded(mu, x, t=0.11), s(mu, x, t=0.11))
    assert torch.equal(loaded.error(mu), s.error(mu))
    torch.testing.assert_close(loaded.outputs(mu), s.outputs(mu), rtol=0, atol=0)
    for key, part in s.parts.items():
        dnn.save(part, tmp_path / "part.safetensors")
        for other in (loaded[key], dnn.load(tmp_path / "part.safetensors")):
            assert torch.equal(other(mu, x, t=0.11), part(mu, x, t=0.11))
    # The export compares the file with the model in ONNX Runtime.
    dnn.export_onnx(s, tmp_path / "s.onnx")


def test_parameters_by_constant(heat):
    case, s = heat
    kappa, width = case.parameters
    rows = torch.tensor([[0.5, 0.7], [1.5, 0.7]], dtype=torch.float64)
    named = {width: 0.7, kappa: rows[:, 0]}
    assert torch.equal(copy.deepcopy(s)(named, X, t=0.1), s(rows, X, t=0.1))
    assert torch.equal(s["flux"](named, X, t=0.1), s["flux"](rows, X, t=0.1))
    assert torch.equal(s.outputs(named)["loss"], s.outputs(rows)["loss"])
    assert torch.equal(s.grid(3, mu=named, t=0.1)[0], s.grid(3, mu=rows, t=0.1)[0])
    corrected = dnn.Corrected(s, torch.nn.Linear(5, 1))
    assert torch.equal(corrected(named, X, t=0.1), corrected(rows, X, t=0.1))
    assert "(0.5, 0.7)" in s.plot(mu={kappa: 0.5, width: 0.7}).axes[0].get_title()
    with pytest.raises(ValueError, match="lacks parameter 1"):
        s.error({kappa: 1.0})


def test_a_time_beyond_the_steps_gets_the_outer_model_s_fill_value(heat):
    _, s = heat
    corrected = dnn.Corrected(s, torch.nn.Linear(5, 1))
    corrected.model.bias.data += 1.0
    for model in (corrected, s.moved(lambda x: 0 * x)):
        model.outside = -1.0
        y = model([[0.7, 0.8]], X, t=torch.tensor([0.1, 0.3, -0.1]))[0]
        assert (y == -1.0).tolist() == [False, True, True]


def test_steady_outputs_follow_the_parameters_and_the_shape():
    case = parametric.moving(COMM)
    u, (a, *_), x = case.u, case.parameters, ufl.SpatialCoordinate(case.mesh)
    flux = ufl.exp(a * x[0] * x[1]) * ufl.grad(u)
    power = ufl.dot(flux, ufl.grad(u)) * ufl.dx + a * u * ufl.ds
    s = case.build(tol=1e-3, outputs={"power": power, "flux": flux, "product": a * u * flux})
    inside = torch.tensor([[0.7, 1.05], [0.3, 0.4]], dtype=torch.float64)
    for mu in np.array([[1.7, -0.6, 0.3], [0.4, 0.8, 0.2]]):
        with case.solved(s, mu):
            true = fem.assemble_scalar(fem.form(power)), dnn.to_torch(flux)(inside)
        assert s.outputs(mu[None])["power"].item() == pytest.approx(true[0], rel=1e-3)
        assert torch.allclose(s["flux"](mu[None], inside)[0], true[1], atol=1e-2)
    s.outside = -1.0
    assert (s["flux"]([[1.0, 0.0, 0.0]], inside)[0, 0] == -1).all()
    mu = torch.tensor([[1.0, 0.1, 0.0]], dtype=torch.float64, requires_grad=True)
    for name in s.parts:
        slopes = (
            torch.autograd.grad(s[name](mu, x)[0, -1].sum(), mu)[0] for x in (inside, inside[1:])
        )
        assert torch.allclose(*slopes)


def test_quadratic_outputs_keep_their_digits_in_kelvin():
    V = fem.functionspace(mesh.create_interval(COMM, 20, [0, 0.02]), ("Lagrange", 1))
    u, v = fem.Function(V), ufl.TestFunction(V)
    k, q = fem.Constant(V.mesh, 1.0), fem.Constant(V.mesh, 1.0)
    F = k * u.dx(0) * v.dx(0) * ufl.dx - q * v * ufl.ds
    wall = fem.dirichletbc(293.15, fem.locate_dofs_geometrical(V, lambda x: x[0] < 1e-9), V)
    outputs = {"power": k * u.dx(0) ** 2 * ufl.dx, "rise": (u - 293.15) ** 2 * ufl.dx}
    s = dnn.Surrogate.from_form(F, u, {k: (390, 400), q: (9, 10)}, [wall], outputs=outputs)
    found = s.outputs([[393.0, 9.7]])
    assert found["power"].item() == pytest.approx(9.7**2 * 0.02 / 393, rel=1e-6, abs=0)
    assert found["rise"].item() == pytest.approx((9.7 / 393) ** 2 * 0.02**3 / 3, rel=1e-6, abs=0)
    assert s.worst_error <= 1e-6


def test_bad_schemes_are_refused(burgers):
    case, _ = burgers
    arguments = case.F, case.u, case.parameters, case.bcs
    previous, times = case.options["previous"], case.options["times"]
    for options, message in [
        ({"previous": previous}, "need times"),
        ({"previous": previous, "times": [0, 1, 1]}, "must increase, but 1.0 follows 1.0"),
        ({"previous": [case.other], "times": times}, r"previous\[0\] is no earlier state"),
        ({"dirichlet": {case.other: 2 * ufl.SpatialCoordinate(case.mesh)[0]}}, "none of bcs"),
        ({"outputs": {"F": case.F}}, "without a test function"),
    ]:
        with pytest.raises(ValueError, match=message):
            dnn.Surrogate.from_form(*arguments, **options)


def test_a_trajectory_that_diverges_names_its_step():
    V = transient.burgers(COMM).u.function_space
    u, trial, v = fem.Function(V), ufl.TrialFunction(V), ufl.TestFunction(V)
    nu = fem.Constant(V.mesh, 1.0)
    explicit = trial * v * ufl.dx == (u * v - nu * u.dx(0) * v.dx(0) + v) * ufl.dx
    with pytest.raises(RuntimeError, match=r"diverges for mu = \[0.00\d+\] in step 1\d"):
        bcs = [problems.dirichlet(V)]
        dnn.Surrogate.from_form(explicit, u, {nu: (1e-3, 2e-3)}, bcs, previous=[u], times=range(50))


def test_the_fit_of_an_output_keeps_the_deadline(monkeypatch):
    case = parametric.thermal_block(COMM, 8)
    monkeypatch.setattr(scalars, "_improve", lambda _: pytest.fail("It fitted again."))
    with pytest.warns(RuntimeWarning, match="max_seconds"):
        case.build(max_seconds=1e-6, outputs={"rough": ufl.sin(300 * case.u) * ufl.dx(degree=2)})


def test_a_build_that_is_cut_short_is_honest(monkeypatch):
    case = parametric.thermal_block(COMM, 8)
    with pytest.warns(RuntimeWarning, match="max_seconds=1e-06"):
        early = case.build(max_seconds=1e-6)
    solve, calls = FullProblem.solve, []

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return solve(*arguments)

    monkeypatch.setattr(FullProblem, "solve", interrupted)
    # A shell starts a job in the background with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(RuntimeWarning, match="interrupted"):
        later = case.build()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (early.solves, later.solves) == (4, 6)
    for s in (early, later):
        errors = case.errors(s, mu := case.draw(10))
        assert (errors < s.error(mu).numpy()).all() and errors.max() < s.worst_error


def test_outputs_of_a_vector_and_beyond_a_threshold(tmp_path):
    V = fem.functionspace(meshes.box(COMM, "triangle", 12), ("Lagrange", 1, (2,)))
    u, k, x = fem.Function(V), fem.Constant(V.mesh, 1.0), ufl.SpatialCoordinate(V.mesh)
    F = ufl.inner(k * u - x, ufl.TestFunction(V)) * ufl.dx
    outputs = {
        "mean": u[1] * ufl.ds,
        "norm": u[1] ** 4 * ufl.dx,
        "excess": ufl.max_value(u[0] - 9, 0) * ufl.dx(degree=2) + u[1] ** 3 * 1e-6 * ufl.ds,
        "area": ufl.conditional(u[0] > 8, 1.0, 0.0) * ufl.dx(degree=1),
    }
    dnn.save(dnn.Surrogate.from_form(F, u, {k: (0.1, 1)}, outputs=outputs), tmp_path / "s")
    s = dnn.load(tmp_path / "s")
    for mu in 0.101, 0.106, 0.117, 0.5:
        u.interpolate(lambda x, mu=mu: x[:2] / mu)
        for name, value in s.outputs([[mu]]).items():
            assert value.item() == pytest.approx(fem.assemble_scalar(fem.form(outputs[name])), 1e-6)


def test_a_scheme_may_skip_an_earlier_state():
    V = fem.functionspace(meshes.box(COMM, "interval", 4), ("Lagrange", 1))
    u, old, older = (fem.Function(V) for _ in range(3))
    old.x.array[:], older.x.array[:], k = 2.0, 3.0, fem.Constant(V.mesh, 1.0)
    F = (u - k * older) * ufl.TestFunction(V) * ufl.dx
    s = dnn.Surrogate.from_form(F, u, {k: (0.5, 1)}, previous=[old, older], times=range(5))
    assert s.coefficients([[0.7]])[0, :, 0].tolist() == pytest.approx([2, 2.1, 1.4, 1.47, 0.98])
