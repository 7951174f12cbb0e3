"""A trajectory's weights at a caller's times. They are linear between the steps."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.basis import Basis
from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.evaluate.task import Blend
from dolfinx_nn._models.time.interpolation import needs_slope
from dolfinx_nn._models.time.times import Times


class Instants:
    """One time, or one for each of ``n`` points. One beyond the steps is treated as ``outside``."""

    def __init__(self, timeline: Times, t: Tensor, outside: Outside) -> None:
        found = timeline.locate(t, outside)
        self._rows = found.rows.reshape(-1, 2)
        self._shares = found.shares.reshape(-1)
        self._beyond = found.beyond
        self._fill = outside.fill
        self.is_single = t.ndim == 0

    def of(self, trajectories: Tensor) -> Tensor:
        """``(m, k)`` or ``(m, n, k)``, from ``(m, ntimes, k)``."""
        early, late = (trajectories.index_select(1, rows) for rows in self._rows.unbind(1))
        values = torch.lerp(early, late, self._shares[:, None].to(early.dtype))
        return values[:, 0] if self.is_single else values

    def field(self, points: Points, basis: Basis, steps: Tensor, order: int) -> Tensor:
        """``(m, n, ...)``: fields at each point's own time, from ``(m, ntimes, ndofs)`` DOFs."""
        shares = self._shares
        blend = Blend(self._rows, shares.detach(), steps.shape[1])
        y = points.field(basis, steps, order, blend)
        if not needs_slope(shares):
            return y
        # A blend passes no derivative to its shares. This term is 0, and has that derivative.
        zero = torch.where(points.lost, 0.0, shares - shares.detach()).to(y.dtype)
        slope = points.field(basis, steps, order, blend._replace(shares=None))
        return y + zero.reshape((-1,) + (1,) * (y.ndim - 2)) * slope.nan_to_num()

    def filled(self, y: Tensor, order: int) -> Tensor:
        """``(m, n, ...)`` results, with NaN or the fill value for times beyond the steps."""
        if self._beyond is None:
            return y
        fill = math.nan
        if self._fill is not None:
            fill = 0.0 if order else self._fill
        return torch.where(self._beyond.reshape((-1,) + (1,) * (y.ndim - 2)), fill, y)
