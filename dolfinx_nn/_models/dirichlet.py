"""The DOFs that Dirichlet conditions hold, and their values."""

from __future__ import annotations

import zlib
from typing import Self

import torch
from torch import Tensor

from dolfinx_nn._evaluate.tables import CPU, PerDevice
from dolfinx_nn._torch import as_array, untraced


class Dirichlet:
    """Fixed DOFs. It never changes, and is no buffer, so that weight averaging cannot move them.

    Attributes:
        mask: ``(ndofs,)`` bool: which DOFs are held.
        values: Shaped like the coefficients: the values at which they are held, and 0 elsewhere.
    """

    def __init__(self, mask: Tensor, values: Tensor) -> None:
        with untraced():
            self.mask = mask.detach().to(CPU, torch.bool, copy=True)
            self.values = torch.where(self.mask, values.detach().cpu(), 0)
            self._dofs = self.mask.nonzero()[:, 0]
        self._copies: PerDevice[tuple[Tensor, Tensor]] = PerDevice()
        self.on(CPU)

    @property
    def checksum(self) -> int:
        """Tells these conditions from others."""
        held = self.values[..., self._dofs].to(torch.complex128)
        return zlib.crc32(as_array(held).tobytes(), zlib.crc32(as_array(self._dofs).tobytes()))

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The mask and the values on one device."""
        return self._copies.get(device, lambda on: (self.mask.to(on), self.values.to(on)))

    def impose(self, c: Tensor) -> Tensor:
        """``(*batch, ndofs)`` coefficients with the fixed values in place."""
        mask, values = self.on(c.device)
        if c.shape[c.ndim - values.ndim :] != values.shape:
            raise ValueError(
                "Each function of the network has its own Dirichlet values, so coefficients must "
                f"have shape (..., {values.shape[0]}, {len(mask)}), not {tuple(c.shape)}."
            )
        kind = c.dtype.to_complex() if values.is_complex() else c.dtype
        return torch.where(mask, values.to(kind), c)

    def restore(self, c: Tensor) -> None:
        """Write the fixed values into a parameter. No result depends on those entries."""
        if c.shape == self.values.shape and c.is_complex() >= self.values.is_complex():
            c.data[..., self._dofs.to(c.device)] = self.values[..., self._dofs].to(c)

    def __reduce__(self) -> tuple[type[Dirichlet], tuple[Tensor, Tensor]]:
        return Dirichlet, (self.mask, self.values)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
