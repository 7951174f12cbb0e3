"""The times of a series' steps, and where a caller's times fall among them."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate.outside import Outside
from dolfinx_nn._evaluate.points import Points
from dolfinx_nn._evaluate.tables import CPU, PerDevice, to_tensor
from dolfinx_nn._inputs import TensorLike, as_tensor
from dolfinx_nn._torch import is_eager, require


class Intervals(NamedTuple):
    """For each time, in its shape.

    Attributes:
        steps: The step at which its interval starts.
        weights: How far into the interval it lies, from 0 to 1.
        beyond: Whether it is out of range and is to be filled. None if no time is.
    """

    steps: Tensor
    weights: Tensor
    beyond: Tensor | None


class Times:
    """Increasing times. They never change, and are no buffer, so they stay in double precision."""

    def __init__(self, times: TensorLike) -> None:
        given = as_times(times).numpy(force=True)
        self.values = values = np.array(given, np.float64)
        if values.ndim != 1 or not len(values):
            raise ValueError(f"times must list one number for each step, not shape {values.shape}.")
        if not np.isfinite(values).all():
            raise ValueError("The times of the steps must be finite.")
        if len(wrong := np.flatnonzero(np.diff(values) <= 0)):
            earlier, later = values[wrong[0] : wrong[0] + 2].tolist()
            raise ValueError(f"The times must increase, but {later} follows {earlier}.")
        self.first, self.last, self.count = float(values[0]), float(values[-1]), len(values)
        self._tables: PerDevice[tuple[Tensor, Tensor]] = PerDevice()
        self.on(CPU)

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The start and the length of each interval. A single step counts as an endless one."""

        def make(on: torch.device) -> tuple[Tensor, Tensor]:
            lengths = np.diff(self.values) if self.count > 1 else np.full(1, np.inf)
            return to_tensor(self.values[: len(lengths)], on), to_tensor(lengths, on)

        return self._tables.get(device, make)

    def locate(self, t: Tensor, outside: Outside) -> Intervals:
        """Find the intervals. A step's own time belongs to the one that it starts."""
        # A time that was summed up step by step, or rounded to float32, may miss an end.
        rounding = 2 * torch.finfo(t.dtype).eps * max(abs(self.first), abs(self.last))
        slack = rounding + 1e-12 * (self.last - self.first)
        t, (starts, lengths) = t.double(), self.on(t.device)
        beyond = self._beyond(t, slack, outside)
        if beyond is not None:
            ends = torch.where(t > self.last, t.new_tensor(self.last), t.new_tensor(self.first))
            t = torch.where(beyond, ends, t)
        steps = (torch.searchsorted(starts, t.detach().contiguous(), right=True) - 1).clamp(min=0)
        weights = (t - _take(starts, steps)) / _take(lengths, steps)
        if outside.choice == "nearest" and beyond is not None:
            beyond = None
        return Intervals(steps, weights, beyond)

    def _beyond(self, t: Tensor, slack: float, outside: Outside) -> Tensor | None:
        low, high, eager = self.first - slack, self.last + slack, is_eager(t)
        if eager:
            least, most = t.detach().aminmax() if t.numel() else (low, high)
            if low <= float(least) and float(most) <= high:
                return None
        beyond = ~((t >= t.new_tensor(low)) & (t <= t.new_tensor(high)))
        if outside.raises:
            refused = t != t if outside.choice == "nearest" else beyond
            example = f", such as {t[refused][0].item()}" if eager and refused.any() else ""
            require(
                ~refused,
                f"A time lies outside the steps' range from {self.first} to {self.last}{example}. "
                'To allow that, set outside to "nan", "nearest" or a number.',
            )
        return beyond

    def __reduce__(self) -> tuple[type[Times], tuple[np.ndarray]]:
        return Times, (self.values,)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.reshape(-1)).reshape(rows.shape)


def as_times(t: TensorLike | float | None) -> Tensor:
    """A float32 or float64 tensor of a caller's times."""
    if t is None:
        raise TypeError("This model depends on time. Call it as model(x, t=t).")
    times = torch.tensor(t, dtype=torch.float64) if isinstance(t, int | float) else as_tensor(t)
    if times.dtype in (torch.float64, torch.float32):
        return times
    if times.is_floating_point() or times.is_complex() or times.dtype == torch.bool:
        raise TypeError(f"Times must be float32, float64 or integers, not {times.dtype}.")
    return times.double()


def broadcast(points: Points, t: TensorLike | float | None) -> Points:
    """The points, repeated along the axes that only the times have. Collective on a shard."""
    domain, shape = points.domain, points.shape
    with domain.together("taking times"):
        times = as_times(t).shape
        try:
            shape = torch.broadcast_shapes(times, shape) if times else shape
        except RuntimeError:
            raise ValueError(
                f"Times of shape {tuple(times)} do not broadcast against {tuple(shape)} points. "
                "To get each point at each time, pass t[:, None]."
            ) from None
    if not domain.agree("repeating points", tuple(shape) != tuple(points.shape))[0]:
        return points
    return domain.locate(points.given.expand(*shape, -1), points.outside, points.x.device)


def fill(y: Tensor, beyond: Tensor, outside: Outside, order: int) -> Tensor:
    """Give the results for times out of range the value of points outside."""
    value = math.nan if outside.fill is None else 0.0 if order else outside.fill
    return torch.where(beyond, y.new_tensor(value), y)
