"""Tags and time series for tests."""

import numpy as np
from dolfinx import fem, mesh

from support import oracle

TIMES = np.array([-1.0, -0.3, 0.1, 0.15, 2.0])


def tagged(msh):
    """Tags on a regular mesh of the unit square.

    Cells have 0 up to x = 0.25, 70,001 up to x = 0.75, and then none. The facets at x = 0 have 1,
    and those at y = 0.5 have 2.
    """

    def tags(dim, markers):
        found = [mesh.locate_entities(msh, dim, marker) for marker in markers.values()]
        indices, values = np.concatenate(found), np.repeat(list(markers), [len(f) for f in found])
        order = np.argsort(indices)
        return mesh.meshtags(msh, dim, indices[order], values[order].astype(np.int32))

    cells = {0: lambda x: x[0] < 0.26, 70_001: lambda x: abs(x[0] - 0.5) < 0.26}
    facets = {1: lambda x: x[0] < 1e-9, 2: lambda x: abs(x[1] - 0.5) < 1e-9}
    return {"material": tags(2, cells), "walls": tags(1, facets)}


def steps(V, dtype=np.float64):
    """A random Function for each of ``TIMES``."""
    return [oracle.randomise(fem.Function(V, dtype=dtype), seed) for seed in range(len(TIMES))]


def between(values, t):
    """Interpolate ``(steps, n, ...)`` values at one time for each of the ``n`` points."""
    t = np.broadcast_to(t, values.shape[1])
    hats = np.array([np.interp(t, TIMES, unit) for unit in np.eye(len(TIMES))])
    return np.einsum("sn,sn...->n...", hats, values)
