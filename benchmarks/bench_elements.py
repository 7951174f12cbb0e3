"""Search and evaluation of a million points for each kind of element, beside DOLFINx.

Usage: bench_elements.py [WORD ...], for the cases whose names hold a word. Rates are in million
points per second, on one thread.
"""

import sys

import basix.ufl
import numpy as np
import peers
import torch
from cases import fields, meshes
from dolfinx import fem
from mpi4py import MPI
from timing import seconds, table

import dolfinx_nn as dnn
from support import elements

POINTS, THEIR_POINTS = 10**6, 20_000
# For each case: the family, the cell and the degree.
CASES = {
    "Nédélec 1, tetrahedra": ("N1curl", "tetrahedron", 1),
    "Nédélec 2, tetrahedra": ("N1curl", "tetrahedron", 2),
    "Nédélec 3, triangles": ("N1curl", "triangle", 3),
    "Nédélec 2, curved triangles": ("N1curl", "triangle", 2),
    "Nédélec 1, distorted hexahedra": ("N1curl", "hexahedron", 1),
    "Raviart-Thomas 2, triangles": ("RT", "triangle", 2),
    "Raviart-Thomas 1, distorted quadrilaterals": ("RT", "quadrilateral", 1),
    "BDM 2, tetrahedra": ("BDM", "tetrahedron", 2),
    "Crouzeix-Raviart, triangles": ("CR", "triangle", 1),
    "Serendipity 3, distorted quadrilaterals": ("serendipity", "quadrilateral", 3),
    "MINI, triangles": ("vector MINI", "triangle", 1),
    "Regge 1, tetrahedra": ("Regge", "tetrahedron", 1),
    "Raviart-Thomas 2 and DG 1, triangles": ("RT and DG", "triangle", 2),
}
# About 100,000 cells of each type.
SIDES = {"triangle": 224, "quadrilateral": 316, "tetrahedron": 26, "hexahedron": 46}


def field(name):
    family, cell, degree = CASES[name]
    curved = {"order": 2, "warp": fields.bend} if "curved" in name else {}
    msh = meshes.box(MPI.COMM_SELF, cell, SIDES[cell], jitter=0.15, **curved)
    if family == "RT and DG":
        parts = elements.make("RT", cell, degree), elements.make("DG", cell, degree - 1)
        return fields.random(msh, basix.ufl.mixed_element(list(parts)))
    return fields.random(msh, elements.make(family, cell, degree))


def with_dolfinx(u: fem.Function):
    """DOLFINx evaluates a mixed Function part by part, after one search."""
    if not u.function_space.ufl_element().is_mixed:
        return peers.dolfinx(u)

    class Parts:
        function_space = u.function_space

        def eval(self, x, cells):
            return np.hstack([part.eval(x, cells) for part in u.split()])

    return peers.dolfinx(Parts())


def main(names):
    torch.set_num_threads(1)
    row = table("Case", "DOFs", "Values", "Gradient", "DOLFINx", "Ratio")
    for name in names:
        u = field(name)
        net, evaluate = dnn.to_torch(u).requires_grad_(False), with_dolfinx(u)
        x, _ = net.sample(POINTS)
        some = np.pad(x[:THEIR_POINTS].numpy(), ((0, 0), (0, 3 - net.gdim)))
        expected = net(x)[:THEIR_POINTS].reshape(THEIR_POINTS, -1).numpy()
        # DOLFINx takes a neighbouring cell for a few points.
        difference = np.median(np.abs(evaluate(some) - expected)) / np.abs(expected).max()
        assert difference < 1e-9, f"DOLFINx differs by {difference}."
        ours, slopes = (POINTS / seconds(lambda f=f, x=x: f(x), 0.3) / 1e6 for f in (net, net.grad))
        theirs = THEIR_POINTS / seconds(lambda f=evaluate, x=some: f(x), 0.3) / 1e6
        row(name, f"{len(u.x.array):,}", ours, slopes, theirs, ours / theirs)


if __name__ == "__main__":
    main([name for name in CASES if any(word in name for word in sys.argv[1:] or [""])])
