"""Errors on meshes graded towards edges and facets, beside NGSolve, and the cost of their points.

Give any of ``eigenvalues``, ``layers`` and ``points`` to run only those tables. Each error is
computed from the network, by its own quadrature.
"""

import sys

import numpy as np
import torch
import ufl
from cases import COMM, fields, meshes
from dolfinx import fem, mesh
from eigen import eigenfunction, netgen_mesh, ngsolve_eigenvalue
from scipy.integrate import quad
from scipy.sparse.linalg import spsolve
from timing import seconds, table

import dolfinx_nn as dnn
from support.refinement import thick_l

EXACT = {"Thick L": 9.639723844021941 + np.pi**2, "Fichera": 10.532054}
"""The first is the L-shape's plus π². The second is extrapolated from NGSolve's, to about 1e-7."""
RUNS = {
    "Thick L": [
        ("cubes", 8, 0, 0.25),
        ("cubes", 8, 6, 0.25),
        ("cubes", 7, 5, 0.22),
        ("cubes", 7, 4, (0.27, 0.2, 0.12, 0.06)),
        ("Netgen", 8, 5, 0.2),
        ("NGSolve", 7, 7, 0.25),
        ("NGSolve", 8, 5, 0.2),
    ],
    "Fichera": [
        ("cubes", 5, 4, 0.25),
        ("cubes", 5, 3, (0.25, 0.15, 0.08)),
        ("cubes", 6, 4, (0.25, 0.15, 0.1, 0.05)),
        ("Netgen", 5, 5, 0.25),
        ("NGSolve", 5, 5, 0.25),
        ("NGSolve", 5, 4, 0.25),
    ],
}


def fichera():
    """Six tetrahedra in each of the seven cubes, all with a vertex at the origin."""
    x, cells = meshes.arrays(meshes.box(COMM, "tetrahedron", 1))
    cubes = [(x * (2 * np.array(octant) - 1), cells) for octant in np.ndindex(2, 2, 2)]
    return meshes.from_arrays(COMM, "tetrahedron", *meshes.merged(*cubes[:-1]))


def coarse_mesh(shape, source):
    if source == "cubes":
        return fichera() if shape == "Fichera" else thick_l(COMM)
    theirs = netgen_mesh(shape).ngmesh
    cells = theirs.Elements3D().NumPy()["nodes"][:, :4] - 1
    return meshes.from_arrays(COMM, "tetrahedron", theirs.Coordinates(), cells)


def exterior(msh):
    msh.topology.create_connectivity(msh.topology.dim - 1, msh.topology.dim)
    return mesh.exterior_facet_indices(msh.topology)


@torch.no_grad()
def squared_norms(u):
    """Return the integrals of |grad u|² and u², from the network."""
    net = dnn.to_torch(u)
    x, weights = net.quadrature(2 * u.function_space.element.basix_element.degree)
    return (weights @ net.grad(x).square().sum(-1)).item(), (weights @ net(x).square()).item()


def eigenvalues():
    row = table("Domain", "Code", "Coarse mesh", "Degree", "Layers", "sigma", "DOFs", "Error")
    for shape, runs in RUNS.items():
        shift = 0.99 * EXACT[shape]
        for source, degree, layers, sigma in runs:
            if source == "NGSolve":
                names = "NGSolve", "Netgen"
                dofs, value = ngsolve_eigenvalue(shape, degree, layers, sigma, shift)
            else:
                names, coarse = ("dolfinx_nn", source), coarse_mesh(shape, source)
                found = dnn.singularities(coarse)
                msh = dnn.refine_geometric(coarse, layers=layers, sigma=sigma, **found).mesh
                u = eigenfunction(msh, degree, shift)
                assert dnn.verify(dnn.to_torch(u), u).ok
                dofs, value = len(u.x.array), np.divide(*squared_norms(u))
            error = f"{value / EXACT[shape] - 1:.1e}"
            row(shape, *names, degree, layers, sigma, f"{dofs:,}", error)


def layer_energy(eps):
    """The integral of ε² |grad w|² + w² on the L-shape, for w = 1 - u, up to exp(-1 / ε).

    It equals that of w, and follows from the heat content of a polygon: each side adds ε times its
    length, and each corner takes away ε² times a function of its angle.
    """

    def corner(a):
        return quad(
            lambda s: 4 * np.sinh((np.pi - a) * s) / np.sinh(np.pi * s) / np.cosh(a * s), 0, 30
        )[0]

    return 8 * eps - eps**2 * (5 * corner(np.pi / 2) + corner(3 * np.pi / 2))


def boundary_layer(msh, degree, eps):
    """Solve -ε² Δu + u = 1, and return the DOFs and the error relative to the energy of 1 - u."""
    V = fem.functionspace(msh, ("Lagrange", degree))
    u, v, diffusion = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Constant(msh, eps**2)
    form = fem.form((diffusion * ufl.inner(ufl.grad(u), ufl.grad(v)) + u * v) * ufl.dx)
    A, w = fem.assemble_matrix(form).to_scipy(), fem.Function(V)
    w.x.array[fem.locate_dofs_topological(V, 1, exterior(msh))] = 1
    free = w.x.array == 0
    w.x.array[free] = spsolve(A[free][:, free].tocsc(), -(A @ w.x.array)[free])
    # By Galerkin orthogonality, the excess energy is the squared error.
    energy = np.dot([eps**2, 1], squared_norms(w))
    return f"{len(free):,}", f"{np.sqrt(energy / layer_energy(eps) - 1):.1e}"


def layers():
    row = table("ε", "Layers", "DOFs, facets", "Error", "DOFs, facets and corners", "Error")
    coarse = meshes.lshape(COMM)
    corners = [(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (0, -1)]
    for eps in 1e-2, 1e-3, 1e-4, 1e-5, 1e-6:
        count, entries = int(np.ceil(np.log(eps) / np.log(0.25))) + 1, []
        for points in (), corners:
            msh = dnn.refine_geometric(coarse, points, count, facets=exterior(coarse)).mesh
            entries += boundary_layer(msh, 6, eps)
        row(f"{eps:.0e}", count, *entries)


def point_times(msh, n=500_000):
    """Nanoseconds for a P3 value, at points spread evenly over the volume and over the cells."""
    net = dnn.to_torch(fields.random(msh, 3))
    rng, (x, cells) = np.random.default_rng(0), meshes.arrays(msh)
    weights = rng.dirichlet(np.ones(cells.shape[1]), n)
    per_cell = np.einsum("nv,nvg->ng", weights, x[rng.choice(cells, n)])
    with torch.no_grad():
        samples = net.sample(n)[0], torch.from_numpy(per_cell)
        return [1e9 * seconds(lambda points=points: net(points)) / n for points in samples]


def points():
    row = table("Mesh", "Cells", "Ungraded, ns", "Ratio by volume", "Ratio by cell")
    torch.set_num_threads(1)
    x, cells = meshes.arrays(fichera())
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    beam, lshape = thick_l(COMM), meshes.lshape(COMM)
    turned = meshes.from_arrays(COMM, "tetrahedron", x @ rotation, cells)
    for name, coarse, count, targets in [
        ("Thick L, edge", beam, 6, dnn.singularities(beam)),
        ("Fichera off the axes, corner and edges", turned, 6, dnn.singularities(turned)),
        ("Thick L, facets", beam, 6, {"facets": exterior(beam)}),
        ("L-shape, facets and corner", lshape, 10, {"points": (0, 0), "facets": exterior(lshape)}),
    ]:
        msh = dnn.refine_geometric(coarse, layers=count, **targets).mesh
        tdim = msh.topology.dim
        size = msh.topology.index_map(tdim).size_local
        n = round((size / 42) ** (1 / 3) if tdim == 3 else (size / 6) ** 0.5)
        plain = point_times((meshes.fichera if tdim == 3 else meshes.lshape)(COMM, n, 0.15))[0]
        row(name, f"{size:,}", plain, *(time / plain for time in point_times(msh)))


if __name__ == "__main__":
    tables = {table.__name__: table for table in (eigenvalues, layers, points)}
    for name in sys.argv[1:] or tables:
        tables[name]()
