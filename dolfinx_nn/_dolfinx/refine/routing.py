"""Look-ups and numbering in tables whose rows are spread over the ranks, in rank order."""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._mpi.collectives import Route


class Errand:
    """Carries each row to its own rank, and one answer per row back. Collective."""

    def __init__(self, comm: MPI.Comm, ranks: NDArray) -> None:
        self._order = np.argsort(ranks, kind="stable")
        self._route = Route.plan(comm, np.bincount(ranks, minlength=comm.size))

    def send(self, rows: NDArray) -> NDArray:
        """Return the rows that arrive here."""
        return self._route.send(rows[self._order])

    def answer(self, rows: NDArray) -> NDArray:
        """Answer the rows that arrived, and return the answers to those that were sent."""
        answers = self._route.reverse().send(rows)
        result = np.empty_like(answers)
        result[self._order] = answers
        return result


def route_to_rows(comm: MPI.Comm, table: NDArray, indices: NDArray) -> tuple[Errand, NDArray]:
    """Return the route to these global rows, and the local rows asked for here. Collective."""
    starts = np.cumsum([0, *comm.allgather(len(table))])
    route = Errand(comm, np.searchsorted(starts, indices, side="right") - 1)
    return route, route.send(indices) - starts[comm.rank]


def fetch(comm: MPI.Comm, table: NDArray, indices: NDArray) -> NDArray:
    """Return the table's rows with these global indices. Collective."""
    route, rows = route_to_rows(comm, table, indices)
    return route.answer(table[rows])


class Nodes:
    """A growing table of mesh nodes. Nodes are numbered batch by batch, and by rank within each."""

    def __init__(self, comm: MPI.Comm, owned: NDArray) -> None:
        self._comm = comm
        self._batches: list[NDArray] = []
        self._counts: list[list[int]] = []
        self._append(owned)

    def add_on_edges(self, ends: NDArray, x: NDArray, fractions: NDArray) -> NDArray:
        """Add nodes along edges, once per edge however often any rank lists it. Collective.

        Args:
            ends: The numbers of each edge's start and end, ``(n, 2)``.
            x: Their coordinates, ``(n, 2, gdim)``.
            fractions: Distances from the start, as parts of the edge, ``(k,)``.

        Returns:
            The numbers of the new nodes, ``(n, k)``.
        """
        route = Errand(self._comm, ends.sum(axis=1) % self._comm.size)
        ends, x = route.send(ends), route.send(x)
        order = np.lexsort(ends.T)
        fresh = np.diff(ends[order], axis=0, prepend=-1).any(axis=1)
        edge = np.empty_like(order)
        edge[order] = np.cumsum(fresh) - 1
        start, end = x[order[fresh], :1], x[order[fresh], 1:]
        first = self._append((start + fractions[:, None] * (end - start)).reshape(-1, x.shape[2]))
        return route.answer(first + len(fractions) * edge)[:, None] + np.arange(len(fractions))

    def in_rank_order(self, numbers: NDArray) -> tuple[NDArray, NDArray]:
        """Return these numbers as DOLFINx counts, rank by rank, and this rank's coordinates."""
        counts = np.array(self._counts)
        old = np.cumsum(counts) - counts.ravel()
        new = (np.cumsum(counts.T).reshape(counts.T.shape).T - counts).ravel()
        block = np.searchsorted(old, numbers, side="right") - 1
        return numbers + (new - old)[block], np.concatenate(self._batches)

    def _append(self, x: NDArray) -> int:
        """Add a batch, and return the number of its first node on this rank."""
        counts = self._comm.allgather(len(x))
        first = sum(map(sum, self._counts)) + sum(counts[: self._comm.rank])
        self._batches.append(x)
        self._counts.append(counts)
        return first
