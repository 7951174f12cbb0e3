"""Every kind of model behaves alike, also under PyTorch's tools and in files."""

import copy
import pickle

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from mpi4py import MPI
from torch import func
from torch.optim import swa_utils

import dolfinx_nn as dnn
from support import meshes
from support.fields import distance

X = torch.from_numpy(np.random.default_rng(0).uniform(0.05, 0.95, (6, 2)))
FAR = torch.tensor([[0.4, 0.7], [1 + 1e-7, 0.5], [3.0, 0.5]], dtype=torch.float64)


class Case:
    """A model of x^2 y, with its further arguments bound."""

    def __init__(self, model, call=lambda f, *x: f(*x), options=lambda: {}):
        self.model, self.call, self.options = model, call, options

    def __call__(self, x, model=None):
        return self.call(self.model if model is None else model, x)


def exact(x):
    return x[..., 0] ** 2 * x[..., 1]


def field(msh, f):
    u = fem.Function(fem.functionspace(msh, ("Lagrange", 3)))
    u.interpolate(lambda x: f(x.T))
    return u


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))


KINDS = ["network", "expression", "fields", "series", "moved", "corrected", "surrogate"]


@pytest.fixture(params=KINDS)
def case(request):
    msh = meshes.box(MPI.COMM_SELF, "triangle", 3, jitter=0.1)
    u, steps = field(msh, exact), [field(msh, lambda x, k=k: k * exact(x)) for k in (0, 2, 5)]
    match request.param:
        case "network":
            return Case(dnn.to_torch(u))
        case "expression":
            x = ufl.SpatialCoordinate(msh)
            return Case(dnn.to_torch(fem.Constant(msh, 0.5) * u.dx(0) * x[0]))
        case "fields":
            model = dnn.to_torch({"u": u, "slope": ufl.grad(u)})
            return Case(model, lambda f, *x: f(*x)["u"])
        case "series":
            return Case(dnn.to_torch(steps, times=[0, 2, 5]), lambda f, *x: f(*x, t=1.0))
        case "moved":
            half = meshes.box(MPI.COMM_SELF, "triangle", 3, warp=lambda x: x / 2)
            shift = fem.Function(fem.functionspace(half, ("Lagrange", 1, (2,))))
            shift.interpolate(lambda x: x[:2])
            net = dnn.to_torch(field(half, lambda x: exact(2 * x)))
            return Case(net.moved(dnn.to_torch(shift)))
        case "corrected":
            return Case(dnn.Corrected(dnn.to_torch(u), mlp()), options=lambda: {"model": mlp()})
    snapshots = [steps[0], u, *steps[1:]]
    model = dnn.Surrogate.from_snapshots([0, 1, 2, 5], snapshots, tol=1e-10)
    return Case(model, lambda f, *x: f([1.0], *x)[0])


def test_values_shapes_and_derivatives(case):
    model, slopes = case.model, func.vmap(func.grad(exact))(X)
    assert isinstance(model, dnn.Model) and model.gdim == 2
    assert distance(model.bounds, [[0, 0], [1, 1]]) < 1e-14
    assert distance(case(X.reshape(2, 3, 2)), exact(X).reshape(2, 3)) < 1e-9
    assert case(X[0]).shape == () and case(X[:0]).shape == (0,)
    assert distance(case.call(model.grad, X), slopes) < 1e-9
    assert distance(func.vmap(func.grad(case))(X), slopes) < 1e-9
    assert distance(func.vmap(func.hessian(case))(X), func.vmap(func.hessian(exact))(X)) < 1e-8
    assert (model.locate(X) >= 0).all()
    x, weights = model.quadrature(3)
    assert abs(weights @ case(x) - 1 / 6) < 1e-9


def test_a_probe_follows_its_points(case):
    x = X.clone().requires_grad_()
    probe = case.model.at(x)
    assert isinstance(probe, dnn.Probe)
    for _ in range(3):
        (slopes,) = torch.autograd.grad((y := case.call(probe)).sum(), x)
        assert distance(y, exact(x)) < 1e-9
        assert distance(case.call(probe.grad), slopes) < 1e-9
        x.data = 0.9 * x.data


def test_outside_points(case):
    model = case.model
    with pytest.raises(ValueError, match="2 of 3 points lie outside"):
        case(FAR)
    model.outside = "nan"
    assert case(FAR).isnan().tolist() == [False, True, True]
    model.outside = "nearest"
    assert distance(case(FAR), np.array([0.112, 0.5, 0.5])) < 1e-9
    model.outside, model.tolerance, x = -2, 1e-6, FAR.clone().requires_grad_()
    for parameter in model.parameters():
        parameter.requires_grad_()
    assert distance(y := case(x), np.array([0.112, 0.5, -2])) < 1e-9
    y.sum().backward()
    assert distance(x.grad, np.array([[0.56, 0.16], [0, 1], [0, 0]])) < 1e-9
    # The point that is filled adds nothing to any parameter's gradient.
    parameters = [p for p in model.parameters() if p.requires_grad]
    expected = torch.autograd.grad(case(FAR[:2]).sum(), parameters)
    assert all(distance(p.grad, gradient) < 1e-12 for p, gradient in zip(parameters, expected))
    assert max(gradient.abs().max() for gradient in expected) > 0.01


def test_gradients_in_the_parameters(case):
    """Compare with central differences along one random direction for each parameter."""
    generator = torch.Generator().manual_seed(0)
    for parameter in case.model.double().parameters():
        parameter.requires_grad_()
    total = case(X).sum()
    # A corrected model has frozen its field again.
    parameters = [p for p in case.model.parameters() if p.requires_grad]
    assert parameters
    for p, gradient in zip(parameters, torch.autograd.grad(total, parameters)):
        step = 1e-6 * torch.randn(p.shape, dtype=p.dtype, generator=generator)
        values = []
        for change in (step, -2 * step, step):
            with torch.no_grad():
                p += change
                values.append(case(X).sum())
        assert abs((values[0] - values[1]) / 2 - (gradient * step).sum()) < 1e-12


def test_grids_distances_and_pyvista(case):
    model = case.model.part("u" if case.model.named_outputs else None)
    given = {name: 1.0 for name in ("t", "mu") if name in model.arguments}
    values, mask = model.grid(3, **given)
    x = torch.cartesian_prod(*[torch.linspace(0, 1, 3)] * 2)
    assert mask.all() and distance(values.flatten(), exact(x)) < 1e-9
    found = dnn.distance(model, lambda x: exact(x) + x[:, 0], "H1", **given)
    assert found.item() == pytest.approx((4 / 3) ** 0.5, rel=1e-9)
    grid = model.to_pyvista(**given)
    assert distance(grid[model.name], exact(grid.points)) < 1e-9


def test_copies_averages_and_files(case, tmp_path):
    model = case.model
    model.outside, model.tolerance, model.metadata = 4.0, 1e-6, {"units": "K"}
    x, options = torch.cat([X, FAR]), {"avg_fn": swa_utils.get_ema_avg_fn(0.9)}
    expected, average = case(x), swa_utils.AveragedModel(model, use_buffers=True, **options)
    for _ in range(3):
        average.update_parameters(model)
    dnn.save(model, tmp_path / "m")
    loaded = dnn.load(tmp_path / "m", **case.options())
    assert loaded.metadata == {"units": "K"}
    restored = copy.deepcopy(model)
    for parameter in restored.parameters():
        parameter.data.mul_(0.9)
    restored.load_state_dict(model.state_dict())
    for other in (model, loaded, restored, pickle.loads(pickle.dumps(model))):
        assert distance(case(x, other), expected) < 1e-13
    for other in (average.module, copy.deepcopy(model).float()):
        assert distance(case(x, other), expected) < 1e-5


def test_onnx_and_pictures(case, tmp_path):
    import onnxruntime

    dnn.export_onnx(case.model, tmp_path / "m.onnx")
    session, x = onnxruntime.InferenceSession(tmp_path / "m.onnx"), torch.cat([X, FAR[2:]])
    known = {"x": x.numpy(), "t": np.ones(len(x)), "mu": np.ones((1, 1))}
    y = session.run(None, {given.name: known[given.name] for given in session.get_inputs()})[0]
    assert distance(y.ravel()[:-1], exact(X)) < 1e-9 and np.isnan(y.ravel()[-1])
    case.model.plot(tmp_path / "m.png", **({"mu": [1.0]} if "mu" in case.model.arguments else {}))
    assert (tmp_path / "m.png").stat().st_size > 5000


def test_parameters_may_be_unfrozen_between_a_call_and_its_backward_pass(case):
    case.model.requires_grad_(False)
    x = X.clone().requires_grad_()
    total = case(x).sum()
    case.model.requires_grad_(True)
    (slopes,) = torch.autograd.grad(total, x, create_graph=True)
    (curvatures,) = torch.autograd.grad(slopes[:, 1].sum(), x)
    assert distance(curvatures[:, 0], 2 * X[:, 0]) < 1e-8
