"""Which cell a point belongs to.

A point on a facet belongs to the cell that it enters when it moves in one fixed direction. That
depends on the geometry alone, and not on numbering, partition, batch or device.
"""

from __future__ import annotations

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline
from dolfinx_nn._jit.vectors import EPS, Matrix, Vector
from dolfinx_nn._space import Floats

DIRECTION = (0.7975, 0.4929, 0.3479)
"""Nearly of length 1, and parallel to no facet of the usual meshes."""
CLEAR = 1e-6
"""A reference point this far from all facets is on none, however its cell is shaped."""
HELD = -2.0
"""A claim of at least this is the claim of a cell that holds the point."""


@inline
def margin(planes: Floats, facet: int, X: Vector) -> float:
    """How far a reference point is inside one facet."""
    return planes[facet, 0] + v.dot(v.load(planes[facet], 1, 3), X)


@inline
def worst_facet(planes: Floats, X: Vector) -> tuple[float, int]:
    """The least margin of a reference point, and its facet."""
    least, worst = margin(planes, 0, X), 0
    for facet in range(1, len(planes)):
        here = margin(planes, facet, X)
        worst = facet if here < least else worst
        least = here if here < least else least
    return least, worst


@inline
def claim(planes: Floats, X: Vector, K: Matrix, sizes: Vector) -> tuple[float, int]:
    """How strongly a cell claims a point, and the facet that limits its claim.

    Args:
        planes: The reference cell.
        X: The point's reference coordinates.
        K: Their derivative with respect to the physical point.
        sizes: For each physical axis, the size of the numbers from which ``X`` was computed.

    Returns:
        2 for a point inside. For a point on facets, the least cosine between ``DIRECTION`` and
        their inward normals, so only one cell's claim is positive. Otherwise ``-inf``.
    """
    least, worst = worst_facet(planes, X)
    if least > CLEAR:
        return 2.0, worst
    noise = v.apply(v.absolute(K), sizes)
    weakest = 2.0
    for facet in range(len(planes)):
        normal = v.load(planes[facet], 1, 3)
        tolerance = min(4.0 * EPS * (planes[facet, 0] + v.dot(v.magnitudes(normal), noise)), CLEAR)
        here = margin(planes, facet, X)
        if not here >= -tolerance:
            return -np.inf, worst
        if here <= tolerance:
            inward = v.combine(normal, K)
            cosine = v.dot(inward, DIRECTION) / v.norm(inward)
            if cosine < weakest:
                weakest, worst = cosine, facet
    return weakest, worst


@inline
def below_apex(X: Vector, apex: bool) -> Vector:
    """Keep a point off a pyramid's apex, where its modes are 0 / 0."""
    if apex:
        return X[0], X[1], min(X[2], 1.0 - 0.5 * max(abs(X[0]), abs(X[1]), 2.0 * EPS))
    return X
