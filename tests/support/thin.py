"""Meshes of thin cells that follow no axis."""

import numpy as np
from mpi4py import MPI

from support import meshes

COMM = MPI.COMM_SELF


def fan(n):
    angles, k = np.arange(n) * 2 * np.pi / n, np.arange(n)
    x = np.vstack([[0, 0], np.column_stack([np.cos(angles), np.sin(angles)])])
    return meshes.from_arrays(COMM, "triangle", x, np.column_stack([0 * k, 1 + k, 1 + (k + 1) % n]))


def layer(x):
    """A curved boundary layer, whose first cells are 10,000 times as long as thick."""
    radius, angle = 1 + 1e-5 * np.expm1(8 * x[:, -1]), x[:, 0]
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle), *x.T[1:-1]])


THIN = {
    "fan": lambda: fan(2000),
    "strip": lambda: meshes.box(COMM, "triangle", (2, 2000), warp=lambda x: x @ [[1, 1], [-1, 1]]),
    "layer": lambda: meshes.box(COMM, "triangle", (10, 20), order=2, warp=layer),
    "layer in 3D": lambda: meshes.box(COMM, "tetrahedron", (4, 2, 12), order=2, warp=layer),
}
