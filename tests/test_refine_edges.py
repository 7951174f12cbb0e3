"""Grading towards edges and facets, and of curved cells."""

import itertools

import basix
import gmsh
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from dolfinx.io.gmsh import model_to_mesh
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from scipy.sparse.linalg import eigsh

from dolfinx_nn import refine_geometric, singularities, to_sequential, to_torch, verify
from support import fields, meshes
from support.refinement import (
    as_set,
    assert_conforming,
    at_random,
    simplices,
    thick_l,
    volumes,
    where,
)

SELF = MPI.COMM_SELF
SHARES = st.sampled_from([0.0, 0.1, 0.4, 1.0])


def exterior(msh):
    msh.topology.create_connectivity(msh.topology.dim - 1, msh.topology.dim)
    return mesh.exterior_facet_indices(msh.topology)


def counts(coarse, layers, **targets):
    fine = (refine_geometric(coarse, layers=n, **targets).mesh for n in layers)
    return np.array([msh.topology.index_map(msh.topology.dim).size_global for msh in fine])


@given(
    cell=st.sampled_from(["triangle", "tetrahedron"]),
    sigma=st.lists(st.floats(0.1, 0.9), min_size=1, max_size=2),
    shares=st.tuples(SHARES, SHARES, SHARES),
    seed=st.integers(0, 100),
)
def test_any_points_edges_and_facets_give_a_conforming_mesh(cell, sigma, shares, seed):
    n = {"triangle": 3, "tetrahedron": 1}[cell]
    coarse = meshes.box(SELF, cell, n, jitter=0.15, shuffle=True, seed=seed)
    dims = 0, 1, coarse.topology.dim - 1
    vertices, edges, facets = (at_random(coarse, d, share, seed) for d, share in zip(dims, shares))
    points = simplices(coarse, 0, vertices)[:, 0]
    fine = refine_geometric(coarse, points, len(sigma), edges=edges, facets=facets, sigma=sigma)
    assert_conforming(fine.mesh, coarse)


def one_cell_with_each_kind_of_targets():
    """Yield a tetrahedron with a point, an edge and a facet that lie in each other, or without."""
    x = np.array([(0, 0, 0), (1, 0.1, 0), (0.3, 0.9, 0), (0.2, 0.4, 0.8)])
    coarse = meshes.from_arrays(SELF, "tetrahedron", x, [range(4)])
    edge = where(coarse, 1, lambda x: (x[:, :, 1] < 0.2).all(axis=1))
    facet = where(coarse, 2, lambda x: (x[:, :, 2] == 0).all(axis=1))
    for points, edges, facets in itertools.product((x[:0], x[:1]), ([], edge), ([], facet)):
        yield coarse, {"points": points, "edges": edges, "facets": facets}


def all_kinds():
    yield from one_cell_with_each_kind_of_targets()
    coarse = meshes.box(SELF, "tetrahedron", 2, jitter=0.1)
    middle = [where(coarse, d, lambda x: (x[:, :, 2] == 0).all(axis=1)) for d in (1, 2)]
    yield coarse, {"points": [(0, 0, 0)], "edges": middle[0][::4], "facets": middle[1]}


def test_thin_cells_keep_their_orientation():
    for coarse, targets in one_cell_with_each_kind_of_targets():
        sigma = [0.3, 0.8, 0.1, 0.5, 0.2]
        fine = refine_geometric(coarse, layers=5, sigma=sigma, **targets).mesh
        cells = simplices(fine)
        assert (np.linalg.det(cells[:, 1:] - cells[:, :1]) > 0).all()
        assert_conforming(fine, coarse)


def test_the_largest_angles_do_not_grow_with_the_layers():
    """Interpolation is stable on thin cells if three of their edges are far from one plane."""

    def flattest(msh):
        x = simplices(msh)
        edges = np.stack([x[:, i] - x[:, j] for i, j in itertools.combinations(range(4), 2)], 1)
        edges /= np.linalg.norm(edges, axis=2, keepdims=True)
        triples = list(itertools.combinations(range(6), 3))
        return np.abs(np.linalg.det(edges[:, triples])).max(axis=1).min()

    for coarse, targets in all_kinds():
        few, many = (flattest(refine_geometric(coarse, layers=n, **targets).mesh) for n in (4, 8))
        assert many > 0.9 * few


def test_cells_are_linear_in_the_layers_and_quadratic_at_corners():
    beam, fichera, lshape = thick_l(SELF, 2), meshes.fichera(SELF), meshes.lshape(SELF)
    assert np.diff(counts(beam, [1, 2, 3, 4], **singularities(beam))).tolist() == [144] * 3
    for coarse in fichera, lshape:
        facets, found = exterior(coarse), singularities(coarse)
        assert not np.diff(counts(coarse, [1, 2, 3], facets=facets), 2).any()
        assert not np.diff(counts(coarse, [1, 2, 3], edges=found["edges"]), 2).any()
        assert not np.diff(counts(coarse, [1, 2, 3, 4], **found), 3).any()
        for name in found:
            both = {"facets": facets, name: found[name]}
            assert not np.diff(counts(coarse, [1, 2, 3, 4], **both), 3).any()


def test_cells_at_an_edge_are_thin_and_long():
    coarse = thick_l(SELF)
    cells = simplices(refine_geometric(coarse, layers=5, **singularities(coarse)).mesh)
    distances = np.abs(cells[:, :, :2]).max(axis=2)
    assert set(distances.ravel()) == {0, *0.25 ** np.arange(6)}
    assert (distances.max(axis=1) <= np.maximum(4 * distances.min(axis=1), 0.25**5)).all()
    assert np.ptp(cells[distances.min(axis=1) == 0][:, :, 2], axis=1).max() == 1


@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_layers_lie_on_both_sides_of_inner_facets_and_other_cells_stay(cell):
    tdim = meshes.SIMPLICES.index(cell) + 1
    coarse = meshes.box(SELF, cell, (4, 2, 1)[:tdim], shift=-0.5, shuffle=True)
    facets = where(coarse, tdim - 1, lambda x: (x[:, :, 0] == 0).all(axis=1))
    fine = refine_geometric(coarse, layers=2, facets=facets, sigma=(0.5, 0.125)).mesh
    before, after = simplices(coarse), simplices(fine)
    assert set(64 * after[:, :, 0].ravel()) == {-32, -16, -8, -1, 0, 1, 8, 16, 32}
    assert as_set(before[(before[:, :, 0] != 0).all(axis=1)]) <= as_set(after)
    assert_conforming(fine, coarse)


def test_only_what_is_named_is_graded_towards():
    """The cube's diagonal joins marked vertices, and its faces are spanned by marked edges."""
    cube = meshes.box(SELF, "tetrahedron", 1)
    frame = where(cube, 1, lambda x: np.abs(x[:, 0] - x[:, 1]).sum(axis=1) == 1)
    for targets, planes in ({"edges": frame}, 2), ({"facets": exterior(cube)}, 1):
        cells = simplices(refine_geometric(cube, layers=6, **targets).mesh)
        middles = cells[volumes(cells) < 1e-4].mean(axis=1)
        assert len(middles) > 50
        assert ((np.minimum(middles, 1 - middles) < 0.13).sum(axis=1) >= planes).all()


def test_intervals_have_no_edges_to_grade_towards():
    with pytest.raises(ValueError, match="give points instead"):
        refine_geometric(meshes.box(SELF, "interval", 2), layers=1, edges=[0])


def bend(x):
    return x + 0.2 * np.roll(x, 1, axis=1) ** 2


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_curved_cells_are_graded_in_their_reference_coordinates(cell, order):
    """The cells' maps hold ``bend`` exactly, so each fine cell is the image of a straight one."""
    tdim = meshes.SIMPLICES.index(cell) + 1
    coarse = meshes.box(SELF, cell, 2, order=order, warp=bend, shuffle=True)
    targets = {"facets": at_random(coarse, tdim - 1, 0.2, 0)}
    targets["edges"] = at_random(coarse, 1, 0.1 * (tdim == 3), 1)
    fine = refine_geometric(coarse, np.zeros(tdim), 3, **targets).mesh

    x, cells = meshes.arrays(fine)
    straight = x.copy()
    for _ in range(50):
        straight += x - bend(straight)
    equispaced = basix.LagrangeVariant.equispaced
    X = basix.create_element(basix.ElementFamily.P, fine.basix_cell(), order, equispaced).points
    corners = straight[cells[:, : tdim + 1]]
    np.testing.assert_allclose(straight[cells], np.c_[1 - X.sum(axis=1), X] @ corners, atol=1e-14)
    assert volumes(corners).sum() == pytest.approx(1, 1e-13)
    assert volumes(corners).min() < 0.25 ** (3 * tdim)
    assert len(np.unique(straight.round(12), axis=0)) == len(x)


def test_uncut_curved_cells_stay_exactly_and_only_vertices_are_points():
    coarse = meshes.box(SELF, "triangle", 3, order=2, warp=lambda x: np.sin(bend(x)))
    before, after = (
        x[cells]
        for x, cells in map(meshes.arrays, (coarse, refine_geometric(coarse, (0, 0), 2)[0]))
    )
    assert as_set(before[before.any(axis=2).all(axis=1)]) <= as_set(after)
    with pytest.raises(ValueError, match="no vertex"):
        refine_geometric(coarse, before[0, 4], 1)


def test_a_second_order_shaft_from_gmsh_keeps_its_shape():
    gmsh.initialize(["", "-v", "0", "-clmin", "0.8", "-order", "2"], interruptible=False)
    occ = gmsh.model.occ
    occ.fuse(
        [(3, occ.addCylinder(0, 0, 0, 0, 0, 1, 2))], [(3, occ.addCylinder(0, 0, 1, 0, 0, 1, 1))]
    )
    occ.synchronize()
    gmsh.model.addPhysicalGroup(3, [1])
    gmsh.model.mesh.generate(3)
    coarse = model_to_mesh(gmsh.model, SELF, 0).mesh
    gmsh.finalize()

    found = singularities(coarse, angle=15)
    shoulder = simplices(coarse, 1, found["edges"])
    np.testing.assert_allclose(np.linalg.norm(shoulder - (0, 0, 1), axis=2), 1)
    assert volumes(shoulder).sum() > 6 and not len(found["points"])
    fine = refine_geometric(coarse, layers=4, **found).mesh
    before, after = (fem.assemble_scalar(fem.form(1 * ufl.dx(m, degree=3))) for m in (coarse, fine))
    assert after == pytest.approx(before, 1e-13)
    u = fields.random(fine, 2)
    assert verify(to_torch(u), u).ok


def test_the_eigenvalue_of_the_thick_l_converges():
    coarse = thick_l(SELF)
    exact, errors = 9.639723844021941 + np.pi**2, []
    for layers in 0, 3:
        msh = refine_geometric(coarse, layers=layers, **singularities(coarse)).mesh
        V = fem.functionspace(msh, ("Lagrange", 5))
        errors.append(first_eigenvalue(V) / exact - 1)
    assert 0 < errors[1] < 1e-4 < 1e-3 < errors[0]


def first_eigenvalue(V):
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    free = np.setdiff1d(
        range(V.dofmap.index_map.size_local), fem.locate_dofs_topological(V, 2, exterior(V.mesh))
    )
    K, M = (
        fem.assemble_matrix(fem.form(a * ufl.dx)).to_scipy()[free][:, free]
        for a in (ufl.inner(ufl.grad(u), ufl.grad(v)), u * v)
    )
    return eigsh(K, 1, M, sigma=0)[0][0]


@pytest.mark.parametrize("with_facets", [False, True])
def test_thin_cells_convert_and_verify_as_layers_too(with_facets):
    coarse = thick_l(SELF) if with_facets else meshes.fichera(SELF, jitter=0.1)
    targets = {"facets": exterior(coarse)} if with_facets else singularities(coarse)
    msh = refine_geometric(coarse, layers=3, sigma=0.02, **targets).mesh
    u = fields.random(msh, 2)
    net = to_torch(u)
    for model in net, to_sequential(net):
        report = verify(model, u)
        assert report.ok, report
