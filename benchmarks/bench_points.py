"""Search and evaluation of a million points, beside DOLFINx and other libraries, on one thread.

Usage: bench_points.py [CASE or FILE.msh ...]. A peer that is not installed is left out.
"""

import sys
from contextlib import suppress
from pathlib import Path

import cases
import numpy as np
import peers
import torch
from dolfinx import fem
from matplotlib.figure import Figure
from timing import seconds, table

import dolfinx_nn as dnn

POINTS = 10**6


def rate(evaluate, x, expected):
    """Million points per second, on as many points as take about half a second; and the error."""
    count = 1000
    for _ in range(3):
        taken = seconds(lambda n=count: evaluate(x[:n]), 0, 1)
        speed, count = count / taken, int(min(len(x), max(1000, 0.5 * count / taken)))
    count = min(count, 20_000)
    difference = np.reshape(evaluate(x[:count]), (count, -1)) - expected[:count].reshape(count, -1)
    return speed / 1e6, float(np.median(np.abs(difference)))


def others(u, x):
    """The rates of the peers, for a polynomial that they can all represent exactly."""
    V = u.function_space
    size, degree = np.abs(V.mesh.geometry.x).max(), V.ufl_element().degree

    def polynomial(p):
        return (0.5 + (0.25 * p[0] + 0.15 * p[1] + 0.1 * p[2]) * float(1 / size)) ** degree

    same = fem.Function(V)
    same.interpolate(polynomial)
    found = {}
    for name, peer in peers.OTHERS.items():
        try:
            evaluate = peer(same, polynomial)
        except ImportError:
            continue
        if evaluate:
            found[name], error = rate(evaluate, x, polynomial(x.T))
            assert error < 1e-5, f"{name} errs by {error}."
    return found


def draw(results):
    figure = Figure(figsize=(8, 1 + 0.28 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(["dolfinx_nn", "DOLFINx", *peers.OTHERS], "osv^D<>"):
        rates = [row.get(name, np.nan) for row in results.values()]
        axes.semilogx(rates, list(results), marker, label=name)
    axes.set_xlabel("million points per second, one thread")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4)
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/speed.png", dpi=90)


def main(names):
    torch.set_num_threads(1)
    row = table(
        *("Case", "Cells", "M points/s", "Per-cell points, time", "DOLFINx", "Ratio"),
        *("Fastest other peer", "Ratio"),
    )
    # Gmsh crashes once NGSolve has loaded its own OpenCASCADE, so all meshes are made first.
    results, fields = {}, {name: cases.field(name) for name in names}
    for name, u in fields.items():
        net = dnn.to_torch(u)
        x, even = (net.sample(POINTS, per_cell=choice)[0] for choice in (False, True))
        ours, ours_even = (POINTS / seconds(lambda p=p, f=net: f(p)) / 1e6 for p in (x, even))
        padded = np.pad(x.numpy(), ((0, 0), (0, 3 - net.gdim)))
        theirs = np.nan
        # DOLFINx's Newton method gives up on some curved cells.
        with suppress(RuntimeError):
            theirs, error = rate(peers.dolfinx(u), padded, net(x).numpy(force=True))
            assert error < 1e-9, f"DOLFINx differs by {error}."
        found = {}
        if name not in cases.KINDS and net.affine:
            found = others(u, padded)
        best = max(found, key=found.get, default=None)
        last = (f"{found[best]:.2g} {best}", ours / found[best]) if best else ("", "")
        cells = f"{net.space.mesh.ncells:,}"
        row(Path(name).name, cells, ours, ours / ours_even, theirs, ours / theirs, *last)
        results[Path(name).name] = {"dolfinx_nn": ours, "DOLFINx": theirs, **found}
    draw(results)


if __name__ == "__main__":
    main(sys.argv[1:] or cases.CASES)
