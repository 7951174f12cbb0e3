"""Elements that are not Lagrange's, on meshes whose cells are turned and mirrored at random."""

import copy
import pickle

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from torch import func

import dolfinx_nn as dnn
from support import elements, fields, meshes, oracle
from support.fields import distance

COMM = MPI.COMM_SELF
SHAPES = {
    "straight": {},
    "curved": {"jitter": 0.1, "order": 2, "warp": fields.bend},
    "distorted": {"jitter": 0.15},
    "surface": {"jitter": 0.1, "warp": fields.dome},
    "curved surface": {"order": 2, "warp": fields.dome},
}


def field(name, cell, shape="straight", degree=None, dtype=None, **options):
    n = (2, 1, 1) if cell == "tetrahedron" else 2
    msh = meshes.box(COMM, cell, n, shuffle=True, **SHAPES[shape], **options)
    return fields.random(msh, elements.make(name, cell, degree, msh.geometry.x.dtype), dtype=dtype)


def check(u, tolerance=1e-12):
    net = dnn.to_torch(u)
    x, _, values, gradients = oracle.sample(u)
    assert distance(net(x), values) < tolerance * np.abs(values).max()
    assert distance(net.grad(x), gradients) < tolerance * np.abs(gradients).max()
    assert np.array_equal(net.coefficients.detach(), u.x.array)
    report = dnn.verify(net, u)
    assert report.ok, report
    return net


@pytest.mark.parametrize(("name", "cell"), elements.CASES)
def test_values_and_gradients(name, cell):
    check(field(name, cell))
    u = field(name, cell, "distorted" if cell == "hexahedron" else "curved")
    net = check(u)
    # A callable is interpolated, where the network itself would be copied.
    for model in (net, lambda x: net(x)):
        assert distance(dnn.to_function(model, u.function_space).x.array, u.x.array) < 1e-10


@pytest.mark.parametrize("name", ["N1curl", "RT", "Regge", "HHJ", "density"])
@pytest.mark.parametrize("shape", ["surface", "curved surface"])
def test_surfaces(name, shape):
    u = field(name, "triangle", shape)
    net = check(u)
    assert distance(dnn.to_function(lambda x: net(x), u.function_space).x.array, u.x.array) < 1e-10


@pytest.mark.parametrize(
    ("name", "cell", "degree"),
    [("N1curl", "tetrahedron", 5), ("BDM", "triangle", 10), ("Hermite", "triangle", 3)],
)
def test_other_degrees(name, cell, degree):
    check(field(name, cell, degree=degree), 1e-11)


def test_moments_whose_quadrature_points_lie_on_facets():
    u = field("RT", "tetrahedron", degree=3)
    net = dnn.to_torch(u)
    assert distance(dnn.to_function(lambda x: net(x), u.function_space).x.array, u.x.array) < 1e-12


@pytest.mark.parametrize(("name", "cell"), [("N1curl", "tetrahedron"), ("RT", "quadrilateral")])
def test_dolfinx_evaluates_alike(name, cell):
    u = field(name, cell, "distorted")
    x, cells, *_ = oracle.sample(u)
    expected = u.eval(np.pad(x, ((0, 0), (0, 3 - x.shape[1]))), cells)
    assert distance(dnn.to_torch(u)(x), expected) < 1e-10


@pytest.mark.parametrize("shape", ["curved", "curved surface"])
def test_second_derivatives_equal_ufl_s(shape):
    u = field("RT", "triangle", shape)
    msh, X = u.function_space.mesh, oracle.reference_points("triangle", 2)
    expected = fem.Expression(ufl.grad(ufl.grad(u)), X).eval(msh, np.arange(8, dtype=np.int32))
    x, net = torch.tensor(oracle.sample(u, X=X).x, requires_grad=True), dnn.to_torch(u)
    gradient = net.grad(x).flatten(1)
    rows = [torch.autograd.grad(g.sum(), x, retain_graph=True)[0] for g in gradient.T]
    second = torch.stack(rows, 1).reshape(-1, *[net.gdim] * 3)
    assert distance(func.vmap(func.jacfwd(func.jacfwd(net)))(x), second) < 1e-9
    # Off a surface we continue the field by the closest point, which UFL leaves open.
    J = fem.Expression(ufl.Jacobian(msh), X).eval(msh, np.arange(8, dtype=np.int32))
    difference = second.numpy() - expected.reshape(second.shape)
    J = J.reshape(len(x), net.gdim, 2)
    assert np.abs(np.einsum("nijk,nja,nkb->niab", difference, J, J)).max() < 1e-9


@pytest.mark.parametrize(
    ("name", "cell", "shape"),
    [
        ("mixed", "tetrahedron", "straight"),
        ("Regge", "triangle", "curved"),
        ("vector serendipity", "quadrilateral", "distorted"),
    ],
)
@pytest.mark.parametrize("count", [5, 600])
def test_transposes_matrices_and_transforms(name, cell, shape, count):
    net = dnn.to_torch(field(name, cell, shape))
    x, c = net.sample(count, generator=torch.manual_seed(0))[0], net.coefficients
    probe, y = net.at(x), net(x)
    matrix = probe.matrix().to_dense()
    assert distance(matrix @ c, y.flatten()) < 1e-12 * y.abs().max()
    w = torch.rand_like(y)
    for _ in range(3):
        again = probe()
        assert distance(again, y) < 1e-12 * y.abs().max()
        assert distance(torch.autograd.grad(again, c, w)[0], w.flatten() @ matrix) < 1e-10
    # Forward mode takes tensor operations, and reverse mode the kernels.
    direction, gradient = torch.rand_like(c), net.grad(x)
    w = torch.rand_like(gradient)
    with torch.autograd.forward_ad.dual_level():
        dual = net.grad(x, torch.autograd.forward_ad.make_dual(c.detach(), direction))
        primal, tangent = torch.autograd.forward_ad.unpack_dual(dual)
    assert distance(primal, gradient) < 1e-12 * gradient.abs().max()
    expected = (torch.autograd.grad(gradient, c, w)[0] @ direction).item()
    assert (tangent * w).sum().item() == pytest.approx(expected, rel=1e-10)


def test_compile():
    net = dnn.to_torch(field("RT", "triangle", "surface"))
    x, _ = net.sample(5, generator=torch.manual_seed(0))
    assert distance(torch.compile(net, backend="eager", fullgraph=True)(x), net(x)) < 1e-12


def test_gradcheck():
    net = dnn.to_torch(field("N1curl", "triangle", "curved"))
    x, _ = net.sample(3, generator=torch.manual_seed(0))
    inputs = x.requires_grad_(), net.coefficients.detach().requires_grad_()
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(net, inputs, fast_mode=True, check_batched_grad=True)


@pytest.mark.parametrize("shape", ["straight", "curved"])
def test_nearest_points(shape):
    net = dnn.to_torch(field("RT", "triangle", shape), outside="nearest")
    x = torch.tensor([[1.3, 0.3], [0.3, -0.2], [-0.4, -0.3], [0.4, 0.3]], dtype=torch.float64)
    steps = 1e-6 * torch.eye(2, dtype=torch.float64)
    slopes = torch.stack([(net(x + h) - net(x - h)) / 2e-6 for h in steps], -1)
    assert distance(net.grad(x), slopes) < 1e-6
    assert distance(func.vmap(func.jacrev(net))(x), slopes) < 1e-6


def test_many_points_take_unrolled_code():
    net = dnn.to_torch(field("RT", "triangle", "surface"))
    x, _ = net.sample(60_000)
    assert distance(net(x)[:100], net(x[:100])) < 1e-13


def test_complex_single_precision_lists_and_sub_functions():
    w = field("mixed", "triangle", "curved", dtype=np.complex128)
    for u in (w, w.sub(1), w.sub(2)):
        check(u)
    steps = [w, oracle.randomise(w.copy(), 1)]
    assert dnn.verify(dnn.to_torch(steps), steps).ok
    msh = meshes.box(COMM, "tetrahedron", 1, shuffle=True, dtype=np.float32)
    for name in ("N1curl", "MINI"):
        u = fields.random(msh, elements.make(name, "tetrahedron", dtype=np.float32))
        assert dnn.verify(check(u, 1e-5), u.function_space).ok


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_other_units(scale):
    check(field("HHJ", "tetrahedron", scale=scale))
    check(field("RT", "triangle", "curved surface", scale=scale))


def test_verify_finds_a_small_error_in_a_tiny_cell():
    msh = dnn.refine_geometric(meshes.lshape(COMM), (0, 0), 12).mesh
    u = fem.Function(fem.functionspace(msh, ("N1curl", 2)))
    u.interpolate(lambda x: np.cos(x[:2]))
    net = check(u, 1e-5)
    smallest = np.abs(u.x.array[u.function_space.dofmap.list]).max(axis=1).argmin()
    net.coefficients.data[u.function_space.dofmap.list[smallest].tolist()] *= 1 + 1e-10
    assert not dnn.verify(net, u).ok


def test_training_keeps_the_tangential_boundary_values():
    u = field("N1curl", "tetrahedron")
    V, topology = u.function_space, u.function_space.mesh.topology
    facets = mesh.locate_entities_boundary(V.mesh, 2, lambda x: x[2] == 0)
    g = fem.Function(V)
    g.interpolate(lambda x: np.stack([x[1], 1 + x[0], x[2]]))
    topology.create_connectivity(2, 3)
    net = dnn.to_torch(u, bcs=[fem.dirichletbc(g, fem.locate_dofs_topological(V, 2, facets))])
    x, wall = (net.sample(50, facets=f)[0] for f in (None, dnn.entities(V.mesh, 2, facets)))
    before, optimiser = net(wall), torch.optim.AdamW(net.parameters(), 0.1)
    net(x).square().mean().backward()
    optimiser.step()
    assert distance(net(wall)[:, :2], torch.stack([wall[:, 1], 1 + wall[:, 0]], 1)) < 1e-12
    assert distance(net(wall)[:, 2], before[:, 2]) > 0.01


def test_files_copies_and_states(tmp_path):
    u = field("mixed", "hexahedron", "distorted")
    net, x = dnn.to_torch(u), oracle.sample(u).x
    dnn.save(net, tmp_path / "net.safetensors")
    for other in (dnn.load(tmp_path / "net.safetensors"), pickle.loads(pickle.dumps(net))):
        assert torch.equal(other(x), net(x))
        assert repr(other) == repr(net)
        other.load_state_dict(copy.deepcopy(net).state_dict())
    assert "DG1 x N1E2 x RT2 x P3" in repr(net)
    curl, div = (dnn.to_torch(field(name, "triangle")) for name in ("N1curl", "RT"))
    with pytest.raises(RuntimeError, match="another mesh, element"):
        curl.load_state_dict(div.state_dict())


@pytest.mark.skipif(meshes.OLD, reason="DOLFINx 0.10 has no real spaces.")
def test_a_real_space_is_a_constant():
    u = fields.random(meshes.box(COMM, "triangle", 2), basix.ufl.real_element("triangle", (2,)))
    assert distance(dnn.to_torch(u)([0.3, 0.6]), u.x.array) < 1e-15


@pytest.mark.parametrize(
    ("cell", "element", "cause"),
    [
        ("triangle", ("iso", 1), "macro"),
        ("triangle", basix.ufl.quadrature_element("triangle", degree=2), "quadrature element"),
        pytest.param(
            "pyramid",
            basix.ufl.element("DG", "pyramid", 1, basix.LagrangeVariant.legendre),
            "another variant",
            marks=pytest.mark.skipif(meshes.OLD, reason="Basix 0.10's pyramids may differ."),
        ),
    ],
)
def test_elements_without_polynomials_are_refused(cell, element, cause):
    with pytest.raises(ValueError, match=cause):
        dnn.to_torch(fem.functionspace(meshes.box(COMM, cell, 1), element))


def test_layers_are_refused():
    for name, cause in (("MINI", "Lagrange elements only"), ("CR", "continuous")):
        with pytest.raises(ValueError, match=cause):
            dnn.to_sequential(dnn.to_torch(field(name, "triangle")))


def test_onnx(tmp_path):
    import onnxruntime

    u = field("mixed", "triangle", "surface")
    dnn.export_onnx(dnn.to_torch(u), tmp_path / "u.onnx", grad=True)
    x, _, values, gradients = oracle.sample(u)
    y, slopes = onnxruntime.InferenceSession(tmp_path / "u.onnx").run(None, {"x": x})
    assert distance(y, values) < 1e-11
    assert distance(slopes, gradients) < 1e-10
