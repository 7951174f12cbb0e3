"""Which parts of a partitioned mesh may hold a point."""

from __future__ import annotations

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, jit
from dolfinx_nn._jit.vectors import Vector
from dolfinx_nn._search.index import Index
from dolfinx_nn._search.tree import STACK, allowance, build_tree, leaf_range, next_leaf
from dolfinx_nn._space import Floats, Ints

BOXES_PER_PART = 16


def outline(index: Index) -> Floats:
    """``(n, 2 * gdim)``: a few boxes that together hold all cells."""
    tables = getattr(index, "tables", index)
    count = min(BOXES_PER_PART, len(tables.boxes) // 2, len(tables.order))
    return tables.boxes[count : 2 * count]


class Outlines:
    """The outlines of all parts.

    Args:
        extents: The boxes.
        parts: The part of each.
    """

    def __init__(self, extents: Floats, parts: Ints) -> None:
        low, high = np.split(extents, 2, axis=1)
        self._tables = extents, parts, *build_tree(extents, 0.5 * (low + high))
        self._nparts = int(parts.max(initial=0)) + 1

    def candidates(self, x: Floats, rounding: float, reach: float) -> tuple[Ints, Ints]:
        """Pairs of a point and a part that may hold it, or its nearest point; sorted by part."""
        reach = np.inf if reach is True else float(reach)
        count, pairs = 2 * len(x), np.empty((2, 0), np.int64)
        while count > pairs.shape[1]:
            pairs = np.empty((2, count), np.int64)
            scratch = np.full(self._nparts, -1), np.empty(STACK, np.int64)
            count = _pair(*self._tables, x, rounding, reach, pairs, *scratch)
        points, parts = pairs[:, :count]
        order = np.argsort(parts.astype(np.min_scalar_type(self._nparts)), kind="stable")
        return points[order], parts[order]


@inline
def _is_near(box: Floats, x: Vector, reach: float) -> bool:
    gdim, near = len(box) // 2, True
    gaps = v.upper(v.subtract(v.load(box, 0, gdim), x), v.subtract(x, v.load(box, gdim, gdim)))
    for gap in gaps:
        near &= gap <= reach
    return near


@inline
def _reach(extents: Floats, boxes: Floats, order: Ints, x: Vector, stack: Ints) -> float:
    """A bound on the distance to the mesh: each box holds a cell, within its farthest corner."""
    gdim, reach = extents.shape[1] // 2, np.inf
    stack[0], top = 1, 1
    while top > 0:
        start, stop, top = next_leaf(boxes, len(order), stack, top, x, reach, 0.0)
        for box in order[start:stop]:
            low, high = v.load(extents[box], 0, gdim), v.load(extents[box], gdim, gdim)
            reach = min(reach, v.norm(v.upper(v.subtract(x, low), v.subtract(high, x))))
    return reach


@jit
def _pair(
    extents: Floats,
    parts: Ints,
    boxes: Floats,
    order: Ints,
    points: Floats,
    rounding: float,
    limit: float,
    pairs: Ints,
    last: Ints,
    stack: Ints,
) -> int:
    """Write the pairs as far as they fit, and count them all."""
    gdim, nleaves, count = points.shape[1], len(boxes) // 2, 0
    for p in range(len(points)):
        x, reach = v.load(points[p], 0, gdim), 0.0
        if not (len(order) > 0 and v.dot(x, x) < np.inf):
            continue
        if limit > 0.0:
            reach = min(limit, _reach(extents, boxes, order, x, stack))
        # In the maximum norm, and with the allowance of the largest box, the test needs no root.
        reach += allowance(v.load(boxes[1], 0, gdim), v.load(boxes[1], gdim, gdim), x, rounding)
        stack[0], top = 1, 1
        while top > 0:
            top -= 1
            node = stack[top]
            if node < nleaves:
                for child in (2 * node, 2 * node + 1):
                    stack[top] = child
                    top += _is_near(boxes[child], x, reach)
                continue
            start, stop = leaf_range(node - nleaves, nleaves, len(order))
            for box in order[start:stop]:
                if (last[parts[box]] != p) & _is_near(extents[box], x, reach):
                    last[parts[box]] = p
                    if count < pairs.shape[1]:
                        pairs[0, count], pairs[1, count] = p, parts[box]
                    count += 1
    return count
