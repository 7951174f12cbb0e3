"""Tables of the reference simplex.

As in ``refine/marks.py``, each of its entities has a *column*, with one bit for each of its
vertices. ``width`` is the number of the simplex's vertices.
"""

from functools import cache
from typing import NamedTuple

import basix
import numpy as np

from dolfinx_nn._core.reference.quadrature import gauss_rule
from dolfinx_nn._core.space import Floats, Ints, Mask

INSET = 1e-4
"""A point this share of its cell from the boundary stays on its side of a jump or a slit."""


@cache
def members(width: int) -> Mask:
    """``(columns, width)``: the vertices of each column's entity."""
    return (np.arange(2**width)[:, None] >> np.arange(width)) % 2 == 1


@cache
def dimensions(width: int) -> Ints:
    """``(columns,)``: the dimension of each column's entity. The first, empty one has -1."""
    return members(width).sum(axis=1) - 1


@cache
def edge_ends(width: int) -> Ints:
    """``(edges, 2)``: the vertices of a cell's edges, in the order of their columns."""
    return np.nonzero(members(width)[dimensions(width) == 1])[1].reshape(-1, 2)


@cache
def sides(width: int) -> tuple[Ints, Ints]:
    """The pairs of columns whose first entity is part of the second, or is the second."""
    column = np.arange(2**width)
    part, whole = np.nonzero(column[:, None] & column == column[:, None])
    return part[part > 0], whole[part > 0]


def facet_columns(width: int) -> Ints:
    """``(width,)``: the column of the facet that lies opposite each vertex."""
    return 2**width - 1 - 2 ** np.arange(width)


def facet_centres(width: int) -> Floats:
    """``(width, tdim)``: the reference points in the middle of those facets."""
    return (1 - np.eye(width)[:, 1:]) / (width - 1)


def with_rim(cell: str, rule_degree: int) -> tuple[Floats, Floats]:
    """A Gauss rule, and points of weight zero just within the cell's boundary."""
    X, weights = gauss_rule(cell, rule_degree)
    steps = rule_degree // 2 + 1
    nodes = np.asarray(
        basix.create_lattice(basix.CellType[cell], steps, basix.LatticeType.equispaced, True)
    )
    rim = nodes[np.minimum(nodes.min(axis=1), 1 - nodes.sum(axis=1)) < 0.5 / steps]
    rim += INSET * (1 / (X.shape[1] + 1) - rim)
    return np.vstack([X, rim]), np.r_[weights, np.zeros(len(rim))]


class Polynomials(NamedTuple):
    """Polynomials in the order of their degrees, at the points of a Gauss rule.

    Attributes:
        shares: ``(points, width)``: the points' barycentric coordinates.
        weights: ``(points,)``, with the sum 1.
        values: ``(polynomials, points)``. They are orthonormal in those weights.
        slopes: ``(edges, polynomials, points)``: their derivatives along each edge.
    """

    shares: Floats
    weights: Floats
    values: Floats
    slopes: Floats


def orthonormal(cell: str, degree: int, rule_degree: int) -> Polynomials:
    """Tabulate the orthonormal polynomials up to a degree."""
    return at_points(cell, degree, *gauss_rule(cell, rule_degree))


def at_points(cell: str, degree: int, X: Floats, weights: Floats) -> Polynomials:
    """The same polynomials, at the points of any rule."""
    volume = basix.cell.volume(basix.CellType[cell])
    table = np.sqrt(volume) * basix.polynomials.tabulate_polynomial_set(
        basix.CellType[cell], basix.PolysetType.standard, degree, 1, X
    )
    corners = np.eye(X.shape[1] + 1)[:, 1:]
    first, second = edge_ends(len(corners)).T
    slopes = np.tensordot(corners[second] - corners[first], table[1:], 1)
    return Polynomials(np.c_[1 - X.sum(axis=1), X], weights / weights.sum(), table[0], slopes)
