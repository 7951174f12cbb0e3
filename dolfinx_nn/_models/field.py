"""The coefficients of a network, with Dirichlet DOFs kept at their values."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from dolfinx_nn._inputs import as_tensor

_constrained: weakref.WeakSet[Field] = weakref.WeakSet()


class Field(nn.Module):
    """A module whose one parameter is a vector of DOF values, some of which may be fixed.

    Evaluation never reads the parameter's fixed entries, so nothing can move the field there.
    Weight decay would still shrink those entries, so they are put back after each step of a
    ``torch.optim`` optimiser.

    Attributes:
        coefficients: ``(ndofs,)``, or ``(nfunctions, ndofs)``.
        fixed: ``(ndofs,)`` bool: which DOFs are held. None if there is no Dirichlet condition.
        fixed_values: Shaped like the coefficients: the values at which those DOFs are held.
    """

    fixed: Tensor | None
    fixed_values: Tensor | None

    def __init__(self, coefficients: Any, fixed: Any = None) -> None:
        super().__init__()
        values = torch.as_tensor(coefficients, device="cpu").detach()
        self.coefficients = nn.Parameter(values)
        mask = None if fixed is None else torch.as_tensor(fixed, device="cpu")
        self.register_buffer("fixed", mask)
        self.register_buffer("fixed_values", None if mask is None else torch.where(mask, values, 0))
        self._ndofs = values.shape[-1]
        self._enrol()

    def effective(self, coefficients: Any = None) -> Tensor:
        """The coefficients, or the given ``(*batch, ndofs)`` ones, with the fixed values in place.

        Raises:
            ValueError: If the last axis is not ``ndofs`` long.
        """
        c = self.coefficients if coefficients is None else self._as_tensor(coefficients)
        if c.ndim == 0 or c.shape[-1] != self._ndofs:
            raise ValueError(
                f"Coefficients must have shape (..., {self._ndofs}), not {tuple(c.shape)}."
            )
        if self.fixed is None or self.fixed_values is None:
            return c
        values = self.fixed_values
        if c.shape[c.ndim - values.ndim :] != values.shape:
            raise ValueError(
                "Each function of the network has its own Dirichlet values, so coefficients must "
                f"have shape (..., {values.shape[0]}, {self._ndofs}), not {tuple(c.shape)}."
            )
        if c.is_complex() or not values.is_complex():
            values = values.to(c.dtype)
        return torch.where(self.fixed, values, c)

    def _as_tensor(self, coefficients: Any) -> Tensor:
        c = as_tensor(coefficients).to(self.coefficients.device)
        return c if c.is_floating_point() or c.is_complex() else c.to(self.coefficients.dtype)

    def _enrol(self) -> None:
        if self.fixed is not None:
            _watch_optimisers()
            _constrained.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enrol()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Field:
        def convert(tensor: Tensor) -> Tensor:
            """Let a real dtype choose a complex tensor's precision, and keep its imaginary part."""
            if not tensor.is_complex():
                return fn(tensor)
            parts = fn(torch.view_as_real(tensor.resolve_conj()))
            return torch.view_as_complex(parts.real.contiguous())

        return super()._apply(convert, recurse)


@cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_restore)


def _restore(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    stepped = {id(p) for group in optimiser.param_groups for p in group["params"]}
    for field in list(_constrained):
        if id(field.coefficients) in stepped:
            with torch.no_grad():
                field.coefficients.copy_(field.effective())
