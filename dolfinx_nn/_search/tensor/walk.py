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
    """

    active: Tensor
    found: Tensor
    cells: Tensor
    X: Vector


class _Seeds(NamedTuple):
    active: Tensor
    cells: Tensor


def walk(index: TensorIndex, x: Vector, rounding: float) -> Walk:
    """Find the cells of most points that are not on the boundary."""
    seeds = _seed(index, x, index.grids[0].unbind(0))
    if len(index.grids) > 1:
        seeds = on_active(partial(repeat, _nested_seed, _LEVELS), index, x, seeds)
    state = _step(index, x, seeds.cells.clamp(min=0))
    # A point in a bin without cells is hardly worth a walk.
    state = state._replace(active=state.active & (seeds.cells >= 0))
    state = on_active(partial(repeat, _next_step, _STEPS), index, x, state)
    state = state._replace(active=~state.found & (seeds.cells >= 0))
    return repeat(partial(_cross, rounding), _CROSSINGS, index, x, state)


def _seed(index: TensorIndex, x: Vector, grid: Vector) -> _Seeds:
    """Look up the bin that is closest to each point."""
    (corner, scale, counts), position = v.matrix(grid[:-1], len(x)), None
    for axis, count in enumerate(counts):
        along = ((x[axis] - corner[axis]) * scale[axis]).clamp(min=0.0)
        along = torch.minimum(along, count - 1.0).floor()
        position = along if position is None else position * count + along
    # NaN becomes an arbitrary integer.
    cells = index.seeds[(grid[-1] + position).long().clamp(0, len(index.seeds) - 1)].long()
    return _Seeds(cells < -1, cells)


def _nested_seed(index: TensorIndex, x: Vector, seeds: _Seeds) -> _Seeds:
    return _seed(index, x, v.lookup(index.grids, -2 - seeds.cells))


def _neighbour(index: TensorIndex, cells: Tensor, facets: Tensor) -> Tensor:
    return index.neighbours[cells * len(index.cell.planes) + facets].long()


def _step(index: TensorIndex, x: Vector, cells: Tensor) -> Walk:
    """Test the affine approximation of each point's cell, and move on if it lies beyond."""
    frame = c.in_frame(index, x, cells)
    margins = c.margins(index, frame.X)
    least = reduce(torch.minimum, margins)
    ahead = _neighbour(index, cells, torch.stack(margins).argmin(0))
    found = least > CLEAR
    if frame.bend is None:
        moving = least < -CLEAR
    else:
        # The approximations of bent cells overlap and leave gaps.
        moving = least < -CLEAR - 0.5 * frame.bend
        found = found & (frame.bend == 0.0)
    if index.cell.tdim < len(x):
        found = torch.zeros_like(found)
    moving = moving & (ahead >= 0)
    return Walk(moving, found, torch.where(moving, ahead, cells), frame.X)


def _next_step(index: TensorIndex, x: Vector, state: Walk) -> Walk:
    return _step(index, x, state.cells)


def _cross(rounding: float, index: TensorIndex, x: Vector, state: Walk) -> Walk:
    """Ask each point's cell for its exact claim, and cross the facet that denies it."""
    frame, surface = c.in_frame(index, x, state.cells), index.cell.tdim < len(x)
    if index.kind.affine:
        claims, X = c.claims(index, frame.X, frame.K, v.magnitudes(frame.offset)), frame.X
        valid = torch.ones_like(state.active)
        if surface:
            rest = v.subtract(frame.offset, v.combine(X, c.vertex_edges(index, state.cells)))
            valid = v.norm(rest) <= rounding * v.largest(x)
    else:
        inputs = c.newton_inputs(index, frame, state.cells)
        X, _ = c.invert(index.kind, inputs, frame.X)
        tangent = c.linearise(index.kind, inputs, X)
        (claims, X), valid = c.bent_claims(index, frame, tangent, X), tangent.converged
        if surface:
            rest = v.subtract(tangent.offset, v.combine(tangent.change, tangent.edges))
            valid = valid & (v.norm(rest) <= rounding * v.largest(x) * inputs[len(x)])
    strength, ahead = claims.amin(0), _neighbour(index, state.cells, claims.argmin(0))
    moving = (strength <= 0.0) & (ahead >= 0)
    return Walk(moving, (strength > 0.0) & valid, torch.where(moving, ahead, state.cells), X)
