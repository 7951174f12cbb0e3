"""Raise where the backward pass of a form with PyTorch functions would give NaN."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from mpi4py import MPI
from torch import Tensor

from dolfinx_nn._models.pointwise import HOW_TO_KEEP_FINITE
from dolfinx_nn._mpi.collectives import any_rank


class FiniteGradients:
    """Checks the gradients of one assembly's inputs, as they arrive. That is collective.

    Only a gradient that is asked for can raise, since a law may well have no derivative in an
    operand that is fixed. One that was not finite before it reached the assembly passes.
    """

    def __init__(self, comm: MPI.Comm, names: Sequence[str]) -> None:
        self._comm = comm
        self._names = " or ".join(names)
        self._came_finite = True

    def of_input(self, tensor: Tensor) -> Tensor:
        """A view of an input, to be read in its place."""
        view = tensor.view_as(tensor) if tensor.requires_grad else tensor
        # Under torch.func, only the view shows whether the running transform follows the tensor.
        if not view.requires_grad:
            return tensor
        view.register_hook(self._check)
        return view

    def of_result(self, tensor: Tensor) -> None:
        """Name the assembly's result."""
        tensor.register_hook(self._note)

    def _note(self, gradient: Tensor | None) -> None:
        self._came_finite = _is_finite(gradient)

    def _check(self, gradient: Tensor | None) -> None:
        if not any_rank(self._comm, not _is_finite(gradient)):
            return
        if not any_rank(self._comm, not self._came_finite):
            raise ValueError(
                f"A derivative of {self._names} is NaN or infinite. {HOW_TO_KEEP_FINITE}."
            )


def _is_finite(gradient: Tensor | None) -> bool:
    return gradient is None or bool(torch.func.debug_unwrap(gradient).isfinite().all())
