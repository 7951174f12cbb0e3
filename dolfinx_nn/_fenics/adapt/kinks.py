"""Layers for the check, at facets where the solution has a kink.

Data may jump in the strip between a facet and the first quadrature points. Each solve then puts the
kink on the facet, and they agree with each other but not with the true solution. Only thinner cells
tell the two apart. The jump of the normal derivative bounds the error that the strip can hide.
"""

import math
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._fenics.adapt.indicators import TINY, Indicators
from dolfinx_nn._fenics.adapt.norms import CellRule, SubField, for_each_cell, length
from dolfinx_nn._fenics.adapt.plan import SIGMA, Base, Plan, descendants, parent_columns
from dolfinx_nn._fenics.adapt.simplex import dimensions, members
from dolfinx_nn._models.network import Network

STANDS_OUT = 5
"""A kink hides so many times the error of its cells. Lesser jumps are those of any solution."""
HIDDEN_SHARE = 0.25
"""All strips together may hide this share of ``tol``."""
MOST_LAYERS = 6
"""They narrow a strip to about a millionth of the body. Thinner cells would harm the solver."""
MOST_GROWTH = 3
"""The layers may multiply the check's nodes by so much."""


class Strips(NamedTuple):
    """For the ``(cells, tdim + 1)`` facets of the cells, each opposite its column's vertex.

    Attributes:
        facets: Their numbers.
        in_cell: The relative error that the strip at each can hide within the cell.
        in_body: The same in all cells, since a misplaced kink shifts the values across the body.
    """

    facets: Ints
    in_cell: Floats
    in_body: Floats


def strip_errors(
    comm: MPI.Comm, net: Network, fields: list[SubField], sizes: Floats, plan: Plan, places: Ints
) -> Strips:
    """What the strips can hide. Cell ``i`` of the network gets row ``places[i]``. Collective."""
    width = plan.base.width
    tdim = width - 1
    barycentric_gradients = np.vstack([-np.ones(tdim), np.eye(tdim)])
    facet_centres = (1 - np.eye(width)[:, 1:]) / tdim
    weights = np.full(width, 1 / math.factorial(tdim))

    def measure(rule: CellRule) -> NDArray:
        """At each facet: the cell's volume, its height, and the inward derivatives."""
        inverses = np.linalg.pinv(rule.jacobians, rcond=0)
        inward = (barycentric_gradients[:, None] @ inverses)[:, :, 0]
        heights = 1 / length(inward, axis=2)
        slopes = np.einsum("cfeg,cfg->cfe", rule.own(1), inward * heights[:, :, None])
        return np.dstack([rule.weights, heights, slopes])

    rows = for_each_cell(comm, net, (facet_centres, weights), measure)[np.argsort(places)]
    volumes = rows[:, :, 0].real
    heights = rows[:, :, 1].real
    facets = Base(*plan.graded, plan.base.limits).entities[:, _facet_columns(width)]
    sums = np.zeros((facets.max() + 1, rows.shape[2] - 2), rows.dtype)
    np.add.at(sums, facets, rows[:, :, 2:])
    is_interior = np.bincount(facets.ravel())[facets] == 2

    extent = volumes[:, 0].sum() ** (1 / tdim)
    in_cell = in_body = np.zeros(facets.shape)
    for field, size in zip(fields, sizes):
        jumps = is_interior * length(sums[facets, field.entries], axis=2) / (size or 1.0)
        # A Gauss rule's first point lies at about this share of the cell.
        share = 1 / (field.degree + 1) ** 2
        if field.norm == "H1":
            own = jumps * np.sqrt(share * tdim * volumes)
        elif field.norm == "L2":
            own = jumps * share * heights * np.sqrt(volumes)
        else:
            own = jumps * share * heights
        spread = np.sqrt(tdim * extent / heights) if field.norm == "L2" else 1.0
        in_cell = np.maximum(in_cell, own)
        in_body = np.maximum(in_body, own * spread)
    return Strips(facets, in_cell, in_body)


def hidden_error(plan: Plan, found: Indicators, strips: Strips) -> float:
    """What the kinks within the coarse cells can hide. Data hardly ever jump exactly on those."""
    width = plan.base.width
    in_coarse = parent_columns(descendants(plan.graded[1], plan.base.cells))
    is_within = dimensions(width)[in_coarse[:, _facet_columns(width)]] == width - 1
    # The slope also jumps beside an unresolved layer, but one of the two cells shows that error.
    is_explained = (strips.in_cell / STANDS_OUT) ** found.power <= found.errors[:, None]
    is_kink = np.bincount(strips.facets.ravel(), is_explained.ravel())[strips.facets] == 0
    return float(np.linalg.norm(strips.in_body[is_within & is_kink], found.power))


def with_layers_at_kinks(plan: Plan, found: Indicators, strips: Strips, tol: float) -> Plan:
    """The plan whose strips are too narrow to hide this error, from its :func:`strip_errors`."""
    base = plan.base
    _, cells = plan.graded
    within = parent_columns(cells)[:, _facet_columns(base.width)]
    facets = base.entities[cells.parents[:, None], within]

    def summed(errors: Floats) -> Floats:
        by_facet = np.broadcast_to(errors, facets.shape).ravel()
        return np.bincount(facets.ravel(), by_facet, len(base.dimensions))

    stands_out = summed((strips.in_cell / STANDS_OUT) ** found.power) > summed(
        found.errors[:, None]
    )
    hidden = summed(strips.in_body**found.power)
    is_kink = (base.dimensions == base.width - 2) & stands_out
    is_kink &= ~plan.gradings["is_interface"]
    # Layers that end in the cells around a graded point would spoil those.
    at_point, _ = plan.graded_cells
    is_taken = np.isin(base.cells.nodes, base.cells.nodes[at_point])
    is_kink[base.entities[is_taken @ members(base.width).T]] = False
    allowed = (HIDDEN_SHARE * tol) ** found.power / max(is_kink.sum(), 1)
    excess = (np.maximum(is_kink * hidden, TINY) / allowed) ** (1 / found.power)
    # The error in H1 goes like the root of the strip's width.
    more = np.ceil(np.log(excess) / -np.log(np.sqrt(SIGMA)))
    more = np.minimum(more, base.most_layers - plan.layers)
    for most in range(MOST_LAYERS, 0, -1):
        gradings = plan.gradings.copy()
        gradings["depth"] += more.clip(0, most)
        layered = plan.with_gradings(gradings)
        if layered.equals(plan) or len(layered.graded[1].nodes) <= MOST_GROWTH * len(cells.nodes):
            return layered
    return plan


def _facet_columns(width: int) -> Ints:
    """The column of the facet that lies opposite each vertex."""
    return 2**width - 1 - 2 ** np.arange(width)
