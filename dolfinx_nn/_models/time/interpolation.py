"""Interpolate between two steps: ``(1 - s) u_i + s u_j``, where ``s`` is the later one's share.

No call makes a pass over the steps that it does not use. A step may not be finite, as after a
solver has diverged, so none is read for its neighbour's own time.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.evaluate.task import Blend
from dolfinx_nn._core.pytorch import is_eager, is_plain
from dolfinx_nn._models.expression import Expression, not_a_number
from dolfinx_nn._models.network import Network
from dolfinx_nn._models.time.picking import blended, effective_rows
from dolfinx_nn._models.time.times import Intervals, Times

_DOFS_PER_CALL = 20_000
_DOFS_PER_POINT = 16
"""Blending so many DOFs costs as much as a second evaluation does, for its call and each point."""


def interpolate(
    steps: Network | Expression, times: Times, points: Points, order: int, t: Tensor
) -> Tensor:
    """The field or its derivatives in ``x``, at one time or at one for each point. Collective."""
    if t.ndim == 0 and not t.requires_grad and is_plain(t):
        y = interpolate_number(steps, times, points, order, t.item())
        if y is not None:
            return y
    with steps.domain.together("finding times"):
        found = times.locate(t.to(points.x.device), points.outside)
    y = _in_intervals(steps, points, order, found)
    if found.beyond is None:
        return y
    beyond = _by_point(found.beyond, steps, order)
    if points.outside.fill is None:
        return torch.where(beyond, not_a_number(y), y)
    return torch.where(beyond, y.new_tensor(0.0 if order else points.outside.fill), y)


def interpolate_number(
    steps: Network | Expression, times: Times, points: Points, order: int, t: float
) -> Tensor | None:
    """The fast way for one time. None if that is out of range, or other ranks are involved."""
    if steps.is_shard or not times.first <= t <= times.last:
        return None
    step, share = times.interval(t)
    if share in (0.0, 1.0):
        own = step + int(share)
        return _Window(steps, points, order, own, own).each()[0]
    if isinstance(steps, Network):
        if steps.basis.size < _DOFS_PER_CALL + _DOFS_PER_POINT * points.x.shape[0]:
            early, late = effective_rows(steps, slice(step, step + 2)).unbind()
            return points.field(steps.basis, torch.lerp(early, late, share), order)
    early, late = _Window(steps, points, order, step, step + 1).each().unbind()
    return torch.lerp(early, late, share)


def needs_slope(shares: Tensor) -> bool:
    """Whether anything may take a derivative in the times from which some shares come."""
    return shares.requires_grad or not (is_eager() or torch.compiler.is_exporting())


def _in_intervals(
    steps: Network | Expression, points: Points, order: int, found: Intervals
) -> Tensor:
    """The way for any times. All ranks read the same steps, and take the same branches."""
    minus_first, last, with_slope, at_steps, several_times, one_step = steps.domain.agree(
        "choosing steps",
        -found.first,
        found.last,
        needs_slope(found.shares),
        found.at_steps,
        found.rows.ndim > 1,
        found.first == found.last,
    )
    window = _Window(steps, points, order, int(min(-minus_first, last)), int(last))
    shares = found.shares
    if shares.requires_grad and points.result.lost and points.outside.fill is None:
        # The NaN of a point outside must not reach the gradient of a shared time.
        shares = torch.where(points.lost, shares.detach(), shares)
    if at_steps:
        return _at_steps(window, found.rows, shares, bool(with_slope))
    if not several_times and window.count == 1 and one_step:
        return window.each()[0]
    if not several_times and window.count == 2 and not one_step:
        early, late = window.each().unbind()
        return torch.lerp(early, late, window.by_point(shares, early))
    return window.between(found.rows, shares, bool(with_slope))


def _at_steps(window: _Window, rows: Tensor, shares: Tensor, with_slope: bool) -> Tensor:
    """Interpolate where a time may be a step's own, while its rows also name a neighbour."""
    early, late = rows.unbind(-1)
    at_early = shares.detach() == 0.0
    alone = at_early | (shares.detach() == 1.0)
    if with_slope:
        # The slope needs the neighbour, so that is left out only if it is not finite.
        with torch.no_grad():
            finite = window.single(torch.where(at_early, late, early)).isfinite()
        alone = alone & ~finite[..., None].flatten(1).all(1)
    own = torch.where(at_early, early, late)
    y = window.between(torch.where(alone[..., None], own[..., None], rows), shares, with_slope)
    if not with_slope:
        return y
    # There the slope does not exist. sqrt(0) adds nothing to the value, and NaN to the derivative.
    root = torch.where(alone, (shares - shares.detach()).square(), 1.0).sqrt()
    return y + window.by_point(root - root.detach(), y)


class _Window:
    """Evaluates the steps from ``first`` to ``last`` at some points.

    Rows are ``(n, 2)`` numbers of steps and shares are ``(n,)``. Without their first axis, they
    hold for all points.
    """

    def __init__(
        self, steps: Network | Expression, points: Points, order: int, first: int, last: int
    ) -> None:
        self.steps = steps
        self.points = points
        self.order = order
        self.used = slice(first, last + 1)
        self.count = last + 1 - first

    def each(self) -> Tensor:
        """``(count, n, ...)``: all the steps."""

        def read(net: Network, points: Points, order: int) -> Tensor:
            return points.field(net.basis, effective_rows(net, self.used), order)

        if isinstance(self.steps, Network):
            return read(self.steps, self.points, self.order)
        constants = self.steps.constants[self.used, None]
        return self.steps.combine(self.points, self.order, read, constants)

    def single(self, numbers: Tensor) -> Tensor:
        """``(n, ...)``: one step for each point."""
        zeros = torch.zeros_like(numbers, dtype=torch.float64)
        return self._blend(torch.stack([numbers, numbers], -1), zeros)

    def between(self, rows: Tensor, shares: Tensor, with_slope: bool) -> Tensor:
        """``(n, ...)``: each point's mix of two steps."""
        if isinstance(self.steps, Expression):
            # A formula is not linear in its coefficients, so its values are mixed.
            early, late = (self.single(numbers) for numbers in rows.unbind(-1))
            return torch.lerp(early, late, self.by_point(shares, early))
        y = self._blend(rows, shares.detach())
        if not with_slope:
            return y
        # A blend passes no derivative to its shares. This term is 0, and has that derivative.
        return y + self.by_point(shares - shares.detach(), y) * self._blend(rows, None)

    def by_point(self, factors: Tensor, y: Tensor) -> Tensor:
        """A number for each point, ready to multiply the results ``y``."""
        return _by_point(factors, self.steps, self.order).to(y.dtype)

    def _blend(self, rows: Tensor, shares: Tensor | None) -> Tensor:
        """Evaluate a :class:`Blend` of the coefficients, with the Constants of its first rows."""
        n = self.points.x.shape[0]
        if self.used.start:
            rows = rows - self.used.start
        if rows.ndim == 1:
            rows = rows.expand(n, 2)
        if shares is not None and shares.ndim == 0:
            shares = shares.expand(n)
        blend = Blend(rows, shares, self.count)

        def read(net: Network, points: Points, order: int) -> Tensor:
            return blended(net, self.used, points, order, blend)

        if isinstance(self.steps, Network):
            return read(self.steps, self.points, self.order)
        constants = self.steps.constants[self.used].index_select(0, rows[:, 0])
        return self.steps.combine(self.points, self.order, read, constants)


def _by_point(tensor: Tensor, steps: Network | Expression, order: int) -> Tensor:
    """Give one entry for each point the axes of a value and its derivatives."""
    return tensor.reshape((-1,) + (1,) * (len(steps.value_shape) + order))
