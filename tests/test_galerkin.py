"""Surrogates from weak forms, against DOLFINx's own solutions."""

import copy
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
import ufl
from dolfinx import fem
from mpi4py import MPI
from torch import nn
from torch.optim.swa_utils import AveragedModel

import dolfinx_nn as dnn
from support import oracle, parametric
from support.fields import distance

COMM = MPI.COMM_SELF
X = torch.tensor([[0.21, 0.33], [0.52, 0.71], [0.83, 0.14]], dtype=torch.float64)


def tensor(rows):
    return torch.tensor(rows, requires_grad=True)


@pytest.fixture(scope="module")
def blocks():
    return parametric.thermal_block(COMM, 8)


@pytest.fixture(scope="module")
def built(blocks):
    cases = {"affine": blocks, "moving": parametric.moving(COMM), "flow": parametric.cavity(COMM)}
    return {name: (case, case.build(tol=1e-5)) for name, case in cases.items()}


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-9])
def test_the_thermal_block_meets_tol_and_knows_its_error(blocks, tol):
    s = blocks.build(tol=tol)
    blocks.assert_accurate(s, tol, 30)
    assert s.solves <= 25 and len(s.snapshot_parameters) == s.solves
    assert distance(s.weights(s.snapshot_parameters), s.snapshot_weights) < 2 * tol * 10


@pytest.mark.parametrize("name", ["moving", "flow"])
def test_other_forms_meet_tol_and_know_their_error(built, name):
    case, s = built[name]
    case.assert_accurate(s, 1e-5, 12)


def test_no_reynolds_number_makes_the_reduced_jacobian_singular():
    """A plain projection is singular near 370, where the full Jacobian is not."""
    case = parametric.cavity(COMM, 20)
    case.parameters = dict(zip(case.parameters, [(10, 400), (1, 1)]))
    s = case.build(tol=1e-3)
    assert s.error(np.c_[np.linspace(300, 400, 500), np.ones(500)]).max() < 1e-3
    case.assert_accurate(s, 1e-3, 1)


def test_true_resonances_are_no_obstacle():
    case = parametric.helmholtz(COMM)
    case.assert_accurate(case.build(tol=1e-7), 1e-7, 10)


def test_the_arguments_stay_as_they_were():
    case = parametric.moving(COMM)
    arrays = [case.u.x.array, case.u.function_space.mesh.geometry.x]
    arrays += [c.value for c in case.parameters] + [g.x.array for g in case.options["dirichlet"]]
    before = copy.deepcopy(arrays)
    case.build(tol=1e-2)
    assert all(map(np.array_equal, arrays, before))


def test_points_are_physical_where_the_mesh_moves(built):
    case, s = built["moving"]
    mu = case.draw(3)
    for i, row in enumerate(mu):
        with case.solved(s, row) as predicted:
            case.u.x.array[:] = predicted
            x, _, values, slopes = oracle.sample(case.u)
            assert distance(s(row[None], x)[0], values) < 1e-11
            assert distance(s.grad(row[None], x)[0], slopes) < 1e-9
            wall = dnn.to_torch(case.u).sample(20, boundary=True)[0]
            assert distance(s(row[None], wall)[0], s.network(row)(wall)) < 1e-11
            assert (s.bounds[0] <= wall).all() and (wall <= s.bounds[1]).all()
        assert distance(s(mu, X)[i], s.network(row)(X)) < 1e-11
    s, mu[:2, -1] = copy.deepcopy(s), (0.0, 0.4)
    with pytest.raises(ValueError, match="outside the mesh"):
        s(mu[:2], [0.9, 1.2])
    s.outside = -1.0
    assert (s(mu[:2], [0.9, 1.2]) == -1).tolist() == [True, False]
    s.outside, mu[0, -1] = "nearest", 0.1
    assert torch.autograd.gradcheck(s, (tensor(mu[:2]), tensor(np.array([0.87, 1.2]))))


def test_a_displaced_surrogate_asks_which_body_is_meant(built):
    case, s = built["moving"]
    (mu,) = case.draw(1)
    corrected = dnn.Corrected(s, nn.Linear(len(mu) + 2, 1))
    for call in (s.quadrature, s.sample, corrected.quadrature, lambda _: s.locate(X)):
        with pytest.raises(ValueError, match=r"s.network\(mu\) for the displaced body"):
            call(2)
    with case.solved(s, mu):
        area, integral = (fem.assemble_scalar(fem.form(f * ufl.dx(case.mesh))) for f in (1, case.u))
    x, weights = s.network(mu).quadrature(2)
    assert weights.sum() == pytest.approx(area, 1e-12) and area > 1.01
    assert weights @ s(mu[None], x)[0] == pytest.approx(integral, 1e-4)
    at_rest = s.network(mu, at_rest=True)
    X_rest, weights = at_rest.quadrature(2)
    assert weights.sum() == pytest.approx(1, 1e-12)
    assert distance(at_rest(X_rest), s(mu[None], x)[0]) < 1e-12


def test_an_integral_has_its_derivative_in_the_shape(built):
    case, s = built["moving"]
    mu = tensor(case.draw(1))
    with pytest.raises(ValueError, match="no derivative in mu"):
        s.network(mu)
    points, weights = s.trunk.quadrature(2)
    x, slopes = s.deformation(mu, points)
    (gradient,) = torch.autograd.grad((weights * torch.linalg.det(slopes[0])) @ s(mu, x[0])[0], mu)

    def integral(change):
        net = s.network(mu.detach() + torch.tensor([0, 0, change], dtype=torch.float64))
        x, weights = net.quadrature(2)
        return (weights @ net(x)).item()

    assert gradient[0, 2] == pytest.approx((integral(1e-4) - integral(-1e-4)) / 2e-4, 1e-6)


def test_estimates_end_when_the_modes_change(built):
    case, s = built["affine"]
    s = copy.deepcopy(s)
    assert s.worst_error == built["affine"][1].worst_error
    with torch.no_grad():
        s.trunk.coefficients[1] *= 1.001
    assert s.worst_error is None
    with pytest.raises(RuntimeError, match="modes have changed"):
        s.error(case.draw(1))


@pytest.mark.parametrize("name", ["affine", "moving", "flow"])
def test_derivatives(built, name):
    case, s = built[name]
    mu, x = tensor(case.draw(2)), X[:2].clone().requires_grad_()
    assert torch.autograd.gradcheck(s, (mu, x), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(s, (mu, x), fast_mode=True)

    def output(row):
        return s(row[None], X).sum()

    (expected,), size = torch.autograd.grad(s(mu, X).sum(), mu), s(mu, X).abs().max()
    assert distance(torch.vmap(torch.func.grad(output))(mu.detach()), expected) < 1e-10 * size
    hessian = torch.autograd.functional.hessian(output, mu[0])
    assert distance(torch.func.jacfwd(torch.func.jacfwd(output))(mu[0]), hessian) < 1e-8 * size


@pytest.mark.parametrize("name", ["moving", "flow"])
def test_fourth_derivatives(built, name):
    """Against differences of third ones, along a line in the parameters and the point."""
    case, s = built[name]
    start, end = torch.tensor(case.draw(2))

    def derivative(order, along):
        y = s((start + (t := tensor([along]).double()) * (end - start))[None], X[0] + 0.01 * t)
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sum(), t, create_graph=True)
        return y.item()

    h = 2.0**-13
    assert derivative(4, 0.0) == pytest.approx((derivative(3, h) - derivative(3, -h)) / 2 / h, 1e-5)


@pytest.mark.parametrize("name", ["affine", "moving", "flow"])
def test_copies_files_and_batches(built, name, tmp_path):
    case, s = built[name]
    mu = case.draw(700 if name == "flow" else 5)
    y, errors = s(mu, X), s.error(mu[:3])
    size = y.abs().max()
    assert distance(s(mu[-1:], X), y[-1:]) < 1e-12 * size and s(mu[:0], X).shape[0] == 0
    dnn.save(s, tmp_path / "s")
    averaged = AveragedModel(s, use_buffers=True)
    for _ in range(2):
        averaged.update_parameters(s)
    for same in (dnn.load(tmp_path / "s"), averaged.module):
        assert distance(same.at(X)(mu[:3]), y[:3]) < 1e-12 * size
        assert torch.equal(same.error(mu[:3]), errors) and same.solves == s.solves
    assert distance(averaged.float()(mu[:3], X), y[:3]) < 1e-5 * size


def test_a_file_runs_without_fenics(built, tmp_path):
    case, s = built["flow"]
    dnn.save(s, tmp_path / "s")
    mu = case.draw(1).tolist()
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["basix", "dolfinx", "ffcx", "mpi4py", "petsc4py", "ufl"]))
import dolfinx_nn as dnn
s = dnn.load("s")
assert abs(s({mu}, [0.5, 0.5]).sum() - {s(mu, [0.5, 0.5]).sum().item()}) < 1e-12
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("name", ["affine", pytest.param("moving", marks=pytest.mark.slow), "flow"])
def test_onnx(built, name, tmp_path):
    case, s = built[name]
    dnn.export_onnx(s, tmp_path / "s.onnx", grad=True)
    mu, x = case.draw(4), np.vstack([X, [[0.5, 3.0]]])
    mu[3, 0] = 100
    session = onnxruntime.InferenceSession(tmp_path / "s.onnx")
    for found, query in zip(session.run(None, {"x": x, "mu": mu}), (s, s.grad)):
        expected = query(mu[:3], X)
        size = expected.abs().max().clamp(min=1) if name == "flow" else 1
        assert distance(found[:3, :3].squeeze(), expected) < 1e-10 * size
        assert np.isnan(found[3]).all() and np.isnan(found[:, 3]).all()


def test_a_failing_query_raises():
    """Bratu's problem has no solution beyond a = 6.81."""
    case = parametric.bratu(COMM)
    s = case.build(tol=1e-6)
    case.assert_accurate(s, 1e-6, 10)
    s.extrapolate = True
    for query in (s.weights, s.error):
        with pytest.raises(RuntimeError, match=r"no solution for mu = \[9.0\]"):
            query([3.0, 9.0])
    case.parameters[next(iter(case.parameters))] = 1, 8
    with pytest.raises(RuntimeError, match="The full solve for mu = "):
        case.build()


def test_it_says_what_it_reached(blocks):
    with pytest.warns(RuntimeWarning, match="reached an error of .* max_solves=2"):
        s = blocks.build(tol=1e-6, max_solves=2)
    errors = blocks.errors(s, mu := blocks.draw(20))
    assert s.solves == 2 and 1e-6 < errors.max() < s.worst_error
    assert (s.error(mu).numpy() > errors).all()


def test_one_cell_with_a_parameter_of_its_own():
    case = parametric.thermal_block(COMM, 70)
    (labels,) = (f for f in case.F.coefficients() if f is not case.u)
    labels.x.array[:] = 0
    labels.x.array[[1234, 4321]] = 1, 2
    case.assert_accurate(case.build(tol=1e-8), 1e-8, 2)


def test_a_correction_on_a_moving_mesh(built):
    case, s = built["moving"]
    torch.manual_seed(0)
    mu = case.draw(2)
    model = dnn.Corrected(s, nn.Linear(mu.shape[1] + 2, 1).double())
    assert torch.equal(model(mu, X), s(mu, X))
    nn.init.normal_(model.model.weight)
    wall = np.array([[0, 0.3], [0, 0.6]])
    assert distance(model(mu, wall), s(mu, wall)) < 1e-13 < 1e-3 < distance(model(mu, X), s(mu, X))
    assert torch.autograd.gradcheck(model, (tensor(mu), X.clone().requires_grad_()), fast_mode=True)


def test_bad_arguments(blocks):
    F, u, bcs, msh = blocks.F, blocks.u, blocks.bcs, blocks.u.function_space.mesh
    (kappa,), x = blocks.parameters, ufl.SpatialCoordinate(msh)
    for parameters, options, words in [
        ({kappa: (1, 0.1)}, {}, "low <= high"),
        ({kappa: ([1, 2], 3)}, {}, r"arrays of shape \(4,\)"),
        ({kappa: (1, 1)}, {}, "No parameter varies"),
        ({u: (0, 1)}, {}, "no fem.Constant"),
        ({kappa: (1, 2), fem.Constant(msh, 1.0): (0, 1)}, {}, "Parameter 1 occurs nowhere"),
        ({kappa: (1, 2)}, {"tol": 0}, "tol must lie"),
        ({kappa: (1, 2)}, {"max_solves": 1}, "max_solves must be an integer of at least 2"),
        ({kappa: (1, 2)}, {"displacement": x[0]}, r"displacement must be .* shape \(2,\)"),
        ({kappa: (1, 2)}, {"displacement": u * x}, "must not depend on u"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            dnn.Surrogate.from_form(F, u, parameters, bcs, **options)
    with pytest.raises(RuntimeError, match="The full solve for mu = .* singular"):
        dnn.Surrogate.from_form(F, u, blocks.parameters)
