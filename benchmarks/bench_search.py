"""Awkward points and meshes, as multiples of the time of an interior point. One thread.

Usage: bench_search.py [points] [meshes]
"""

import sys

import cases
import torch
from cases import COMM, fields, meshes
from timing import seconds, table

import dolfinx_nn as dnn
from support.thin import fan

POINTS = 500_000


def cost(net, x):
    """Nanoseconds per point."""
    assert net(x).isfinite().all()
    return 1e9 * seconds(lambda: net(x), 0.1) / len(x)


def interior(u, per_cell=False):
    net = dnn.to_torch(u)
    return cost(net, net.sample(POINTS, per_cell=per_cell)[0])


def points():
    row = table(
        *("Case", "Interior, ns", "DOF coordinates", "Boundary", '`"nearest"`'),
        *("`vmap(grad(net))`", "`jvp`"),
    )
    for name in ("2D P3", "3D P2", "curved triangle P2", "curved tetrahedron P2"):
        u = cases.field(name)
        net = dnn.to_torch(u, outside="nearest")
        x, strict = net.sample(POINTS)[0], dnn.to_torch(u).requires_grad_(False)
        dofs = u.function_space.tabulate_dof_coordinates()[:, : net.gdim].copy()
        low, high = x.min(0).values, x.max(0).values
        spread = torch.rand(POINTS // (5 if net.affine else 50), net.gdim, dtype=x.dtype) - 0.5
        wider = 0.5 * (low + high) + 1.5 * (high - low) * spread
        times = [
            cost(strict, torch.from_numpy(dofs)),
            cost(strict, net.sample(POINTS, boundary=True)[0]),
            cost(net, wider),
            cost(torch.vmap(torch.func.grad(strict)), x),
            cost(lambda x, f=strict: torch.func.jvp(f, (x,), (x,))[1], x),
        ]
        usual = cost(strict, x)
        row(name, usual, *(time / usual for time in times))


def thin_meshes():
    row = table("Mesh", "Cells", "Compared with", "By volume", "By cell")
    flat = ("2D P3", 3)
    thin = [(f"strip 1 by {n:,}, turned", cases.strip(1, n), *flat) for n in (5000, 50_000)]
    thin.append(("strip 10 by 50,000, turned", cases.strip(10, 50_000), *flat))
    thin += [("fan", fan(n), *flat) for n in (10**4, 10**5, 10**6)]
    x, cells = meshes.arrays(meshes.box(COMM, "tetrahedron", (2, 2, 5000)))
    thin += [
        (
            "sheets, turned",
            meshes.from_arrays(COMM, "tetrahedron", cases.turned(x), cells),
            "3D P2",
            2,
        ),
        ("curved layer", cases.curved_layer("triangle", 100, 50), "curved triangle P2", 2),
        ("curved layer", cases.curved_layer("tetrahedron", 16, 40), "curved tetrahedron P2", 2),
        ("curved layer", cases.curved_layer("hexahedron", 16, 40), "curved hexahedron Q2", 2),
        ("sphere", cases.sphere(100), "surface P2", 2),
    ]
    usual = {case: interior(cases.field(case)) for case in {entry[2] for entry in thin}}
    for name, msh, case, degree in thin:
        u, count = fields.random(msh, degree), msh.topology.index_map(msh.topology.dim).size_local
        row(name, f"{count:,}", case, *(interior(u, even) / usual[case] for even in (False, True)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parts = {"points": points, "meshes": thin_meshes}
    for part in sys.argv[1:] or parts:
        parts[part]()
