"""Test autograd's slopes against one-sided differences.

No single step suits all units and offsets, so the test takes a range of them. A slope is wrong if
no difference confirms it, while those of several steps and of both sides agree on another one.
Kinks, jumps and rounding make the differences disagree, and so raise no false alarm.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

_STEPS = 1e-3 / 4.0 ** torch.arange(10, dtype=torch.float64, device="cpu")
"""As shares of the operand's size. Below the last, half of float64's digits would be lost."""
_SPREAD_BESIDE_OFFSET = 0.1
"""Operands that vary by less than this share of their size have an offset, as in kelvin."""
_LEAST_SPREAD = 1e-9
"""Below this share, the steps of that spread would be lost in rounding."""
_HIDDEN_ENTRY = 0.1
"""In a sum, an entry's error may not show if it changes by less than this share of the largest."""
_AGREEING_STEPS = 3
"""Rounding errors hardly ever give the same slope for so many steps in a row."""
_AGREEMENT = 1e-2
"""Two slopes agree if they differ by at most this share."""
_SAFETY = 10.0
"""A wrong slope misses the differences by so many times their spread."""
_VALUE_NOISE = 1e-6
"""A value may err by this share, which covers a part that is computed in float32."""
_NOISE_POINTS = 16
_NOISE_ORDER = 4
"""Differences of this order, over so many close points, hold only rounding."""
_NOISE_SPACING = 1e-4
"""As a share of the operand's size."""
_SPACING_BESIDE_ONE = 1e-6
"""A law may add its operand to 1, as in ``I + H``. Then rounding only shows at such a spacing."""


def irregular(count: int) -> Tensor:
    """Numbers between -1 and 1. They are the same in each call, and the first is positive."""
    return torch.arange(1, count + 1, dtype=torch.float64).square().sin()


def directions_for(operand: Tensor) -> list[Tensor]:
    """A change of the size of each point's operand. Beside an offset, one of their spread too.

    Both keep a symmetric matrix symmetric.
    """
    shape = operand.shape[1:]
    pattern = irregular(math.prod(shape)).abs().reshape(shape)
    if len(shape) == 2 and shape[0] == shape[1]:
        pattern = (pattern + pattern.T) / 2
    rows = operand.reshape(len(operand), -1)
    sizes = rows.abs().amax(1, keepdim=True)
    scales = [torch.where(sizes > 0, sizes, 1.0)]
    spread = (rows.amax(0) - rows.amin(0)).max()
    if _LEAST_SPREAD < spread / sizes.max() < _SPREAD_BESIDE_OFFSET:
        scales.append(spread.expand_as(sizes))
    return [scale * pattern.flatten() for scale in scales]


def weights_of_small_entries(
    f: Callable[[Tensor], Tensor], plain: Tensor, x: Tensor, direction: Tensor
) -> Tensor | None:
    """Those of a sum that shows the entries of ``f`` which the plain weights hide, if any."""
    if len(plain) == 1:
        return None
    steps = _STEPS[0] * torch.arange(3, dtype=torch.float64)
    moved = x + steps[:, None, None] * direction
    values = f(moved.flatten(0, 1)).detach().reshape(len(steps), len(x), len(plain))
    changes, bends = (values.diff(k, 0).nan_to_num(0, 0, 0).abs().amax((0, 1)) for k in (1, 2))
    # An entry that is all rounding does not change evenly, and must not be magnified.
    is_hidden = (changes < _HIDDEN_ENTRY * changes.max()) & (bends < _HIDDEN_ENTRY * changes)
    return torch.where(is_hidden, plain / changes, 0.0) if is_hidden.any() else None


def confirms(estimates: Tensor, slopes: Tensor) -> Tensor:
    """Where differences agree with slopes."""
    return (estimates - slopes).abs() <= _AGREEMENT * slopes.abs()


def has_wrong_slope(
    f: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor, y: Tensor, slopes: Tensor
) -> bool:
    """Whether differences contradict the slope at any point.

    Args:
        f: From ``(n, size)`` rows to a number for each.
        x: The points.
        direction: That of the slope at each point.
        y: ``f(x)``.
        slopes: ``(n,)``.
    """

    def differences(steps: Tensor, rows: Tensor) -> Tensor:
        moved = x[rows] + steps[:, None, None] * direction[rows]
        return (f(moved.flatten(0, 1)).reshape(len(steps), -1) - y[rows]) / steps[:, None]

    def confirm(estimates: Tensor, rows: Tensor) -> Tensor:
        return confirms(estimates, slopes[rows]).any(0)

    # Most laws are defined beyond their operands, but some not below zero. So go forward first.
    everywhere = torch.arange(len(x))
    forward = differences(_STEPS, everywhere)
    rows = everywhere[~confirm(forward, everywhere)]
    if not len(rows):
        return False
    backward = differences(-_STEPS, rows)
    runs = torch.cat([d.unfold(0, _AGREEING_STEPS, 1) for d in (forward[:, rows], backward)], 2)
    estimates = runs.mean(2)
    spreads = runs.amax(2) - runs.amin(2)
    agree = spreads < _AGREEMENT * estimates.abs()
    noise = _VALUE_NOISE * y[rows].abs() / _STEPS[: len(runs), None]
    noise += _rounding(f, x[rows], direction[rows]) / _STEPS[-len(runs) :, None]
    allowed = _AGREEMENT * estimates.abs() + _SAFETY * spreads + noise
    contradict = agree & ((estimates - slopes[rows]).abs() > allowed)
    return bool((contradict.any(0) & ~confirm(backward, rows)).any())


def _rounding(f: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor) -> Tensor:
    """``(n,)``: about how much rounding changes ``f`` near each point."""
    beside_one = _SPACING_BESIDE_ONE / direction.abs().amax(1, keepdim=True)
    steps = torch.stack([_NOISE_SPACING * direction, beside_one * direction])
    # The factor keeps the points from lying a whole number of roundings apart.
    counts = math.pi / 3 * torch.arange(1, _NOISE_POINTS + 1, dtype=torch.float64)
    moved = x + counts[:, None, None, None] * steps
    values = f(moved.flatten(0, 2)).reshape(moved.shape[:3])
    return values.diff(_NOISE_ORDER, 0).abs().amax((0, 1))
