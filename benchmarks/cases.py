"""The fields on which speed is measured."""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import dolfinx_nn as dnn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import fields, meshes  # noqa: E402
from support.thin import fan  # noqa: E402

COMM = MPI.COMM_SELF


def graded(coarse, layers):
    return dnn.refine_geometric(coarse, np.zeros(3), layers, sigma=0.17).mesh


def unstructured(dim, size):
    """A Gmsh mesh of a plate or a block with a round hole, three times finer at the hole."""
    import gmsh
    from dolfinx.io.gmsh import model_to_mesh

    gmsh.initialize(interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    occ = gmsh.model.occ
    if dim == 2:
        body, hole = occ.addRectangle(0, 0, 0, 2, 1), occ.addDisk(0.6, 0.5, 0, 0.2, 0.2)
    else:
        body, hole = occ.addBox(0, 0, 0, 2, 1, 1), occ.addSphere(0.6, 0.5, 0.5, 0.2)
    occ.cut([(dim, body)], [(dim, hole)])
    occ.synchronize()
    gmsh.model.addPhysicalGroup(dim, [body])
    gmsh.option.setNumber("Mesh.MeshSizeMax", size)
    gmsh.option.setNumber("Mesh.MeshSizeFromCurvature", 3 * 2 * np.pi * 0.2 / size)
    gmsh.model.mesh.generate(dim)
    msh = model_to_mesh(gmsh.model, COMM, 0, gdim=dim).mesh
    gmsh.finalize()
    return msh


def turned(x, angle=0.5):
    x = x.copy()
    for axis in range(1, x.shape[1]):
        z = (x[:, 0] + 1j * x[:, axis]) * np.exp(1j * angle)
        x[:, 0], x[:, axis] = z.real, z.imag
    return x


def boundary_layer(x):
    """Cells of aspect 1,000 along a wall that follows no axis."""
    return turned(np.column_stack([x[:, 0], np.expm1(9.1 * x[:, 1]) / np.expm1(9.1)]))


def many_corners():
    coarse = meshes.box(COMM, "triangle", 60, jitter=0.15)
    corners = np.random.default_rng(0).permutation(coarse.geometry.x)[:200]
    return dnn.refine_geometric(coarse, corners, 12).mesh


def curved(cell, n):
    return meshes.box(COMM, cell, n, jitter=0.1, order=2, warp=fields.bend)


def strip(columns, rows):
    return meshes.box(COMM, "triangle", (columns, rows), warp=lambda x: turned(x, np.pi / 4))


def curved_layer(cell, n, rows):
    """Layers around a circle or sphere, of degree 2. The first has an aspect ratio of 10,000."""

    def warp(x):
        growth, longitude = np.log(1e4), 1.5 * x[:, 0]
        radius = 1 + 1.5 / n / 1e4 * np.expm1(growth * x[:, -1]) / np.expm1(growth / rows)
        latitude = 1.5 * (x[:, 1] - 0.5) * (x.shape[1] == 3)
        flat = np.cos(latitude) * [np.cos(longitude), np.sin(longitude)]
        return (radius * [*flat, np.sin(latitude)])[: x.shape[1]].T

    return meshes.box(COMM, cell, (n, n, rows)[cell == "triangle" :], order=2, warp=warp)


def sphere(n):
    """A closed surface: the sides of a cube, blown up."""
    x, cells = meshes.arrays(meshes.box(COMM, "triangle", n))
    x = np.round(2 * n * x - n)
    sides = [(np.insert(x, axis, side, axis=1), cells) for axis in range(3) for side in (-n, n)]
    x, cells = meshes.merged(*sides)
    return meshes.from_arrays(COMM, "triangle", x / np.linalg.norm(x, axis=1)[:, None], cells)


def thin():
    """Names, meshes of thin cells, the ordinary cases to compare them with, and degrees."""
    x, cells = meshes.arrays(meshes.box(COMM, "tetrahedron", (2, 2, 5000)))
    sizes = (1, 5000), (1, 50_000), (10, 50_000)
    return [
        *((f"strip {m} by {n:,}, turned", strip(m, n), "2D P3", 3) for m, n in sizes),
        *(("fan", fan(n), "2D P3", 3) for n in (10**4, 10**5, 10**6)),
        ("sheets, turned", meshes.from_arrays(COMM, "tetrahedron", turned(x), cells), "3D P2", 2),
        ("curved layer", curved_layer("triangle", 100, 50), "curved triangle P2", 2),
        ("curved layer", curved_layer("tetrahedron", 16, 40), "curved tetrahedron P2", 2),
        ("curved layer", curved_layer("hexahedron", 16, 40), "curved hexahedron Q2", 2),
        ("sphere", sphere(100), "surface P2", 2),
    ]


# name: (makes the mesh, degree, options of the field)
STANDARD = {
    "2D P1": (lambda: meshes.lshape(COMM, 200, 0.15), 1, {}),
    "2D P3": (lambda: meshes.lshape(COMM, 100, 0.15), 3, {}),
    "3D P1": (lambda: meshes.fichera(COMM, 20, 0.15), 1, {}),
    "3D P2": (lambda: meshes.fichera(COMM, 15, 0.15), 2, {}),
    "2D hp P8": (lambda: graded(meshes.lshape(COMM), 10), 8, {}),
    "3D hp P5": (lambda: graded(meshes.fichera(COMM), 11), 5, {}),
}
UNEVEN = {
    "Gmsh 2D P2": (lambda: unstructured(2, 0.008), 2, {}),
    "Gmsh 3D P2": (lambda: unstructured(3, 0.06), 2, {}),
    "boundary layer P2": (lambda: meshes.box(COMM, "triangle", 200, warp=boundary_layer), 2, {}),
    "thin slab P1": (
        lambda: meshes.box(
            COMM, "tetrahedron", (100, 100, 2), warp=lambda x: turned(x * [1, 1, 1e-3])
        ),
        1,
        {},
    ),
    "200 corners P4": (many_corners, 4, {}),
    "2D P16": (lambda: meshes.lshape(COMM, 4, 0.15), 16, {}),
}
KINDS = {
    "quadrilateral Q2": (lambda: meshes.box(COMM, "quadrilateral", 300, jitter=0.15), 2, {}),
    "hexahedron Q2": (lambda: meshes.box(COMM, "hexahedron", 35, jitter=0.15), 2, {}),
    "curved triangle P2": (lambda: curved("triangle", 200), 2, {}),
    "curved tetrahedron P2": (lambda: curved("tetrahedron", 20), 2, {}),
    "curved hexahedron Q2": (lambda: curved("hexahedron", 20), 2, {}),
    "prism P2": (lambda: meshes.box(COMM, "prism", 25, jitter=0.15), 2, {}),
    "pyramid P1": (lambda: meshes.box(COMM, "pyramid", 20, jitter=0.1), 1, {}),
    "surface P2": (lambda: meshes.box(COMM, "triangle", 200, warp=fields.dome), 2, {}),
    "DG2": (lambda: meshes.lshape(COMM, 100, 0.15), 2, {"discontinuous": True}),
    "vector P2": (lambda: meshes.lshape(COMM, 100, 0.15), 2, {"shape": (2,)}),
    "complex P2": (lambda: meshes.lshape(COMM, 100, 0.15), 2, {"dtype": np.complex128}),
}
CASES = STANDARD | UNEVEN | KINDS


def field(name):
    """A Function with random coefficients: a case's, or of degree 2 on a Gmsh file."""
    if name.endswith(".msh"):
        from dolfinx.io.gmsh import read_from_msh

        msh = read_from_msh(name, COMM).mesh
        if not msh.geometry.x[:, 2].any():
            msh = read_from_msh(name, COMM, gdim=2).mesh
        return fields.random(msh, 2)
    make, degree, options = CASES[name]
    return fields.random(make(), degree, **options)
