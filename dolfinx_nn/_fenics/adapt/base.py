"""The base cells of a plan: the coarse ones after bisection, as plain arrays."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt.simplex import dimensions, edge_ends, members, sides
from dolfinx_nn._fenics.refine.angles import unit
from dolfinx_nn._fenics.refine.cells import ChildCells, MarkedCells, supports, uncut
from dolfinx_nn._fenics.refine.distributed import NodeTable
from dolfinx_nn._fenics.refine.separate import separate

SIGMA = 0.25
"""The factor by which the cells shrink from one layer to the next."""
DIGITS = 6
"""Depths and ratios of lengths are rounded to so many, so that rounding errors decide nothing."""


class Limits(NamedTuple):
    """What the coarse mesh allows.

    Attributes:
        relative: The least thickness of a cell, as a share of its coordinates.
        absolute: The same at the origin.
        curved: Whether the cells may be curved.
        thin: Whether edges and facets may get layers, which make long and thin cells.
    """

    relative: float
    absolute: float
    curved: bool
    thin: bool = True


def parent_columns(cells: ChildCells) -> Ints:
    """``(n, columns)``: the smallest entity of the parent that holds each entity of a child."""
    chosen = members(cells.nodes.shape[1]) * supports(cells)[:, None]
    return np.bitwise_or.reduce(chosen, axis=2).astype(np.intp)


def reach_of(cells: ChildCells) -> Floats:
    """``(n, columns)``: a child's barycentric extent from each of its ``parent_columns``."""
    outside = (cells.weights @ ~members(cells.nodes.shape[1]).T).max(axis=1)
    return np.take_along_axis(outside, parent_columns(cells), axis=1)


def descendants(children: ChildCells, cells: ChildCells) -> ChildCells:
    """The children of some cells, as children of those cells' parents."""
    weights = children.weights @ cells.weights[children.parents]
    return ChildCells(children.nodes, cells.parents[children.parents], weights)


class Holders(NamedTuple):
    """For each entity, the targets that it is part of.

    Attributes:
        marks: The lowest dimension among them, or ``tdim`` if there are none.
        layers: The most layers among them.
        owners: The deepest of those with the lowest dimension.
    """

    marks: Ints
    layers: Ints
    owners: Ints


@dataclass(frozen=True, eq=False)
class Base:
    """The cells before grading.

    Attributes:
        x: ``(nodes, gdim)``: the vertices, placed as if the coarse cells were straight.
        cells: As children of the coarse cells.
        limits: Those of the coarse mesh.
    """

    x: Floats
    cells: ChildCells
    limits: Limits

    @property
    def width(self) -> int:
        """The number of a cell's vertices."""
        return int(self.cells.nodes.shape[1])

    @property
    def diameter(self) -> float:
        """That of the body's bounding box."""
        return float(np.linalg.norm(np.ptp(self.x, axis=0)))

    @cached_property
    def entities(self) -> Ints:
        """``(cells, columns)``: numbers the entities of all dimensions together."""
        keys = np.sort(np.where(members(self.width), self.cells.nodes[:, None], -1), axis=2)
        keys = keys.reshape(-1, self.width)
        order = np.lexsort(keys.T)
        is_new = np.diff(keys[order], axis=0).any(axis=1)
        numbers = np.empty_like(order)
        numbers[order] = np.r_[0, np.cumsum(is_new)]
        return numbers.reshape(-1, 2**self.width)

    @cached_property
    def dimensions(self) -> Ints:
        """That of each entity."""
        return self.reduce(np.maximum, dimensions(self.width), -1)

    @cached_property
    def is_coarse(self) -> Mask:
        """The entities that are part of a coarse one of their own dimension."""
        is_part = dimensions(self.width)[parent_columns(self.cells)] == dimensions(self.width)
        return self.reduce(np.maximum, is_part, 0) > 0

    @cached_property
    def is_wall(self) -> Mask:
        """The facets on the boundary."""
        return (self.dimensions == self.width - 2) & (self.reduce(np.add, np.ones(1), 0.0) == 1)

    @cached_property
    def edge_lengths(self) -> Floats:
        """``(cells, edges)``, in the order of their columns."""
        ends = edge_ends(self.width)
        x = self.x[self.cells.nodes]
        return np.linalg.norm(x[:, ends[:, 0]] - x[:, ends[:, 1]], axis=2)

    @cached_property
    def widths(self) -> Floats:
        """``(cells, tdim)``: the singular values of each cell's edges, the largest first."""
        x = self.x[self.cells.nodes]
        return np.linalg.svd(x[:, 1:] - x[:, :1], compute_uv=False)

    @cached_property
    def most_bisections(self) -> Ints:
        """How often each cell can be halved."""
        return ((self.width - 1) * self._halvings[:, -1]).astype(int).clip(0)

    @cached_property
    def most_layers(self) -> Ints:
        """How many layers each entity can have."""
        return self.reduce(np.minimum, self._halvings / -np.log2(SIGMA), np.inf).astype(int)

    @cached_property
    def _halvings(self) -> Floats:
        """``(cells, columns)``: how often a cell can shrink by half towards each entity."""
        magnitudes = np.abs(self.x[self.cells.nodes]).max(axis=2)
        # In a curved cell, all vertices round a node's coordinates.
        rounding = members(self.width) | self.limits.curved
        least = self.limits.relative * (rounding * magnitudes[:, None]).max(axis=2)
        return np.log2(self.widths[:, -1:] / np.maximum(least, self.limits.absolute))

    def bends(self, chosen: Mask, dim: int, angle: float) -> Mask:
        """The sides at which the chosen entities of one dimension meet at an angle, or branch."""
        counts = np.zeros(len(chosen))
        sums = np.zeros((len(chosen), self.x.shape[1]))
        present = np.flatnonzero(chosen[self.entities] & (dimensions(self.width) == dim))
        _, first = np.unique(self.entities.ravel()[present], return_index=True)
        cells, columns = np.divmod(present[first], 2**self.width)
        vertices = np.nonzero(members(self.width)[columns])[1].reshape(-1, dim + 1)
        x = self.x[self.cells.nodes[cells[:, None], vertices]]
        # Each gradient of a barycentric coordinate points from a side into the entity.
        gradients = np.linalg.pinv(x[:, 1:] - x[:, :1]).swapaxes(1, 2)
        inwards = unit(np.concatenate([-gradients.sum(axis=1, keepdims=True), gradients], axis=1))
        opposite = self.entities[cells[:, None], columns[:, None] - (1 << vertices)]
        np.add.at(counts, opposite, 1)
        np.add.at(sums, opposite, inwards)
        is_bent = np.linalg.norm(sums, axis=1) > 2 * np.sin(np.radians(angle) / 2)
        return (counts > 2) | ((counts == 2) & is_bent)

    def reduce(self, operation: np.ufunc, values: NDArray, start: float) -> NDArray:
        """Reduce values ``(cells, columns)`` over the cells of each entity."""
        result = np.full(self.entities.max() + 1, start)
        operation.at(result, self.entities, np.broadcast_to(values, self.entities.shape))
        return result

    def holders(self, targets: Mask, layers: Ints) -> Holders:
        """What the entities inherit from these targets, which have so many layers."""
        part, whole = (self.entities[:, columns].ravel() for columns in sides(self.width))
        part = part[targets[whole]]
        whole = whole[targets[whole]]
        most = np.zeros(len(targets), int)
        np.maximum.at(most, part, layers[whole])
        order = np.lexsort([-layers[whole], self.dimensions[whole]])
        held, first = np.unique(part[order], return_index=True)
        owners = np.full(len(targets), -1)
        owners[held] = whole[order][first]
        return Holders(np.where(owners < 0, self.width - 1, self.dimensions[owners]), most, owners)

    def split(self, marks: Ints) -> tuple[MarkedCells, NodeTable]:
        """Apply ``separate`` with marks ``(cells, columns)``. The table holds all nodes."""
        table = NodeTable(MPI.COMM_SELF, self.x)
        nodes = self.cells.nodes
        marked = separate(uncut(nodes, np.arange(len(nodes))), self.x[nodes], marks, table)
        return marked, table


def longest_edge_marks(base: Base, chosen: Mask) -> Ints:
    """Marks for ``separate`` that halve the chosen cells' longest edges.

    A cell with any halved edge has its longest one halved first, so that the angles stay bounded
    (Rivara's longest-edge bisection, 1984).
    """
    is_edge = dimensions(base.width) == 1
    edges = base.entities[:, is_edge]
    # Rounding must not decide between edges of equal length.
    relative = np.round(base.edge_lengths / base.edge_lengths.max(axis=1, keepdims=True), DIGITS)
    is_longest = relative == 1
    halved = np.zeros(len(base.dimensions), bool)
    while (waiting := chosen & ~(halved[edges] & is_longest).any(axis=1)).any():
        halved[np.where(is_longest, edges, -1).max(axis=1)[waiting]] = True
        chosen = halved[edges].any(axis=1)
    # `separate` splits an entity whose mark exceeds those of all its sides.
    holds_edge = members(base.width) @ members(base.width)[is_edge].T.astype(int) == 2
    return (halved[edges] @ holds_edge.T).astype(int)
