"""Short segments within cells, along which fields are searched for jumps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.reference.cells import CELLS
from dolfinx_nn._core.reference.quadrature import from_cube
from dolfinx_nn._core.space import Floats, Ints, Mask

_LONGEST = 0.04
"""As a share of the body's extent, like the next two."""
_TOTAL_LENGTH = 400.0
_LENGTH_OF_CELLS_AT_FACETS = 20.0
"""Cells that would cross the body so often in a row meet each large surface of facets."""
_MOST_SEGMENTS = 1 << 16
"""It limits the work on a fine mesh."""
_GAP = 1e-9
"""As a share of the cell: between a facet and its segment."""
_ROUNDINGS_IN_GAP = 1e3
"""The gap is at least so wide, so that a search finds the segment's own cell."""
_GAPS_IN_SEGMENT = 1e4
"""Of steps that rise by 1,000, one takes a jump from the facet into so long a segment."""


class Segments(NamedTuple):
    """They have reference coordinates, so they move with their cells.

    Attributes:
        cells: ``(n,)``.
        starts: ``(n, tdim)``.
        steps: ``(n, tdim)``: from the starts to the ends.
    """

    cells: Ints
    starts: Floats
    steps: Floats

    def select(self, rows: Mask | slice) -> Segments:
        """Some of them."""
        return Segments._make(array[rows] for array in self)

    def joined(self, other: Segments) -> Segments:
        """These, and then others."""
        return Segments._make(map(np.concatenate, zip(self, other)))

    def between(self, start: float | Floats, end: float | Floats) -> Segments:
        """The part of each between two shares of its length, or ``(n, 1)`` of those."""
        return Segments(self.cells, self.starts + start * self.steps, (end - start) * self.steps)

    def points(self, domain: Domain, shares: Floats) -> Floats:
        """``(n, len(shares), gdim)``: those at these shares of each one's length."""
        region = domain.region(None, None, False)
        (piece,) = region.pieces
        X = self.starts[:, None] + shares[:, None] * self.steps[:, None]
        return region.map(piece, self.cells, X)[0]


def random_segments(domain: Domain) -> tuple[Segments, Floats]:
    """This rank's, spread evenly over the volume; and the sizes of their cells in the body."""
    measures = domain.region(None, None, False).measures
    rng = np.random.default_rng(0)
    cells = np.zeros(0, int)
    if len(measures):
        cells = rng.choice(len(measures), _MOST_SEGMENTS, p=measures / measures.sum())
    starts, ends = from_cube(domain.mesh.cell, rng.random((2, len(cells), domain.tdim)))
    segments = Segments(cells, starts, ends - starts)
    x = segments.points(domain, np.arange(2.0))
    extents = np.ptp(domain.bounds, axis=0)
    lengths = np.linalg.norm((x[:, 1] - x[:, 0]) / np.where(extents > 0, extents, 1.0), axis=1)
    shortened = segments.between(0.0, _LONGEST / np.maximum(lengths, _LONGEST)[:, None])
    is_kept = np.minimum(lengths, _LONGEST).cumsum() < _TOTAL_LENGTH
    return shortened.select(is_kept), lengths[is_kept]


def beside_facets(domain: Domain, cells: Ints, lengths: Floats) -> Segments:
    """In the first few of these cells, a tiny segment that leads away from a random facet."""
    cells = cells[lengths.cumsum() < _LENGTH_OF_CELLS_AT_FACETS]
    cell = CELLS[domain.mesh.cell]
    centres = [cell.vertices[list(facet)].mean(axis=0) for facet in cell.facets]
    starts = np.random.default_rng(0).choice(centres, len(cells))
    inverse_sizes = abs(domain.geometry.inverse_jacobians[cells]).max(axis=1, initial=0.0)
    rounding = np.spacing(abs(domain.bounds).max()) * inverse_sizes[:, None]
    gaps = np.maximum(_GAP, _ROUNDINGS_IN_GAP * rounding)
    inward = Segments(cells, starts, cell.vertices.mean(axis=0) - starts)
    return inward.between(gaps, _GAPS_IN_SEGMENT * gaps)
