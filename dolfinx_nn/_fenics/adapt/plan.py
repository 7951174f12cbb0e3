"""A mesh as plain arrays: bisected cells, and the layers at their vertices, edges and facets.

The *base* cells come from the coarse ones by bisection. The mesh is graded anew from them each
time, so layers can be taken away again. A *target* is an entity that has layers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt.base import (
    DIGITS,
    SIGMA,
    Base,
    Holders,
    Limits,
    descendants,
    longest_edge_marks,
    parent_columns,
    reach_of,
)
from dolfinx_nn._fenics.adapt.simplex import dimensions, facet_columns
from dolfinx_nn._fenics.refine.cells import ChildCells, supports, uncut
from dolfinx_nn._fenics.refine.grade import grade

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


@dataclass(frozen=True, eq=False)
class Plan:
    """Base cells, with a ``GRADING`` for each of their entities.

    Attributes:
        cuts: The depths at which the layers end, from 0 on. By default, the whole numbers.
        parts: Without ``cuts``, each layer is cut into so many.
    """

    base: Base
    gradings: NDArray
    cuts: Floats | None = None
    parts: int = 1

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
            gradings["is_sharp"] = base.bends(base.is_wall, 2, CURVED_BEND)
        return cls(base, gradings)

    def with_gradings(self, gradings: NDArray) -> Plan:
        """Other gradings of the same cells."""
        return Plan(self.base, gradings, parts=self.parts)

    @property
    def has_facet_layers(self) -> bool:
        """Whether any facet has them."""
        return bool(self.layers[self.base.dimensions == self.base.width - 2].any())

    @property
    def is_ungraded_wall(self) -> Mask:
        """The walls and tagged facets that have no layers."""
        base = self.base
        is_tagged = self.gradings["is_interface"] & (base.dimensions == base.width - 2)
        return (base.is_wall | is_tagged) & (self.layers == 0)

    def with_half_layers(self) -> Plan:
        """Each layer cut in two."""
        return replace(self, parts=2)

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
        depths = depths[is_graded] + np.log(reach_of(cells)[is_graded]) / np.log(SIGMA)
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
    def edge_lengths(self) -> Floats:
        """``(graded cells, edges)``."""
        return Base(*self.graded, self.base.limits).edge_lengths

    @cached_property
    def diameters(self) -> Floats:
        """The longest edge of each graded cell."""
        return self.edge_lengths.max(axis=1)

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
        cuts = self.cuts
        if cuts is None:
            cuts = np.arange(self.parts * self.layers.max() + 1) / self.parts
        layers = np.searchsorted(cuts, holders.layers[at_vertices])
        cells = grade(MPI.COMM_SELF, marked, layers, np.power(SIGMA, cuts, dtype=np.float64), table)
        return table.in_rank_order(cells.nodes)[1], cells

    def nodes(self, degree: int) -> int:
        """The number of a Lagrange element's nodes on the graded mesh."""
        return sum(n * math.comb(degree - 1, dim) for dim, n in enumerate(self._entity_counts))

    @cached_property
    def _entity_counts(self) -> list[int]:
        return np.bincount(Base(*self.graded, self.base.limits).dimensions + 1)[1:].tolist()

    def equals(self, other: Plan) -> bool:
        """Whether both give the same mesh."""
        is_alike = self.base is other.base and self.parts == other.parts
        return is_alike and np.array_equal(self.layers, other.layers)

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

    def with_short_walls(self, length: float) -> Plan:
        """Bisect the triangles whose side on the boundary is longer, but for those with layers."""
        plan = self
        while True:
            base = plan.base
            is_wall = base.is_wall[base.entities[:, dimensions(base.width) == 1]]
            is_long = (is_wall & (base.edge_lengths > length)).any(axis=1) & ~plan.graded_cells[1]
            if not is_long.any():
                return plan
            plan = plan.bisected(is_long.astype(int))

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
        marked, table = old.split(longest_edge_marks(old, chosen))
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
        reach = base.reduce(np.maximum, reach_of(children), SIGMA)
        shrunk = np.log(reach) / np.log(SIGMA)
        # Without layers, the volume tells the size: one bisection leaves a cell's reach as it was.
        fewest = base.reduce(np.minimum, halvings[:, None], np.inf) / (old.width - 1)
        is_plain_point = (base.dimensions == 0) & (gradings["depth"] == 0)
        shrunk[is_plain_point] = fewest[is_plain_point] / -np.log2(SIGMA)
        gradings["depth"] = np.maximum(gradings["depth"] - shrunk, 0)
        gradings["tried"] -= shrunk
        return Plan(base, gradings, parts=self.parts), children.parents, halvings
