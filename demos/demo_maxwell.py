"""Reach the first Maxwell eigenvalue of the L-shape, as a Rayleigh quotient of the network.

The mode is unbounded at the corner, like r^(-1/3), and no Lagrange space converges to it. Nédélec
elements do, and on a geometric mesh they converge exponentially.
"""

import numpy as np
import ufl
from common import QUICK, boundary_values, lshape, paint, panels, save
from dolfinx import fem
from matplotlib.colors import LogNorm
from mpi4py import MPI
from scipy.sparse.linalg import eigsh

import dolfinx_nn as dnn

EXACT = 1.47562182408  # M. Dauge's benchmark


def first_mode(degree, layers):
    """Solve curl curl E = λ E, with no tangential component on the boundary."""
    msh = dnn.refine_geometric(lshape(MPI.COMM_SELF), (0, 0), layers, sigma=0.3).mesh
    V = fem.functionspace(msh, ("N1curl", degree))
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    free = np.delete(
        np.arange(V.dofmap.index_map.size_local), boundary_values(V)[0].dof_indices()[0]
    )
    stiffness, mass = (
        fem.assemble_matrix(fem.form(ufl.inner(a, b) * ufl.dx)).to_scipy()[free][:, free]
        for a, b in ((ufl.curl(u), ufl.curl(v)), (u, v))
    )
    E = fem.Function(V, name="E")
    # The shift keeps clear of the gradients, whose eigenvalue is 0.
    E.x.array[free] = eigsh(stiffness, 1, mass, sigma=1.5, v0=np.ones(len(free)))[1][:, 0]
    return E


def curl(net, x):
    gradient = net.grad(x)
    return gradient[:, 1, 0] - gradient[:, 0, 1]


print(f"{'degree':>6}{'layers':>8}{'DOFs':>8}{'Rayleigh quotient':>20}{'error':>10}")
sizes, errors = [], []
for degree in [6] if QUICK else range(2, 7):
    layers = 2 * degree - 2
    E = first_mode(degree, layers)
    net = dnn.to_torch(E)
    assert dnn.verify(net, E).ok
    x, weights = net.quadrature(2 * degree)
    quotient = (weights @ curl(net, x).square() / (weights @ net(x).square().sum(1))).item()
    sizes.append(len(E.x.array))
    errors.append(abs(quotient - EXACT))
    print(f"{degree:6}{layers:8}{sizes[-1]:8}{quotient:20.11f}{errors[-1]:10.1e}")
assert errors[-1] < 1e-7

figure, (left, middle, right) = panels(3)
paint(left, net, "|E|", lambda x: net(x).norm(dim=1), norm=LogNorm(0.1, 5))
paint(middle, net, "curl E", lambda x: curl(net, x), cmap="RdBu")
right.semilogy(np.cbrt(sizes), errors, "o-")
right.set(title="error of the eigenvalue", xlabel="cube root of the DOFs")
save(figure, "maxwell")
