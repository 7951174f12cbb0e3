"""Build a wide tree of boxes. Those around thin cells are turned, so that they hardly overlap."""

from __future__ import annotations

import numpy as np

from dolfinx_nn._geometry.geometry import Geometry
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._space import Floats, Ints

FANOUT = 8
_SAMPLES = 32


def build_levels(
    geometry: Geometry, neighbours: Ints
) -> tuple[list[tuple[Floats, Floats]], Ints, Floats]:
    """The tables ``levels``, ``leaves`` and ``sizes`` of a :class:`TensorIndex`."""
    mesh, ncells = geometry.mesh, geometry.mesh.ncells
    if ncells == 0:
        return [], np.empty(0, np.int32), np.empty(0)
    count = 1 << ((ncells - 1) // FANOUT).bit_length()
    vertices = mesh.nodes[:, : len(CELLS[mesh.cell].vertices)]
    leaves = _halve(mesh.x.T.take(vertices.T, axis=1).mean(axis=1), count)
    x = mesh.x.T.take(mesh.nodes[leaves].T, axis=1)
    bulge = geometry.bulge[leaves].T if len(geometry.bulge) else np.zeros_like(x[:, 0])
    low, high = x.min(axis=1) - bulge, x.max(axis=1) + bulge
    sizes = np.empty(ncells)
    sizes[leaves] = (high - low).max(axis=0)

    # Anchors on the boundary give the tightest bounds on the distance of a point outside.
    outer = np.zeros(len(mesh.x), bool)
    cells, facets = np.nonzero(neighbours < 0)
    outer[vertices[cells][CELLS[mesh.cell].incidence[facets] > 0]] = True
    anchors = vertices[leaves, outer[vertices].argmax(axis=1)[leaves]]

    levels, boxes = [], np.vstack([0.5 * (low + high), 0.5 * (high - low)])
    while True:
        levels.append((_by_parent(boxes, count), _by_parent(mesh.x[anchors].T, count)))
        if count == 1:
            return levels[::-1], leaves, sizes
        low = low.reshape(mesh.gdim, count, -1).min(axis=2)
        high = high.reshape(mesh.gdim, count, -1).max(axis=2)
        boxes = _enclose(x.reshape(*x.shape[:2], count, -1), bulge, low, high)
        anchors = anchors.reshape(count, -1)
        offsets = abs(mesh.x.T[:, anchors] - 0.5 * (low + high)[:, :, None]).sum(axis=0)
        anchors = anchors[
            np.arange(count), np.where(outer[anchors], offsets, np.inf).argmin(axis=1)
        ]
        count = max(count // FANOUT, 1)


def _halve(centres: Floats, count: int) -> Ints:
    """Halve groups of cells along their widest axis, until there are ``count`` of equal size.

    For that, some cells are repeated.
    """
    ncells = centres.shape[1]
    total = count * -(-ncells // count)
    groups = (np.arange(total) * ncells // total).astype(np.int32)[None]
    while len(groups) < count:
        size = groups.shape[1]
        sample = centres[:, groups[:, :: 1 + size // _SAMPLES].T]
        widest = np.ptp(sample, axis=1).argmax(axis=0)
        order = centres.take(groups + ncells * widest[:, None]).argpartition(size // 2)
        groups = np.take_along_axis(groups, order, 1).reshape(-1, size // 2)
    return groups.ravel()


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
