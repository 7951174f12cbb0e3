"""Cutting the simplices at singular vertices.

Every cut splits an edge, and gives each half the simplex with one end of the edge replaced by the
new vertex, which keeps the orientation. Edges are cut in an order that depends on coordinates
alone. So neighbours cut a common face alike, and the result does not depend on the partition.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dolfinx_nn._dolfinx.refine.routing import Nodes


class Cells(NamedTuple):
    """Simplices with their origin in the coarse mesh.

    Attributes:
        nodes: Global node numbers, ``(n, tdim + 1)``.
        parents: Local coarse cells, ``(n,)``.
        supports: For each vertex, the parent's vertices that span the smallest face that holds
            it, one bit each, ``(n, tdim + 1)``.
    """

    nodes: NDArray
    parents: NDArray
    supports: NDArray


class Patches(NamedTuple):
    """Cells with coordinates ``(n, tdim + 1, gdim)`` and singular vertices ``(n, tdim + 1)``."""

    cells: Cells
    x: NDArray
    singular: NDArray


def uncut(nodes: NDArray, parents: NDArray) -> Cells:
    """Return coarse cells as their own children."""
    bits = 1 << np.arange(nodes.shape[1], dtype=np.uint8)
    return Cells(nodes, parents, np.broadcast_to(bits, nodes.shape))


def separate(patches: Patches, table: Nodes) -> Patches:
    """Halve the edges that join singular vertices, so that each cell has only one. Collective."""
    (nodes, parents, supports), x, singular = patches
    edges = np.transpose(np.triu_indices(nodes.shape[1], 1))
    a, b = x[:, edges[:, 0]], x[:, edges[:, 1]]
    longest_first = edges[_order(-_square(a - b), a + b)]

    # Vertex i of a child lies midway between vertices i and partner[i] of its cell.
    cell = np.arange(len(nodes))
    partner = np.tile(np.arange(nodes.shape[1]), (len(nodes), 1))
    for step in range(len(edges)):
        ends = longest_first[cell, step]
        cut = np.flatnonzero(np.take_along_axis(singular, ends, axis=1).all(axis=1))
        twin = len(cell) + np.arange(len(cut))
        cell, partner, singular = (np.concatenate([v, v[cut]]) for v in (cell, partner, singular))
        i, j = ends[cut].T
        partner[cut, i], partner[twin, j] = j, i
        singular[cut, i] = singular[twin, j] = False

    own, other = (cell,), (cell[:, None], partner)
    new_nodes, new_x = nodes[own], x[own]
    middle = new_nodes != nodes[other]
    ends = np.stack([new_nodes[middle], nodes[other][middle]], axis=1)
    ends_x = np.stack([new_x[middle], x[other][middle]], axis=1)
    flip = _order(np.zeros(ends.shape), ends_x)
    ends, ends_x = np.take_along_axis(ends, flip, 1), np.take_along_axis(ends_x, flip[..., None], 1)
    new_nodes[middle] = table.add_on_edges(ends, ends_x, np.array([0.5]))[:, 0]
    new_x[middle] = ends_x.mean(axis=1)
    cells = Cells(new_nodes, parents[cell], supports[own] | supports[other])
    return Patches(cells, new_x, singular)


def grade(patches: Patches, table: Nodes, layers: int, sigma: float) -> Cells:
    """Cut each cell into ``1 + tdim * layers``, towards its one singular vertex. Collective.

    Let ``v`` be that vertex, ``a_1 ... a_d`` the others, nearest first, and ``b_i`` their images
    when the cell shrinks by ``sigma``. A layer has the cells ``(a_1 ... a_j, b_j ... b_d)``, whose
    diagonals are the shorter ones, and the next layer is its image.
    """
    (nodes, parents, supports), x, singular = patches
    n, width = nodes.shape
    rows = np.arange(n)[:, None]
    centre, outer = (rows, singular.argmax(axis=1)[:, None]), ~singular

    # rays[c, i, k] is vertex i of cell c after it has shrunk k times.
    ends = np.stack(np.broadcast_arrays(nodes[centre], nodes), axis=2)[outer]
    ends_x = np.stack(np.broadcast_arrays(x[centre], x), axis=2)[outer]
    rays = np.repeat(nodes[:, :, None], layers + 1, axis=2)
    rays[outer, 1:] = table.add_on_edges(ends, ends_x, sigma ** np.arange(1, layers + 1))

    # Axes: cell, j, vertex. In the child j, b_j takes the place of v.
    order = _order(_square(x - x[centre]), x)
    place = np.argsort(order, axis=1)[:, None]
    ray = np.where(singular[:, None], order[:, 1:, None], np.arange(width))
    inner = singular[:, None] | (place > np.arange(1, width)[:, None])

    # The same for every layer, and last the innermost cell.
    shrunk = np.tile(inner, (1, layers, 1)) + np.repeat(np.arange(layers), width - 1)[:, None]
    ray = np.concatenate([np.tile(ray, (1, layers, 1)), np.tile(np.arange(width), (n, 1, 1))], 1)
    shrunk = np.concatenate([shrunk, np.full((n, 1, width), layers)], axis=1)
    rows = rows[:, :, None]
    new_supports = supports[rows, ray] | supports[centre][:, None] * (shrunk > 0)
    return Cells(
        rays[rows, ray, shrunk].reshape(-1, width),
        np.repeat(parents, ray.shape[1]),
        new_supports.reshape(-1, width),
    )


def _square(vectors: NDArray) -> NDArray:
    """Return squared lengths, summed in a fixed order so that all ranks round alike."""
    return np.cumsum(vectors**2, axis=-1)[..., -1]


def _order(keys: NDArray, x: NDArray) -> NDArray:
    """Argsort each row of ``keys`` ``(n, k)``, and break ties by points ``(n, k, gdim)``."""
    return np.lexsort([*np.moveaxis(x, 2, 0), keys], axis=1)
