"""The times of a series' steps, and where a caller's times fall among them."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate.outside import Outside
from dolfinx_nn._evaluate.points import Points
from dolfinx_nn._evaluate.tables import CPU, PerDevice, to_tensor
from dolfinx_nn._inputs import TensorLike, as_tensor
from dolfinx_nn._jit.compile import jit, unsigned
from dolfinx_nn._models.composite import not_a_number
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._torch import as_array, is_eager, is_plain, require


class Intervals(NamedTuple):
    """Where some times fall. Each tensor starts with their shape.

    Attributes:
        steps: The step at which a time's interval starts.
        weights: ``(..., 2)``: the shares of that step and of the next.
        beyond: Whether the time is out of range, and is to be filled. None if no time is.
        first: No step is earlier than this.
        last: No step is later than this.
    """

    steps: Tensor
    weights: Tensor
    beyond: Tensor | None
    first: int
    last: int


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

    def interval(self, t: float) -> tuple[int, float]:
        """For one time in range: the step before it, and the share of the next step."""
        step = min(int(self.values.searchsorted(t, "right")), self.count - 1) - 1
        if step < 0:
            return 0, 0.0
        start, end = self.values[step : step + 2].tolist()
        return step, (t - start) / (end - start)

    def locate(self, t: Tensor, outside: Outside) -> Intervals:
        """Find the intervals. A step's own time belongs to the one that it starts."""
        # A time that was summed up step by step, or rounded to float32, may miss an end.
        rounding = 2 * torch.finfo(t.dtype).eps * max(abs(self.first), abs(self.last))
        slack = rounding + 1e-12 * (self.last - self.first)
        low, high, t = self.first - slack, self.last + slack, t.double()
        starts, lengths = self.on(t.device)
        if is_plain(t) and not (t.requires_grad and torch.is_grad_enabled()):
            rows, shares = np.empty(t.shape, np.int64), np.empty((*t.shape, 2))
            tables = starts.numpy(), lengths.numpy(), as_array(t).ravel()
            first, last, inside = _find(*tables, low, high, rows.reshape(-1), shares.reshape(-1, 2))
            if inside:
                return Intervals(
                    torch.from_numpy(rows), torch.from_numpy(shares), None, first, last
                )
        beyond = ~((t >= t.new_tensor(low)) & (t <= t.new_tensor(high)))
        if outside.raises:
            self._refuse(t, t != t if outside.choice == "nearest" else beyond)
        ends = torch.where(
            t > t.new_tensor(high), t.new_tensor(self.last), t.new_tensor(self.first)
        )
        t, lost = torch.where(beyond, ends, t), t != t if outside.choice == "nearest" else beyond
        steps = (torch.searchsorted(starts, t.detach().contiguous(), right=True) - 1).clamp(min=0)
        share = (t - _take(starts, steps)) / _take(lengths, steps)
        # A time that misses an end by rounding gets that step's value, and its interval's slope.
        share = share.detach().clamp(0.0, 1.0) + (share - share.detach())
        first, last = 0, len(starts) - 1
        if is_eager(t):
            first, last = map(int, steps.aminmax()) if steps.numel() else (last, 0)
        return Intervals(steps, torch.stack([1 - share, share], -1), lost, first, last)

    def _refuse(self, t: Tensor, refused: Tensor) -> None:
        example = f", such as {t[refused][0].item()}" if is_eager(t) and refused.any() else ""
        require(
            ~refused,
            f"A time lies outside the steps' range from {self.first} to {self.last}{example}. "
            'To allow that, set outside to "nan", "nearest" or a number.',
        )

    def __reduce__(self) -> tuple[type[Times], tuple[np.ndarray]]:
        return Times, (self.values,)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


@jit
def _find(
    starts: Floats, lengths: Floats, t: Floats, low: float, high: float, steps: Ints, shares: Floats
) -> tuple[int, int, bool]:
    """Fill in the steps and shares. Return the steps' range, and whether all times are in range.

    The bisection has no branches and takes a block of times at once, so its loads overlap.
    """
    first, last, inside = len(starts) - 1, 0, True
    for block in range(0, len(t), 256):
        own, times, size = steps[block : block + 256], t[block : block + 256], len(starts)
        own[:] = 0
        while size > 1:
            half = size // 2
            for p in range(len(own)):
                own[p] += half * (starts[unsigned(own[p] + half)] <= times[p])
            size -= half
        for p in range(len(own)):
            step = unsigned(own[p])
            share = min(max((times[p] - starts[step]) / lengths[step], 0.0), 1.0)
            shares[block + p, 0], shares[block + p, 1] = 1.0 - share, share
            first, last = min(first, own[p]), max(last, own[p])
            inside &= (low <= times[p]) & (times[p] <= high)
    return first, last, inside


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
    fits = isinstance(t, int | float) or (isinstance(t, Tensor) and t.shape in ((), shape))
    if fits and domain.comm is None:
        return points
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
    if outside.fill is None:
        return torch.where(beyond, not_a_number(y), y)
    return torch.where(beyond, y.new_tensor(0.0 if order else outside.fill), y)
