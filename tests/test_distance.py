"""Distances against closed forms, on one mesh and on two."""

import math

import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.integrate import quad

import dolfinx_nn as dnn
from support import fields, meshes

COMM = MPI.COMM_SELF


def function(msh, f, degree=1, family="Lagrange", dtype=None):
    u = fem.Function(fem.functionspace(msh, (family, degree)), dtype=dtype)
    u.interpolate(f)
    return u


def parabola(cell, n, **options):
    """The linear interpolant of x^2, which depends on x alone."""
    return dnn.to_torch(function(meshes.box(COMM, cell, n, **options), lambda x: x[0] ** 2))


def between_polygons(a, b):
    """The L2 and H1 distances of the interpolants of x^2 in two sets of nodes."""
    x = np.union1d(a, b)
    d = np.interp(x, a, a**2) - np.interp(x, b, b**2)
    values = np.diff(x) @ (d[1:] ** 2 + d[1:] * d[:-1] + d[:-1] ** 2) / 3
    return math.sqrt(values), math.sqrt(values + (np.diff(d) ** 2 / np.diff(x)).sum())


@pytest.mark.parametrize(
    "cells", [("interval",) * 2, ("triangle", "quadrilateral"), ("prism", "tetrahedron")]
)
def test_two_meshes(cells):
    a = parabola(cells[0], 4)
    b = parabola(cells[1], 3)
    for norm, exact in zip(("L2", "H1"), between_polygons(np.arange(5) / 4, np.arange(4) / 3)):
        assert dnn.distance(a, b, norm).item() == pytest.approx(exact, rel=0.01)
    assert dnn.distance(b, a).item() == pytest.approx(dnn.distance(a, b).item(), rel=1e-12)


def test_tiny_cells_of_either_mesh_are_seen():
    nodes = np.array([0, 0.3, 0.3 + 1e-9, 0.3 + 2e-9, 1])
    msh = meshes.from_arrays(COMM, "interval", nodes, [[k, k + 1] for k in range(4)])
    hat = dnn.to_torch(function(msh, lambda x: 1.0 * (abs(x[0] - nodes[2]) < 1e-12)))
    zero = dnn.to_torch(function(meshes.box(COMM, "interval", 2), lambda x: 0 * x[0]))
    assert dnn.distance(zero, hat, "H1").item() == pytest.approx(math.sqrt(2e9), rel=0.01)


@pytest.mark.parametrize("cell", ["triangle", "hexahedron", "pyramid"])
def test_one_mesh_is_exact(cell):
    a = parabola(cell, 2)
    found = dnn.distance(lambda x: x[:, 0] ** 2, a, "H1")
    if cell != "pyramid":
        assert found.item() == pytest.approx(math.sqrt(1 / 480 + 1 / 12), rel=1e-12)
    zero = dnn.distance(a, a, "H1")
    zero.backward()
    assert zero == 0 and not a.coefficients.grad.any()


def test_singular_and_rough_functions():
    zero = dnn.to_torch(fem.functionspace(meshes.box(COMM, "triangle", 2), ("Lagrange", 1)))

    def along_ray(phi):
        r = 1 / math.cos(phi)
        return r**2.4 / 2.4 + 0.1 * r**0.4

    exact = math.sqrt(2 * quad(along_ray, 0, math.pi / 4)[0])
    found = dnn.distance(zero, lambda x: x.norm(dim=1) ** 0.2, "H1")
    assert found.item() == pytest.approx(exact, rel=0.01)
    # Gauss rules do not see this strip.
    found = dnn.distance(zero, lambda x: (x[:, 0] < 0.004).double())
    assert found.item() == pytest.approx(math.sqrt(0.004), rel=0.01)
    with pytest.raises(RuntimeError, match="may be infinite"):
        dnn.distance(zero, lambda x: x.norm(dim=1).log(), "H1")
    assert dnn.distance(zero, lambda x: x[:, 0] * math.nan).isnan()
    assert dnn.distance(zero, lambda x: torch.ones(len(x)), "H1").item() == pytest.approx(1)


def test_derivatives_in_both_fields_and_in_the_shape():
    a = parabola("interval", 4)
    b = parabola("interval", 3)
    k = torch.tensor(-0.1, dtype=torch.float64, requires_grad=True)
    line = dnn.to_torch(function(meshes.box(COMM, "interval", 3), lambda x: x[0]))
    moved = a.moved(lambda x: k * x)
    for model, other, norm, parameter in [
        (a, b, "H1", a.coefficients),
        (a, b, "H1", b.coefficients),
        (moved, lambda x: x.sin(), "H1", k),
    ]:
        (gradient,) = torch.autograd.grad(dnn.distance(model, other, norm), parameter)
        with torch.no_grad():
            step = 1e-9 * torch.arange(1.0, 1 + parameter.numel()).reshape(parameter.shape)
            before = dnn.distance(model, other, norm)
            parameter += step
            change = dnn.distance(model, other, norm) - before
        assert change.item() == pytest.approx((gradient * step).sum().item(), rel=1e-4)
    (gradient,) = torch.autograd.grad(dnn.distance(moved, line), k)
    # The square is the integral of (a(X) - s X)^2 s over X, for the stretch s = 0.9.
    X, weights = a.quadrature(2)
    s = 1 + k
    (exact,) = torch.autograd.grad((s * weights @ (a(X) - s * X[:, 0]) ** 2).sqrt(), k)
    assert gradient.item() == pytest.approx(exact.item(), rel=0.01)
    with pytest.raises(RuntimeError, match="derivative in a displacement"):
        dnn.distance(moved, b, "H1").backward()


def test_a_shape_derivative_is_right_or_refused_for_any_function():
    a = parabola("triangle", 3)
    stretch = torch.tensor(0.9, dtype=torch.float64)

    def distance(stretch, f, norm):
        return dnn.distance(a.moved(lambda x: (stretch - 1) * x), f, norm)

    def kink(x):
        return (x[:, 0] - 0.37).abs()

    torch.manual_seed(0)
    mlp = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    for f, norm in [(kink, "L2"), (mlp, "H1"), (lambda x: 300 + 2 * x[:, 1], "H1")]:
        change = (distance(stretch + 0.01, f, norm) - distance(stretch - 0.01, f, norm)) / 0.02
        slope = torch.func.grad(distance)(stretch, f, norm)
        assert slope.item() == pytest.approx(change.item(), rel=0.01)
    for f, norm in [
        (kink, "H1"),
        (dnn.from_grid(a.grid(50)[0].detach(), a.bounds), "H1"),
        (lambda x: x[:, 1] + (x[:, 0] > 0.37), "L2"),
        (lambda x: (x[:, 0] > 0.37).double(), "L2"),
    ]:
        with pytest.raises(RuntimeError, match="jumps"):
            distance(stretch.clone().requires_grad_(), f, norm).backward()
    with pytest.raises(RuntimeError, match="jumps"):
        torch.func.jacfwd(distance)(stretch, kink, "H1")


def test_a_function_gets_its_gradient_in_inference_mode():
    zero = dnn.to_torch(fem.functionspace(meshes.box(COMM, "interval", 2), ("Lagrange", 1)))
    with torch.inference_mode():
        assert dnn.distance(zero, lambda x: x**2, "H1") == pytest.approx(math.sqrt(1 / 5 + 4 / 3))


def test_arguments_lists_and_surfaces():
    msh = meshes.box(COMM, "interval", 2, warp=lambda x: x * [3, 4])
    us = [function(msh, lambda x, k=k: k * x[0]) for k in (1, 2, 3)]
    size = math.sqrt(15 + 5 * 0.6**2)
    for model, arguments, factors in [
        (dnn.to_torch(us), {}, [1, 2, 3]),
        (dnn.to_torch(us, times=[0, 1, 2]), {"t": [0.5, 2.0]}, [1.5, 3]),
        (dnn.to_torch(function(msh, lambda x: 2j * x[0], dtype=complex)), {}, 2),
    ]:
        # On the line, this function vanishes. Its gradient is normal to it.
        found = dnn.distance(model, lambda x: 4 * x[:, 0] - 3 * x[:, 1], "H1", **arguments)
        assert fields.distance(found, size * np.array(factors)) < 1e-12


def test_bodies_that_differ():
    one = dnn.to_torch(function(meshes.box(COMM, "interval", 3), lambda x: 1 + 0 * x[0]))

    def zero(length, **options):
        msh = meshes.box(COMM, "interval", 2, scale=length)
        return dnn.to_torch(fem.functionspace(msh, ("Lagrange", 1)), **options)

    for b in zero(3), zero(0.5, outside="nearest"):
        assert dnn.distance(one, b).item() == pytest.approx(1, rel=0.01)
    for error, message, call in [
        (ValueError, r"5\d% of the first", lambda: dnn.distance(one, zero(0.45))),
        (ValueError, "of the first", lambda: dnn.distance(one, zero(0.92))),
        (ValueError, "in 2D", lambda: dnn.distance(one, parabola("triangle", 1))),
        (ValueError, "norm must be", lambda: dnn.distance(one, one, "max")),
        (TypeError, "needs the argument t", lambda: dnn.distance(one, one, t=0.0)),
        (TypeError, "autograd", lambda: dnn.distance(one, lambda x: x.detach().numpy(), "H1")),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_body_at_rest_does_not_follow_another_s_zero_displacement():
    msh = meshes.box(COMM, "triangle", 3)
    a, b = (dnn.to_torch(fields.random(msh, 1, seed=seed)) for seed in (0, 1))
    size = torch.zeros((), dtype=torch.float64, requires_grad=True)
    moved = a.moved(lambda x: size * x * (1 - x))
    for pair in (moved, b), (b, moved):
        with pytest.raises(RuntimeError, match="different meshes or displacements"):
            dnn.distance(*pair, "H1").backward()


@pytest.mark.parametrize(("cells", "width"), [(8, 0.92), (2, 0.95), (2, 0.995)])
def test_a_missing_strip_is_not_left_out(cells, width):
    whole = parabola("triangle", 20)
    with pytest.raises(ValueError, match="lies outside the second's mesh"):
        dnn.distance(whole, parabola("triangle", cells, scale=(width, 1)))


def test_the_slivers_between_two_meshes_of_a_curved_body_are_left_out():
    def quarter_ring(x):
        return (1 + x[:, :1]) * np.c_[np.cos(np.pi / 2 * x[:, 1]), np.sin(np.pi / 2 * x[:, 1])]

    fine, coarse = (meshes.box(COMM, "triangle", n, warp=quarter_ring) for n in (16, 3))
    one = dnn.to_torch(function(fine, lambda x: 1 + 0 * x[0]))
    zero = dnn.to_torch(fem.functionspace(coarse, ("Lagrange", 1)))
    # The coarse polygon within the outer arc, without the fine one within the inner arc.
    shared = 4 * 3 / 2 * np.sin(np.pi / 6) - 16 / 2 * np.sin(np.pi / 32)
    for pair in (one, zero), (zero, one):
        assert dnn.distance(*pair).item() == pytest.approx(math.sqrt(shared), rel=0.01)


def test_a_kink_that_moves_has_the_right_derivative_or_none():
    zero = dnn.to_torch(function(meshes.box(COMM, "triangle", 4), lambda x: 0 * x[0]))
    c = torch.tensor(0.43, dtype=torch.float64, requires_grad=True)

    def slope(power, norm, of=c):
        square = dnn.distance(zero, lambda x: torch.relu(x[:, 0] - c) ** power, norm) ** 2
        return torch.autograd.grad(square, of)[0]

    assert slope(1, "L2") == pytest.approx(-(0.57**2), rel=0.01)
    assert slope(2, "H1") == pytest.approx(-(0.57**4) - 4 * 0.57**2, rel=0.01)
    assert slope(1, "H1", zero.coefficients).sum() == pytest.approx(-(0.57**2), rel=0.01)
    with pytest.raises(RuntimeError, match="jumps move"):
        slope(1, "H1")
    hat = dnn.to_torch(function(meshes.box(COMM, "triangle", 4), lambda x: abs(x[0] - 0.5)))
    hat.outside = "nearest"
    layers = torch.nn.Linear(2, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)
    corrected = dnn.Corrected(zero, torch.nn.Sequential(*layers).double())
    torch.nn.init.normal_(layers[0].weight)
    dnn.distance(zero, corrected, "L2").backward()
    hidden = hat.moved(lambda x: (c - 0.43) * torch.ones_like(x))
    for b in (
        corrected,
        lambda x: hidden(x),
        lambda x: torch.sin(10 * x[:, 1]) + 1e-3 * (x[:, :1] - c).norm(dim=1),
    ):
        with pytest.raises(RuntimeError, match="jumps move"):
            dnn.distance(zero, b, "H1").backward()
    with pytest.raises(RuntimeError, match="jumps move"):
        dnn.distance(zero, lambda x: x[:, 0] < c).backward()
    # The kinks of a grid stay where they are.
    values, mask = torch.rand(4, 4, dtype=torch.float64), torch.ones(4, 4, dtype=torch.bool)
    size = dnn.distance(zero, dnn.from_grid(c * values, zero.bounds, mask), "H1")
    assert torch.autograd.grad(size, c)[0] == pytest.approx(size.item() / 0.43)


def test_derivatives_converge_at_a_kink_and_at_a_front():
    line = dnn.to_torch(function(meshes.box(COMM, "triangle", 3), lambda x: x[0]))
    c = torch.tensor(0.57, dtype=torch.float64, requires_grad=True)
    square = dnn.distance(line, lambda x: 0.2 + (x[:, 0] - c).abs()) ** 2
    exact = ((c + 0.2) ** 3 + (c - 0.2) ** 3) / 6 + (1 - c) * (c - 0.2) ** 2
    (found,), (expected,) = (torch.autograd.grad(y, c) for y in (square, exact))
    assert found.item() == pytest.approx(expected.item(), rel=0.01)
    square = dnn.distance(line, lambda x: torch.tanh(300 * (x[:, 0] - c))) ** 2
    assert torch.autograd.grad(square, c)[0].item() == pytest.approx(4 * 0.57, rel=0.01)
    size = dnn.distance(line, lambda x: (x[:, 0] - c).abs())
    (slope,) = torch.autograd.grad(size, c, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        slope.backward()


def test_derivatives_where_the_fields_agree():
    zero = dnn.to_torch(function(meshes.box(COMM, "triangle", 2), lambda x: 0 * x[0]))
    square = dnn.distance(zero, lambda x: torch.relu(x[:, 0] - 0.5)) ** 2
    (slope,) = torch.autograd.grad(square, zero.coefficients, create_graph=True)
    assert torch.autograd.grad(slope.sum(), zero.coefficients)[0].sum() == pytest.approx(2)
    line = dnn.to_torch(function(meshes.box(COMM, "triangle", 2), lambda x: x[0]))
    c = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    counts = []

    def scaled(x):
        counts.append(len(x))
        return c * x[:, 0]

    assert dnn.distance(line, scaled) < 1e-15 and sum(counts) < 2e6
    with pytest.raises(ValueError, match="vmap cannot batch"):
        torch.func.vmap(lambda c: dnn.distance(line, lambda x: c * x[:, 0]))(torch.ones(2))


def test_an_offset_does_not_hide_the_derivative_at_a_front():
    zero = dnn.to_torch(function(meshes.box(COMM, "triangle", 4), lambda x: 0 * x[0]))
    p = torch.tensor([300.0, 0.61], dtype=torch.float64, requires_grad=True)
    square = dnn.distance(zero, lambda x: p[0] + torch.tanh((x[:, 0] - p[1]) / 3e-4)) ** 2
    assert torch.autograd.grad(square, p)[0].tolist() == pytest.approx([599.56, -1200], rel=0.01)


def test_a_thin_strip_that_the_gauss_rules_miss():
    width = 5e-4
    zero = dnn.to_torch(function(meshes.box(COMM, "triangle", 4), lambda x: 0 * x[0]))
    found = dnn.distance(zero, lambda x: 1.0 + 50 * ((x[:, 0] - 0.6233).abs() < width / 2))
    assert found.item() == pytest.approx((1 + 2600 * width) ** 0.5, rel=0.01)


@pytest.mark.parametrize("centre", [(0.25961235517, 0.8536904884), (0.33895690626, 0.63759590237)])
def test_all_of_a_small_inclusion_counts(centre):
    area = 1.5e-4
    zero = dnn.to_torch(function(mesh.create_unit_square(COMM, 4, 4), lambda x: 0 * x[0]))

    def f(x):
        return 1.0 + 100 * (np.pi * (x - x.new_tensor(centre)).square().sum(1) < area)

    assert dnn.distance(zero, f).item() == pytest.approx((1 + 10200 * area) ** 0.5, rel=0.01)


@pytest.mark.parametrize("layer", [torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.1)])
def test_a_module_must_treat_each_point_on_its_own(layer):
    a = dnn.to_torch(function(meshes.box(COMM, "triangle", 2), lambda x: x[0]))
    mlp = torch.nn.Sequential(torch.nn.Linear(2, 8), layer, torch.nn.Tanh(), torch.nn.Linear(8, 1))
    with pytest.raises(ValueError, match="need its eval"):
        dnn.distance(a, mlp)
    x, weights = a.quadrature(12)
    expected = (weights @ (a(x) - mlp.eval()(x.float())[:, 0]) ** 2).sqrt()
    assert dnn.distance(a, mlp).item() == pytest.approx(expected.item(), rel=0.01)
