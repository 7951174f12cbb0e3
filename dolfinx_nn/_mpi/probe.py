"""A sharded network at fixed points."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from dolfinx_nn._evaluate.modes import as_array, is_plain
from dolfinx_nn._evaluate.search import Site, outside_error, precision
from dolfinx_nn._inputs import as_points
from dolfinx_nn._models.probe import Probe
from dolfinx_nn._mpi.collectives import any_rank, raise_together
from dolfinx_nn._mpi.exchange import send
from dolfinx_nn._search.tables import INSIDE

if TYPE_CHECKING:
    from dolfinx_nn._mpi.shard import Shard


class ShardProbe(Probe):
    """A :class:`Probe` whose every method is collective.

    All ranks build the same graph of exchanges, even with nothing to send, so their backward
    passes meet in the same order.
    """

    def __init__(self, shard: Shard, x: Any, outside: str) -> None:
        self._shard, comm = shard, shard.comm
        with raise_together(comm):
            points = as_points(x, shard.gdim)
            _check_plain(points)
        self._shape, points = points.shape[:-1], points.reshape(-1, shard.gdim)
        agreed = np.array(
            [precision(shard.prepared, points.dtype) * bool(len(points)), points.requires_grad]
        )
        comm.Allreduce(MPI.IN_PLACE, agreed, MPI.MAX)
        points = points.double()
        if agreed[1] and not points.requires_grad:
            points = points.detach().requires_grad_()
        here, legs, lost = shard.router.assign(as_array(points), agreed[0], outside == "nearest")
        if outside != "nan" and any_rank(comm, len(lost)):
            counts, totals, examples = zip(
                *comm.allgather((len(lost), len(points), points[lost[:1]].tolist()))
            )
            raise outside_error(sum(counts), sum(totals), sum(examples, [])[0], outside)
        # Without cells there are no stand-ins, whose derivatives would be finite.
        own = points.detach() if legs and shard.cells.owned == 0 else points
        self._own, self._legs = Probe(shard, own, outside, Site(here, False)), []
        for chosen, route, found in legs:
            places = torch.from_numpy(chosen)
            arrived = send(route, points.index_select(0, places))
            site = Site(found, bool((found.states != INSIDE).any()))
            self._legs.append((places, route.reverse(), Probe(shard, arrived, outside, site)))
        self._lost_places = torch.from_numpy(lost)
        self._lost = points[self._lost_places] if len(lost) else points.new_empty(0, 1)

    def __call__(self, coefficients: Any = None) -> Tensor:
        """The field. ``coefficients`` are this rank's owned DOFs."""
        return self.evaluate(0, self._effective(coefficients))

    def grad(self, coefficients: Any = None) -> Tensor:
        """Its gradient."""
        return self.evaluate(1, self._effective(coefficients))

    def evaluate(self, order: int, c: Tensor) -> Tensor:
        """The value or gradient for just these owned coefficients."""
        local, axis = self._shard.halo.complete(c), c.ndim - 1
        # Each derivative at a point outside is NaN too.
        poison = (self._lost - self._lost.detach()).sum(1).exp() * math.nan
        y = self._collect(lambda probe: probe.evaluate(order, local), axis, poison)
        return y.reshape(y.shape[:axis] + self._shape + y.shape[axis + 1 :])

    @property
    def cells(self) -> Tensor:
        """``(...)`` int64: DOLFINx's global number of each point's cell, or -1."""
        first, none = self._shard.cells.first, torch.full((len(self._lost),), -1)
        return self._collect(lambda probe: probe.cells.long() + first, 0, none).reshape(self._shape)

    def matrix(self) -> Tensor:
        """The rows of this rank's points, with a column for each global DOF."""
        shard, zeros = self._shard, torch.zeros(len(self._lost))
        with raise_together(shard.comm):
            rows = {probe: probe.rows() for probe in (self._own, *(leg[2] for leg in self._legs))}
        numbers = torch.from_numpy(shard.dofs.to_global())
        columns = self._collect(lambda probe: numbers[rows[probe][0]], 0, zeros)
        entries = self._collect(lambda probe: rows[probe][1], 0, zeros * math.nan)
        return self.compress(shard.prepared, columns, entries, shard.dofs.total)

    def _effective(self, coefficients: Any) -> Tensor:
        comm = self._shard.comm
        with raise_together(comm):
            c = self._shard.effective(coefficients)
            _check_plain(c)
        layout = hash((*c.shape[:-1], c.element_size(), c.is_complex())) >> 1
        extremes = np.array([layout, -layout])
        comm.Allreduce(MPI.IN_PLACE, extremes, MPI.MAX)
        if extremes.sum():
            raise ValueError(
                "The ranks' coefficients differ in their dtype or their leading shape."
            )
        return c

    def _collect(self, answer: Callable[[Probe], Tensor], axis: int, filler: Tensor) -> Tensor:
        """Bring the answers, whose points lie along one axis, back into the callers' order."""
        y = answer(self._own)
        for places, route, probe in self._legs:
            y = y.index_copy(axis, places, send(route, answer(probe), axis))
        if len(filler):
            filler = filler.to(y.dtype).reshape((-1,) + (1,) * (y.ndim - axis - 1))
            filler = filler.expand(*y.shape[:axis], len(filler), *y.shape[axis + 1 :])
            y = y.index_copy(axis, self._lost_places, filler)
        return y


def _check_plain(tensor: Tensor) -> None:
    if not is_plain(tensor):
        raise ValueError(
            "A shard works on the CPU, with ordinary autograd. For torch.func, torch.compile or a "
            "GPU, use net.local() or net.gather()."
        )
