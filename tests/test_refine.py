"""The geometry of ``refine_geometric``. Tags, refusals and ranks are tested in ``parallel/``."""

import numpy as np
import pytest
from dolfinx import mesh
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI

from dolfinx_nn import refine_geometric
from support import meshes
from support.refinement import as_set, assert_conforming, boundary, simplices, volumes, widths

SELF = MPI.COMM_SELF


def at(corners, point):
    return corners[(corners == point).all(axis=2).any(axis=1)]


@given(
    cell=st.sampled_from(meshes.SIMPLICES),
    sigma=st.floats(0.05, 0.95),
    layers=st.integers(1, 3),
    share=st.sampled_from([0.1, 0.5, 1.0]),
    jitter=st.sampled_from([0.0, 0.15]),
    seed=st.integers(0, 100),
)
def test_any_set_of_vertices_gives_a_conforming_mesh(cell, sigma, layers, share, jitter, seed):
    coarse = meshes.box(SELF, cell, 2, jitter=jitter, shuffle=True, seed=seed)
    x = coarse.geometry.x
    points = np.random.default_rng(seed).permutation(x)[: int(np.ceil(share * len(x)))]
    assert_conforming(refine_geometric(coarse, points, layers, sigma=sigma).mesh, coarse)


@pytest.mark.parametrize("sigma", [0.01, 0.17, 0.5, 0.9])
@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_cells_at_the_point_shrink_and_others_stay(cell, sigma):
    coarse = meshes.box(SELF, cell, 4, shift=-0.5, shuffle=True)
    before = simplices(coarse)
    patch = at(before, 0)
    for layers in (0, 1, 5):
        after = simplices(refine_geometric(coarse, np.zeros((1, 3)), layers, sigma=sigma).mesh)
        assert len(after) == len(before) + layers * coarse.topology.dim * len(patch)
        assert as_set(np.round(at(after, 0) / sigma**layers, 13)) == as_set(patch)
        assert as_set(before) - as_set(patch) <= as_set(after)
    np.testing.assert_array_equal(simplices(coarse), before)


@pytest.mark.parametrize("sigma", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_neighbours_are_graded_alike_with_shapes_that_repeat(cell, sigma):
    coarse = meshes.box(SELF, cell, 1)
    points = coarse.geometry.x[:, : coarse.geometry.dim]
    graded = {
        n: simplices(refine_geometric(coarse, points, n, sigma=sigma).mesh) for n in (1, 2, 9)
    }
    assert len(graded[9]) - len(graded[1]) == 8 * (len(graded[2]) - len(graded[1]))
    worst = {n: (widths(x)[:, 0] / widths(x)[:, -1]).max() for n, x in graded.items()}
    assert worst[9] == pytest.approx(worst[1], rel=1e-6)
    for point in points:
        reach = np.abs(at(graded[9], point) - point).max()
        assert reach == pytest.approx(sigma**9 / 2, rel=1e-6)


def test_layers_use_the_shorter_diagonal():
    coarse = meshes.from_arrays(SELF, "triangle", [(0, 0), (0, 4), (1, 0)], [(0, 1, 2)])
    cells = as_set(simplices(refine_geometric(coarse, (0, 0), 1, sigma=0.5).mesh))
    assert frozenset({(1, 0), (0.5, 0), (0, 2)}) in cells


@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_children_keep_the_orientation(cell):
    tdim = meshes.SIMPLICES.index(cell) + 1
    x = np.random.default_rng(0).random((tdim + 1, tdim))
    coarse = meshes.from_arrays(SELF, cell, x, [range(tdim + 1)])
    for count in range(1, tdim + 2):
        cells = simplices(refine_geometric(coarse, x[-count:], 3).mesh)
        signs = np.sign(np.linalg.det(cells[:, 1:] - cells[:, :1]))
        assert (signs == np.sign(np.linalg.det(x[1:] - x[0]))).all()


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_deep_grading_away_from_the_origin(scale):
    coarse = meshes.box(SELF, "tetrahedron", 1, scale=scale, shift=1.1 * scale)
    fine = refine_geometric(coarse, [[1.1 * scale] * 3], 40, sigma=0.5).mesh
    assert_conforming(fine, coarse)
    assert volumes(simplices(fine)).min() == pytest.approx((scale / 2**40) ** 3 / 6, 1e-3, 0)


def test_a_graded_mesh_can_be_graded_further():
    coarse = meshes.box(SELF, "triangle", 1)
    twice = coarse
    for _ in range(2):
        twice = refine_geometric(twice, (1, 1), 22, sigma=0.5).mesh
    once = refine_geometric(coarse, (1, 1), 44, sigma=0.5).mesh
    assert as_set(simplices(twice)) == as_set(simplices(once))


@pytest.mark.parametrize(
    ("cell", "points", "same_as"),
    [
        ("triangle", (0.3, 0.7), [(0.3, 0.7)]),
        ("triangle", [(0.3, 0.7, 0), (0.3, 0.7, 0)], [(0.3, 0.7)]),
        ("triangle", np.float32([(0.3, 0.7)]), [(0.3, 0.7)]),
        ("triangle", [(0.3 + 1e-12, 0.7), (1e-17, 0)], [(0.3, 0.7), (0, 0)]),
        ("interval", 0.3, [[0.3]]),
        ("interval", [0, 0.3, 1], [[0], [0.3], [1]]),
        ("interval", [0.3, 0, 0], [[0.3]]),
    ],
)
def test_ways_to_write_points(cell, points, same_as):
    coarse = meshes.box(SELF, cell, 10)
    a, b = (as_set(simplices(refine_geometric(coarse, p, 2).mesh)) for p in (points, same_as))
    assert a == b != as_set(simplices(coarse))


def test_no_points_give_a_copy():
    coarse = meshes.lshape(SELF)
    result = refine_geometric(coarse, [], 3)
    assert result.mesh is not coarse
    assert as_set(simplices(result.mesh)) == as_set(simplices(coarse))
    assert result.cell_tags is None and result.facet_tags is None


def test_a_slit_stays_open_and_both_its_sides_are_graded():
    x = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 0)]
    coarse = meshes.from_arrays(SELF, "triangle", x, [(0, k, k + 1) for k in range(1, 5)])
    fine = refine_geometric(coarse, [(0, 0), (1, 0)], 3, sigma=0.5).mesh
    assert volumes(boundary(fine)).sum() == pytest.approx(2 + 4 * np.sqrt(2))
    assert volumes(at(simplices(fine), (1, 0))) == pytest.approx([0.25 / 4**3] * 2)


def test_a_submesh():
    whole = meshes.box(SELF, "tetrahedron", 2)
    facets = mesh.locate_entities_boundary(whole, 2, lambda x: (x[0] == 0) | (x[1] == 0))
    coarse = mesh.create_submesh(whole, 2, facets)[0]
    assert_conforming(refine_geometric(coarse, (0, 0, 0.5), 3).mesh, coarse)
