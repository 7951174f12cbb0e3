"""A binary tree over shapes. Its planes lead to a shape near a point, and its boxes to all."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, jit, unsigned
from dolfinx_nn._jit.simd import prefetch
from dolfinx_nn._jit.vectors import Vector
from dolfinx_nn._search.tables import MOVING, OUTSIDE, Query
from dolfinx_nn._space import Floats, Ints

DEPTH = 64
"""No tree is as deep, so a stack needs no more entries."""
CHILD, START, STOP, TURNED = range(4)
"""The columns of ``Tree.nodes``."""


class Tree(NamedTuple):
    """The nodes are numbered level by level, from the root.

    Attributes:
        order: The shapes, in the order of the leaves.
        nodes: For each node: the first of its two children, or -1; its range in ``order``; and its
            row of ``turned``, or -1.
        planes: ``(nnodes, 4)``. The second child is where ``planes @ (1, *x) >= 0``.
        boxes: ``(nnodes, 6)`` the lower and upper corner of each node's box.
        turned: ``(n, 15)``. Thin shapes that follow no axis would have large boxes that overlap.
            So their nodes get a second box: its corners, and then its own axes.
    """

    order: Ints
    nodes: Ints
    planes: Floats
    boxes: Floats
    turned: Floats


class Stack(NamedTuple):
    """The nodes that a traversal has yet to visit, and their squared distances."""

    nodes: Ints
    distances: Floats


def new_stack(*count: int) -> Stack:
    """Room for one traversal at a time, or a row for each of ``count``."""
    return Stack(np.empty((*count, DEPTH), np.int64), np.empty((*count, DEPTH)))


@inline
def _squared_gap(box: Floats, x: Vector, rounding: float) -> float:
    low, high = v.load(box, 0, 3), v.load(box, 3, 3)
    gaps = v.upper(v.subtract(low, x), v.subtract(x, high))
    if rounding > 0.0:
        slack = 2.0 * rounding * (v.largest(x) + v.largest(v.subtract(high, low)))
        gaps = v.subtract(gaps, (slack, slack, slack))
    gaps = v.upper(gaps, v.ZERO)
    return v.dot(gaps, gaps)


@inline
def squared_distance(tree: Tree, node: int, x: Vector, rounding: float) -> float:
    """A lower bound for all shapes under a node, after what rounding may have added."""
    upright, row = (
        _squared_gap(tree.boxes[unsigned(node)], x, rounding),
        tree.nodes[unsigned(node), TURNED],
    )
    if row < 0:
        return upright
    box = tree.turned[unsigned(row)]
    return max(upright, _squared_gap(box, v.apply(v.load_matrix(box, 6, 3, 3), x), rounding))


@inline
def begin(tree: Tree, stack: Stack, x: Vector, rounding: float) -> int:
    """Start a traversal, and return the number of entries on its stack."""
    if not (len(tree.order) > 0 and v.dot(x, x) < np.inf):
        return 0
    stack.nodes[0], stack.distances[0] = 0, squared_distance(tree, 0, x, rounding)
    return 1


@inline
def open_node(tree: Tree, stack: Stack, top: int, x: Vector, limit: float, rounding: float) -> int:
    """Replace the top of the stack by those of its children that are within a squared distance."""
    child, top = tree.nodes[unsigned(stack.nodes[unsigned(top - 1)]), CHILD], top - 1
    first = squared_distance(tree, child, x, rounding)
    second = squared_distance(tree, child + 1, x, rounding)
    nearer = child + (second < first)
    for node, distance in (
        (2 * child + 1 - nearer, max(first, second)),
        (nearer, min(first, second)),
    ):
        stack.nodes[unsigned(top)], stack.distances[unsigned(top)] = node, distance
        top += distance <= limit
    return top


@inline
def next_leaf(
    tree: Tree, stack: Stack, top: int, x: Vector, reach: float, rounding: float
) -> tuple[int, int, int]:
    """Go on to the next leaf within reach of ``x``, nearer ones first.

    Returns:
        The leaf's range in ``order``, which is empty at the end, and the new ``top`` of the stack.
    """
    while top > 0:
        row = tree.nodes[unsigned(stack.nodes[unsigned(top - 1)])]
        if not stack.distances[unsigned(top - 1)] <= reach * reach:
            top -= 1
        elif row[CHILD] < 0:
            return row[START], row[STOP], top - 1
        else:
            top = open_node(tree, stack, top, x, reach * reach, rounding)
    return 0, 0, 0


@inline
def _child_towards(tree: Tree, node: int, x: Vector) -> int:
    plane = tree.planes[unsigned(node)]
    return tree.nodes[unsigned(node), CHILD] + (plane[0] + v.dot(v.load(plane, 1, 3), x) >= 0.0)


@inline
def _is_in_root(tree: Tree, x: Vector, rounding: float) -> bool:
    return v.dot(x, x) < np.inf and squared_distance(tree, 0, x, rounding) == 0.0


@inline
def descend_point(tree: Tree, x: Vector, rounding: float) -> int:
    """A shape of the leaf that the planes lead to, or -1 for a point outside the root's box."""
    if not _is_in_root(tree, x, rounding):
        return -1
    node = 0
    while tree.nodes[node, CHILD] >= 0:
        node = _child_towards(tree, node, x)
    return tree.order[tree.nodes[node, START]]


@jit
def descend(tree: Tree, query: Query, queue: Ints) -> int:
    """:func:`descend_point` for the points ``OUTSIDE``, a block at a time like the walk.

    Returns:
        The number of points that now have a cell, and are ``MOVING``.
    """
    gdim, count = query.points.shape[1], 0
    for start in range(0, len(query.points), len(queue)):
        points, nodes = query.points[start : start + len(queue)], query.cells[start:]
        states, active = query.states[start:], 0
        for p in range(len(points)):
            if states[p] == OUTSIDE:
                inside = _is_in_root(tree, v.load(points[p], 0, gdim), query.rounding)
                queue[active], nodes[p], states[p] = p, inside - 1, MOVING if inside else OUTSIDE
                active += inside
        count += active
        while active:
            waiting, active = active, 0
            for i in range(waiting):
                p = queue[unsigned(i)]
                row = tree.nodes[unsigned(nodes[p])]
                if row[CHILD] < 0:
                    nodes[p] = tree.order[row[START]]
                    continue
                nodes[p] = node = _child_towards(tree, nodes[p], v.load(points[p], 0, gdim))
                prefetch(tree.nodes, 4 * node)
                prefetch(tree.planes, 4 * node)
                queue[unsigned(active)] = p
                active += 1
    return count
