"""Derivatives are right by every route that PyTorch has."""

import numpy as np
import pytest
import torch
from mpi4py import MPI
from torch import func
from torch.autograd import forward_ad

import dolfinx_nn as dnn
from support import fields, meshes, oracle
from support.fields import distance

COMM = MPI.COMM_SELF


def cubic(x):
    return x[0] ** 3 + 2 * x[0] * x[1] ** 2 - x[1]


@pytest.fixture(scope="module", params=["affine", "distorted", "curved"])
def case(request):
    """A network whose space holds ``cubic``, and points."""
    cell, order, degree = {
        "affine": ("triangle", 1, 3),
        "distorted": ("quadrilateral", 1, 3),
        "curved": ("triangle", 2, 6),
    }[request.param]
    u = fields.random(meshes.box(COMM, cell, 2, order=order, warp=fields.bend), degree)
    u.interpolate(cubic)
    return dnn.to_torch(u), torch.from_numpy(oracle.sample(u, 1).x)


ROUTES = {
    "grad": func.grad,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "jacfwd jacfwd": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "third": lambda f: func.jacfwd(func.jacrev(func.jacfwd(f))),
}


@pytest.mark.parametrize("route", ROUTES)
def test_torch_func(case, route):
    net, x = case
    result, expected = (func.vmap(ROUTES[route](f))(x) for f in (net, cubic))
    assert distance(result, expected) < 1e-9


def test_autograd_to_fourth_order(case):
    net, x = case
    x = x.clone().requires_grad_()
    y, expected = net(x), cubic(x.T) + 0 * x.sum(1).exp()
    for axis in (1, 0, 1, 0):
        y, expected = (torch.autograd.grad(f.sum(), x, create_graph=True)[0] for f in (y, expected))
        assert distance(y, expected) < 1e-8
        y, expected = y[:, axis], expected[:, axis]


def test_forward_mode(case):
    net, x = case
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        result, expected = (forward_ad.unpack_dual(y).tangent for y in (net(dual), cubic(dual.T)))
    assert distance(result, expected) < 1e-12


def test_derivative_of_grad(case):
    net, x = case
    expected = func.vmap(func.hessian(cubic))(x)
    assert distance(func.vmap(func.jacfwd(net.grad))(x), expected) < 1e-10


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("warp", [None, fields.bend, fields.dome])
def test_gradcheck_in_points_and_coefficients(dtype, warp):
    u = fields.random(meshes.box(COMM, "triangle", 1, order=2, warp=warp), 2, (2,), dtype)
    # Finite differences step off a surface.
    net = dnn.to_torch(u, outside="nearest" if warp is fields.dome else "raise")
    inputs = torch.tensor(oracle.sample(u, 1).x, requires_grad=True), net.coefficients
    options = {"fast_mode": True, "check_batched_grad": True}
    for f in (net, net.grad):
        assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(f, inputs, **options)


@pytest.mark.parametrize("degree", [1, 3])
def test_coefficient_gradient_of_many_points(degree):
    u = fields.random(meshes.box(COMM, "triangle", 2), degree, (2,))
    other = oracle.randomise(u.copy(), 1)
    x, _, values, gradients = oracle.sample(other, 100)
    net = dnn.to_torch(u)
    for f, expected in ((net, values), (net.grad, gradients)):
        weights = torch.from_numpy(np.random.default_rng(0).random(expected.shape))
        (total,) = torch.autograd.grad(f(x), net.coefficients, weights)
        assert total.numpy() @ other.x.array == pytest.approx((weights.numpy() * expected).sum())


def test_coefficients_under_torch_func(case):
    net, x = case
    matrix, c = net.at(x).matrix().to_dense(), net.coefficients.detach()

    def call(c):
        return func.functional_call(net, {"coefficients": c}, (x,))

    for transform in (func.jacrev, func.jacfwd):
        assert distance(transform(call)(c), matrix) < 1e-13
    assert distance(func.vmap(call)(torch.stack([c, 2 * c]))[1], 2 * matrix @ c) < 1e-12


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(backend):
    u = fields.random(meshes.box(COMM, "triangle", 2), 2)
    x, _, values, gradients = oracle.sample(u)
    net, x = dnn.to_torch(u), torch.tensor(x, requires_grad=True)
    torch.compiler.reset()
    y = torch.compile(net, fullgraph=True, backend=backend)(x)
    assert distance(y, values) < 1e-13
    by_x, by_c = torch.autograd.grad(y.sum(), (x, net.coefficients))
    assert distance(by_x, gradients) < 1e-12
    assert distance(by_c, net.at(x).matrix().to_dense().sum(0)) < 1e-12


def test_compiled_transforms(case):
    net, x = case
    torch.compiler.reset()
    expected = func.vmap(func.grad(cubic))(x)
    reverse = torch.compile(func.vmap(func.grad(net)), backend="aot_eager")
    assert distance(reverse(x), expected) < 1e-11
    forward = torch.compile(lambda x, t: func.jvp(net, (x,), (t,))[1], backend="aot_eager")
    assert distance(forward(x, torch.ones_like(x)), expected.sum(1)) < 1e-11


@pytest.mark.parametrize(("degree", "per_cell"), [(1, 50), (2, 50), (4, 1)])
def test_a_probe_that_is_called_again(degree, per_cell):
    u = fields.random(meshes.box(COMM, "triangle", 2), degree, (2,), np.complex128)
    x, _, values, _ = oracle.sample(u, per_cell)
    net = dnn.to_torch(u, outside="nan")
    probe = net.at(np.vstack([x, [2, 2]]))
    (expected,) = torch.autograd.grad(net(x).abs().sum(), net.coefficients)
    for _ in range(3):
        y = probe()
        assert distance(y[:-1], values) < 1e-13
        assert y[-1].isnan().all()
        assert (
            distance(torch.autograd.grad(y[:-1].abs().sum(), net.coefficients)[0], expected) < 1e-12
        )


def test_backward_passes_share_no_freed_graph(case):
    net, x = case
    x = x.clone().requires_grad_()
    y = net(x).sum()
    expected = func.vmap(func.hessian(cubic))(x).sum(1)
    for _ in range(2):
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        assert distance(torch.autograd.grad(slope.sum(), x)[0], expected) < 1e-10


def test_a_step_before_the_backward_pass_is_an_error(case):
    net, x = case
    c = net.coefficients.detach().clone()
    y = net(x.clone().requires_grad_(), c)
    c += 1
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()


def test_ensembles_with_their_own_points(case):
    net, x = case
    c = torch.stack([k * net.coefficients.detach() for k in (1, 2, 3)], 1)
    points = torch.stack([x[:3], x[1:4], x[:3].flip(0)])
    slope = func.vmap(func.grad(net), (0, None))
    factors = torch.tensor([1, 2, 3])[:, None, None]
    expected = func.vmap(func.vmap(func.grad(cubic)))(points)
    assert distance(func.vmap(slope, (0, 1))(points, c), factors * expected) < 1e-10
    assert distance(func.vmap(slope, (None, 1))(points[0], c), factors * expected[0]) < 1e-10


def test_training_through_transforms(case):
    net, x = case
    x = x.clone().requires_grad_()

    def by_autograd(x):
        return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0]

    expected, *results = (
        torch.autograd.grad(f(x).square().sum(), (x, net.coefficients))
        for f in (by_autograd, func.vmap(func.grad(net)), func.vmap(func.jacfwd(net)))
    )
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fused", [False, True])
def test_a_probe_follows_trainable_points(case, dtype, fused):
    net, start = case
    x = (0.5 + 0.5 * (start - 0.5)).to(dtype).requires_grad_()
    with torch.no_grad():
        probes = net.at(x), net.at([x])
    optimiser = torch.optim.Adam([x], 0.03, fused=fused)
    for _ in range(4):
        for _ in range(3):
            optimiser.zero_grad()
            (y := probes[0]()).sum().backward()
            assert distance(y, cubic(x.double().T)) < 1e-12
            assert distance(x.grad, func.vmap(func.grad(cubic))(x)) < 1e-6
        assert distance(probes[1]()[0], y) < 1e-12
        assert torch.equal(probes[0].cells, net.locate(x))
        optimiser.step()


def test_a_probe_copies_other_points(case):
    net, x = case
    buffer = x.clone()
    probe = net.at(buffer)
    buffer.fill_(0.5)
    assert distance(probe(), cubic(x.T)) < 1e-12
    assert distance(func.jvp(probe, *[(net.coefficients,)] * 2)[1], cubic(x.T)) < 1e-12
