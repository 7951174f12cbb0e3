"""Compare grading factors, to choose the default ``sigma`` of ``refine_geometric``.

Solves -Δu = 1 with u = 0 on the boundary of the L-shape, graded towards all six corners. By
Galerkin orthogonality, the squared error in the energy norm is ∫u - ∫u_h.
"""

import itertools

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.sparse.linalg import spsolve

from dolfinx_nn import refine_geometric

INTEGRAL = 0.21407580269  # ∫u, from degrees 8 and 10 on deeply graded meshes
SIGMAS = (0.1, 0.17, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6)
DEGREES = range(1, 9)
TARGETS = (1e-2, 3e-3, 1e-3, 3e-4, 1e-4)


def lshape():
    x = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1)], float)
    cells = np.array([(0, k, k + 1) for k in range(1, 7)])
    element = basix.ufl.element("Lagrange", "triangle", 1, shape=(2,))
    return mesh.create_mesh(MPI.COMM_SELF, cells, element, x)


def solve(msh, degree):
    """Return the number of DOFs and the relative error in the energy norm."""
    V = fem.functionspace(msh, ("Lagrange", degree))
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    A = fem.assemble_matrix(fem.form(ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx)).to_scipy()
    b = fem.assemble_vector(fem.form(v * ufl.dx)).array
    msh.topology.create_connectivity(1, 2)
    free = np.ones(len(b), bool)
    free[fem.locate_dofs_topological(V, 1, mesh.exterior_facet_indices(msh.topology))] = False
    integral = b[free] @ spsolve(A[free][:, free].tocsc(), b[free])
    return len(b), np.sqrt(abs(1 - integral / INTEGRAL))


def main():
    coarse = lshape()
    corners = [(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (0, -1)]
    print("Fewest DOFs for an error, over degrees and layers | error with p + 1 layers")
    print(
        "sigma" + "".join(f"{t:8.0e}" for t in TARGETS) + " |      p=2      p=4      p=6      p=8"
    )
    for sigma in SIGMAS:
        depth = max(9, round(np.log(1e-6) / np.log(sigma)))
        meshes = [refine_geometric(coarse, corners, n, sigma=sigma).mesh for n in range(depth + 1)]
        runs = {
            (p, n): solve(meshes[n], p) for p, n in itertools.product(DEGREES, range(1, depth + 1))
        }
        fewest = [min((n for n, e in runs.values() if e <= t), default="-") for t in TARGETS]
        errors = "".join(f"{runs[p, p + 1][1]:9.1e}" for p in (2, 4, 6, 8))
        print(f"{sigma:5}" + "".join(f"{n:>8}" for n in fewest) + " |" + errors, flush=True)


if __name__ == "__main__":
    main()
