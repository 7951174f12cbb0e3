"""Locate points: by a walk where that succeeds, and otherwise by asking every cell nearby."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dolfinx_nn._search.index import INSIDE, OUTSIDE, relative_rounding
from dolfinx_nn._search.ownership import DIRECTION, HELD
from dolfinx_nn._search.tensor import vectors as v
from dolfinx_nn._search.tensor.cells import below_apex
from dolfinx_nn._search.tensor.closest import closest
from dolfinx_nn._search.tensor.loops import on_active, put, rows_of, take, while_loop
from dolfinx_nn._search.tensor.tables import Level, TensorIndex
from dolfinx_nn._search.tensor.vectors import Vector
from dolfinx_nn._search.tensor.walk import walk

# The exhaustive search takes a batch of points at a time, and leaves the last ones to the next
# batch if they have too many candidates. That bounds its memory.
_MOST_POINTS, _MOST_PAIRS = 4096, 16384


class Located(NamedTuple):
    """Where points lie.

    Attributes:
        cells: ``(n,)`` int32, or -1 for a point that has no cell.
        X: ``(n, tdim)`` reference coordinates; arbitrary for such a point.
        states: ``(n,)`` uint8: ``INSIDE``, ``OUTSIDE``, or 1 + the closest face of the cell.
    """

    cells: Tensor
    X: Tensor
    states: Tensor


class _Results(NamedTuple):
    """Like :class:`Located`. ``active`` marks the points that are left to the exhaustive search."""

    active: Tensor
    cells: Tensor
    X: Vector
    states: Tensor


class _Batches(NamedTuple):
    """How many points are left, how many to try next, and the results so far."""

    left: Tensor
    size: Tensor
    results: _Results


class _Pairs(NamedTuple):
    """Points of a batch, in order, each with a box that may hold it or its closest point.

    Attributes:
        points: The point of each pair.
        boxes: Its box.
        reach: For each point of the batch, a bound on the distances that matter.
        count: How many points of the batch are still served.
    """

    points: Tensor
    boxes: Tensor
    reach: Tensor
    count: Tensor


def locate(index: TensorIndex, x: Tensor, eps: float, reach: float = 0.0) -> Located:
    """Find the cells of ``(n, gdim)`` points. The results carry no derivatives.

    Args:
        index: The mesh.
        x: The points.
        eps: Machine epsilon of the points or of the mesh, whichever is coarser.
        reach: A point outside, but within this distance, gets the closest point of the mesh.
    """
    if len(index.nodes) == 0:
        cells = x.new_full(x.shape[:1], -1, dtype=torch.int32)
        X = x.new_zeros((x.shape[0], index.cell.tdim), dtype=torch.float64)
        return Located(cells, X, torch.full_like(cells, OUTSIDE, dtype=torch.uint8))
    rounding = relative_rounding(index.kind, eps)
    point = tuple(column.clone() for column in x.detach().double().T.unbind(0))
    _, found, cells, X = walk(index, point, rounding)
    finite = v.dot(point, point) < math.inf
    lost = ~(found & finite)
    results = _Results(lost & finite, torch.where(lost, -1, cells), X, lost.long() * OUTSIDE)
    _, cells, X, states = on_active(partial(_settle, rounding, reach), index, point, results)
    return Located(cells.int(), torch.stack(below_apex(index.kind, X)).T, states.to(torch.uint8))


def _settle(
    rounding: float, reach: float, index: TensorIndex, x: Vector, results: _Results
) -> _Results:
    """The exhaustive search, from the last point to the first."""

    def batch(given: tuple[TensorIndex, Vector], now: _Batches) -> _Batches:
        index, x = given
        steps = torch.arange(_MOST_POINTS, device=now.left.device)
        rows = now.left - 1 - rows_of(steps < torch.minimum(now.size, now.left))
        x = take(x, rows)
        points = torch.arange(rows.shape[0], device=rows.device)
        limits = torch.full_like(x[0], reach)
        pairs = _Pairs(points, 0 * points, limits, torch.minimum(now.size, now.left))
        for level in index.levels:
            pairs = _children(level, x, pairs, rounding, reach > 0.0)
        points, best = _choose(index, x, pairs, rounding, reach)
        size = (2 * pairs.count).clamp(max=_MOST_POINTS)
        return _Batches(now.left - pairs.count, size, put(now.results, rows[points], best))

    left = results.active.sum()
    start = _Batches(left, torch.full_like(left, _MOST_POINTS), results)
    return while_loop(lambda now: now.left > 0, batch, (index, x), start).results


def _children(level: Level, x: Vector, pairs: _Pairs, rounding: float, project: bool) -> _Pairs:
    """Replace each box by those of its children that are within reach."""
    x, reach = take(x, pairs.points), pairs.reach
    if project:
        distances = v.norm(v.subtract(v.lookup(level.anchors, pairs.boxes), x)).amin(0)
        reach = reach.scatter_reduce(0, pairs.points, distances, "amin")
    centre, half, *axes = v.matrix(v.lookup(level.boxes, pairs.boxes), len(x))
    offset = v.subtract(x, centre)
    along = v.magnitudes(v.apply(tuple(axes), offset) if axes else offset)
    gap = v.norm(tuple(excess.clamp(min=0.0) for excess in v.subtract(along, half)))
    # Twice the allowance of any cell in the box covers the rounding of the box itself.
    near = gap <= reach[pairs.points] + 2.0 * rounding * (v.largest(x) + 2.0 * v.total(half))
    surplus = torch.where(near.sum(0).cumsum(0) > _MOST_PAIRS, pairs.points, pairs.count)
    count = pairs.count[None].scatter_reduce(0, 0 * surplus, surplus, "amin")[0].clamp(min=1)
    parents, children = (near & (pairs.points < count)).T.nonzero().T.unbind(0)
    boxes = pairs.boxes[parents] * level.boxes.shape[2] + children
    return _Pairs(pairs.points[parents], boxes, reach, count)


def _choose(
    index: TensorIndex, x: Vector, pairs: _Pairs, rounding: float, reach: float
) -> tuple[Tensor, _Results]:
    """The points that get a cell, and their results.

    The strongest claim wins. Without any, the closest cell does, if it is within rounding or reach.
    """
    points, cells, x = pairs.points, index.leaves[pairs.boxes].long(), take(x, pairs.points)
    claim, (X, face, distance, rank) = closest(index, x, cells)
    allowed = rounding * (v.largest(x) + index.sizes[cells])
    inside = distance <= allowed
    held = inside & (claim >= HELD)
    score = torch.where(held, claim + _tie_breaker(index, x, cells), -rank)
    winners = distance <= reach + allowed
    for key in (held.double(), score, -cells.double()):
        key = torch.where(winners, key, -math.inf)
        best = torch.full_like(pairs.reach, -math.inf).scatter_reduce(0, points, key, "amax")
        winners = winners & (key == best[points])
    states = torch.where(inside, INSIDE, 1 + face.long())
    return take((points, _Results(~winners, cells, X, states)), rows_of(winners))


def _tie_breaker(index: TensorIndex, x: Vector, cells: Tensor) -> Tensor:
    """Decide between equal claims, as along a straight boundary, by geometry."""
    nodes = index.x[index.nodes[cells].long()].permute(2, 1, 0).unbind(0)
    inward = tuple(offsets.sum(0) for offsets in v.subtract(nodes, x))
    return 1e-9 * v.dot(inward, DIRECTION) / (v.norm(inward) + 1e-300)
