"""``to_function``: from a model to any space."""

import basix.ufl
import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from mpi4py import MPI

import dolfinx_nn as dnn
from support import elements, fields, meshes, oracle
from support.fields import distance

COMM = MPI.COMM_SELF


def waves(count):
    """A field with so many entries, on tensors of points."""
    return lambda x: torch.sin(x.sum(1, keepdim=True) * torch.arange(1, count + 1) + x[:, :1])


def interpolated(V):
    """DOLFINx's own interpolant of ``waves``, sub-space by sub-space."""
    u, first = fem.Function(V), 0
    field, gdim = waves(V.value_size), V.mesh.geometry.dim

    def fill(part):
        nonlocal first
        W = part.function_space
        if W.ufl_element().is_mixed:
            return [fill(part.sub(i)) for i in range(W.num_sub_spaces)]
        rows = slice(first, first := first + W.value_size)
        return part.interpolate(lambda x: field(torch.tensor(x[:gdim].T)).numpy().T[rows])

    fill(u)
    return u


# DOLFINx cannot interpolate densities. test_elements.py takes them there and back.
@pytest.mark.parametrize(
    ("name", "cell"), [("iso", "triangle"), *(c for c in elements.CASES if c[0] != "density")]
)
def test_any_element_gets_the_dofs_that_dolfinx_gives(name, cell):
    msh = meshes.box(COMM, cell, 2, jitter=0.1, order=2, warp=fields.bend, shuffle=True)
    V = fem.functionspace(msh, elements.make(name, cell, 1 if name == "iso" else None))
    u = dnn.to_function(waves(V.value_size), V)
    assert distance(u.x.array, interpolated(V).x.array) < 1e-13


@pytest.mark.parametrize(
    ("shape", "symmetry"), [((), None), ((2,), None), ((2, 2), None), ((2, 2), True)]
)
def test_quadrature_spaces(shape, symmetry):
    msh = meshes.box(COMM, "quadrilateral", 2, jitter=0.1, shuffle=True)
    element = basix.ufl.quadrature_element("quadrilateral", shape, degree=3, symmetry=symmetry)
    V, source = fem.functionspace(msh, element), fields.random(msh, 2, shape or None)
    if symmetry:
        source = fields.random(msh, 2, shape, symmetry=True)
    values = oracle.sample(source, X=element.custom_quadrature()[0]).values
    values = values.reshape(len(values), -1)[:, [0, 1, 3] if symmetry else slice(None)]
    found = dnn.to_function(dnn.to_torch(source), V).x.array.reshape(-1, V.dofmap.bs)
    assert distance(found[V.dofmap.list.ravel()], values) < 1e-13


def test_zeros_and_ones_stay_zeros_and_ones():
    u = fields.random(meshes.box(COMM, "triangle", (97, 89)), 0, discontinuous=True)
    u.x.array[:] = u.x.array > 0
    V = fem.functionspace(meshes.box(COMM, "triangle", (31, 23)), ("DG", 2))
    assert set(dnn.to_function(dnn.to_torch(u), V).x.array) == {0.0, 1.0}


@pytest.mark.parametrize("cell", ["triangle", "hexahedron", "pyramid"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_jumps_stay_on_curved_cells(cell, dtype):
    order = min(2, meshes.HIGHEST.get(cell, 2))
    msh = meshes.box(COMM, cell, 2, order=order, warp=fields.bend, shuffle=True, dtype=dtype)
    u = fields.random(msh, 1, discontinuous=True, variant="equispaced")
    V = fem.functionspace(msh, fields.lagrange(msh, 2, discontinuous=True, variant="equispaced"))
    larger = dnn.to_function(dnn.to_torch(u), V)
    assert (
        distance(oracle.sample(larger).values, oracle.sample(u).values) < 500 * np.finfo(dtype).eps
    )


def test_a_callable_s_jumps_stay_too():
    msh = meshes.box(COMM, "triangle", 3, jitter=0.1)
    u = fields.random(msh, 2)
    gradient = dnn.to_function(dnn.to_torch(u).grad, fem.functionspace(msh, ("DG", 1, (2,))))
    assert distance(oracle.sample(gradient).values, oracle.sample(u).gradients) < 1e-12


def test_jumps_stay_on_a_graded_mesh():
    coarse = meshes.lshape(COMM)
    graded = dnn.refine_geometric(coarse, (0, 0), 11, sigma=0.1).mesh
    V = fem.functionspace(graded, ("DG", 3))
    for msh in (coarse, graded):
        net = dnn.to_torch(fields.random(msh, 2, discontinuous=True))
        x, _, values, _ = oracle.sample(dnn.to_function(net, V))
        assert distance(net(x), values) < 1e-12


@pytest.mark.parametrize("element", [("Lagrange", 2, (2,)), ("DG", 1, (2,)), ("N1curl", 2)])
@pytest.mark.parametrize("kind", ["raise", "nearest", "layers", "callable"])
def test_uncovered_dofs_can_be_kept(element, kind):
    def line(x):
        return np.stack([1 + x[1], 2 - x[0]])

    half = meshes.box(COMM, "triangle", 3, scale=(0.5, 1.0))
    source = fem.Function(fem.functionspace(half, ("Lagrange", 1, (2,))))
    source.interpolate(line)
    net = dnn.to_torch(source, outside={"nearest": "nearest", "callable": "nan"}.get(kind, "raise"))
    model = {"layers": dnn.to_sequential(net), "callable": lambda x: net(x)}.get(kind, net)
    u = fields.random(
        meshes.box(COMM, "triangle", 4, shuffle=True),
        basix.ufl.element(
            element[0], "triangle", element[1], shape=element[2] if len(element) > 2 else None
        ),
    )
    before, expected = u.copy(), u.copy()
    if kind != "nearest":
        with pytest.raises(ValueError, match="outside the mesh|keep"):
            dnn.to_function(model, u)
        assert np.array_equal(u.x.array, before.x.array)
    assert dnn.to_function(model, u, uncovered="keep") is u
    centres = oracle.sample(u, X=[[1 / 3, 1 / 3]]).x
    expected.interpolate(line, np.flatnonzero(centres[:, 0] < 0.5).astype(np.int32))
    # DG's nodes on the border are covered from both sides, if the model is known not to jump.
    clear = np.ones(len(u.x.array), bool)
    if element[0] == "DG":
        clear = (abs(u.function_space.tabulate_dof_coordinates()[:, 0] - 0.5) > 1e-9).repeat(2)
    assert distance(u.x.array[clear], expected.x.array[clear]) < 1e-12


def test_writing_into_a_sub_function_leaves_the_rest():
    msh = meshes.box(COMM, "triangle", 2, shuffle=True)
    w = fields.random(msh, elements.make("mixed", "triangle"))
    expected = w.copy()
    expected.sub(1).interpolate(lambda x: x[:2] ** 2)
    dnn.to_function(lambda x: x**2, w.sub(1))
    assert distance(w.x.array, expected.x.array) < 1e-14


def test_bad_targets_are_refused():
    u = fields.random(meshes.box(COMM, "triangle", 1), 1)
    with pytest.raises(TypeError, match="complex"):
        dnn.to_function(lambda x: 1j * x[:, 0], u)
    with pytest.raises(ValueError, match="uncovered must be"):
        dnn.to_function(lambda x: x[:, 0], u, uncovered="zero")
    with pytest.raises(ValueError, match="no finite value"):
        dnn.to_function(lambda x: 1 / x[:, 0], u, uncovered="keep")
    V = fem.functionspace(u.function_space.mesh, elements.make("Hermite", "triangle", 3))
    with pytest.raises(ValueError, match="Hermite element are not given by values"):
        dnn.to_function(lambda x: x[:, 0], V)


def test_series_expressions_and_surrogates():
    msh = meshes.box(COMM, "triangle", 2, jitter=0.1, shuffle=True)
    steps = [fields.random(msh, 2, seed=seed) for seed in range(3)]
    V, mean = steps[0].function_space, (steps[0].x.array + steps[1].x.array) / 2
    series = dnn.to_torch(steps, times=[0.0, 1.0, 3.0])
    surrogate = dnn.Surrogate.from_snapshots([[0.0], [1.0], [2.0]], steps)
    for uncovered in ("raise", "keep"):
        u = dnn.to_function(series, V, uncovered=uncovered, t=0.5)
        assert distance(u.x.array, mean) < 1e-14
        u = dnn.to_function(surrogate, V, uncovered=uncovered, mu=[[1.0]])
        assert distance(u.x.array, surrogate.network([1.0]).coefficients) < 1e-13
    assert dnn.verify(surrogate, u, mu=[[1.0]]).ok
    gradient = dnn.to_function(dnn.to_torch(ufl.grad(u)), fem.functionspace(msh, ("N1curl", 2)))
    assert distance(oracle.sample(gradient).values, oracle.sample(u).gradients) < 1e-12
    with pytest.raises(TypeError, match="named fields"):
        dnn.to_function(dnn.to_torch({"u": u}), V)
    with pytest.raises(TypeError, match="takes no t"):
        dnn.to_function(dnn.to_torch(u), V, t=0.5)
