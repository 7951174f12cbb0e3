"""Awkward points and meshes, as multiples of the time of an interior point. One thread.

Usage: bench_search.py [points] [meshes] [FILE.msh ...]
"""

import sys

import cases
import torch
from cases import fields
from timing import seconds, table

import dolfinx_nn as dnn

POINTS = 500_000


def cost(net, x):
    """Nanoseconds per point."""
    assert net(x).isfinite().all()
    return 1e9 * seconds(lambda: net(x), 0.1) / len(x)


def interior(u, per_cell=False):
    net = dnn.to_torch(u)
    return cost(net, net.sample(POINTS, per_cell=per_cell)[0])


def points(files):
    row = table(
        *("Case", "Interior, ns", "DOF coordinates", "Boundary", '`"nearest"`'),
        *("`vmap(grad(net))`", "`jvp`"),
    )
    names = "2D P3", "3D P2", "hexahedron Q2", "curved triangle P2", "curved tetrahedron P2"
    found = {name: cases.field(name) for name in (*names, "surface P2", *files)}
    for name in names[:2]:
        found[f"{name}, turned"] = u = cases.field(name)
        x = u.function_space.mesh.geometry.x[:, : u.function_space.mesh.geometry.dim]
        x[:] = cases.turned(x)
    for name, u in found.items():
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


def thin_meshes(_):
    row = table("Mesh", "Cells", "Compared with", "By volume", "By cell")
    thin = cases.thin()
    usual = {case: interior(cases.field(case)) for case in {entry[2] for entry in thin}}
    for name, msh, case, degree in thin:
        u, count = fields.random(msh, degree), msh.topology.index_map(msh.topology.dim).size_local
        row(name, f"{count:,}", case, *(interior(u, even) / usual[case] for even in (False, True)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parts = {"points": points, "meshes": thin_meshes}
    for part in [name for name in sys.argv[1:] if name in parts] or parts:
        parts[part]([name for name in sys.argv[1:] if name not in parts])
