"""Each cell's error at one degree, from the orthogonal expansion of a solution of the next.

Expand what the norm reads, the gradient or the value, in polynomials that are orthonormal on the
cell. The part of the highest degree is what one degree fewer cannot represent, so its norm is that
solution's local error. An error that other cells cause is smooth here, and does not show in it.
The decay of the highest degrees predicts the error of further ones, and tells a smooth field from a
singular one. This is Mavriplis's (1994) estimate for spectral elements, on simplices.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._core.reference.cells import CELLS
from dolfinx_nn._core.reference.quadrature import gauss_rule
from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt.norms import CellRule, SubField, for_each_cell, length
from dolfinx_nn._fenics.adapt.simplex import edge_ends, orthonormal
from dolfinx_nn._models.network import Network

CONTINUITY = 1.35
"""The usual ratio of the error to that part, as continuous fields cannot fit each cell alone."""
SLOWEST_DECAY = 0.9
"""A cell that has not begun to converge, or has a singularity, counts as decaying this fast."""
SMOOTH_DECAY = 0.2
"""The decay of a cell that shows only rounding, so that it does not pass for a singularity."""
TOP = 3
"""How many of the highest degrees show the decay, and where in the cell the error is."""
LEAST_SHARE = 0.05
"""The highest degree's square counts as at least this share of what the decay predicts."""
MAX_POWER = 8
"""The maximum over the cells is taken as the sum of this power of their errors."""
THIN = 10
"""A cell is thin if it is more than so many times as long as it is thick."""
PEAKS = {1: 1, 2: 2, 3: 2}
"""For each dimension, the usual ratio of a cell's largest error to its mean."""
PEAK_IN_THIN = 4
"""The same in a thin cell, at its sharp vertex."""
ROUNDINGS = 30
"""Each value of a solution may be off by so many roundings."""
TINY = float(np.finfo(float).tiny)


class Indicators(NamedTuple):
    """The relative errors of the cells, summed over the sub-fields.

    Attributes:
        errors: ``(cells,)``, to the ``power``. So they add up.
        decays: ``(cells,)``: the factor by which one more degree would multiply them.
        lower: ``(cells, k)``: what they would be with 1, 2, ... degrees fewer.
        centres: ``(cells, tdim + 1)``: the barycentric centre of mass of the highest degrees.
        slopes: ``(cells, edges)``: the share of each edge in their squared derivatives along edges.
        is_rounding: ``(cells,)``: whether rounding explains the error. Then it counts as smooth.
        power: 2, or more for the maximum norm.
    """

    errors: Floats
    decays: Floats
    lower: Floats
    centres: Floats
    slopes: Floats
    is_rounding: Mask
    power: int

    def with_degrees(self, more: int) -> Floats:
        """The errors that so many more degrees, or fewer, would leave."""
        return self.errors * self.decays**more if more >= 0 else self.lower[:, -more - 1]


def indicators(
    comm: MPI.Comm, net: Network, fields: list[SubField], sizes: Floats, places: Ints
) -> Indicators:
    """Estimate the errors. Cell ``i`` of the network gets row ``places[i]``. Collective."""
    cell = net.space.mesh.cell
    width = CELLS[cell].tdim + 1
    shape_size = width + len(edge_ends(width))
    highest = max(field.degree - field.order for field in fields)

    def expand(rule: CellRule) -> NDArray:
        """For each cell and sub-field: its spectrum, and in the last column its rounding."""
        samples = {order: rule.own(order) for order in {0, *(field.order for field in fields)}}
        widths = np.linalg.svd(rule.jacobians[:, 0], compute_uv=False)
        thickness = widths[:, -1]
        is_thin = widths[:, 0] > THIN * thickness
        rows = np.zeros((len(rule.weights), len(fields), shape_size + highest + 2))
        for k, (field, size) in enumerate(zip(fields, sizes)):
            scale = np.full(len(rows), 1 / (size or 1.0))
            if field.norm == "max":
                scale *= np.where(is_thin, PEAK_IN_THIN, PEAKS[width - 1])
            else:
                scale *= np.sqrt(rule.weights.sum(axis=1))
            y = field.select(samples[field.order]) * scale[:, None, None]
            own = _spectrum(cell, 2 * highest, field.top, y)
            rows[:, k, : own.shape[1]] = own
            noise = ROUNDINGS * net.space.mesh.eps * length(field.select(samples[0]), 2).max(axis=1)
            # Along a wall, thin cells also show the rounding of the solve, which grows with degree.
            noise[is_thin] *= field.degree**2
            # By Markov's inequality, a derivative magnifies it by the square of the degree.
            rows[:, k, -1] = scale * noise * (field.degree**2 / thickness) ** field.order
        return rows

    rows = for_each_cell(comm, net, gauss_rule(cell, 2 * highest), expand)[np.argsort(places)]
    power = MAX_POWER if any(field.norm == "max" for field in fields) else 2
    errors, following = np.zeros((2, len(rows)))
    lower = np.zeros((len(rows), highest + 1))
    shapes = np.zeros((len(rows), shape_size))
    for k, field in enumerate(fields):
        # The highest degree comes first.
        squares = rows[:, k, shape_size:-1][:, field.top :: -1] * CONTINUITY**2
        top, decay = _top_and_decay(squares)
        errors += top ** (power / 2)
        following += (top * decay) ** (power / 2)
        others = np.pad(squares[:, 1:], [(0, 0), (0, highest + 2 - squares.shape[1])])
        lower += (top[:, None] + np.cumsum(others, axis=1)) ** (power / 2)
        shapes += top[:, None] ** (power / 2) * rows[:, k, :shape_size]
    weights = np.maximum(errors, TINY)
    centres, slopes = np.split(shapes / weights[:, None], [width], axis=1)
    is_rounding = errors <= (rows[:, :, -1] ** power).sum(axis=1)
    decays = np.where(is_rounding, SMOOTH_DECAY**power, following / weights)
    return Indicators(errors, decays, lower, centres, slopes, is_rounding, power)


def _top_and_decay(squares: Floats) -> tuple[Floats, Floats]:
    """The square of the highest degree, and the factor from one degree's to the next's.

    Symmetry can make every other degree vanish, so both look at pairs of degrees.
    """
    if squares.shape[1] < TOP:
        return squares[:, 0], np.full(len(squares), SLOWEST_DECAY**2)
    upper = squares[:, 0] + squares[:, 1]
    below = squares[:, 1] + squares[:, 2]
    decay = np.minimum(upper / np.maximum(below, np.maximum(upper, TINY)), SLOWEST_DECAY**2)
    return np.maximum(squares[:, 0], LEAST_SHARE * decay * squares[:, 1]), decay


def _spectrum(cell: str, rule_degree: int, degree: int, y: NDArray) -> Floats:
    """For values ``(cells, points, k)``: the centre, the slopes, and the square of each degree."""
    tables = _tables(cell, rule_degree, degree)
    y = np.concatenate([y.real, y.imag], axis=2) if np.iscomplexobj(y) else y
    coefficients = np.tensordot(y, tables.projection, (1, 0))
    squares = np.add.reduceat(np.square(coefficients).sum(axis=1), tables.starts, axis=1)
    top = coefficients[:, :, -tables.moments.shape[1] :]
    moments = np.einsum("ckm,ckqm->cq", top, np.tensordot(top, tables.moments, (2, 2)))
    parts = np.split(moments, [CELLS[cell].tdim + 1], axis=1)
    shares = [part / np.maximum(part.sum(axis=1, keepdims=True), TINY) for part in parts]
    return np.hstack([*shares, squares])


class _Tables(NamedTuple):
    """Polynomials that are orthonormal in the mean over a cell.

    Attributes:
        projection: From the values at a Gauss rule's points to their coefficients.
        starts: The first of each degree.
        moments: Quadratic forms of the coefficients of the ``TOP`` degrees: the square's moment in
            each barycentric coordinate, and then the squared derivative along each edge.
    """

    projection: Floats
    starts: list[int]
    moments: Floats


@cache
def _tables(cell: str, rule_degree: int, degree: int) -> _Tables:
    table = orthonormal(cell, degree, rule_degree)
    starts = [0, *(CELLS[cell].npolynomials(k) for k in range(degree))]
    first = starts[min(max(degree - TOP + 1, 1), degree)]
    top = table.values[first:]
    moments = [top * table.weights * share @ top.T for share in table.shares.T]
    moments += [slopes * table.weights @ slopes.T for slopes in table.slopes[:, first:]]
    return _Tables((table.values * table.weights).T, starts, np.array(moments))
