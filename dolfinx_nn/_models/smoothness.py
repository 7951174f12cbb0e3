"""Find the jumps and kinks of fields within a body, and the tensors that move a jump.

If a jump moves, an integral's derivative has a term on the jump, which autograd misses.

The search is bisection on random segments, led by fourth differences. When a segment is halved,
that of a smooth field falls by 16, that at a kink by 2, and that at a jump stays. Once a jump is
enclosed closely, any motion takes it out of its segment. So a small change of a tensor shows
whether that moves it, whatever operations lie in between. A jump on a facet enters a segment beside
that facet instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.pytorch import untracked_array, unwatched
from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._models.base import BaseModel
from dolfinx_nn._models.segments import Segments, beside_facets, random_segments
from dolfinx_nn._models.sources import perturbed

Fields = Callable[[Tensor], Sequence[Tensor]]
"""From ``(n, gdim)`` points to ``(n, m)`` real entries of each field."""

_KINK_HALVINGS = 6
_JUMP_HALVINGS = 22
"""After both, a segment is about 1e-10 of the body."""
_MOST_JUMPS = 1 << 10
"""So many are followed to the end."""
_ROUNDINGS = 64
"""A fourth difference of so many roundings of a field's largest entry means nothing."""
_LEAST_NOISE = 1e-10
"""Nor does one of this share, since a gradient loses digits in small cells."""
_RESOLUTION = 1e-5
"""The smallest relative change that counts. A part in float32 is rounded by less."""
_CLEAR_FACTOR = 4.0
"""It tells a kink from a smooth field, and a sudden change from a proportional one."""
_ISOLATION = 10.0
"""A jump exceeds the changes beside it by this factor. Noise and steep slopes do not."""
_NEIGHBOURHOOD = 1e4
"""In lengths of the last segment. This spans several roundings of a point to float32."""
_STEPS = 1e-3 ** np.arange(8.0, 0.0, -1.0)
"""A tensor's changes, as shares of its size or of 1. No single one would suit all units."""


class Response(NamedTuple):
    """What a change of a tensor does to the fields.

    Attributes:
        moves_a_jump: Relative to the body's cells.
        step: A change that suits a difference quotient, or 0 if none is allowed.
    """

    moves_a_jump: bool
    step: float


class Smoothness:
    """That of some fields in a body. All is collective.

    Args:
        fields: Their entries at points.
        body: A model, with whose cells all points move.
        ranks: A mesh that is spread over ranks, if any is.
        eps: The fields' relative rounding error.

    Attributes:
        is_smooth: Whether no cell has a kink or a jump.
    """

    def __init__(self, fields: Fields, body: BaseModel, ranks: Domain, eps: float) -> None:
        self._fields = fields
        self._body = body
        self._ranks = ranks
        self._resolution = max(_RESOLUTION, math.sqrt(eps))
        domain = body.current_domain()
        segments, lengths = random_segments(domain)
        parts = self._each_field(segments, np.linspace(0, 1, 5))
        sizes, ranges = np.concatenate([self._size_and_range(part) for part in parts], axis=1)
        sizes += np.finfo(float).tiny
        rounding = max(_ROUNDINGS * eps, _LEAST_NOISE) * sizes
        self._size = sizes.max()
        self._smallest_jump = self._resolution * ranges + rounding
        y = np.concatenate(parts, axis=2)
        at_facets = beside_facets(domain, segments.cells, lengths)
        self.is_smooth = True
        for _ in range(_KINK_HALVINGS):
            before = self._largest(_roughness(y, rounding).max(initial=0.0))
            segments, y = self._halved(segments, y, rounding)
            after = self._largest(_roughness(y, rounding).max(initial=0.0))
            self.is_smooth &= not after > max(before / _CLEAR_FACTOR, 1.0)
        self._watched = self._enclosed_jumps(segments, y).joined(at_facets)
        self._x, self._y = self._watch()

    def response(self, source: Tensor) -> Response:
        """Change a tensor by rising steps, in both directions."""
        largest = np.fmax.reduce(abs(untracked_array(source.detach())), axis=None, initial=0.0)
        size = self._largest(float(largest))
        steps = max(size, 1.0) * _STEPS
        steps = steps[steps > torch.finfo(source.dtype).eps * size]
        up, down = (self._response(source, sign * steps) for sign in (1, -1))
        step = min(max(up.step, -down.step), self._resolution * max(size, 1.0))
        return Response(up.moves_a_jump or down.moves_a_jump, step)

    def _response(self, source: Tensor, steps: Floats) -> Response:
        """Heights change in proportion to a small step, unless a jump enters or leaves."""

        def watch(step: float) -> tuple[Floats, Floats]:
            with perturbed([(source, step)]):
                return self._watch()

        def change_of_heights(y: Floats) -> Floats:
            return np.diff(y - self._y, 2, axis=1)

        suitable = 0.0
        is_open = np.ones(self._y[:, :1].shape, bool)
        has_responded = False
        # A step may leave the tensor's range.
        with suppress(ValueError, RuntimeError):
            for step in steps:
                x, y = watch(step)
                if not has_responded:
                    excess = self._relative_change(x, y) / self._resolution
                    has_responded = excess > 1
                    suitable = step / excess if has_responded else step
                change = change_of_heights(y)
                is_new = is_open & (abs(change) > self._smallest_jump)
                is_open &= ~is_new
                if self._any(is_new):
                    further = change_of_heights(watch(2 * step)[1]) - change
                    if self._any(is_new & (_CLEAR_FACTOR * abs(further) < abs(change))):
                        return Response(True, 0.0)
        return Response(False, suitable)

    def _watch(self) -> tuple[Floats, Floats]:
        """Three points along each watched segment, and the fields there."""
        shares = np.arange(3.0)
        x = self._watched.points(self._body.current_domain(), shares)
        return x, self._values(self._watched, shares)

    def _relative_change(self, x: Floats, y: Floats) -> float:
        """That of the watched points, or of the fields there."""
        extent = np.ptp(self._body.domain.bounds, axis=0).max()
        of_points = abs(x - self._x).max(initial=0.0) / extent
        of_fields = np.fmax.reduce(abs(y - self._y), axis=None, initial=0.0) / self._size
        return self._largest(max(of_points, of_fields))

    def _enclosed_jumps(self, segments: Segments, y: Floats) -> Segments:
        """Very short segments, each with a jump in its middle third."""
        for _ in range(_JUMP_HALVINGS):
            segments, y = self._halved(segments, y, self._smallest_jump)
            segments = segments.select(slice(_MOST_JUMPS))
            y = y[:_MOST_JUMPS]
        segments = segments.between(-1.0, 2.0)
        shares = np.array([-_NEIGHBOURHOOD, 0.0, 1.0, _NEIGHBOURHOOD])
        left, across, right = abs(np.diff(self._values(segments, shares), axis=1)).swapaxes(0, 1)
        is_jump = across > _ISOLATION * (left + right) + self._smallest_jump
        return segments.select(is_jump.any(axis=1))

    def _halved(self, segments: Segments, y: Floats, floor: Floats) -> tuple[Segments, Floats]:
        """The rougher half of each segment that is rough, and its values at five points."""
        is_rough = _roughness(y, floor) > 1
        segments = segments.select(is_rough)
        if not self._any(is_rough):
            return segments, y[:0]
        between = self._values(segments, np.arange(1, 8, 2) / 8)
        y = np.insert(y[is_rough], [1, 2, 3, 4], between, axis=1)
        is_second = _roughness(y[:, 4:], floor) > _roughness(y[:, :5], floor)
        starts = np.where(is_second[:, None], 0.5, 0.0)
        halves = segments.between(starts, starts + 0.5)
        return halves, np.where(is_second[:, None, None], y[:, 4:], y[:, :5])

    def _values(self, segments: Segments, shares: Floats) -> Floats:
        return np.concatenate(self._each_field(segments, shares), axis=2)

    @unwatched()
    def _each_field(self, segments: Segments, shares: Floats) -> list[Floats]:
        """``(n, len(shares), m)`` for each."""
        x = segments.points(self._body.current_domain(), shares)
        fields = self._fields(torch.from_numpy(x).flatten(0, 1).to(self._body.device))
        return [untracked_array(y.detach()).reshape(*x.shape[:2], y.shape[1]) for y in fields]

    def _size_and_range(self, y: Floats) -> Floats:
        """``(2, m)``: the largest among a field's entries, repeated for each entry."""
        own = np.fmax.reduce(np.stack([y, -y]), axis=(1, 2), initial=-np.inf)
        ends = self._ranks.allgather(own[None]).max(axis=0)
        both = np.array([[ends.max(initial=0.0)], [ends.sum(axis=0).max(initial=0.0)]])
        return both.repeat(y.shape[2], axis=1)

    def _largest(self, number: float) -> float:
        return self._ranks.agree("finding jumps", number)[0]

    def _any(self, conditions: Mask) -> bool:
        return bool(self._largest(bool(conditions.any())))


def _roughness(y: Floats, floor: Floats) -> Floats:
    """``(n,)``: the largest fourth difference of ``(n, 5, m)`` values, in units of a floor."""
    return np.fmax.reduce(abs(np.diff(y, 4, axis=1)[:, 0]) / floor, axis=1, initial=0.0)
