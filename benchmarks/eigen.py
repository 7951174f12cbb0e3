"""The first Dirichlet eigenfunction of -Δ on straight tetrahedra, by DOLFINx's spaces and NGSolve.

FFCx is slow to compile and assemble forms of high degree on tetrahedra. On straight cells, each
cell's matrix is a combination of ten reference matrices, so none is needed.
"""

import basix
import numpy as np
from dolfinx import fem, mesh
from petsc4py import PETSc
from scipy import sparse

from support.meshes import arrays

STEPS = 6
"""Of inverse iteration. With the shifts used here, each gains three digits of the eigenvalue."""


def eigenfunction(msh, degree, shift):
    """Return the eigenfunction whose eigenvalue is just above ``shift``."""
    V = fem.functionspace(msh, ("Lagrange", degree))
    X, weights = basix.make_quadrature(msh.basix_cell(), 2 * degree)
    values, *derivatives = V.element.basix_element.tabulate(1, X)[..., 0]
    mass = values.T * weights @ values
    reference = np.array([a.T * weights @ b for a in derivatives for b in derivatives] + [mass])

    x, cells = arrays(msh)
    edges = x[cells[:, 1:]] - x[cells[:, :1]]
    volumes, inverse = np.abs(np.linalg.det(edges))[:, None], np.linalg.inv(edges)
    factors = np.c_[(inverse.mT @ inverse).reshape(-1, 9), np.full(len(cells), -shift)]
    blocks = np.tensordot(volumes * factors, reference, 1)

    u, dofs = fem.Function(V), V.dofmap.list
    msh.topology.create_connectivity(2, 3)
    free = np.ones(len(u.x.array), bool)
    free[fem.locate_dofs_topological(V, 2, mesh.exterior_facet_indices(msh.topology))] = False
    to_cells = sparse.eye_array(len(free), format="csr")[dofs.ravel()][:, free]
    diagonal = sparse.bsr_array((blocks, np.arange(len(cells)), np.arange(len(cells) + 1)))
    A = (to_cells.T.tocsr() @ (diagonal.tocsr() @ to_cells)).sorted_indices()

    csr = A.indptr.astype(PETSc.IntType), A.indices.astype(PETSc.IntType), A.data
    matrix = PETSc.Mat().createAIJ(A.shape, csr=csr, comm=msh.comm)
    matrix.setOption(PETSc.Mat.Option.SPD, True)
    solver = PETSc.PC().create(msh.comm)
    solver.setType("cholesky")
    solver.setFactorSolverType("mumps")
    solver.setOperators(matrix)
    b, w = matrix.createVecs()
    w.set(1)
    for _ in range(STEPS):
        b.array = to_cells.T @ (volumes * (to_cells @ w.array).reshape(dofs.shape) @ mass).ravel()
        solver.apply(b, w)
    u.x.array[free] = w.array
    solver.destroy()
    matrix.destroy()
    return u


def netgen_mesh(shape):
    """Netgen's coarsest mesh of "Thick L" or "Fichera", with the singular entities marked."""
    import ngsolve as ng
    from netgen import occ

    if shape == "Fichera":
        solid = occ.Box((-1, -1, -1), (1, 1, 1)) - occ.Box((0, 0, 0), (2, 2, 2))
    else:
        solid = occ.Box((-1, -1, 0), (1, 1, 1)) - occ.Box((0, -2, -1), (2, 0, 2))
    for edge in solid.edges:
        ends = np.array([list(vertex.p) for vertex in edge.vertices])
        on_axis = np.isclose(ends, 0).all(axis=0)
        edge.hpref = int(on_axis.sum() == 2 if shape == "Fichera" else on_axis[:2].all())
    for vertex in solid.vertices:
        vertex.hpref = int(shape == "Fichera" and np.allclose(list(vertex.p), 0))
    return ng.Mesh(occ.OCCGeometry(solid).GenerateMesh(maxh=10))


def ngsolve_eigenvalue(shape, degree, layers, sigma, shift):
    """Return the number of DOFs and the eigenvalue, after ``RefineHP``."""
    import ngsolve as ng

    msh = netgen_mesh(shape)
    msh.RefineHP(layers, factor=sigma)
    V = ng.H1(msh, order=degree, dirichlet=".*")
    u, v = V.TnT()
    A, M = (
        ng.BilinearForm(integrand * ng.dx, symmetric=True).Assemble().mat
        for integrand in (ng.grad(u) * ng.grad(v) - shift * u * v, u * v)
    )
    inverse = A.Inverse(V.FreeDofs(), inverse="sparsecholesky")
    w, b = A.CreateColVector(), A.CreateColVector()
    w[:] = 1
    for _ in range(STEPS):
        b.data = M * w
        w.data = inverse * b
    return V.ndof, shift + ng.InnerProduct(A * w, w) / ng.InnerProduct(M * w, w)
