"""Which Functions and meshes are taken."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import cpp, fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import fields, meshes

COMM = MPI.COMM_SELF


def test_equal_spaces_may_be_built_separately():
    msh = meshes.box(COMM, "triangle", 2)
    steps = [fields.random(msh, 2, seed=seed) for seed in range(2)]
    assert dnn.verify(dnn.to_torch(steps), steps).ok


def test_other_spaces_are_refused():
    msh = meshes.box(COMM, "triangle", 2)
    w = fields.random(msh, basix.ufl.mixed_element([fields.lagrange(msh, 3)] * 2))
    u = fields.random(msh, 3)
    for pair in (
        [u, fields.random(msh, 3, variant="equispaced")],
        [u, fields.random(meshes.box(COMM, "triangle", 2, scale=2.0), 3)],
        [w.sub(0), w.sub(1)],
    ):
        with pytest.raises(ValueError, match="not in the space of the first|different meshes"):
            dnn.to_torch(pair)


@pytest.mark.skipif(meshes.OLD, reason="DOLFINx 0.10 builds such spaces by other calls.")
def test_mixed_cell_types_are_refused_by_name():
    kinds = mesh.CellType.triangle, mesh.CellType.quadrilateral
    x = np.array([[0, 0], [1, 0], [0, 1], [1, 1], [2, 0.5]], float)
    cells = [np.array([1, 3, 4]), np.array([0, 1, 2, 3])]
    maps = [fem.coordinate_element(kind, 1)._cpp_object for kind in kinds]
    partitioner = mesh.create_cell_partitioner(mesh.GhostMode.none, 2)
    raw = cpp.mesh.create_mesh(COMM, cells, maps, x, partitioner, 2)
    elements = [basix.ufl.element("Lagrange", kind.name, 1) for kind in kinds]
    built = [fem.finiteelement(k, e, np.float64)._cpp_object for k, e in zip(kinds, elements)]
    space = cpp.fem.FunctionSpace_float64(
        raw, built, cpp.fem.create_dofmaps(COMM, raw.topology, built)
    )
    msh = mesh.Mesh(raw, ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 1, shape=(2,))))
    V = fem.FunctionSpace(msh, elements[0], space)
    for call in (dnn.to_torch, lambda V: dnn.to_function(lambda x: x[:, 0], V)):
        with pytest.raises(ValueError, match="mixed cell types.*triangle and quadrilateral"):
            call(V)
