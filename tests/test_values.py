"""A network equals its Function, for every kind of Lagrange field."""

import basix
import basix.ufl
import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import fields, meshes, oracle
from support.fields import assert_equals, distance

COMM = MPI.COMM_SELF


@pytest.mark.parametrize(
    ("cell", "degree"),
    [(cell, degree) for cell in meshes.SIMPLICES for degree in (1, 2, 3, 5, 8, 10)]
    + [("interval", 16), ("triangle", 16), ("quadrilateral", 16), ("hexahedron", 6)],
)
def test_degrees(cell, degree):
    u = fields.random(meshes.box(COMM, cell, 2, jitter=0.15, shuffle=True), degree)
    net = dnn.to_torch(u)
    assert_equals(net, u, 1e-12 if degree <= 8 else 1e-10)
    assert np.array_equal(net.coefficients.detach(), u.x.array)


@pytest.mark.parametrize("cell", meshes.CELLS)
@pytest.mark.parametrize("order", [1, 2, 3])
def test_distorted_and_curved_cells(cell, order):
    order = min(order, meshes.HIGHEST.get(cell, 3))
    msh = meshes.box(COMM, cell, 2, jitter=0.1, order=order, warp=fields.bend, shuffle=True)
    u = fields.random(msh, meshes.HIGHEST.get(cell, 3))
    net = dnn.to_torch(u)
    assert_equals(net, u, per_cell=40)
    assert dnn.verify(net, u).ok


def basix_has(cell, variant, broken):
    if variant == "bernstein":
        return not broken and cell != "quadrilateral"
    # These have no nodes on the cell's boundary.
    return broken or not variant.startswith(("chebyshev_", "gl_", "legendre"))


@pytest.mark.parametrize(
    ("cell", "variant", "broken"),
    [
        (cell, variant, broken)
        for cell in ("triangle", "tetrahedron", "quadrilateral")
        for variant in basix.LagrangeVariant.__members__
        for broken in (False, True)
        if variant != "unset" and basix_has(cell, variant, broken)
    ],
)
def test_variants(cell, variant, broken):
    msh = meshes.box(COMM, cell, 2, shuffle=True)
    u = fields.random(msh, 4, variant=variant, discontinuous=broken)
    net = dnn.to_torch(u)
    assert_equals(net, u)
    assert dnn.verify(net, u).ok


@pytest.mark.parametrize("cell", meshes.CELLS)
@pytest.mark.parametrize("degree", [0, 1])
def test_discontinuous(cell, degree):
    u = fields.random(meshes.box(COMM, cell, 2, jitter=0.1), degree, discontinuous=True)
    net = dnn.to_torch(u)
    assert_equals(net, u)
    assert dnn.verify(net, u).ok


@pytest.mark.parametrize(
    ("shape", "symmetry"), [((1,), None), ((3,), None), ((2, 3), None), ((2, 2), 1), ((3, 3), 1)]
)
def test_vectors_and_tensors(shape, symmetry):
    u = fields.random(meshes.box(COMM, "triangle", 2), 3, shape, symmetry=symmetry)
    net = dnn.to_torch(u)
    assert_equals(net, u, per_cell=40)
    assert dnn.verify(net, u).ok


def test_symmetric_tensor_keeps_its_six_entries():
    msh = meshes.box(COMM, "tetrahedron", 1)
    u = fields.random(msh, 1, (3, 3), symmetry=True)
    x = np.array([[0.3, 0.2, 0.1]])
    net = dnn.to_torch(u)
    value = net(x)[0].detach().numpy()
    assert len(np.unique(value)) == 6
    expression = fem.Expression(u, np.zeros((1, 3)))
    corner = msh.geometry.x[meshes.geometry_dofmap(msh)[0, 0]]
    assert distance(net(corner), expression.eval(msh, np.array([0], np.int32))[0, 0]) < 1e-14


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron", "hexahedron"])
def test_mixed_spaces_and_their_parts(cell):
    msh = meshes.box(COMM, cell, 2, shuffle=True)
    w = fields.random(msh, fields.taylor_hood(msh, 3))
    for u in (w, w.sub(0), w.sub(1), w.sub(0).sub(1)):
        net = dnn.to_torch(u)
        assert_equals(net, u)
        assert dnn.verify(net, u).ok


def test_sub_function_gives_the_interpolated_polynomial():
    msh = meshes.box(COMM, "tetrahedron", 2)
    w = fem.Function(fem.functionspace(msh, fields.taylor_hood(msh, 3)))
    w.sub(0).interpolate(lambda x: x**2)
    x = np.random.default_rng(0).random((50, 3))
    assert distance(dnn.to_torch(w.sub(0))(x), x**2) < 1e-13


def test_submeshes():
    msh = meshes.box(COMM, "tetrahedron", 2)
    for dim, marker in ((3, lambda x: x[0] < 0.6), (2, lambda x: x[0] < 0.1)):
        entities = mesh.locate_entities(msh, dim, marker)
        u = fields.random(mesh.create_submesh(msh, dim, entities)[0], 2)
        assert_equals(dnn.to_torch(u), u)


@pytest.mark.parametrize("dtype", [np.complex128, np.complex64, np.float32])
def test_dtypes(dtype):
    real = np.finfo(dtype).dtype
    u = fields.random(meshes.box(COMM, "triangle", 3, jitter=0.1, dtype=real), 3, (2,), dtype)
    net = dnn.to_torch(u)
    assert_equals(net, u, max(1e-12, 4 * np.finfo(dtype).eps), per_cell=40)
    assert net([0.5, 0.5]).numpy(force=True).dtype == dtype
    assert dnn.verify(net, u).ok


@pytest.mark.parametrize("cell", ["interval", "triangle", "quadrilateral"])
@pytest.mark.parametrize("order", [1, 2])
def test_surfaces_and_curves(cell, order):
    u = fields.random(meshes.box(COMM, cell, 4, order=order, warp=fields.dome), 3)
    net = dnn.to_torch(u)
    assert_equals(net, u)
    assert dnn.verify(net, u).ok
    above = oracle.sample(u).x + 1e-9 * np.eye(net.gdim)[-1]
    assert (net.locate(above) == -1).all()


def test_each_side_of_a_slit_keeps_its_value():
    x = [[0, 0], [1, 0], [1, 0], [0.5, 1], [0.5, -1]]
    u = fields.random(meshes.from_arrays(COMM, "triangle", x, [[0, 1, 3], [0, 2, 4]]), 2)
    net = dnn.to_torch(u)
    points = np.array([[0.7, 1e-13], [0.7, -1e-13]])
    cells = net.locate(points).numpy()
    assert sorted(cells) == [0, 1]
    assert distance(net(points), oracle.exact_on_simplices(u, points, cells)[0]) < 1e-14


def test_list_of_functions():
    u = fields.random(meshes.box(COMM, "triangle", 3), 2, (2,))
    steps = [oracle.randomise(u.copy(), seed) for seed in range(3)]
    samples = [oracle.sample(step) for step in steps]
    net = dnn.to_torch(steps)
    assert distance(net(samples[0].x), np.stack([s.values for s in samples])) < 1e-13
    assert dnn.verify(net, steps).ok


def test_straight_cells_of_second_order_are_affine():
    assert dnn.to_torch(fields.random(meshes.box(COMM, "triangle", 3, order=2), 1)).affine
    curved = meshes.box(COMM, "triangle", 3, order=2, warp=fields.bend)
    assert not dnn.to_torch(fields.random(curved, 1)).affine


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1e9, 0), (1e-6, 0), (1, 1.1)])
def test_tiny_cells_and_scaled_meshes(cell, scale, shift):
    coarse = meshes.box(COMM, cell, 1, scale=scale, shift=shift)
    msh = dnn.refine_geometric(coarse, [shift] * coarse.geometry.dim, 12, sigma=0.1).mesh
    u = fields.random(msh, 4)
    x, cells, *_ = oracle.sample(u)
    net = dnn.to_torch(u)
    assert np.array_equal(net.locate(x), cells)
    assert distance(net(x), oracle.exact_on_simplices(u, x, cells)[0]) < 1e-12
    assert dnn.verify(net, u).ok


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e6)])
@pytest.mark.parametrize("cell", ["triangle", "hexahedron"])
def test_curved_cells_at_any_scale_and_offset(cell, scale, shift):
    u = fields.random(
        meshes.box(COMM, cell, 2, order=2, warp=fields.bend, scale=scale, shift=shift), 2
    )
    x, cells, values, _ = oracle.sample(u, 20)
    net = dnn.to_torch(u)
    assert np.array_equal(net.locate(x), cells)
    # Rounding x moves it by eps * shift, and the field's slope is below 50.
    assert distance(net(x), values) < 1e-12 + 50 * 2.0**-52 * shift


def test_distorted_quadrilateral_reproduces_x():
    corners = [[0, 0], [1, 0], [0.2, 1], [1.1, 1]]
    u = fields.random(meshes.from_arrays(COMM, "quadrilateral", corners, [[0, 1, 2, 3]]), 1)
    u.interpolate(lambda x: x[0])
    assert dnn.to_torch(u)([0.2, 0.2]).item() == pytest.approx(0.2, abs=1e-15)


def test_a_space_gives_zero_and_takes_batches_of_coefficients():
    u = fields.random(meshes.box(COMM, "triangle", 2), 3, (2,))
    net = dnn.to_torch(u.function_space)
    x, _, values, _ = oracle.sample(u)
    assert not net(x).any()
    factors = np.arange(6.0).reshape(2, 3, 1)
    assert distance(net(x, factors * u.x.array), factors[..., None] * values) < 1e-12


def test_probe_and_its_matrix():
    msh = meshes.box(COMM, "triangle", 3, jitter=0.1)
    u = fields.random(msh, fields.taylor_hood(msh, 3))
    x, cells, values, gradients = oracle.sample(u)
    net = dnn.to_torch(u)
    probe = net.at(x)
    assert np.array_equal(probe.cells, cells)
    assert distance(probe.grad(), gradients) < 1e-11
    assert distance(probe.matrix() @ net.coefficients.detach(), values.ravel()) < 1e-13
    for factor in (1, 2, 4):
        assert distance(probe(), factor * values) < 1e-12
        net.coefficients.data *= 2


def test_the_network_owns_its_data():
    u = fields.random(meshes.box(COMM, "triangle", 2), 2)
    x, _, values, _ = oracle.sample(u)
    net = dnn.to_torch(u)
    u.function_space.mesh.geometry.x[:] += 5
    u.x.array[:] = 0
    del u
    assert distance(net(x), values) < 1e-13


@pytest.mark.parametrize(("value", "cause"), [(0.0, "degenerate"), (np.nan, "non-finite")])
def test_bad_cells_are_named(value, cause):
    u = fields.random(meshes.box(COMM, "triangle", 2), 1)
    msh = u.function_space.mesh
    msh.geometry.x[meshes.geometry_dofmap(msh)[0]] = value
    with pytest.raises(ValueError, match=f"Cell 0 .*{cause}"):
        dnn.to_torch(u)


def test_float_keeps_small_cells():
    msh = dnn.refine_geometric(meshes.box(COMM, "triangle", 1, shift=1), (1, 1), 10, sigma=0.1).mesh
    u = fields.random(msh, 2)
    x, cells, *_ = oracle.sample(u)
    y = dnn.to_torch(u).float()(x)
    assert y.dtype == torch.float32
    assert distance(y, oracle.exact_on_simplices(u, x, cells)[0]) < 1e-6


@pytest.mark.parametrize(("order", "degree"), [(1, 3), (2, 3), (1, 8)])
def test_long_batches_round_like_short_ones(order, degree):
    u = fields.random(meshes.box(COMM, "triangle", 2, order=order, warp=fields.bend), degree, (2,))
    x, _, values, gradients = oracle.sample(u, 7000)
    net = dnn.to_torch(u)
    # Gradients grow with the square of the degree.
    for f, expected, size in ((net, values, 1), (net.grad, gradients, (degree / 3) ** 2)):
        y = f(x)
        assert distance(y, expected) < 1e-12 * size
        assert torch.equal(y[::5000], f(x[::5000]))
        (total,) = torch.autograd.grad(y.sum(), net.coefficients)
        assert total.numpy() @ u.x.array == pytest.approx(expected.sum(), rel=1e-10)


def test_a_square_of_a_micron():
    u = fields.random(meshes.box(COMM, "triangle", 8, scale=1e-6), 1)
    assert_equals(dnn.to_torch(u), u, per_cell=20)
