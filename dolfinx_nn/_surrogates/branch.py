"""The default map from parameters to modal weights: scaling, then kernel interpolation."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dolfinx_nn._torch import require


class Scaling(nn.Module):
    """Maps parameters so that those ``seen`` fill ``[-1, 1]``, some by way of their logarithm."""

    logarithmic: Tensor
    factor: Tensor
    shift: Tensor

    def __init__(self, seen: Tensor, logarithmic: Tensor) -> None:
        super().__init__()
        self.register_buffer("logarithmic", logarithmic)
        low, high = self._warp(seen).aminmax(dim=0)
        self.register_buffer("factor", 2.0 / torch.where(high > low, high - low, 2.0))
        self.register_buffer("shift", -0.5 * (low + high) * self.factor)

    def forward(self, mu: Tensor) -> Tensor:
        """Scale ``(m, nparameters)`` parameters."""
        return torch.addcmul(self.shift, self._warp(mu), self.factor)

    def _warp(self, mu: Tensor) -> Tensor:
        arguments = mu.where(self.logarithmic, 1.0)
        message = (
            "A parameter that is scaled by its logarithm must be positive, as in the snapshots."
        )
        require(arguments > 0, message)
        return arguments.log().where(self.logarithmic, mu)


def kernel(a: Tensor, b: Tensor, lengths: Tensor, power: Tensor | float) -> Tensor:
    """The rational quadratic kernel, which tends to a Gaussian as the power grows."""
    offsets = (a.unsqueeze(-2) - b) / lengths
    return torch.exp(-power * torch.log1p(torch.linalg.vecdot(offsets, offsets) / power))


class KernelBranch(nn.Module):
    """Kernel functions at the snapshots' parameters, made orthonormal, then a trainable layer.

    It stays in float64, since smooth kernels need the digits.
    """

    centres: Tensor
    lengths: Tensor
    power: Tensor
    basis: Tensor
    unit: Tensor

    def __init__(self, nsnapshots: int, nparameters: int, rank: int) -> None:
        super().__init__()
        shapes = {"centres": (nsnapshots, nparameters), "lengths": (nparameters,), "power": ()}
        for name, shape in (shapes | {"basis": (nsnapshots, nsnapshots), "unit": (rank,)}).items():
            self.register_buffer(name, torch.ones(shape, dtype=torch.float64))
        self.weight = nn.Parameter(torch.zeros(nsnapshots, rank, dtype=torch.float64))

    def forward(self, scaled: Tensor) -> Tensor:
        """From ``(m, nparameters)`` to ``(m, rank)``."""
        features = kernel(scaled, self.centres, self.lengths, self.power) @ self.basis
        return features @ self.weight * self.unit

    def _apply(self, fn, recurse=True):  # type: ignore[no-untyped-def]
        return super()._apply(lambda t: t.to(fn(t.new_empty(0)).device), recurse)
