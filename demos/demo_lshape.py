"""Solve Poisson's equation on a graded L-shape, and convert the solution into a network.

Run with ``mpiexec -n 2 python demos/demo_lshape.py``.
"""

import time

import numpy as np
from common import QUICK, boundary_values, diffusion, lshape, paint, panels, save
from dolfinx import fem, geometry
from matplotlib.colors import LogNorm
from mpi4py import MPI

import dolfinx_nn as dnn

comm = MPI.COMM_WORLD

# The solution of -Δu = 1 is singular at the corners, so grade the mesh towards them.
corners = [(0, 0), (1, 0), (1, 1), (-1, 1), (-1, -1), (0, -1)]
msh = dnn.refine_geometric(lshape(), corners, layers=7).mesh
V = fem.functionspace(msh, ("Lagrange", 6))
uh = diffusion(V, boundary_values(V)).solve()

# Each rank converts its own cells, and then all hold the whole network.
net = dnn.to_torch(uh)
report = dnn.verify(net, uh)
assert report.ok

# DOLFINx evaluates in a rank's own cells only, so compare the speed on rank 0's.
owned = msh.topology.index_map(2).size_local
own_cells = dnn.entities(msh, 2, np.arange(owned if comm.rank == 0 else 0))
dof_x = comm.gather(V.tabulate_dof_coordinates()[: V.dofmap.index_map.size_local])
dof_values = comm.gather(uh.x.array[: V.dofmap.index_map.size_local])
tree = geometry.bb_tree(msh, 2)

if comm.rank == 0:
    print(f"{net}\nconverted on {comm.size} ranks\n\n{report}\n")
    points, weights = net.quadrature(6)
    integral = (weights @ net(points)).item()
    print(f"integral of u: {integral:.9f} (exact: 0.214075803)")
    assert abs(integral - 0.21407580269) < 1e-7

    def with_dolfinx(x):
        cells = geometry.compute_colliding_cells(
            msh, geometry.compute_collisions_points(tree, x), x
        )
        return uh.eval(x, cells.array[cells.offsets[:-1]])

    def rate(evaluate, x):
        evaluate(x)
        start = time.perf_counter()
        evaluate(x)
        return len(x) / (time.perf_counter() - start) / 1e6

    x, _ = net.sample(10**5 if QUICK else 10**6, cells=own_cells)
    ours, theirs = rate(net, x), rate(with_dolfinx, np.pad(x[:20_000], ((0, 0), (0, 1))))
    print(f"million points/s: network {ours:.1f}, DOLFINx {theirs:.2f} ({ours / theirs:.0f} times)")

    figure, (left, middle, right) = panels(3)
    left.triplot(*net.space.mesh.x.T, net.space.mesh.nodes, color="black", linewidth=0.4)
    left.set(title="graded mesh", aspect="equal")
    paint(middle, net, "network")
    x = np.concatenate(dof_x)
    difference = np.abs(net(x).detach().numpy() - np.concatenate(dof_values))
    dots = right.scatter(*x.T[:2], 3, np.maximum(difference, 1e-19), norm=LogNorm(1e-19, 1e-15))
    figure.colorbar(dots, shrink=0.8)
    right.set(title="|network - DOLFINx| at the DOFs", aspect="equal")
    save(figure, "lshape")
