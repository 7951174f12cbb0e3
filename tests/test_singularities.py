"""``singularities`` on shapes with known corners and edges. Ranks are tested in ``parallel/``."""

import itertools

import numpy as np
import pytest
from dolfinx import mesh
from mpi4py import MPI

from dolfinx_nn import singularities
from support import meshes
from support.refinement import as_set, simplices, tag, thick_l, volumes

SELF = MPI.COMM_SELF


def find(msh, **options):
    """Return the set of points, and the edges' corners."""
    found = singularities(msh, **options)
    edges = simplices(msh, 1, found["edges"])
    assert len(as_set(edges)) == len(edges)
    return set(map(tuple, (found["points"].round(6) + 0).tolist())), edges


def length(edges):
    return pytest.approx(volumes(edges).sum())


def ring(cell, sides, order=1):
    """A ring, or a pipe, whose hole has this many sides."""

    def wrap(x):
        x = x.round(12)
        phi = 2 * np.pi * (x[:, 1] % 1)
        return np.c_[(1 + x[:, :1]) * np.c_[np.cos(phi), np.sin(phi)], x[:, 2:]]

    n = (1, sides, 1)[: meshes.SIMPLICES.index(cell) + 1]
    x, cells = meshes.merged(meshes.arrays(meshes.box(SELF, cell, n, order=order, warp=wrap)))
    return meshes.from_arrays(SELF, cell, x, cells, order)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_re_entrant_corners_and_edges(dtype):
    points, edges = find(meshes.lshape(SELF, 3, 0.15, dtype=dtype))
    assert points == {(0, 0)} and not len(edges)
    points, edges = find(thick_l(SELF, 3, dtype=dtype))
    assert not points and length(edges) == 1 and not edges[:, :, :2].any()
    points, edges = find(meshes.fichera(SELF, 2, 0.15, dtype=dtype), angle=0)
    assert points == {(0, 0, 0)} and length(edges) == 3
    assert (np.count_nonzero(edges, axis=2) <= 1).all() and edges.min() == 0


@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_a_convex_shape_has_none(cell):
    for n in 1, 3:
        found = singularities(meshes.box(SELF, cell, n, jitter=0.1, shuffle=True))
        assert found["points"].shape == (0, meshes.SIMPLICES.index(cell) + 1)
        assert found["edges"].shape == (0,)


def test_an_edge_that_ends_obliquely_has_a_corner():
    x, cells = meshes.arrays(thick_l(SELF, 2))
    x[:, 2] *= 1 + 0.5 * x[:, 0]
    assert find(meshes.from_arrays(SELF, "tetrahedron", x, cells))[0] == {(0, 0, 1)}


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_a_crack(cell):
    tdim = meshes.SIMPLICES.index(cell) + 1
    x, cells = meshes.arrays(meshes.box(SELF, cell, (4, 2, 2)[:tdim], shift=-0.5))
    on_crack, above = (x[:, 1] == 0) & (x[:, 0] > 0), x[cells, 1].mean(axis=1) > 0
    cells[above] += len(x) * on_crack[cells[above]]
    used, cells = np.unique(cells, return_inverse=True)
    points, edges = find(meshes.from_arrays(SELF, cell, x[used % len(x)], cells), angle=170)
    assert points == ({(0, 0)} if tdim == 2 else set())
    assert length(edges) == tdim - 2 and not edges[:, :, :2].any()


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_a_coarse_hole_is_smooth_up_to_the_angle(cell):
    def count(msh, **options):
        return sum(map(len, find(msh, **options)))

    assert count(ring(cell, 7)) == count(ring(cell, 12), angle=30) == 0
    assert count(ring(cell, 4)) == 4 and count(ring(cell, 12), angle=29) == 12
    assert count(ring(cell, 4, order=2), angle=15) == 0


def test_places_where_facet_tags_change():
    square = meshes.box(SELF, "triangle", 4, shuffle=True)
    tags = tag(square, 1, lambda x: (x[:, 1] == 0) * (1 + (x[:, 0] > 0.25)))
    assert find(square, facet_tags=tags)[0] == {(0, 0), (0.25, 0), (1, 0)}
    plate = tag(square, 1, lambda x: (x[:, 1] == 0.5) & (abs(x[:, 0] - 0.5) < 0.25))
    assert find(square, facet_tags=plate)[0] == {(0.25, 0.5), (0.75, 0.5)}

    cube = meshes.box(SELF, "tetrahedron", 2, shuffle=True)
    points, edges = find(cube, facet_tags=tag(cube, 2, lambda x: x[:, 2] == 0))
    assert points == set(itertools.product((0, 1), (0, 1), [0]))
    assert length(edges) == 4 and not edges[:, :, 2].any()


@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_the_corners_of_an_inclusion(cell):
    tdim = meshes.SIMPLICES.index(cell) + 1
    msh = meshes.box(SELF, cell, 4, scale=4, shuffle=True)
    inclusion = tag(msh, tdim, lambda x: (abs(x[:, :tdim] - 2) < 1).all(axis=1))
    points, edges = find(msh, cell_tags=inclusion)
    assert points == set(itertools.product((1, 3), repeat=tdim))
    assert length(edges) == 24 * (tdim == 3)


def test_interfaces_that_meet_each_other_and_the_boundary():
    msh = meshes.box(SELF, "triangle", 4, scale=4)
    materials = tag(msh, 2, lambda x: (x[:, 1] > 2) * (1 + (x[:, 0] > 1)))
    assert find(msh, cell_tags=materials, angle=120)[0] == {(0, 2), (4, 2), (1, 2), (1, 4)}


def test_the_tip_of_a_conical_notch():
    sides = 12
    phi = 2 * np.pi * np.arange(sides) / sides
    x = np.r_[[(0, 0, 0), (0, 0, -1)], np.c_[np.cos(phi), np.sin(phi), np.full(sides, 2)]]
    cells = [(0, 1, 2 + k, 2 + (k + 1) % sides) for k in range(sides)]
    points, edges = find(meshes.from_arrays(SELF, "tetrahedron", x, cells))
    assert points == {(0, 0, 0)} and not len(edges)


def test_a_surface_in_space_has_the_corners_of_its_boundary():
    x, cells = meshes.arrays(meshes.lshape(SELF, 2))
    folded = meshes.from_arrays(SELF, "triangle", np.c_[x, np.abs(x[:, 0] + 0.5) - 0.5], cells)
    assert find(folded)[0] == {(0, 0, 0)}


def test_bad_input():
    msh = meshes.lshape(SELF, 2)
    with pytest.raises(TypeError, match="angle must be a number"):
        singularities(msh, angle="sharp")
    with pytest.raises(ValueError, match="dimension 1, not 2"):
        singularities(msh, facet_tags=tag(msh, 2, lambda x: x[:, 0] > 0))
    with pytest.raises(ValueError, match="quadrilateral cells"):
        singularities(mesh.create_unit_square(SELF, 4, 4, mesh.CellType.quadrilateral))
