"""The search index of a mesh, and the search itself."""

from __future__ import annotations

from dataclasses import dataclass

from dolfinx_nn._geometry.geometry import Geometry
from dolfinx_nn._search import locate as search
from dolfinx_nn._search import tables
from dolfinx_nn._search.locate import relative_rounding
from dolfinx_nn._search.tables import INSIDE, OUTSIDE, Hints, Located
from dolfinx_nn._space import Floats

__all__ = [
    "INSIDE",
    "OUTSIDE",
    "Hints",
    "Index",
    "Located",
    "build_index",
    "locate",
    "relative_rounding",
]


@dataclass(frozen=True, eq=False)
class Index:
    """Tables that speed up the search in one geometry. They can be rebuilt at any time."""

    geometry: Geometry
    tables: tables.Index

    @property
    def hints(self) -> Hints:
        """The costly tables, for files to store."""
        return Hints(*(getattr(self.tables, name) for name in Hints._fields))


def build_index(geometry: Geometry, hints: Hints | None = None) -> Index:
    """Prepare the search. The ``hints`` of an earlier index save most of the work."""
    return Index(geometry, search.index_of(geometry, hints))


def locate(
    index: Index,
    x: Floats,
    eps: float,
    reach: float = 0.0,
    scores: Floats | None = None,
    quick: bool = False,
) -> tuple[Located, bool]:
    """Find the cells of ``(n, gdim)`` C-contiguous points.

    Args:
        index: The mesh.
        x: The points.
        eps: Machine epsilon of the points or of the mesh, whichever is coarser.
        reach: A point outside, but within this distance, gets the closest point of the mesh.
        scores: ``(n,)``, to rank the results from several meshes. A clear hit keeps its entry.
        quick: Leave all doubtful points ``OUTSIDE``.

    Returns:
        Where the points lie, and whether any of them may be other than ``INSIDE``.
    """
    return search.locate_within(index.tables, index.geometry.kind, x, eps, reach, scores, quick)
