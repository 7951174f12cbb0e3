"""The times of a series' steps, and where a caller's times fall among them."""

from __future__ import annotations

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.evaluate.tables import CPU, PerDevice, to_tensor
from dolfinx_nn._core.inputs import TensorLike
from dolfinx_nn._core.jit.compile import jit, signed, unsigned
from dolfinx_nn._core.jit.vectors import EPS
from dolfinx_nn._core.pytorch import as_array, is_eager, is_plain, require
from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._models.arguments import Argument, as_reals

_BINS_PER_STEP = 4
"""With so many equal bins over the range, most hold at most one step, and need no bisection."""
_LARGEST_SCALE = 1e300
"""Keeps the number of a bin finite if the range is tiny."""
_SUMMING_ERROR = 1e-12
"""The part of the range by which a time that was summed up step by step may miss an end."""


class Intervals(NamedTuple):
    """Where some times fall. Each tensor starts with their shape.

    Attributes:
        rows: ``(..., 2)`` int32: the steps at which a time's interval starts and ends.
        shares: The weight of the second.
        beyond: Whether the time is out of range, and is to be filled. None if no time is.
        first: No step is earlier than this.
        last: No step is later than this.
        at_steps: Whether a time may be a step's own, while its rows also name another step.
    """

    rows: Tensor
    shares: Tensor
    beyond: Tensor | None
    first: int
    last: int
    at_steps: bool


class Times:
    """Increasing times. They never change, and are no buffer, so they stay in double precision.

    Attributes:
        values: The times, of which there are ``count``, from ``first`` to ``last``.
        arguments: What a series with these steps declares.
    """

    def __init__(self, times: TensorLike) -> None:
        self.values = values = np.array(as_reals("times", times).numpy(force=True), np.float64)
        _check(values)
        self.first = float(values[0])
        self.last = float(values[-1])
        self.count = len(values)
        self.arguments = {"t": Argument(example=self.first, broadcasts=True, steps=values)}
        self._tables: PerDevice[tuple[Tensor, Tensor]] = PerDevice()
        nbins = _BINS_PER_STEP * self.count
        scale = min(nbins / (self.last - self.first), _LARGEST_SCALE) if self.count > 1 else 0.0
        bins = ((values[:-1] - self.first) * scale).astype(np.int64)
        # For each bin, the last interval that starts in an earlier one.
        guide = (np.searchsorted(bins, np.arange(nbins + 2)) - 1).clip(0)
        starts, lengths = self.on(CPU)
        self._arrays = starts.numpy(), lengths.numpy(), guide, scale

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The start and the length of each interval. A single step counts as an endless one."""

        def make(on: torch.device) -> tuple[Tensor, Tensor]:
            lengths = np.diff(self.values) if self.count > 1 else np.full(1, np.inf)
            return to_tensor(self.values[: len(lengths)], on), to_tensor(lengths, on)

        return self._tables.get(device, make)

    def from_state(self, state: dict[str, Tensor], prefix: str) -> Times:
        """Take the times out of a ``state_dict``. Unless it has equally many, these remain."""
        times = state.pop(f"{prefix}times", None)
        return self if times is None or len(times) != self.count else Times(times)

    def interval(self, t: float) -> tuple[int, float]:
        """For one time in range: the step before it, and the share of the next step."""
        step = min(int(self.values.searchsorted(t, "right")), self.count - 1) - 1
        if step < 0:
            return 0, 0.0
        start, end = self.values[step : step + 2].tolist()
        return step, (t - start) / (end - start)

    def locate(self, t: Tensor, outside: Outside) -> Intervals:
        """Find the intervals. A step's own time belongs to the one that it starts."""
        low, high = accepted_range(self.first, self.last, torch.finfo(t.dtype).eps)
        if is_plain(t) and not (t.requires_grad and torch.is_grad_enabled()):
            rows = np.empty((*t.shape, 2), np.int32)
            shares = np.empty(t.shape)
            results = rows.reshape(-1, 2), shares.reshape(-1)
            times = as_array(t.double()).ravel()
            first, last, inside = _find(*self._arrays, times, low, high, *results)
            if inside:
                found = torch.from_numpy(rows), torch.from_numpy(shares)
                return Intervals(*found, None, first, last, False)
        return self._locate_by_tensors(t, outside)

    def _locate_by_tensors(self, t: Tensor, outside: Outside) -> Intervals:
        """The way for times that are out of range, differentiated, traced or on a GPU."""
        beyond = is_beyond(t, self.first, self.last)
        t = t.double()
        # A NaN has no nearest step.
        lost = t != t if outside.choice == "nearest" else beyond
        if outside.raises:
            self._refuse(t, lost)
        too_late = t > t.new_tensor(self.last)
        nearest = torch.where(too_late, t.new_tensor(self.last), t.new_tensor(self.first))
        t = torch.where(beyond, nearest, t)
        starts, lengths = self.on(t.device)
        steps = (torch.searchsorted(starts, t.detach().contiguous(), right=True) - 1).clamp(min=0)
        shares = (t - _take(starts, steps)) / _take(lengths, steps)
        # A time that misses an end by rounding gets that step's value, and its interval's slope.
        shares = shares.detach().clamp(0.0, 1.0) + (shares - shares.detach())
        rows = torch.stack([steps, (steps + 1).clamp(max=self.count - 1)], -1).int()
        if not is_eager(t):
            return Intervals(rows, shares, lost, 0, self.count - 1, True)
        first, last = map(int, rows.aminmax()) if rows.numel() else (self.count - 1, 0)
        at_steps = bool(((shares == 0) | (shares == 1)).any())
        return Intervals(rows, shares, lost, first, last, at_steps)

    def _refuse(self, t: Tensor, refused: Tensor) -> None:
        example = f", such as {t[refused][0].item()}" if is_eager(t) and refused.any() else ""
        require(
            ~refused,
            f"A time lies outside the steps' range from {self.first} to {self.last}{example}. "
            'To allow that, set outside to "nan" or a number, or for a finite time to "nearest".',
        )

    def __reduce__(self) -> tuple[type[Times], tuple[np.ndarray]]:
        return Times, (self.values,)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def accepted_range(first: float, last: float, eps: float = EPS) -> tuple[float, float]:
    """The times that steps from ``first`` to ``last`` cover, for times of the precision ``eps``."""
    slack = 2 * eps * max(abs(first), abs(last)) + _SUMMING_ERROR * (last - first)
    return first - slack, last + slack


def is_beyond(t: Tensor, first: float, last: float) -> Tensor:
    """Which times the steps from ``first`` to ``last`` do not cover. No step covers NaN."""
    low, high = accepted_range(first, last, torch.finfo(t.dtype).eps)
    t = t.double()
    return ~((t >= t.new_tensor(low)) & (t <= t.new_tensor(high)))


def _check(times: Floats) -> None:
    if times.ndim != 1 or not len(times):
        raise ValueError(f"times must list one number for each step, not shape {times.shape}.")
    if not np.isfinite(times).all():
        raise ValueError("The times of the steps must be finite.")
    wrong = np.flatnonzero(np.diff(times) <= 0)
    if len(wrong):
        earlier, later = times[wrong[0] : wrong[0] + 2].tolist()
        raise ValueError(f"The times must increase, but {later} follows {earlier}.")


@jit
def _find(
    starts: Floats,
    lengths: Floats,
    guide: Ints,
    scale: float,
    t: Floats,
    low: float,
    high: float,
    rows: Ints,
    shares: Floats,
) -> tuple[int, int, bool]:
    """Fill in the rows and shares, by bisection within each time's bin.

    A step's own time gets that step twice.

    Returns:
        The range of the rows, and whether all times are in range.
    """
    first = len(starts)
    last = 0
    inside = True
    several_steps = lengths[0] < np.inf
    origin = starts[0]
    last_bin = len(guide) - 2.0
    pairs = rows.reshape(-1)
    for p in range(len(t)):
        time = t[p]
        place = (time - origin) * scale
        number = signed(min(place, last_bin) if place > 0.0 else 0.0)
        step = guide[unsigned(number)]
        end = guide[unsigned(number + 1)]
        while end - step > 1:
            middle = (step + end + 1) // 2
            if starts[middle] <= time:
                step = middle
            else:
                end = middle - 1
        # The last choice is a product, since a branch would often be mispredicted.
        step += (end - step) * (starts[unsigned(end)] <= time)
        share = (time - starts[unsigned(step)]) / lengths[unsigned(step)]
        early = step + (share >= 1.0)
        late = step + (several_steps & (share > 0.0))
        shares[p] = min(max(share, 0.0), 1.0)
        pairs[unsigned(2 * p)] = early
        pairs[unsigned(2 * p + 1)] = late
        first = min(first, early)
        last = max(last, late)
        inside &= (low <= time) & (time <= high)
    return first, last, inside


def _take(table: Tensor, rows: Tensor) -> Tensor:
    return table.index_select(0, rows.reshape(-1)).reshape(rows.shape)
