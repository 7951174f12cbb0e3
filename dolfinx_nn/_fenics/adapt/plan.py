"""A mesh as plain arrays: bisected cells, and the layers at their vertices, edges and facets.

The *base* cells come from the coarse ones by bisection. The mesh is graded anew from them each
time, so layers can be taken away again. A *target* is an entity that has layers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt.simplex import dimensions, edge_ends, facet_columns, members, sides
from dolfinx_nn._fenics.refine.angles import unit
from dolfinx_nn._fenics.refine.cells import ChildCells, MarkedCells, supports, uncut
from dolfinx_nn._fenics.refine.distributed import NodeTable
from dolfinx_nn._fenics.refine.grade import grade
from dolfinx_nn._fenics.refine.separate import separate

SIGMA = 0.25
"""The factor by which the cells shrink from one layer to the next."""
GRADING = np.dtype(
    [(name, float) for name in ("depth", "tried", "error", "around", "rate", "factor")]
    + [("is_sharp", bool), ("is_singular", bool), ("is_interface", bool)]
)
"""What is known of an entity.

Its cells shrink by ``SIGMA ** depth``. With the depth ``tried``, the innermost cells showed this
``error``, and the other layers ``around``. One more layer multiplies it by about ``rate``, and the
error that it causes is ``factor`` times as large. Bisection lowers the depths by parts of a layer.
An edge of the body ``is_sharp``, and one that ``singularities`` finds ``is_singular``. A
facet that is tagged, or lies between cells of different tags, ``is_interface``.
"""
BEND = 5
"""Where graded facets meet at more than so many degrees, a layer has a corner."""
CURVED_BEND = 50
"""The same between the vertices of curved facets, of which eight may make a circle."""
THIN_ON_LINE = 1e-10
"""A cell of less than this share of a line can spoil a solve by rounding."""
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


def _reach(cells: ChildCells) -> Floats:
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


@dataclass(frozen=True, eq=False)
class Plan:
    """Base cells, with a ``GRADING`` for each of their entities.

    Attributes:
        cuts: The depths at which the layers end, from 0 on. By default, the whole numbers.
    """

    base: Base
    gradings: NDArray
    cuts: Floats | None = None

    @classmethod
    def coarse(
        cls,
        x: Floats,
        nodes: Ints,
        is_singular: Mask,
        tags: Floats,
        is_tagged: Mask,
        limits: Limits,
    ) -> Plan:
        """The plan of a mesh as it is, with its cells' tags. The masks are ``(cells, columns)``."""
        base = Base(x, uncut(nodes, np.arange(len(nodes))), limits)
        gradings = np.zeros(len(base.dimensions), GRADING)
        gradings["is_singular"][base.entities[is_singular]] = True
        highest = base.reduce(np.maximum, tags[:, None], -np.inf)
        gradings["is_interface"] = base.reduce(np.minimum, tags[:, None], np.inf) < highest
        gradings["is_interface"][base.entities[is_tagged]] = True
        if base.width == 4:
            is_boundary = (base.dimensions == 2) & (base.reduce(np.add, np.ones(1), 0.0) == 1)
            gradings["is_sharp"] = base.bends(is_boundary, 2, CURVED_BEND)
        return cls(base, gradings)

    def with_gradings(self, gradings: NDArray) -> Plan:
        """Other gradings of the same cells."""
        return Plan(self.base, gradings)

    def with_cuts(self, cuts: Floats) -> Plan:
        """Other layers that reach the same depths. Such a plan is final: no strategy reads it."""
        return replace(self, cuts=cuts)

    def without_thin_cells(self) -> Plan:
        """This coarse plan, with limits that forbid them."""
        base = self.base
        limits = base.limits._replace(thin=False)
        if base.width == 2:
            limits = limits._replace(absolute=THIN_ON_LINE * base.diameter)
        return Plan(replace(base, limits=limits), self.gradings)

    @property
    def has_thin_cells(self) -> bool:
        """Whether edges or facets have layers. On a line, whether a cell is very short."""
        if self.base.width == 2:
            return bool(self.diameters.min() < THIN_ON_LINE * self.base.diameter)
        return bool(self.graded_cells[1].any())

    def with_layers_of(self, finer: Plan) -> Plan:
        """This coarse plan, with each facet graded as deeply as any part of it in ``finer``."""
        cells = finer.base.cells
        columns = parent_columns(cells)
        is_facet = dimensions(self.base.width) == self.base.width - 2
        depths = finer.gradings["depth"][finer.base.entities]
        # On a line, a bisected cell is as good as a layer.
        is_graded = is_facet & is_facet[columns] & ((depths > 0) | (self.base.width == 2))
        facets = self.base.entities[cells.parents[:, None], columns][is_graded]
        depths = depths[is_graded] + np.log(_reach(cells)[is_graded]) / np.log(SIGMA)
        gradings = self.gradings.copy()
        np.maximum.at(gradings["depth"], facets, depths.round())
        return self.with_gradings(gradings)

    @cached_property
    def layers(self) -> Ints:
        """The number of layers that each entity asks for."""
        return np.ceil(self.gradings["depth"].round(DIGITS)).astype(int)

    @cached_property
    def is_target(self) -> Mask:
        """The entities that have layers, and the corners of the facets and edges among them.

        Long, thin cells cannot show the error that they have at a corner.
        """
        is_target = self.layers > 0
        angle = CURVED_BEND if self.base.limits.curved else BEND
        for dim in range(self.base.width - 2, 0, -1):
            is_target = is_target | self.base.bends(is_target, dim, angle)
        return is_target

    @cached_property
    def graded_cells(self) -> tuple[Mask, Mask]:
        """The base cells that are graded towards points alone, and those towards more."""
        base = self.base
        is_long = self.is_target & (base.dimensions > 0)
        at_line = (base.holders(is_long, self.layers).owners[base.entities] >= 0).any(axis=1)
        return self.is_target[base.entities].any(axis=1) & ~at_line, at_line

    @cached_property
    def distances(self) -> Floats:
        """How far each graded cell reaches from the targets, in its base cell's barycentrics."""
        _, cells = self.graded
        vertices = self.base.entities[:, dimensions(self.base.width) == 0]
        is_free = self._holders.owners[vertices] < 0
        distances = (cells.weights * is_free[cells.parents, None]).sum(axis=2).max(axis=1)
        # Where all vertices are on targets, the cell's size must do.
        widths = np.linalg.svd(cells.weights[:, 1:] - cells.weights[:, :1], compute_uv=False)
        return np.where(distances > 0, distances, np.clip(widths[:, -1], np.finfo(float).tiny, 1))

    @cached_property
    def is_graded(self) -> Mask:
        """The graded cells that are parts of layers, and not whole base cells."""
        return np.any(self.graded_cells, axis=0)[self.graded[1].parents]

    @cached_property
    def is_thin(self) -> Mask:
        """The graded cells in the layers at edges or facets, but for the outermost."""
        return self.graded_cells[1][self.graded[1].parents] & (self.distances < np.sqrt(SIGMA))

    @cached_property
    def centres(self) -> Floats:
        """Those of the graded cells, placed as if the coarse cells were straight."""
        x, cells = self.graded
        return x[cells.nodes].mean(axis=1)

    @cached_property
    def diameters(self) -> Floats:
        """The longest edge of each graded cell."""
        return Base(*self.graded, self.base.limits).edge_lengths.max(axis=1)

    @cached_property
    def within(self) -> Ints:
        """``(graded cells, columns)``: the smallest base entity that holds each of theirs."""
        _, cells = self.graded
        return self.base.entities[cells.parents[:, None], parent_columns(cells)]

    @property
    def facet_holders(self) -> Ints:
        """``(graded cells, tdim + 1)``: the same for the facet opposite each vertex."""
        return self.within[:, facet_columns(self.base.width)]

    @cached_property
    def _holders(self) -> Holders:
        return self.base.holders(self.is_target, self.layers)

    @cached_property
    def graded(self) -> tuple[Floats, ChildCells]:
        """The vertices of the graded mesh, and its cells as children of the base cells."""
        base = self.base
        holders = self._holders
        marked, table = base.split(holders.marks[base.entities])
        at_vertices = base.entities[marked.cells.parents[:, None], supports(marked.cells)]
        cuts = np.arange(self.layers.max() + 1.0) if self.cuts is None else self.cuts
        layers = np.searchsorted(cuts, holders.layers[at_vertices])
        cells = grade(MPI.COMM_SELF, marked, layers, SIGMA**cuts, table)
        return table.in_rank_order(cells.nodes)[1], cells

    def nodes(self, degree: int) -> int:
        """The number of a Lagrange element's nodes on the graded mesh."""
        return sum(n * math.comb(degree - 1, dim) for dim, n in enumerate(self._entity_counts))

    @cached_property
    def _entity_counts(self) -> list[int]:
        return np.bincount(Base(*self.graded, self.base.limits).dimensions + 1)[1:].tolist()

    def equals(self, other: Plan) -> bool:
        """Whether both give the same mesh."""
        return self.base is other.base and np.array_equal(self.layers, other.layers)

    def with_cells(self, count: float) -> Plan:
        """Bisect the base cells that are larger than so many equal ones would be."""
        plan = self
        while True:
            volumes = plan.base.widths.prod(axis=1)
            times = np.rint(np.log2(count * volumes / volumes.sum())).astype(int)
            if not (times > 0).any():
                return plan
            # This leaves out the halves that no longer touch a graded point.
            plan = plan.bisected(times)

    def shrunk(self, cells: Ints | Mask, halvings: int = 1) -> Plan:
        """The plan in which these graded cells' size is halved so often, and on a line twice."""
        tdim = self.base.width - 1
        parents = self.graded[1].parents[cells]
        # Towards a point, bisection first replaces the layers outside a cell.
        outer = -np.log2(self.distances[cells]) * self.graded_cells[0][parents]
        times = np.zeros(len(self.base.widths), int)
        np.maximum.at(times, parents, max(halvings * tdim, 2) + np.rint(tdim * outer).astype(int))
        return self.bisected(np.minimum(times, self.base.most_bisections))

    def bisected(self, times: Ints) -> Plan:
        """Halve each base cell so often, and its neighbours as often as conformity needs."""
        plan = self
        while (times > 0).any():
            at_point, _ = plan.graded_cells
            plan, parents, halvings = plan._bisected_once(times > 0)
            # Towards a graded point, only the cell at the point is halved again.
            has_left = at_point[parents] & ~plan.graded_cells[0]
            times = np.where(has_left, 0, times[parents] - halvings)
        return plan

    def _bisected_once(self, chosen: Mask) -> tuple[Plan, Ints, Ints]:
        """The new plan, each cell's parent, and how often that has been halved to give it."""
        old = self.base
        marked, table = old.split(_longest_edge_marks(old, chosen))
        children = marked.cells
        base = Base(
            table.in_rank_order(children.nodes)[1], descendants(children, old.cells), old.limits
        )
        halvings = np.rint(-np.log2(np.abs(np.linalg.det(children.weights)))).astype(int)

        columns = parent_columns(children)
        is_part = dimensions(old.width)[columns] == dimensions(old.width)
        gradings = np.zeros(len(base.dimensions), GRADING)
        sources = old.entities[children.parents[:, None], columns]
        gradings[base.entities[is_part]] = self.gradings[sources[is_part]]
        # The innermost cells keep their size.
        reach = base.reduce(np.maximum, _reach(children), SIGMA)
        shrunk = np.log(reach) / np.log(SIGMA)
        # Without layers, the volume tells the size: one bisection leaves a cell's reach as it was.
        fewest = base.reduce(np.minimum, halvings[:, None], np.inf) / (old.width - 1)
        is_plain_point = (base.dimensions == 0) & (gradings["depth"] == 0)
        shrunk[is_plain_point] = fewest[is_plain_point] / -np.log2(SIGMA)
        gradings["depth"] = np.maximum(gradings["depth"] - shrunk, 0)
        gradings["tried"] -= shrunk
        return Plan(base, gradings), children.parents, halvings


def _longest_edge_marks(base: Base, chosen: Mask) -> Ints:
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
