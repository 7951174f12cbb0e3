"""Find the rank that answers for each point."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from dolfinx_nn._evaluate.search import SearchResult
from dolfinx_nn._mpi.collectives import Route, allgather_rows, any_rank
from dolfinx_nn._search.candidates import Outlines, outline
from dolfinx_nn._search.index import INSIDE, Index, Located, locate, relative_rounding
from dolfinx_nn._space import Floats, Ints


class Transfer(NamedTuple):
    """Points that travel to the ranks that answer for them.

    Attributes:
        points: Which of this rank's points those are, in the order of the route.
        route: How they travel.
        arrived: The points that come to this rank.
        result: Where those lie in its cells.
        scores: How strongly each of this rank's travelling points is claimed.
    """

    points: Ints
    route: Route
    arrived: Floats
    result: SearchResult
    scores: Floats


class Assignment(NamedTuple):
    """Who answers for each of a rank's points.

    Attributes:
        located: Where they lie in its own cells, with a stand-in for those not clearly there.
        transfers: Where those others go. All ranks have equally many transfers.
        lost: The points that no rank answers for.
    """

    located: Located
    transfers: list[Transfer]
    lost: Ints


class Router:
    """Knows a few boxes around each rank's cells. Making one is collective."""

    def __init__(self, comm: MPI.Comm, index: Index) -> None:
        self._comm, self._index, own = comm, index, outline(index)
        parts = allgather_rows(comm, np.full(len(own), comm.rank))
        self._outlines = Outlines(allgather_rows(comm, own), parts)

    def assign(self, x: Floats, eps: float, reach: float) -> Assignment:
        """Share out the points, by the rule of the serial search. Collective."""
        found, unsettled = locate(self._index, x, eps, quick=True)
        transfers, left = [], np.flatnonzero(found.states if unsettled else [])
        if self._index.geometry.mesh.ncells:
            found.cells[left], found.states[left] = 0, INSIDE
            for column in found.X.T:
                column[left] = 0.25
        for distance in sorted({0.0, reach}):
            if any_rank(self._comm, len(left)):
                transfer = self._ask(x.take(left, axis=0), eps, distance)
                transfers.append(transfer._replace(points=left[transfer.points]))
                left = np.delete(left, transfer.points)
        return Assignment(found, transfers, left)

    def distances(self, x: Floats, eps: float) -> Floats:
        """How far points outside are from the mesh. Collective."""
        transfer, distances = self._ask(x, eps, np.inf), np.full(len(x), np.inf)
        distances[transfer.points] = -transfer.scores
        return distances

    def _ask(self, x: Floats, eps: float, reach: float) -> Transfer:
        """Send each point to all ranks that may hold it, and choose the best answer."""
        comm, rounding = self._comm, relative_rounding(self._index.geometry.kind, eps)
        points, ranks = self._outlines.candidates(x, rounding, reach)
        route = Route.plan(comm, np.bincount(ranks, minlength=comm.size))
        asked = route.send(x.take(points, axis=0))
        scores = np.full(len(asked), np.inf)
        found, _ = locate(self._index, asked, eps, reach, scores)
        scores = route.reverse().send(scores)
        best, winners = np.full(len(x), -np.finfo(float).max), np.full(len(x), -1)
        np.maximum.at(best, points, scores)
        tied = np.flatnonzero(scores == best[points])
        np.maximum.at(winners, points[tied], tied)
        won = winners[points] == np.arange(len(points))
        kept = np.flatnonzero(route.send(won))
        received = np.diff(np.searchsorted(kept, np.cumsum(route.received)), prepend=0)
        route = Route(comm, np.bincount(ranks[won], minlength=comm.size), received)
        found = found.select(kept)
        result = SearchResult(found, bool((found.states != INSIDE).any()), False)
        return Transfer(points[won], route, asked.take(kept, axis=0), result, scores[won])
