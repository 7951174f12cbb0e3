"""Nested grids that give each point a cell to start from.

A bin that holds the centres of many cells becomes a grid of its own, so the grids follow any
grading. Every other bin gets the cell at its centre, or one nearby.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, jit, signed
from dolfinx_nn._jit.vectors import Vector
from dolfinx_nn._search.tables import OUTSIDE, Index
from dolfinx_nn._search.tree import STACK, box_distance, cell_box, next_leaf
from dolfinx_nn._search.walk import bin_of
from dolfinx_nn._space import Floats, Ints

_BINS_PER_CELL = 3
_FEWEST_BINS = 1 << 14
_CROWDED = 4
_LEVELS = 48
_CHUNK = 1 << 15


def build_grids(cells: Floats, centres: Floats) -> tuple[Floats, Ints]:
    """The table ``grids`` of an :class:`Index`, and ``seeds`` for the bins that hold a centre."""
    ncells, gdim = centres.shape
    members, owners = np.arange(ncells, dtype=np.int32), np.zeros(ncells, np.int64)
    bounds = np.array([[np.inf] * gdim + [-np.inf] * gdim])
    levels, seeds = [np.empty((0, 10))], [np.empty(0, np.int32)]
    ngrids = nbins = 0
    while len(members):
        extents = np.zeros((len(bounds), 1 + gdim))
        _measure(cells, centres, members, owners, ngrids == 0, bounds, extents)
        grids = _lay_out(bounds, extents, min(_FEWEST_BINS, 256 * ncells))
        size = int(grids[-1, 9] + grids[-1, 6:9].prod())
        bins, counts = np.empty(len(members), np.int64), np.zeros(size, np.int32)
        level = np.full(size, -1, np.int32)
        _sort_in(grids, centres, members, owners, bins, counts, level)
        crowded = np.flatnonzero((counts >= _CROWDED) & (len(levels) < _LEVELS))
        ngrids += len(grids)
        level[crowded] = -2 - ngrids - np.arange(len(crowded))
        middle, half = np.empty((2, len(crowded), gdim))
        _describe_bins(grids, crowded, middle, half)
        bounds = np.hstack([middle - half, middle + half])
        owners = -2 - ngrids - level[bins].astype(np.int64)
        members, owners = members[owners >= 0], owners[owners >= 0]
        grids[:, 9] += nbins
        nbins += size
        levels.append(grids)
        seeds.append(level)
    return np.concatenate(levels), np.concatenate(seeds)


def plant_seeds(index: Index, walk_from: Callable[[Floats, Ints, int], Ints]) -> None:
    """Move each bin's seed to the cell at its centre.

    Args:
        index: Complete, but with the seeds of :func:`build_grids`.
        walk_from: Moves the given cells some steps towards the points, and returns their states.
    """
    gdim, stack = index.x.shape[1], np.empty(STACK, np.int64)
    guesses = index.seeds.copy()
    _guess(index.grids, guesses)
    for start in range(0, len(index.seeds), _CHUNK):
        seeds = index.seeds[start : start + _CHUNK]
        middle, half = np.empty((2, len(seeds), gdim))
        _describe_bins(index.grids, np.arange(start, start + len(seeds)), middle, half)
        cells = guesses[start : start + _CHUNK]
        lost = np.flatnonzero((walk_from(middle, cells, 24) == OUTSIDE) & (seeds > -2))
        points, nearby = middle[lost], np.empty(len(lost), np.int32)
        _look_around(index, points, half[lost], nearby, stack)
        walk_from(points, nearby, 64)
        cells[lost] = nearby
        np.copyto(seeds, cells, where=seeds > -2)


def _lay_out(bounds: Floats, extents: Floats, fewest: int) -> Floats:
    """Divide each box into bins that are shaped like its mean cell."""
    gdim = bounds.shape[1] // 2
    lengths = bounds[:, gdim:] - bounds[:, :gdim]
    wanted = np.maximum(_BINS_PER_CELL * extents[:, 0], fewest / len(bounds))
    usable = (lengths > 1e-290) & (extents[:, 1:] > 0)
    logs = np.log(np.where(usable, lengths, 1.0)) - np.log(np.where(usable, extents[:, 1:], 1.0))
    for _ in range(gdim):
        total = np.where(usable, logs, 0.0).sum(axis=1)
        logs += ((np.log(wanted) - total) / np.maximum(usable.sum(axis=1), 1))[:, None]
        usable &= logs > 0
    counts = np.round(np.exp(np.where(usable, logs, 0.0)))
    grids = np.zeros((len(bounds), 10))
    grids[:, :gdim] = bounds[:, :gdim]
    grids[:, 3 : 3 + gdim] = counts / np.maximum(lengths, 1e-290)
    grids[:, 6:9] = 1.0
    grids[:, 6 : 6 + gdim] = counts
    grids[1:, 9] = np.cumsum(counts.prod(axis=1))[:-1]
    return grids


@jit
def _measure(
    cells: Floats,
    centres: Floats,
    members: Ints,
    owners: Ints,
    whole: bool,
    bounds: Floats,
    extents: Floats,
) -> None:
    """Stretch each grid's bounds over its cells or their centres; count them; sum their sizes."""
    gdim = centres.shape[1]
    for i in range(len(members)):
        cell, grid = members[i], owners[i]
        extents[grid, 0] += 1.0
        for axis in range(gdim):
            low, high, centre = cells[cell, axis], cells[cell, gdim + axis], centres[cell, axis]
            extents[grid, 1 + axis] += high - low
            bounds[grid, axis] = min(bounds[grid, axis], low if whole else centre)
            bounds[grid, gdim + axis] = max(bounds[grid, gdim + axis], high if whole else centre)


@jit
def _sort_in(
    grids: Floats,
    centres: Floats,
    members: Ints,
    owners: Ints,
    bins: Ints,
    counts: Ints,
    seeds: Ints,
) -> None:
    gdim = centres.shape[1]
    for i in range(len(members)):
        bins[i] = bin_of(grids[owners[i]], v.load(centres[members[i]], 0, gdim), gdim)
        counts[bins[i]] += 1
        seeds[bins[i]] = members[i]


@jit
def _describe_bins(grids: Floats, bins: Ints, middle: Floats, half: Floats) -> None:
    """The centres and half widths of bins, given in ascending order."""
    grid = 0
    for i in range(len(bins)):
        while grid + 1 < len(grids) and grids[grid + 1, 9] <= bins[i]:
            grid += 1
        rest = bins[i] - grids[grid, 9]
        for axis in range(middle.shape[1] - 1, -1, -1):
            above = np.floor(rest / grids[grid, 6 + axis])
            half[i, axis] = 0.5 / grids[grid, 3 + axis]
            position = rest - above * grids[grid, 6 + axis]
            middle[i, axis] = grids[grid, axis] + (2.0 * position + 1.0) * half[i, axis]
            rest = above


@jit
def _guess(grids: Floats, seeds: Ints) -> None:
    """Give each bin that has no seed that of a bin next to it, or else -1."""
    for grid in grids:
        first, stride = signed(grid[9]), 1
        own = seeds[first : first + signed(grid[6] * grid[7] * grid[8])]
        for axis in range(2, -1, -1):
            size = stride * signed(grid[6 + axis])
            for start in range(0, len(own), size):
                for i in range(start + size - 1, start + stride - 1, -1):
                    own[i] = own[i] if own[i] >= 0 else own[i - stride]
                for i in range(start, start + size - stride):
                    own[i] = own[i] if own[i] >= 0 else own[i + stride]
            stride = size
    for i in range(len(seeds)):
        seeds[i] = max(seeds[i], -1)


@inline
def _any_near(index: Index, x: Vector, reach: float, stack: Ints) -> int:
    """The closest cell, by its box, in the first leaf that has one within reach; or -1."""
    stack[0], top, best = 1, 1, -1
    while top > 0 and best < 0:
        start, stop, top = next_leaf(index.boxes, len(index.order), stack, top, x, reach, 0.0)
        for position in range(start, stop):
            low, high = cell_box(index.x, index.nodes, index.bulge, index.order[position])
            distance = box_distance(low, high, x)
            if distance <= reach:
                best, reach = index.order[position], distance
    return best


@jit
def _look_around(index: Index, points: Floats, half: Floats, cells: Ints, stack: Ints) -> None:
    """Find a cell that may meet each bin."""
    gdim = points.shape[1]
    void, radius, boldness = v.ZERO, 0.0, 1.0
    for p in range(len(points)):
        x, reach = v.load(points[p], 0, gdim), v.norm(v.load(half[p], 0, gdim))
        cells[p] = -1
        # Bins come in rows, so a ball that holds no cell answers for the next ones too.
        while v.norm(v.subtract(x, void)) + reach > radius:
            found = _any_near(index, x, boldness * reach, stack)
            if found < 0:
                void, radius, boldness = x, boldness * reach, 3.0 * boldness
                break
            if boldness == 1.0:
                cells[p] = found
                break
            boldness /= 3.0
