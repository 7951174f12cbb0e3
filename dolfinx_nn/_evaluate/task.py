"""What one evaluation is to compute."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dolfinx_nn._evaluate.basis import Basis
from dolfinx_nn._evaluate.kernels.plan import Plan
from dolfinx_nn._evaluate.search import SearchResult


class Blend(NamedTuple):
    """For each point, its own combination of two consecutive rows of a table of coefficients.

    Attributes:
        rows: ``(n,)`` int64: the first of the two.
        weights: ``(n, 2)`` float64. No derivative reaches them.
        nrows: The number of rows. The evaluation takes the table as one long vector.
    """

    rows: Tensor
    weights: Tensor
    nrows: int


class Task(NamedTuple):
    """The partial derivatives of one order, of a basis at located points.

    Attributes:
        basis: The space.
        result: Where the points lie.
        order: The order of the derivatives; 0 for values.
        tabulated: The space's blocks, if they have been prepared for this very task.
        blend: Which coefficients each point reads, if not all read the same.
    """

    basis: Basis
    result: SearchResult
    order: int
    tabulated: list[Plan] | None = None
    blend: Blend | None = None

    @property
    def ndofs(self) -> int:
        """The length of a vector of coefficients."""
        return self.basis.space.ndofs * (1 if self.blend is None else self.blend.nrows)

    def next_order(self) -> Task:
        """The task for the derivatives of these results."""
        return Task(self.basis, self.result, self.order + 1, None, self.blend)

    def read(self, c: Tensor, dofs: Tensor) -> Tensor:
        """``(..., n, ncopies, k)``: each point's entries of ``(..., ndofs)`` coefficients."""
        if self.blend is None:
            return c[..., dofs]
        rows, weights, stride = *self.blend[:2], self.basis.space.ndofs
        places, (first, second) = (
            dofs + stride * rows[:, None, None],
            weights[:, None, None].unbind(3),
        )
        return c[..., places] * first + c[..., places + stride] * second

    def spread(self, dofs: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        """The transpose of :meth:`read`: where to add what, for ``(..., n, k)`` terms."""
        if self.blend is None:
            return dofs, terms
        rows, weights, stride = *self.blend[:2], self.basis.space.ndofs
        places = dofs + stride * rows[:, None]
        shares = [terms * weight for weight in weights[:, None].unbind(2)]
        return torch.cat([places, places + stride], -1), torch.cat(shares, -1)
