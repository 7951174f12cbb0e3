"""Which cell a point belongs to.

A point on a facet belongs to the cell that it enters when it moves in one fixed direction. That
depends on the geometry alone, and not on numbering, partition, batch or device.
"""

from __future__ import annotations

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, unsigned
from dolfinx_nn._jit.vectors import EPS, Matrix, Vector
from dolfinx_nn._search.frames import Frames

DIRECTION = (0.7975, 0.4929, 0.3479)
"""Nearly of length 1, and parallel to no facet of the usual meshes."""
CLEAR = 1e-6
"""A reference point this far from all facets is on none, however its cell is shaped."""
HELD = -2.0
"""A claim of at least this is the claim of a cell that holds the point."""
NUDGE = 1e-150
"""A move along ``DIRECTION`` that is less than any distance from a facet."""


@inline
def normal(frames: Frames, facet: int) -> Vector:
    """The inward normal of a facet of the reference cell."""
    return v.load(frames.planes[unsigned(facet)], 1, frames.tdim)


@inline
def margin(frames: Frames, facet: int, X: Vector) -> float:
    """How far a reference point is inside one facet."""
    tdim = frames.tdim
    if frames.nfacets == tdim + 1:
        if facet == 0:
            return 1.0 - X[0] - (X[1] if tdim > 1 else 0.0) - (X[2] if tdim > 2 else 0.0)
        return X[0] if facet == 1 else X[1] if facet == 2 else X[2]
    if frames.nfacets == 2 * tdim:
        axis = facet if facet < tdim else facet - tdim
        along = X[0] if axis == 0 else X[1] if axis == 1 else X[2]
        return along if facet < tdim else 1.0 - along
    return frames.planes[unsigned(facet), 0] + v.dot(normal(frames, facet), X)


@inline
def worst_facet(frames: Frames, X: Vector) -> tuple[float, int]:
    """The least margin of a reference point, and its facet."""
    least, worst = margin(frames, 0, X), 0
    for facet in range(1, frames.nfacets):
        here = margin(frames, facet, X)
        worst = facet if here < least else worst
        least = here if here < least else least
    return least, worst


@inline
def _tolerance(frames: Frames, facet: int, noise: Vector) -> float:
    """The margin within which a point is on a facet."""
    spread = frames.planes[unsigned(facet), 0] + v.dot(v.magnitudes(normal(frames, facet)), noise)
    return min(4.0 * EPS * spread, CLEAR)


@inline
def worst_after_nudge(
    frames: Frames, X: Vector, K: Matrix, sizes: Vector
) -> tuple[float, int, int]:
    """:func:`worst_facet` after the nudge, and the number of facets that the point is on.

    The margin has the sign of :func:`claim`, which takes the same arguments and costs more.
    """
    noise, heading = v.apply(v.absolute(K), sizes), v.apply(K, DIRECTION)
    least, worst, count = np.inf, 0, 0
    for facet in range(frames.nfacets):
        here = margin(frames, facet, X)
        tied = abs(here) <= _tolerance(frames, facet, noise)
        here = NUDGE * v.dot(normal(frames, facet), heading) if tied else here
        worst = facet if here < least else worst
        least = here if here < least else least
        count += tied
    return least, worst, count


@inline
def claim(frames: Frames, X: Vector, K: Matrix, sizes: Vector) -> float:
    """How strongly a cell claims a point.

    Args:
        frames: The cells.
        X: The point's reference coordinates.
        K: Their derivative with respect to the physical point.
        sizes: For each physical axis, the size of the numbers from which ``X`` was computed. The
            point's own coordinates count too, so that rounding them moves no point off a facet.

    Returns:
        2 for a point inside. For a point on facets, the least cosine between ``DIRECTION`` and
        their inward normals, so only one cell's claim is positive. Otherwise ``-inf``.
    """
    noise, weakest = v.apply(v.absolute(K), sizes), 2.0
    for facet in range(frames.nfacets):
        here, tolerance = margin(frames, facet, X), _tolerance(frames, facet, noise)
        if not here >= -tolerance:
            return -np.inf
        if here <= tolerance:
            inward = v.combine(normal(frames, facet), K)
            weakest = min(weakest, v.dot(inward, DIRECTION) / v.norm(inward))
    return weakest


@inline
def below_apex(frames: Frames, X: Vector) -> Vector:
    """Keep a point off a pyramid's apex, where its modes are 0 / 0."""
    if frames.apex:
        return X[0], X[1], min(X[2], 1.0 - 0.5 * max(abs(X[0]), abs(X[1]), 2.0 * EPS))
    return X
