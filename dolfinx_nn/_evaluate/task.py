"""What one evaluation is to compute."""

from __future__ import annotations

from typing import NamedTuple

from dolfinx_nn._evaluate.basis import Basis
from dolfinx_nn._evaluate.plan import Plan
from dolfinx_nn._evaluate.search import SearchResult


class Task(NamedTuple):
    """The partial derivatives of one order, of a basis at located points.

    Attributes:
        basis: The space.
        result: Where the points lie.
        order: The order of the derivatives; 0 for values.
        tabulated: The space's blocks, if they have been prepared for this very task.
    """

    basis: Basis
    result: SearchResult
    order: int
    tabulated: list[Plan] | None = None

    def next_order(self) -> Task:
        """The task for the derivatives of these results."""
        return Task(self.basis, self.result, self.order + 1)
