"""Build a wide tree of boxes. Those around thin cells are turned, so that they hardly overlap."""

from __future__ import annotations

import numpy as np

from dolfinx_nn._geometry.geometry import Geometry
from dolfinx_nn._space import Floats, Ints

FANOUT = 8
_SAMPLES = 32


def build_levels(
    geometry: Geometry, order: Ints
) -> tuple[list[tuple[Floats, Floats]], Ints, Floats]:
    """The tables ``levels``, ``leaves`` and ``sizes`` of a :class:`TensorIndex`.

    Args:
        geometry: The cells.
        order: Their order in a balanced binary tree.
    """
    mesh, ncells = geometry.mesh, len(order)
    if ncells == 0:
        return [], order, np.empty(0)
    count = 1 << ((ncells - 1) // FANOUT).bit_length()
    # All leaves get equally many cells, by repeating some.
    ends = np.arange(count + 1)[:, None] * ncells // count
    leaves = order[np.minimum(ends[:-1] + np.arange(-(-ncells // count)), ends[1:] - 1)].ravel()
    x = mesh.x.T.take(mesh.nodes[leaves].T, axis=1)
    bulge = geometry.bulge[leaves].T if len(geometry.bulge) else np.zeros_like(x[:, 0])
    low, high = x.min(axis=1) - bulge, x.max(axis=1) + bulge
    sizes = np.empty(ncells)
    sizes[leaves] = (high - low).max(axis=0)

    levels, boxes, anchors = [], np.vstack([0.5 * (low + high), 0.5 * (high - low)]), x[:, 0]
    while True:
        levels.append((_by_parent(boxes, count), _by_parent(anchors, count)))
        if count == 1:
            return levels[::-1], leaves, sizes
        low = low.reshape(mesh.gdim, count, -1).min(axis=2)
        high = high.reshape(mesh.gdim, count, -1).max(axis=2)
        boxes = _enclose(x.reshape(*x.shape[:2], count, -1), bulge, low, high)
        anchors = anchors.reshape(mesh.gdim, count, -1)[:, :, 0]
        count = max(count // FANOUT, 1)


def _by_parent(table: Floats, parents: int) -> Floats:
    return table.reshape(len(table), parents, -1).transpose(1, 0, 2)


def _enclose(x: Floats, bulge: Floats, low: Floats, high: Floats) -> Floats:
    """``(entries, groups)``: a box around each group of ``(gdim, nodes, groups, cells)`` nodes.

    The box from ``low`` to ``high`` is kept, unless one along the principal axes is far smaller.
    """
    gdim, _, count, ncells = x.shape
    centre, half = 0.5 * (low + high), 0.5 * (high - low)

    def offsets(groups: Ints | slice, step: int) -> Floats:
        own = x[:, :, groups, ::step] - centre[:, None, groups, None]
        return own.transpose(2, 0, 1, 3).reshape(own.shape[2], gdim, -1)

    spread = offsets(slice(None), 1 + ncells // _SAMPLES) / half.max(axis=0)[:, None, None]
    spread -= spread.mean(axis=2, keepdims=True)
    moments = spread @ spread.transpose(0, 2, 1)
    upright = np.diagonal(moments, axis1=1, axis2=2).prod(axis=1)
    turned = np.flatnonzero(np.linalg.det(moments) < 0.05 * upright)
    if not len(turned):
        return np.vstack([centre, half])
    axes = np.tile(np.eye(gdim), (count, 1, 1))
    axes[turned] = np.linalg.eigh(moments[turned])[1].transpose(0, 2, 1)
    along = axes[turned] @ offsets(turned, 1)
    least, most = along.min(axis=2), along.max(axis=2)
    margin = bulge.reshape(gdim, count, -1).max(axis=2)[:, turned]
    half[:, turned] = 0.5 * (most - least).T + np.einsum("gaj,jg->ag", abs(axes[turned]), margin)
    centre[:, turned] += np.einsum("gaj,ga->jg", axes[turned], 0.5 * (least + most))
    return np.vstack([centre, half, axes.reshape(count, -1).T])
