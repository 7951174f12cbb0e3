"""A balanced tree of bounding boxes, which finds every cell near a point."""

from __future__ import annotations

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, jit
from dolfinx_nn._jit.vectors import Vector
from dolfinx_nn._space import Floats, Ints

STACK = 40
"""Entries that a traversal may need. The tree is at most 30 deep."""
_LEAF = 4


def cell_boxes(x: Floats, nodes: Ints, bulge: Floats) -> tuple[Floats, Floats]:
    """Each cell's box ``(ncells, 2 * gdim)``, by its lower and upper corner, and its centre."""
    boxes, centres = np.empty((len(nodes), 2 * x.shape[1])), np.empty((len(nodes), x.shape[1]))
    _fill_cell_boxes(x, nodes, bulge, boxes, centres)
    return boxes, centres


def build_tree(cells: Floats, centres: Floats) -> tuple[Floats, Ints]:
    """The tables ``boxes`` and ``order`` of an :class:`Index`, from the cells' boxes."""
    order = np.arange(len(cells), dtype=np.int32)
    _split(centres.T.copy(), np.empty(len(cells), np.int32), order, _count_leaves(len(cells)))
    return fit_boxes(cells, order), order


def fit_boxes(cells: Floats, order: Ints) -> Floats:
    """The table ``boxes`` for cells in any order."""
    boxes = np.zeros((2 * _count_leaves(len(cells)), cells.shape[1]))
    _fit_boxes(cells, order, boxes)
    return boxes


def _count_leaves(ncells: int) -> int:
    return 1 << (max(ncells - 1, 0) // _LEAF).bit_length()


@inline
def cell_box(x: Floats, nodes: Ints, bulge: Floats, cell: int) -> tuple[Vector, Vector]:
    """The corners of a box that holds the whole cell."""
    gdim = x.shape[1]
    low = high = v.load(x[nodes[cell, 0]], 0, gdim)
    for node in range(1, nodes.shape[1]):
        point = v.load(x[nodes[cell, node]], 0, gdim)
        low, high = v.lower(low, point), v.upper(high, point)
    margin = v.load(bulge[cell], 0, gdim) if len(bulge) else v.ZERO
    return v.subtract(low, margin), v.add(high, margin)


@inline
def box_distance(low: Vector, high: Vector, x: Vector) -> float:
    """The distance from a point to a box."""
    return v.norm(v.subtract(x, v.lower(v.upper(x, low), high)))


@inline
def allowance(low: Vector, high: Vector, x: Vector, rounding: float) -> float:
    """How far rounding may have moved a point out of a cell within the box."""
    return rounding * (v.largest(x) + v.largest(v.subtract(high, low)))


@inline
def leaf_range(position: int, width: int, ncells: int) -> tuple[int, int]:
    """The range in ``order`` under one of the ``width`` nodes of a level."""
    return position * ncells // width, (position + 1) * ncells // width


@inline
def _corners(boxes: Floats, node: int) -> tuple[Vector, Vector]:
    gdim = boxes.shape[1] // 2
    return v.load(boxes[node], 0, gdim), v.load(boxes[node], gdim, gdim)


@inline
def next_leaf(
    boxes: Floats, ncells: int, stack: Ints, top: int, x: Vector, reach: float, rounding: float
) -> tuple[int, int, int]:
    """Go on to the next leaf within reach of ``x``, nearer ones first.

    A traversal starts with ``stack[0] = 1`` and ``top = 1``.

    Returns:
        The leaf's range in ``order``, which is empty at the end, and the new ``top``.
    """
    nleaves = len(boxes) // 2
    while top > 0:
        top -= 1
        node = stack[top]
        low, high = _corners(boxes, node)
        if not box_distance(low, high, x) <= reach + allowance(low, high, x, rounding):
            continue
        if node >= nleaves:
            start, stop = leaf_range(node - nleaves, nleaves, ncells)
            return start, stop, top
        low, high = _corners(boxes, 2 * node)
        left = box_distance(low, high, x)
        low, high = _corners(boxes, 2 * node + 1)
        nearer = 2 * node + (box_distance(low, high, x) < left)
        stack[top], stack[top + 1] = nearer ^ 1, nearer
        top += 2
    return 0, 0, 0


@jit
def _fill_cell_boxes(x: Floats, nodes: Ints, bulge: Floats, boxes: Floats, centres: Floats) -> None:
    gdim = x.shape[1]
    for cell in range(len(nodes)):
        low, high = cell_box(x, nodes, bulge, cell)
        v.store(boxes[cell], 0, gdim, low)
        v.store(boxes[cell], gdim, gdim, high)
        total = v.ZERO
        for node in nodes[cell]:
            total = v.add(total, v.load(x[node], 0, gdim))
        v.store(centres[cell], 0, gdim, v.scaled(total, 1.0 / nodes.shape[1]))


@inline
def _select(keys: Floats, order: Ints, spare: Ints, start: int, stop: int, middle: int) -> None:
    """Rearrange ``order[start:stop]`` so that no key before ``middle`` exceeds one after it."""
    while stop - start > 1:
        # Samples at irregular places: the ends and the middle are worst cases on structured meshes.
        count = stop - start
        a = keys[order[start + (732_050_807 + middle) % count]]
        b = keys[order[start + (618_033_989 + start) % count]]
        c = keys[order[start + (414_213_563 + stop) % count]]
        pivot = max(min(a, b), min(max(a, b), c))
        below, above, equal = start, stop, start
        for i in range(start, stop):
            # Each cell is written to all three places and kept in one, which needs no branch.
            cell = order[i]
            key = keys[cell]
            spare[below], spare[above - 1], order[equal] = cell, cell, cell
            below += key < pivot
            above -= key > pivot
            equal += key == pivot
        for i in range(equal - start):
            spare[below + i] = order[start + i]
        for i in range(start, stop):
            order[i] = spare[i]
        if below <= middle <= above:
            return
        start, stop = (start, below) if middle < below else (above, stop)


@jit
def _split(centres: Floats, spare: Ints, order: Ints, nleaves: int) -> None:
    """Halve each node's cells along the axis on which their centres spread most."""
    ncells, gdim, node, level = len(order), len(centres), 1, 1
    for _ in range(nleaves - 1):
        start, stop = leaf_range(node - level, level, ncells)
        widest, width = 0, 0.0
        for axis in range(gdim):
            least, most = np.inf, -np.inf
            for i in range(start, stop, 1 + (stop - start) // 32):
                key = centres[axis, order[i]]
                least, most = min(least, key), max(most, key)
            if most - least > width:
                widest, width = axis, most - least
        middle = leaf_range(2 * (node - level), 2 * level, ncells)[1]
        _select(centres[widest], order, spare, start, stop, middle)
        # Depth first, so that a subtree's cells stay in the cache until it is done.
        if 2 * level < nleaves:
            node, level = 2 * node, 2 * level
        else:
            while node & 1:
                node, level = node >> 1, level >> 1
            node += 1


@jit
def _fit_boxes(cells: Floats, order: Ints, boxes: Floats) -> None:
    ncells, gdim, nleaves = len(cells), cells.shape[1] // 2, len(boxes) // 2
    for node in range(2 * nleaves - 1, 0, -1):
        low, high = (np.inf, np.inf, np.inf), (-np.inf, -np.inf, -np.inf)
        leaf = node - nleaves
        start, stop = (2 * node, 2 * node + 2)
        if leaf >= 0:
            start, stop = leaf_range(leaf, nleaves, ncells)
        for i in range(start, stop):
            corners = _corners(cells, order[i]) if leaf >= 0 else _corners(boxes, i)
            low, high = v.lower(low, corners[0]), v.upper(high, corners[1])
        v.store(boxes[node], 0, gdim, low)
        v.store(boxes[node], gdim, gdim, high)
