"""Which vertices, edges and facets to grade towards, and which cells' errors each accounts for."""

from typing import NamedTuple

import numpy as np

from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt.indicators import THIN, TINY, Indicators
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.simplex import dimensions, edge_ends, members, sides

NEAR = 0.8
"""An error is at an entity if its centre of mass has at most this share of the cell's distance."""
SLOW = 0.5
"""At a singularity or a thin layer, one more degree leaves more than this share of the error."""
ALONG = 0.3
"""Along an edge or facet with a layer, the squared slope is at most this share of that across."""
SMOOTH_RATE = 0.02
"""A point at which one layer leaves less than this share of the error is not singular."""
ACROSS = 0.03
"""All error of a thin cell is its target's once the squared slope across has this share."""
DOMINANT = 0.3
"""A vertex that bisection has made needs this share of all errors, as most are ordinary points."""


class Targets(NamedTuple):
    """The entities that have layers, or are to get their first.

    Attributes:
        entities: ``(n,)``.
        layers: ``(n,)``: how many they have, or inherit from a target that holds them.
        of_cell: For each graded cell, the place here of the target that it touches, or -1.
        of_base_cell: The same for each base cell.
    """

    entities: Ints
    layers: Ints
    of_cell: Ints
    of_base_cell: Ints


def find_targets(plan: Plan, found: Indicators) -> Targets:
    """The plan's targets, and the entities at which the cells around have most of their error."""
    base = plan.base
    is_target = plan.is_target | _elected(plan, found)
    holders = base.holders(is_target, plan.layers)
    entities = np.flatnonzero(is_target)

    def touched(held_by: Ints) -> Ints:
        marks = holders.marks[held_by]
        is_lowest = marks == marks.min(axis=1, keepdims=True)
        largest = np.where(is_lowest, dimensions(base.width), -1).argmax(axis=1)
        owners = holders.owners[held_by[np.arange(len(held_by)), largest]]
        return np.where(owners < 0, -1, np.searchsorted(entities, owners))

    # The layers belong to the vertices, and each vertex takes the most that a target asks for.
    at_vertices = holders.layers[base.entities[:, dimensions(base.width) == 0]]
    fewest = np.where(members(base.width), at_vertices[:, None], at_vertices.max()).min(axis=2)
    layers = base.reduce(np.maximum, fewest, 0)[entities] * plan.is_target[entities]
    layers = np.maximum(layers, holders.layers[entities])
    return Targets(entities, layers, touched(plan.within), touched(base.entities))


def inner_shares(plan: Plan, found: Indicators, targets: Targets) -> Floats:
    """The share of each graded cell's error that more layers at its target would lower.

    An error that varies only along a thin cell is the same in thinner ones. It needs bisection.
    """
    is_short = THIN * plan.edge_lengths < plan.diameters[:, None]
    across = (found.slopes * is_short).max(axis=1) / np.maximum(found.slopes.max(axis=1), TINY)
    shares = np.minimum(across / ACROSS, 1) ** (found.power / 2)
    return np.where(plan.is_thin & is_short.any(axis=1), shares, 1) * (targets.of_cell >= 0)


def _elected(plan: Plan, found: Indicators) -> Mask:
    """The base entities at which the cells around have over half of their error."""
    base = plan.base
    within = plan.within
    count = len(base.dimensions)
    is_part = base.dimensions[within] == dimensions(base.width)
    errors = np.broadcast_to(found.errors[:, None], within.shape)
    patches = np.bincount(within[is_part], errors[is_part], count)
    # The distance of the error from each entity, as a share of that of the cell's own centre.
    outside = ~members(base.width).T
    is_near = found.centres @ outside < NEAR * outside.mean(axis=0)
    is_near &= is_part & (found.decays > SLOW**found.power)[:, None]
    voted = is_near & (np.arange(2**base.width) == _error_columns(found)[:, None])
    votes = np.bincount(within[voted], errors[voted], count)
    elected = votes > patches / 2

    is_dominant = (base.dimensions == 0) & (votes > DOMINANT * found.errors.sum())
    elected &= is_dominant | base.is_coarse
    elected &= (base.dimensions < base.width - 1) & ~plan.is_target
    # A point that has proved smooth is left to bisection, down to the size that was tried.
    elected &= (plan.gradings["rate"] >= SMOOTH_RATE) | (plan.gradings["tried"] <= 0)
    # The cells that touch a layer with one vertex see a singular point there.
    part, whole = (base.entities[:, columns] for columns in sides(base.width))
    elected[part[elected[whole] & (part != whole)]] = False

    # The geometry makes some edges likely, so they need less evidence, unless they touch a layer.
    has_layer = (elected | plan.is_target) & (base.dimensions == base.width - 2)
    in_layer = np.zeros(count, bool)
    in_layer[part[has_layer[whole]]] = True
    is_close = np.bincount(within[is_near], errors[is_near], count) > patches / 2
    is_close[whole[in_layer[part]]] = False
    likely = plan.gradings["is_singular"] | (plan.gradings["is_sharp"] & is_close)
    return (elected | likely) & (base.limits.thin | (base.dimensions == 0))


def _error_columns(found: Indicators) -> Ints:
    """The entity of each cell that its error is nearest to, or 0 if the error varies along it.

    Its vertices are those before the largest gap in the sorted coordinates of the centre of mass.
    """
    count, width = found.centres.shape
    order = np.argsort(-found.centres, axis=1)
    ordered = np.take_along_axis(found.centres, order, axis=1)
    last = np.argmin(np.diff(ordered, axis=1), axis=1)
    columns = np.cumsum(1 << order, axis=1)[np.arange(count), last]
    ends_inside = members(width)[columns][:, edge_ends(width)].sum(axis=2)
    along = (found.slopes * (ends_inside == 2)).max(axis=1)
    across = (found.slopes * (ends_inside == 1)).max(axis=1)
    return np.where(along < ALONG * across, columns, 0)
