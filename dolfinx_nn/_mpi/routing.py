"""Find the rank that answers for each point."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from dolfinx_nn._evaluate.prepared import Prepared
from dolfinx_nn._mpi.collectives import Route, allgather_rows, any_rank
from dolfinx_nn._search.candidates import Outlines, outline
from dolfinx_nn._search.locate import locate, relative_rounding
from dolfinx_nn._search.tables import INSIDE, Located
from dolfinx_nn._space import Floats, Ints


class Leg(NamedTuple):
    """Points that travel to the ranks that answer for them.

    Attributes:
        points: Which of this rank's points those are, in the order of the route.
        route: How they travel.
        found: Where the points that come to this rank lie in its cells.
    """

    points: Ints
    route: Route
    found: Located


class Router:
    """Knows a few boxes around each rank's cells. Making one is collective."""

    def __init__(self, comm: MPI.Comm, prepared: Prepared) -> None:
        self._comm, self._mesh = comm, (prepared.index, prepared.shape)
        own = outline(prepared.index)
        parts = allgather_rows(comm, np.full(len(own), comm.rank))
        self._outlines = Outlines(allgather_rows(comm, own), parts)

    def assign(self, x: Floats, eps: float, nearest: bool) -> tuple[Located, list[Leg], Ints]:
        """Share out the points, by the rule of the serial search. Collective.

        Returns:
            Where the points lie in this rank's cells, with a stand-in for those that are not
            clearly there; the legs of those, equally many on each rank; and the points on none.
        """
        found, unsettled = locate(*self._mesh, x, eps, False, quick=True)
        legs, left = [], np.flatnonzero(found.states if unsettled else [])
        if len(self._mesh[0].order):
            found.cells[left], found.states[left] = 0, INSIDE
            for column in found.X.T:
                column[left] = 0.25
        for widened in (False, True)[: 1 + nearest]:
            if any_rank(self._comm, len(left)):
                leg = self._ask(x.take(left, axis=0), eps, widened)
                legs.append(leg._replace(points=left[leg.points]))
                left = np.delete(left, leg.points)
        return found, legs, left

    def _ask(self, x: Floats, eps: float, nearest: bool) -> Leg:
        """Send each point to all ranks that may hold it, and choose the best answer."""
        comm, rounding = self._comm, relative_rounding(self._mesh[1], eps)
        points, ranks = self._outlines.candidates(x, rounding, nearest)
        route = Route.plan(comm, np.bincount(ranks, minlength=comm.size))
        asked = route.send(x.take(points, axis=0))
        scores = np.full(len(asked), np.inf)
        found, _ = locate(*self._mesh, asked, eps, nearest, scores)
        scores = route.reverse().send(scores)
        best, winners = np.full(len(x), -np.finfo(float).max), np.full(len(x), -1)
        np.maximum.at(best, points, scores)
        tied = np.flatnonzero(scores == best[points])
        np.maximum.at(winners, points[tied], tied)
        won = winners[points] == np.arange(len(points))
        kept = np.flatnonzero(route.send(won))
        received = np.diff(np.searchsorted(kept, np.cumsum(route.received)), prepend=0)
        route = Route(comm, np.bincount(ranks[won], minlength=comm.size), received)
        return Leg(points[won], route, found.select(kept))
