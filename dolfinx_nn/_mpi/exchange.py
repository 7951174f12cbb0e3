"""Moving tensors between ranks, with derivatives of any order."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from dolfinx_nn._mpi.collectives import Route
from dolfinx_nn._mpi.partition import Numbering


def send(route: Route, tensor: Tensor, axis: int = 0) -> Tensor:
    """Send slices along one axis. Collective, as is the backward pass."""
    return _Send.apply(tensor.movedim(axis, 0), route).movedim(0, axis)


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route) -> Tensor:
        ctx.route = route
        wide = rows.float() if rows.dtype == torch.bfloat16 else rows
        return torch.from_numpy(route.send(wide.numpy(force=True))).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Send.apply(gradient, ctx.route.reverse()), None


def replicated(comm: MPI.Comm, tensor: Tensor) -> Tensor:
    """Mark a tensor that all ranks hold alike: each gets the sum of all ranks' gradients."""
    return tensor if comm.size == 1 else _Replicated.apply(tensor, comm)


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, comm: MPI.Comm) -> Tensor:
        ctx.comm = comm
        return tensor.view_as(tensor)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.numpy(force=True).copy()
        ctx.comm.Allreduce(MPI.IN_PLACE, total)
        return torch.from_numpy(total), None


class Halo:
    """Fetches ghost entries from their owners. Making one is collective."""

    def __init__(self, comm: MPI.Comm, numbering: Numbering) -> None:
        order = np.argsort(numbering.ghosts)
        ends = np.cumsum(comm.allgather(numbering.owned))
        wanted = numbering.ghosts[order]
        requests = Route.plan(comm, np.diff(np.searchsorted(wanted, ends), prepend=0))
        self._route = requests.reverse()
        self._shared = torch.from_numpy(requests.send(wanted) - numbering.first)
        self._places = torch.from_numpy(np.argsort(order))

    def complete(self, owned: Tensor, axis: int = -1) -> Tensor:
        """Append the ghosts along one axis. Their gradients are summed to the owners."""
        ghosts = send(self._route, owned.index_select(axis, self._shared), axis)
        return torch.cat([owned, ghosts.index_select(axis, self._places)], axis)
