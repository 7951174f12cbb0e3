"""``refine_geometric`` on distributed meshes: cells, tags and refusals."""

import re

import numpy as np
import pytest
from dolfinx import mesh
from dolfinx.mesh import GhostMode
from mpi4py import MPI

from dolfinx_nn import refine_geometric, singularities
from support import meshes
from support.refinement import (
    as_set,
    assert_conforming,
    at_random,
    simplices,
    tag,
    thick_l,
    volumes,
    where,
)

COMM, SELF = MPI.COMM_WORLD, MPI.COMM_SELF
MODES = [GhostMode.none, GhostMode.shared_facet]


def ghosts(msh):
    return msh.comm.allreduce(msh.topology.index_map(msh.topology.dim).num_ghosts)


def assert_same_as_serial(build, points, rtol=1e-12, **options):
    coarse = build(COMM)
    fine = refine_geometric(coarse, points, 3, **options).mesh
    serial = refine_geometric(build(SELF), points, 3, **options).mesh
    assert as_set(simplices(fine)) == as_set(simplices(serial))
    assert_conforming(fine, coarse, rtol)
    return coarse, fine


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ghost_mode", MODES)
@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_same_cells_dtype_and_ghost_mode(cell, ghost_mode, dtype):
    def build(comm):
        n = {"interval": 12, "triangle": 4, "tetrahedron": 2}[cell]
        return meshes.box(comm, cell, n, shuffle=True, dtype=dtype, ghost_mode=ghost_mode)

    points = build(SELF).geometry.x[:7]
    coarse, fine = assert_same_as_serial(build, points, 1e3 * np.finfo(dtype).eps, sigma=0.6)
    assert fine.geometry.x.dtype == dtype
    assert bool(ghosts(fine)) == bool(ghosts(coarse))


@pytest.mark.parametrize(
    ("cell", "ghost_mode", "order"),
    [("triangle", MODES[0], 3), ("tetrahedron", MODES[0], 1), ("tetrahedron", MODES[1], 3)],
)
def test_same_cells_at_edges_and_facets_that_one_rank_names(cell, ghost_mode, order):
    def refine(comm):
        n = {"triangle": 4, "tetrahedron": (2, 2, 1)}[cell]
        options = {"order": order, "warp": lambda x: x + (order > 1) * 0.1 * x[:, ::-1] ** 2}
        coarse = meshes.box(comm, cell, n, shuffle=True, ghost_mode=ghost_mode, **options)
        targets = {}
        for name, dim in ("edges", 1), ("facets", coarse.topology.dim - 1):
            chosen = at_random(coarse, dim, 0.1, dim)
            targets[name] = chosen[chosen < coarse.topology.index_map(dim).size_local]
        return refine_geometric(coarse, (0, 0, 0), 2, **targets).mesh

    fine, serial = refine(COMM), refine(SELF)
    assert as_set(simplices(fine)) == as_set(simplices(serial))
    assert fine.geometry.index_map().size_global == len(serial.geometry.x)


def test_same_cells_when_the_numbering_depends_on_the_ranks():
    def build(comm):
        msh = mesh.create_unit_square(comm, 2, 2)
        msh.topology.create_entities(1)
        return mesh.refine(msh)[0]

    assert_same_as_serial(build, [(0.5, 0.5), (0.25, 0.5), (1, 1)])


@pytest.mark.parametrize("ghost_mode", MODES)
@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_ranks_without_cells(cell, ghost_mode):
    tdim = meshes.SIMPLICES.index(cell) + 1
    x = np.eye(tdim + 1, tdim)

    def build(comm):
        return meshes.from_arrays(comm, cell, x, [range(tdim + 1)], ghost_mode=ghost_mode)

    _, fine = assert_same_as_serial(build, x)
    assert min(COMM.allgather(fine.topology.index_map(tdim).size_local)) > 0
    assert bool(ghosts(fine)) == (COMM.size > 1)
    coarse = build(COMM)
    tags = tag(coarse, tdim - 1, lambda x: np.ones(len(x)))
    for layers in (0, 1):
        result = refine_geometric(coarse, x[0], layers, facet_tags=tags)
        assert measures(result.mesh, result.facet_tags) == pytest.approx(measures(coarse, tags))


@pytest.mark.parametrize("cell", ["interval", "triangle"])
def test_embedded_meshes(cell):
    def build(comm):
        return meshes.box(comm, cell, 4, warp=lambda x: np.c_[x, np.sin(3 * x.sum(axis=1))])

    coarse, fine = assert_same_as_serial(build, build(SELF).geometry.x[1:4])
    assert fine.geometry.dim == coarse.topology.dim + 1


def test_a_branching_mesh():
    def build(comm):
        x = np.array([(0, 0), (1, 0), (0, 1), (-1, -1)], float)[: 4 * (comm.rank == 0)]
        cells = np.array([(0, 1), (0, 2), (0, 3)])[: len(x)]
        domain = meshes.from_arrays(SELF, "interval", np.eye(2), [(0, 1)]).ufl_domain()
        partitioner = mesh.create_cell_partitioner(GhostMode.shared_facet, 3)
        return mesh.create_mesh(comm, cells, domain.ufl_coordinate_element(), x, partitioner, 3)

    _, fine = assert_same_as_serial(build, (0, 0))
    assert fine.topology.index_map(0).size_global == 4 + 3 * 3


def test_each_rank_may_give_its_own_points():
    coarse = meshes.lshape(COMM, 2)
    owned = coarse.geometry.x[: coarse.geometry.index_map().size_local]
    mine = [point for point in owned if point[0] == 0]
    fine = refine_geometric(coarse, mine, 2).mesh
    expected = refine_geometric(coarse, [(0, y / 2) for y in range(-2, 3)], 2).mesh
    assert as_set(simplices(fine)) == as_set(simplices(expected))


def measures(msh, tags):
    return [volumes(simplices(msh, tags.dim, tags.find(value))).sum() for value in (1, 2, 3)]


def regions(x):
    return np.select([x[:, 0] < 0.25, x[:, 0] < 0.5], [1, 2])


def walls(x):
    return np.select([x[:, 0] == 0, x[:, 0] == 0.5, x[:, 0] == 1], [1, 2, 3])


@pytest.mark.parametrize(
    ("ghost_mode", "dtype"), list(zip(2 * MODES, [np.int8, np.int32, np.int64, np.float64]))
)
@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_tags_follow_cells_and_facets(cell, ghost_mode, dtype):
    tdim = meshes.SIMPLICES.index(cell) + 1
    n = (4, 2, 1)[:tdim]
    coarse = meshes.box(COMM, cell, n, shuffle=True, ghost_mode=ghost_mode)
    cell_tags, facet_tags = tag(coarse, tdim, regions, dtype), tag(coarse, tdim - 1, walls, dtype)
    coarse.name, cell_tags.name, facet_tags.name = "part", "regions", "walls"
    points = [(0, 0, 0), (0.25, 0, 0), (0.5, 0, 0), (0.5, 0.5 * (tdim > 1), 0)]
    targets = {"facets": facet_tags.find(2), "edges": at_random(coarse, 1, 0.2 * (tdim > 1), 1)}
    result = refine_geometric(
        coarse, points, 2, **targets, cell_tags=cell_tags, facet_tags=facet_tags
    )
    assert result.mesh.name == "part"
    for tags, dim, rule in (result.cell_tags, tdim, regions), (result.facet_tags, tdim - 1, walls):
        expected = tag(result.mesh, dim, rule, dtype)
        assert (tags.dim, tags.name) == (dim, rule.__name__)
        np.testing.assert_array_equal(tags.indices, expected.indices)
        np.testing.assert_array_equal(tags.values, expected.values, strict=True)


@pytest.mark.parametrize("ghost_mode", MODES)
@pytest.mark.parametrize("keep_ghosts", [False, True])
def test_a_shared_facet_needs_its_tag_on_one_side_only(keep_ghosts, ghost_mode):
    coarse = meshes.box(COMM, "triangle", 3, ghost_mode=ghost_mode)
    full = tag(coarse, 1, lambda x: 1 + np.rint(6 * x[:, 0]) % 3)
    index_map = coarse.topology.index_map(1)
    shared = np.concatenate(COMM.allgather(index_map.ghosts))
    owned = full.indices < index_map.size_local
    keep = owned
    if keep_ghosts:
        keep = ~owned | ~np.isin(index_map.local_to_global(full.indices), shared)
    partial = mesh.meshtags(coarse, 1, full.indices[keep], full.values[keep])
    result = refine_geometric(coarse, coarse.geometry.x, 2, facet_tags=partial)
    assert measures(result.mesh, result.facet_tags) == pytest.approx(measures(coarse, full))


@pytest.mark.parametrize("ghost_mode", MODES)
@pytest.mark.parametrize("shape", [meshes.lshape, meshes.fichera])
def test_the_same_singularities(shape, ghost_mode):
    def find(comm):
        msh = shape(comm, 2, ghost_mode=ghost_mode)
        cell_tags = tag(msh, msh.topology.dim, lambda x: (x < -0.5).any(axis=1))
        facet_tags = tag(msh, msh.topology.dim - 1, lambda x: (x[:, 0] == -1) & (x[:, 1] > 0))
        found = singularities(msh, cell_tags=cell_tags, facet_tags=facet_tags)
        return found["points"].tolist(), as_set(simplices(msh, 1, found["edges"]))

    points, edges = find(COMM)
    assert len(points) > 4 and (points, edges) == find(SELF)


def test_singularities_on_ranks_without_cells_and_with_a_bad_angle():
    msh = meshes.from_arrays(COMM, "tetrahedron", np.eye(4, 3), [range(4)])
    found = singularities(msh, facet_tags=tag(msh, 2, lambda x: x[:, 2] == 0))
    assert found["points"].tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, 0]]
    with pytest.raises(ValueError, match="in degrees"):
        singularities(msh, angle=200 if COMM.rank == COMM.size - 1 else 30)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"points": [(0, 0), (0.9, 1)]}, ValueError, r"\(0.9, 1.0\) is no vertex.* \(1.0, 1.0\)"),
        ({"points": [(1e-6, 0)]}, ValueError, "no vertex"),
        ({"points": [(0, 0, 1)]}, ValueError, r"\(0.0, 0.0, 1.0\) is no vertex"),
        ({"points": [(0, np.nan)]}, ValueError, "finite"),
        ({"points": [(0, 0, 0, 0)]}, ValueError, r"shape \(n, 2\)"),
        ({"points": "corner"}, TypeError, "real coordinates"),
        ({"layers": -1}, ValueError, "at least 0"),
        ({"layers": 2.5}, TypeError, "integer"),
        ({"sigma": 0}, ValueError, "between 0 and 1"),
        ({"sigma": 1}, ValueError, "between 0 and 1"),
        ({"sigma": np.nan}, ValueError, "between 0 and 1"),
        ({"sigma": "half"}, TypeError, "number"),
        ({"layers": None}, TypeError, "layers must be an integer"),
        ({"sigma": [0.5]}, ValueError, "1 numbers, but there are 2 layers"),
        ({"sigma": [0.5, 1]}, ValueError, "between 0 and 1"),
        ({"edges": [99]}, ValueError, "local indices of this mesh's edges"),
        ({"facets": [-1]}, ValueError, "local indices of this mesh's facets"),
        ({"facets": [True]}, TypeError, "integer indices"),
        ({"edges": [(0.0, 0.0), (1.0, 0.0)]}, TypeError, "integer indices"),
        ({"edges": [(0, 1)]}, ValueError, "list of indices"),
        ({"cell_tags": [1, 2]}, TypeError, "MeshTags"),
    ],
)
def test_bad_input_on_one_rank_is_refused_on_all(change, error, message):
    arguments = {"points": [(0, 0)], "layers": 2} | (change if COMM.rank == COMM.size - 1 else {})
    with pytest.raises(error, match=message):
        refine_geometric(meshes.lshape(COMM), **arguments)


@pytest.mark.skipif(COMM.size == 1, reason="needs two ranks")
def test_ranks_must_agree():
    with pytest.raises(ValueError, match="same layers"):
        refine_geometric(meshes.lshape(COMM), (0, 0), 1 + COMM.rank)


def test_the_tolerance_follows_the_cells():
    with pytest.raises(ValueError, match="no vertex"):
        refine_geometric(meshes.box(COMM, "triangle", 2, scale=1e-9), (1e-10, 0), 1)


def test_wrong_tags_are_refused():
    msh = meshes.lshape(COMM, 2)
    cases = {
        "another mesh": tag(meshes.lshape(COMM, 2), 2, regions),
        "dimension 2, not 1": tag(msh, 1, walls),
        "no entities": mesh.meshtags(msh, 2, np.int32([99]), np.int32([1])),
        "two different values": mesh.meshtags(msh, 2, np.int32([0, 0]), np.int32([1, 2])),
    }
    for message, tags in cases.items():
        with pytest.raises(ValueError, match=message):
            refine_geometric(msh, (0, 0), 1, cell_tags=tags)


def periodic():
    """Return the topology of a ring of three intervals with the geometry of a line."""
    ring = meshes.from_arrays(SELF, "interval", [0, 1, 2], [(0, 1), (1, 2), (2, 0)])
    line = meshes.box(SELF, "interval", 3)
    joined = type(line._cpp_object)(SELF, ring.topology._cpp_object, line.geometry._cpp_object)
    return mesh.Mesh(joined, None)


def test_meshes_that_cannot_be_refined():
    square = meshes.box(COMM, "triangle", 4)
    broken = meshes.lshape(COMM)
    broken.geometry.x[broken.geometry.x[:, 0] == 1] = np.nan
    cases = {
        "quadrilateral cells": meshes.box(COMM, "quadrilateral", 2),
        "hexahedron cells": meshes.box(COMM, "hexahedron", 2),
        "flat": meshes.from_arrays(COMM, "triangle", [(0, 0), (1, 1), (2, 2)], [(0, 1, 2)]),
        "finite": broken,
        "periodic": periodic(),
    }
    for message, msh in cases.items():
        with pytest.raises(ValueError, match=message):
            refine_geometric(msh, (0, 0, 0), 1)
    with pytest.raises(TypeError, match="Mesh, not Refinement"):
        refine_geometric(refine_geometric(square, (0, 0), 1), (0, 0), 1)


@pytest.mark.parametrize(
    ("dtype", "corner", "least"), [(np.float64, 1, 45), (np.float32, 1, 16), (np.float32, 0, 55)]
)
def test_the_limit_of_precision_is_named_and_usable(dtype, corner, least):
    coarse = meshes.box(COMM, "triangle", 1, dtype=dtype)
    with pytest.raises(ValueError, match=f"precision of {np.dtype(dtype)}") as caught:
        refine_geometric(coarse, (corner, corner), 10**12, sigma=0.5)
    limit = int(re.search(r"at most (\d+)", str(caught.value))[1])
    assert limit >= least
    fine = refine_geometric(coarse, (corner, corner), limit, sigma=0.5).mesh
    assert_conforming(fine, coarse)
    assert volumes(simplices(fine)).min() > np.finfo(dtype).tiny
    with pytest.raises(ValueError, match="precision"):
        refine_geometric(coarse, (corner, corner), limit + 1, sigma=0.5)


def test_the_limit_of_precision_at_an_edge():
    coarse = thick_l(COMM, dtype=np.float32)
    edges = where(coarse, 1, lambda x: ~x[:, :, :2].any(axis=(1, 2)))
    with pytest.raises(ValueError, match="at most 9 fit"):
        refine_geometric(coarse, layers=10, edges=edges)
    assert_conforming(refine_geometric(coarse, layers=9, edges=edges).mesh, coarse, 1e-6)


@pytest.mark.parametrize("sigma", [1e-17, 1 - 1e-16])
def test_a_sigma_that_flattens_cells_is_refused(sigma):
    with pytest.raises(ValueError, match="too close to"):
        refine_geometric(meshes.lshape(COMM), (0, 0), 1, sigma=sigma)
