"""How values and results pass between the ranks, and so which gradient each rank gets.

With ``gather=True`` all ranks compute one loss, and a replicated tensor gets its whole gradient.
With ``gather=False`` the loss is the sum of the ranks' losses, and a replicated tensor gets this
rank's share of the gradient, as it does from any other use in that rank's loss.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from dolfinx_nn._core.pytorch import backward_pass
from dolfinx_nn._core.space import Floats
from dolfinx_nn._mpi.collectives import allreduce
from dolfinx_nn._mpi.linear import LinearMap, concatenation, same_points, summation
from dolfinx_nn._mpi.replicas import KEEP_ALIKE, are_alike

# For each value of ``gather``, the last backward pass that relied on its rule.
_last_passes: dict[bool, int] = {}


class WholeGradients:
    """The rule of ``gather=True``. All is collective."""

    def __init__(self, comm: MPI.Comm) -> None:
        self.comm = comm

    def distribute(self, replicated: Tensor, name: str) -> Tensor:
        """A copy of a replicated tensor, for this rank's part of the work."""
        return replicated.clone() if self.comm.size == 1 else summation(self.comm).T(replicated)

    def from_replicated(self, result: Tensor) -> Tensor:
        """A result of functions that have read replicated tensors by themselves."""
        return result

    def evaluating(self) -> AbstractContextManager[None]:
        """The block in which every rank calls its copy of a model at all points."""
        return same_points()

    def coefficients(self, owned: Tensor, first: int) -> Tensor:
        """The coefficients that the user gets. This rank's start at ``first``."""
        if self.comm.size == 1:
            return owned.clone()
        return _under_rule(True, concatenation(self.comm, first, len(owned)))(owned)

    def loss(self, term: Tensor) -> Tensor:
        """The loss that the user gets, from this rank's term of it."""
        return _under_rule(True, summation(self.comm))(term)


class GradientShares:
    """The rule of ``gather=False``, with the methods of :class:`WholeGradients`."""

    def __init__(self, comm: MPI.Comm) -> None:
        self.comm = comm

    def distribute(self, replicated: Tensor, name: str) -> Tensor:
        """A copy, once the ranks' tensors have proved to be equal in every bit."""
        checked_copy = LinearMap(self.comm, partial(_copy_if_alike, self.comm, name), np.copy)
        return _under_rule(False, checked_copy)(replicated)

    def from_replicated(self, result: Tensor) -> Tensor:
        """A copy, whose backward pass relies on this rule."""
        return _under_rule(False, LinearMap(self.comm, np.copy, np.copy))(result)

    def evaluating(self) -> AbstractContextManager[None]:
        """Each rank uses only its own points' values, so a shard's gradients simply add up."""
        return nullcontext()

    def coefficients(self, owned: Tensor, first: int) -> Tensor:
        """A copy, since the backward pass needs the solution whatever is done to the result."""
        return owned.clone()

    def loss(self, term: Tensor) -> Tensor:
        """An equal part of the whole loss. This rank's own term could be negative."""
        add = partial(allreduce, self.comm)
        return LinearMap(self.comm, add, add)(term) / self.comm.size


GradientRule = WholeGradients | GradientShares


def gradient_rule(comm: MPI.Comm, gather: bool) -> GradientRule:
    """The rule for this value of ``gather``."""
    return WholeGradients(comm) if gather else GradientShares(comm)


def _copy_if_alike(comm: MPI.Comm, name: str, array: Floats) -> Floats:
    copy = array.copy()
    if comm.size > 1 and not are_alike(comm, [torch.from_numpy(copy)], "comparing a value"):
        raise ValueError(
            f"The ranks disagree on the value of {name}, which they must hold alike. {KEEP_ALIKE}"
        )
    return copy


def _under_rule(gather: bool, linear: LinearMap) -> LinearMap:
    """The same map, whose backward pass raises if it also relies on the other rule."""
    if linear.comm.size == 1:
        return linear
    return LinearMap(linear.comm, linear.forward, partial(_transpose, gather, linear.transpose))


def _transpose(gather: bool, transpose: Callable[[Floats], Floats], gradient: Floats) -> Floats:
    current = backward_pass()
    _last_passes[gather] = current
    if current >= 0 and _last_passes.get(not gather) == current:
        raise ValueError(
            "This loss uses a result with gather=True, and also passes a replicated value to a "
            "call with gather=False. Some gradients would be whole and others only a rank's "
            "share. Give all solvers and residual losses of one loss the same gather."
        )
    return transpose(gradient)
