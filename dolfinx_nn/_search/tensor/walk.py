"""The quick search: start at a cell from a grid, and walk towards the point through facets.

It accepts only a cell that owns the point, so neither seeds nor neighbours can make a result wrong.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from dolfinx_nn._search.ownership import CLEAR
from dolfinx_nn._search.tensor import cells as c
from dolfinx_nn._search.tensor import vectors as v
from dolfinx_nn._search.tensor.loops import on_active, repeat
from dolfinx_nn._search.tensor.tables import TensorIndex
from dolfinx_nn._search.tensor.vectors import Vector

_LEVELS, _STEPS, _CROSSINGS = 64, 64, 16


class Walk(NamedTuple):
    """Points on their way.

    Attributes:
        active: Which of them need another step.
        found: Which are in the cell that owns them.
        cells: The cell that each is in or moves to, or -1.
        X: The reference coordinates of those that are found.
        slack: How far beyond the approximation of a bent cell a point may stop. Those
            approximations overlap and leave gaps, so it grows, to end a walk to and fro.
    """

    active: Tensor
    found: Tensor
    cells: Tensor
    X: Vector
    slack: Tensor | None = None


class _Seeds(NamedTuple):
    active: Tensor
    cells: Tensor


def first_step(index: TensorIndex, x: Vector, rounding: float) -> Walk:
    """Test each point's seed in the coarsest grid. A point without one keeps that bin's entry."""
    seeds = _seed(index, x, index.grids[0].unbind(0)).cells
    state = _test(rounding, index, x, seeds.clamp(min=0), None)
    return state._replace(cells=torch.where(state.found, state.cells, seeds))


def walk(index: TensorIndex, x: Vector, rounding: float, state: Walk) -> Walk:
    """Go on with points that the first step did not find. Most that are off the boundary arrive."""
    seeds, margins = state.cells, c.margins(index, state.X)
    seeded = state._replace(
        active=reduce(torch.minimum, margins) < -CLEAR, cells=seeds.clamp(min=0)
    )
    active, _, cells = _moved(index, seeded, margins)[:3]
    cells = torch.where(seeds < 0, seeds, cells)
    if len(index.grids) > 1:
        active = active | (cells < -1)
        cells = repeat(_nested_seed, _LEVELS, index, x, _Seeds(cells < -1, cells)).cells
    state = state._replace(active=active & (cells >= 0), cells=cells)
    state = repeat(partial(_step, rounding), _STEPS, index, x, state)
    state = state._replace(active=~state.found & (cells >= 0), slack=None)
    cross = _claim if index.kind.affine else _invert
    return repeat(partial(cross, rounding), _CROSSINGS, index, x, state)


def _seed(index: TensorIndex, x: Vector, grid: Vector) -> _Seeds:
    """Look up the bin that is closest to each point."""
    corner, scale, counts = v.matrix(grid[:-1], len(x))
    position, *others = (
        torch.minimum((offset * factor).clamp(min=0.0), count - 1.0).floor()
        for offset, factor, count in zip(v.subtract(x, corner), scale, counts)
    )
    for along, count in zip(others, counts[1:]):
        position = position * count + along
    # NaN becomes an arbitrary integer.
    cells = index.seeds[(grid[-1] + position).long().clamp(0, len(index.seeds) - 1)].long()
    return _Seeds(cells < -1, cells)


def _nested_seed(index: TensorIndex, x: Vector, seeds: _Seeds) -> _Seeds:
    return _seed(index, x, v.lookup(index.grids, -2 - seeds.cells))


def _moved(index: TensorIndex, state: Walk, margins: Vector) -> Walk:
    """Let the active points cross the facet of their least margin, if it has a neighbour."""
    # Compiled, this takes a fraction of the time of argmin.
    least, places = reduce(torch.minimum, margins), state.cells * len(margins)
    place = places
    for facet, margin in enumerate(margins[1:], 1):
        place = torch.where(margin == least, places + facet, place)
    ahead = index.neighbours[place].long()
    moving = state.active & (ahead >= 0)
    return state._replace(active=moving, cells=torch.where(moving, ahead, state.cells))


def _test(
    rounding: float, index: TensorIndex, x: Vector, cells: Tensor, slack: Tensor | None
) -> Walk:
    """Test the affine approximation of each point's cell."""
    frame = c.in_frame(index, x, cells)
    least = reduce(torch.minimum, c.margins(index, frame.X))
    found, beyond = least > CLEAR, least < -CLEAR
    if frame.bend is not None:
        slack = torch.zeros_like(least) if slack is None else slack + 0.5 * frame.bend
        found, beyond = found & (frame.bend == 0.0), least < -CLEAR - slack
    if frame.height is not None:
        found = found & (frame.height <= rounding * v.largest(x))
    return Walk(beyond, found, cells, frame.X, slack)


def _step(rounding: float, index: TensorIndex, x: Vector, state: Walk) -> Walk:
    state = _test(rounding, index, x, state.cells, state.slack)
    return _moved(index, state, c.margins(index, state.X))


def _invert(rounding: float, index: TensorIndex, x: Vector, state: Walk) -> Walk:
    """Test each point's cell by Newton's method."""
    frame = c.in_frame(index, x, state.cells)
    X, converged = c.invert(index.kind, c.newton_inputs(index, frame, state.cells), frame.X)
    margins = c.margins(index, X)
    least = reduce(torch.minimum, margins)
    found = converged & (least > CLEAR) if frame.height is None else torch.zeros_like(converged)
    doubtful = Walk(converged & ~found & (least >= -CLEAR), found, state.cells, X)
    state = on_active(partial(_claim, rounding), index, x, doubtful)
    onward = _moved(index, state._replace(active=least < -CLEAR), margins)
    return onward._replace(active=onward.active | state.active)


def _claim(rounding: float, index: TensorIndex, x: Vector, state: Walk) -> Walk:
    """Ask for the exact claim of each point's cell, which decides close to a facet."""
    frame, X = c.in_frame(index, x, state.cells), state.X
    if index.kind.affine:
        claims, X, height = c.affine_claims(index, x, frame), frame.X, frame.height
    else:
        inputs = c.newton_inputs(index, frame, state.cells)
        tangent, scale = c.linearise(index.kind, inputs, X), inputs[len(x)]
        claims = c.bent_claims(index, x, scale, tangent, X)
        height = (
            v.norm(v.subtract(tangent.offset, v.combine(tangent.change, tangent.edges))) / scale
        )
    held = claims.amin(0) > 0.0
    found = (
        held if height is None or len(X) == len(x) else held & (height <= rounding * v.largest(x))
    )
    return _moved(index, Walk(~held, found, state.cells, X), claims.unbind(0))
