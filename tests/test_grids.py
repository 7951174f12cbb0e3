"""Grids and graphs, and the ways back."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from mpi4py import MPI
from scipy.interpolate import RegularGridInterpolator

import dolfinx_nn as dnn
from support import fields, meshes
from support.fields import distance

COMM = MPI.COMM_SELF


def linear(msh, factor=1.0):
    u = fem.Function(fem.functionspace(msh, ("Lagrange", 1)))
    u.interpolate(lambda x: factor * (1 + x[0] + 2 * x[1] + 4 * x[2]))
    return u


def test_a_grid_of_each_kind_of_model():
    msh = meshes.lshape(COMM)
    us = [linear(msh, k) for k in (0, 1, 2)]
    x, y = np.meshgrid(np.linspace(-1, 1, 5), np.linspace(-1, 1, 4), indexing="ij")
    inside = (x <= 0) | (y >= 0)
    exact = inside * (1 + x + 2 * y)
    net = dnn.to_torch(us)
    series = dnn.to_torch(us, times=[0, 1, 2])
    assert len(net) == len(net.moved(lambda x: x)) == len(dnn.to_torch([2 * u for u in us])) == 3
    assert net[0] and len(net[1:]) == 2
    for model, arguments, factors in [
        (net[1], {}, 1),
        (net, {}, [0, 1, 2]),
        (series, {"t": 0.5}, 0.5),
        (series, {"t": [0.5, 1.5]}, [0.5, 1.5]),
    ]:
        values, mask = model.grid((5, 4), **arguments)
        assert distance(values, np.multiply.outer(factors, exact)) < 1e-13
        np.testing.assert_array_equal(mask, inside)
    values, _ = dnn.to_torch({"slope": ufl.grad(us[1])}, outside=-1).grid((5, 4))
    assert distance(values["slope"], np.where(inside[..., None], [1, 2], -1)) < 1e-13
    values, _ = net.grid((1, 3), [(-1, 0), (-1, 1)])
    values[1].sum().backward()
    assert net.coefficients.grad.sum(1).tolist() == pytest.approx([0, 3, 0])
    for error, message, call in [
        (ValueError, "time", lambda: series.grid(4, t=3.0)),
        (TypeError, "needs t", lambda: series.grid(4)),
        (ValueError, "2 numbers", lambda: net.grid((4, 4, 4))),
        (ValueError, "at least 2", lambda: net.grid(1)),
        (ValueError, "the lower first", lambda: net.grid(4, [(1, 1), (0, 0)])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_mask_follows_a_surrogate_s_body():
    bodies = [meshes.box(COMM, "interval", 2, scale=k) for k in (1, 1.5, 2)]
    s = dnn.Surrogate.from_snapshots([1, 1.5, 2], [dnn.to_torch(linear(msh)) for msh in bodies])
    values, mask = s.grid(4, [[0.1], [1.9]], mu=[[1.0], [1.5]])
    assert mask.sum(1).tolist() == [2, 3]
    assert distance(values, mask * torch.linspace(1.1, 2.9, 4, dtype=torch.float64)) < 1e-10


@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 2, 4)])
def test_interpolation_against_scipy(shape):
    rng = np.random.default_rng(0)
    values = torch.tensor(rng.random((*shape, 2)), requires_grad=True)
    bounds = np.array([-rng.random(len(shape)), 1 + rng.random(len(shape))])
    lines = [np.linspace(*ends, n) for ends, n in zip(bounds.T, shape)]
    x = torch.tensor(rng.uniform(*bounds, (2, 3, len(shape))), requires_grad=True)
    expected = RegularGridInterpolator(lines, values.detach().numpy())(x.detach().numpy())
    f = dnn.from_grid(values, bounds)
    assert distance(f(x), expected) < 1e-14
    assert f(x + 10).isnan().all()
    mask = rng.random(shape) < 0.7
    assert torch.autograd.gradcheck(
        lambda v, x: dnn.from_grid(v, bounds, mask)(x), (values, x), fast_mode=True
    )


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_values_outside_the_mask_are_never_read(cell):
    msh = meshes.box(COMM, cell, 3, warp=lambda x: x + 0.3 * np.roll(x, 1, axis=1) ** 2)
    u = linear(msh)
    net = dnn.to_torch(u)
    values, mask = net.grid(24)
    values = torch.where(mask, values, torch.nan)
    back = dnn.to_function(dnn.from_grid(values, net.bounds, mask), u.function_space)
    assert distance(back.x.array, u.x.array) < 1e-12
    with pytest.raises(ValueError, match="components come last"):
        dnn.from_grid(torch.stack([values, values]), net.bounds, mask)


@pytest.mark.parametrize(
    ("cell", "element"),
    [
        ("triangle", ("Lagrange", 3, (2,))),
        ("hexahedron", ("Lagrange", 2)),
        ("tetrahedron", ("CR", 1)),
        ("triangle", ("DG", 0)),
        ("quadrilateral", ("DG", 1)),
    ],
)
def test_the_graph_is_that_of_the_dofs(cell, element):
    msh = meshes.box(COMM, cell, 2, jitter=0.1, shuffle=True)
    V = fem.functionspace(msh, element)
    u = fem.Function(V)
    u.x.array[:] = np.random.default_rng(0).random(len(u.x.array))
    net = dnn.to_torch(u)
    graph = net.graph()
    assert distance(graph.points, V.tabulate_dof_coordinates()[:, : net.gdim]) < 1e-14
    np.testing.assert_array_equal(graph.cells, V.dofmap.list)
    assert torch.equal(net.coefficients[graph.dofs].flatten(), net.coefficients)
    groups = list(V.dofmap.list)
    if element[0] == "DG":
        msh.topology.create_connectivity(1, 2)
        sides = msh.topology.connectivity(1, 2)
        groups = [V.dofmap.list[sides.links(k)].ravel() for k in range(sides.num_nodes)]
    pairs = {(i, j) for group in groups for i in group for j in group if i != j}
    assert graph.edges.dtype == torch.int64
    np.testing.assert_array_equal(graph.edges.T, sorted(pairs))


def test_graphs_of_other_models():
    msh = meshes.box(COMM, "triangle", 2)
    u = fields.random(msh, 1, (2,))
    whole = dnn.to_torch(u).graph()
    part = dnn.to_torch(u.sub(1)).graph()
    assert torch.equal(part.dofs, whole.dofs[:, 1:]) and torch.equal(part.edges, whole.edges)
    moved = dnn.to_torch([u, u], times=[0, 1]).moved(lambda x: x)
    assert distance(moved.graph().points, 2 * whole.points) < 1e-14
    corrected = dnn.Corrected(dnn.to_torch(u.sub(1)), torch.nn.Linear(msh.geometry.dim, 1))
    assert torch.equal(corrected.graph().edges, part.edges)
    for other in (2 * u, {"u": u}):
        with pytest.raises(TypeError, match="one space"):
            dnn.to_torch(other).graph()
    with pytest.raises(ValueError, match="no graph"):
        dnn.to_torch(fem.functionspace(msh, ("N1curl", 1))).graph()


def test_a_masked_array_brings_its_mask():
    values = np.ma.masked_equal([[1.0, 1.0, 1.0], [1.0, 1.0, -9999.0]], -9999.0)
    assert dnn.from_grid(values, [[0, 0], [1, 1]])(
        torch.tensor([0.9, 0.9]).double()
    ) == pytest.approx(1)


def test_a_box_that_moves_has_no_derivative():
    net = dnn.to_torch(linear(meshes.box(COMM, "triangle", 2)))
    t = torch.tensor(0.25, dtype=torch.float64, requires_grad=True)
    moved = net.moved(lambda x: t * x)
    (slope,) = torch.autograd.grad(moved.grid(3, net.bounds)[0].mean(), t)
    assert slope == pytest.approx(-1.5 / 1.25**2)
    values, _ = moved.grid(3)
    assert torch.autograd.grad(values.sum(), net.coefficients, retain_graph=True)[0].sum() == 9
    with pytest.raises(RuntimeError, match="Pass fixed bounds"):
        values.sum().backward()
    for y in net.grid(3, t * net.bounds)[0], dnn.from_grid(values, t * net.bounds)([0.1, 0.1]):
        with pytest.raises(RuntimeError, match="no derivative in its bounds"):
            torch.autograd.grad(y.sum(), t)
    with pytest.raises(RuntimeError, match="no derivative in the displacement"):
        moved.graph().points.sum().backward()
