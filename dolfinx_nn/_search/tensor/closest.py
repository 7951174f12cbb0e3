"""The point of one cell that is closest to a given point."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from dolfinx_nn._jit.vectors import EPS
from dolfinx_nn._search.ownership import HELD
from dolfinx_nn._search.tensor import cells as c
from dolfinx_nn._search.tensor import vectors as v
from dolfinx_nn._search.tensor.loops import repeat
from dolfinx_nn._search.tensor.tables import TensorIndex
from dolfinx_nn._search.tensor.vectors import Matrix, Vector

_PROJECTIONS = 200


class Projection(NamedTuple):
    """Closest points.

    Attributes:
        X: Their reference coordinates.
        face: The face of the reference cell inside which each lies, as a float.
        distance: How far the given point is.
        rank: The distance, less its rounding error for each dimension of the face. Next to the
            foot of a perpendicular, distances differ only in second order, so the foot must win
            a near tie with the rim of another face.
    """

    X: Vector
    face: Tensor
    distance: Tensor
    rank: Tensor


class _Descent(NamedTuple):
    """Successive projections onto the tangent cells of bent cells.

    Attributes:
        active: Which points have not converged.
        X: The iterate.
        change: The step that led to it.
        slope: How fast the distance fell at the start of that step; 0 if it is not to be cut.
        previous: The size of the last full step.
        claim: The cell's claim at the last iterate.
        projection: The last projection.
    """

    active: Tensor
    X: Vector
    change: Vector
    slope: Tensor
    previous: Tensor
    claim: Tensor
    projection: Projection


def closest(index: TensorIndex, x: Vector, cells: Tensor) -> tuple[Tensor, Projection]:
    """Each cell's claim on its point or on that point's projection, and the projection."""
    frame = c.in_frame(index, x, cells)
    zero = torch.zeros_like(x[0])
    origin = (zero,) * len(frame.X)
    if index.kind.affine:
        claim = c.claims(index, frame.X, frame.K, v.magnitudes(frame.offset)).amin(0)
        projection = _project(index, c.vertex_edges(index, cells), origin, frame.offset)
        if len(frame.X) == len(x):
            projection = _unless_inside(claim >= HELD, frame.X, projection)
        return claim, projection
    # Distances mislead in a thin cell. Newton's method does not, for a point in or at the cell.
    X, size = c.invert(index.kind, c.newton_inputs(index, frame, cells), frame.X)
    X = v.choose((size < 1e-12) & _within(index, X, 0.01), X, _near_node(index, x, cells))
    projection = Projection(X, zero, zero, zero)
    state = _Descent(zero == 0.0, X, origin, zero, zero + math.inf, zero, projection)
    state = repeat(_descend, _PROJECTIONS, index, (x, cells), state)
    return state.claim, state.projection


def _within(index: TensorIndex, X: Vector, slack: float) -> Tensor:
    return reduce(operator.and_, (margin >= -slack for margin in c.margins(index, X)))


def _unless_inside(inside: Tensor, X: Vector, projection: Projection) -> Projection:
    numbers = (torch.where(inside, 0.0, number) for number in projection[1:])
    return Projection(v.choose(inside, X, projection.X), *numbers)


def _near_node(index: TensorIndex, x: Vector, cells: Tensor) -> Vector:
    """A reference point close to the cell's nearest node. The map may be singular right there."""
    offsets = v.subtract(x, index.x[index.nodes[cells].long()].permute(2, 1, 0).unbind(0))
    return v.lookup(index.points, v.dot(offsets, offsets).argmin(0))


def _project(index: TensorIndex, edges: Matrix, X: Vector, offset: Vector) -> Projection:
    """Project onto all faces of affine cells at once, and keep the best.

    Args:
        index: The mesh.
        edges: The images of the reference axes.
        X: Any reference point.
        offset: The given point, minus the image of ``X``.
    """
    number, dimension, *entries = index.faces.unbind(0)
    here, *spans = v.matrix(entries, len(X))
    rest = v.subtract(offset, v.combine(v.subtract(here, X), edges))
    # Orthogonal images of the spans. The square of a span that only pads is taken as 1.
    basis: list[tuple[Vector, Vector, Tensor]] = []
    for k, span in enumerate(spans):
        image = v.combine(span, edges)
        for other, other_image, square in basis:
            along = v.dot(image, other_image) / square
            span = v.subtract(span, v.scaled(other, along))
            image = v.subtract(image, v.scaled(other_image, along))
        basis.append((span, image, v.dot(image, image) + (dimension <= k)))
    # In a thin cell, the first pass errs along the long edges by far more than rounding.
    for span, image, square in 2 * basis:
        along = v.dot(rest, image) / square
        here, rest = v.add(here, v.scaled(span, along)), v.subtract(rest, v.scaled(image, along))
    distance = v.norm(rest)
    noise = 4.0 * EPS * (distance + v.total(map(v.largest, edges)))
    rank = torch.where(_within(index, here, 4.0 * EPS), distance - dimension * noise, math.inf)
    best = rank.argmin(0, keepdim=True)

    def pick(table: Tensor) -> Tensor:
        return table.expand_as(rank).gather(0, best)[0]

    return Projection(tuple(map(pick, here)), pick(number), pick(distance), pick(rank))


def _descend(index: TensorIndex, given: tuple[Vector, Tensor], state: _Descent) -> _Descent:
    """Project onto the tangent cell at the iterate. The map is one to one in there."""
    (x, cells), X = given, state.X
    frame = c.in_frame(index, x, cells)
    inputs = c.newton_inputs(index, frame, cells)
    tangent = c.linearise(index.kind, inputs, X)
    claims, goal = c.bent_claims(index, frame, tangent, X)
    claim = torch.where(tangent.converged, claims.amin(0), c.UNCLAIMED)
    projection = _project(index, tangent.edges, X, tangent.offset)
    if len(X) == len(x):
        projection = _unless_inside(_within(index, goal, 4.0 * EPS), goal, projection)
    change, scale = v.subtract(projection.X, X), inputs[len(x)]
    size = v.largest(change)

    def slope(step: Vector) -> Tensor:
        return v.dot(tangent.offset, v.combine(step, tangent.edges))

    # Far from a curved face a step overshoots. Go back to where the slope would vanish; after a
    # step so short that slopes are noise, to where the next step would.
    short = state.previous <= 1e-6
    before = torch.where(short, v.dot(state.change, state.change), state.slope)
    after = torch.where(short, v.dot(state.change, change), slope(state.change))
    back = (before > 0.0) & (after < -0.1 * before) & (size > 4.0 * EPS)
    stalled = (state.previous <= size) & (size * size < c.negligible(index.kind, X)) & ~back
    # Where the iteration fails, the iterate is still a point of the cell, unlike its projection.
    residual = v.norm(tangent.offset)
    rank = (residual + (projection.rank - projection.distance)) / scale
    retreat = v.add(X, v.scaled(state.change, after / (before - after)))
    return _Descent(
        active=(size > 4.0 * EPS) & ~stalled,
        X=v.choose(back, retreat, c.below_apex(index.kind, projection.X)),
        change=v.scaled(change, ~back),
        # The first step may come from outside the cell.
        slope=torch.where(back | (state.previous == math.inf), 0.0, slope(change)),
        previous=torch.where(back, state.previous, size),
        claim=claim,
        projection=Projection(X, projection.face, residual / scale, rank),
    )
