"""Layers for the check, at facets where the solution has a kink or its curvature a step.

Data may jump in the strip between a facet and the first quadrature points. Each solve then puts the
jump on the facet, and they agree with each other but not with the true solution. Only thinner cells
tell the two apart. The jumps of the normal derivatives bound the error that the strip can hide:
that of the first for a coefficient, and that of the second for a source.
"""

import math
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt import rounding
from dolfinx_nn._fenics.adapt.base import SIGMA, Base, descendants, parent_columns
from dolfinx_nn._fenics.adapt.indicators import THIN, TINY
from dolfinx_nn._fenics.adapt.norms import CellRule, Norm, for_each_cell, length
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.simplex import dimensions, facet_centres, facet_columns, members
from dolfinx_nn._fenics.adapt.trials import Trial

STANDS_OUT = 5
"""A kink hides so many times the error of its cells. Lesser jumps are those of any solution."""
HIDDEN_SHARE = 0.25
"""All strips together may hide this share of ``tol``."""
MOST_LAYERS = 6
"""They narrow a strip to about a millionth of the body. Thinner cells would harm the solver."""
FAINTEST = 1e-5
"""Even for a smaller ``tol``, the layers may be so thin that they can spoil it by this much."""
PURE_STEP = 10
"""A kink bends the cells beside it too. A source's step outweighs the kink by so many times."""
SOURCE_STRIP = 4
"""A source's rule has half as many points along an axis, so its strip is so many times as wide."""
ROUNDINGS = 10
"""A solver's values may be off by so many roundings, which thin cells magnify in derivatives."""
MOST_GROWTH = 3
"""The layers may multiply the check's nodes by so much."""


class Strips(NamedTuple):
    """For the ``(cells, tdim + 1)`` facets of the graded cells, each opposite its column's vertex.

    Attributes:
        in_cell: The relative error that the strip at each can hide within the cell.
        in_body: The same in all cells, since a misplaced jump changes the values across the body.
        doubtful: That, where the jump stands out from the cells' errors, and otherwise zero. A kink
            on a coarse facet is taken to be exact, and so is a step on a tagged one.
        is_step: Whether the jump is a source's step, and not a kink.
    """

    in_cell: Floats
    in_body: Floats
    doubtful: Floats
    is_step: Mask


class _Sides(NamedTuple):
    """The cells' volumes and heights at their facets, and each entry's inward derivatives there."""

    volumes: Floats
    heights: Floats
    values: NDArray
    slopes: NDArray
    curvatures: NDArray


def strips_of(comm: MPI.Comm, trial: Trial, is_fit: bool = False) -> Strips:
    """What the strips of a solve can hide. In a fit, they change only their cells. Collective."""
    plan = trial.plan
    sides = _sides(comm, trial)
    facets = Base(*plan.graded, plan.base.limits).entities[:, facet_columns(plan.base.width)]
    is_interior = np.bincount(facets.ravel())[facets] == 2

    def of_both_cells(own: NDArray) -> NDArray:
        sums = np.zeros((facets.max() + 1, *own.shape[2:]), own.dtype)
        np.add.at(sums, facets, own)
        return sums[facets]

    slope_jumps = of_both_cells(sides.slopes)
    curvature_jumps = 2 * sides.curvatures - of_both_cells(sides.curvatures)
    noise = ROUNDINGS * trial.network.space.mesh.eps * np.abs(sides.values)
    curvature_noise = of_both_cells(noise / sides.heights.min(axis=1)[:, None, None] ** 2)

    is_short = sides.heights > THIN * sides.heights.min(axis=1, keepdims=True)
    in_cell = in_body = np.zeros(facets.shape)
    is_step = np.zeros(facets.shape, bool)
    for field, size in zip(trial.fields, trial.sizes):
        kinks, steps, step_noise = (
            is_interior * length(jumps[:, :, field.entries], axis=2) / (size or 1.0)
            for jumps in (slope_jumps, curvature_jumps, curvature_noise)
        )
        # A Gauss rule's first point lies about so far from the facet.
        widths = sides.heights / (field.degree + 1) ** 2
        # A thin cell's short facet may be slanted. The jumps there act only across its thickness.
        reach = np.where(is_short, widths.min(axis=1, keepdims=True), widths)
        # By Markov's inequality, a second derivative magnifies noise by the degree's fourth power.
        loads = SOURCE_STRIP * reach * (steps - field.degree**4 * step_noise)
        loads[is_fit | (loads < PURE_STEP * kinks)] = 0
        near, far = _effects(field.norm, kinks, loads, widths, reach, sides)
        far = near if is_fit else far
        is_step = np.where(far > in_body, loads > 0, is_step)
        in_cell = np.maximum(in_cell, near)
        in_body = np.maximum(in_body, far)
    return Strips(in_cell, in_body, in_body * _doubtful(trial, facets, in_cell, is_step), is_step)


def _sides(comm: MPI.Comm, trial: Trial) -> _Sides:
    net = trial.network
    width = trial.plan.base.width
    tdim = width - 1
    barycentric_gradients = np.vstack([-np.ones(tdim), np.eye(tdim)])
    weights = np.full(width, 1 / math.factorial(tdim))

    def measure(rule: CellRule) -> NDArray:
        inverses = np.linalg.pinv(rule.jacobians, rcond=0)
        inward = (barycentric_gradients[:, None] @ inverses)[:, :, 0]
        heights = 1 / length(inward, axis=2)
        normals = inward * heights[:, :, None]
        slopes = np.einsum("cfeg,cfg->cfe", rule.own(1), normals)
        hessians = rule.own(2).reshape(*slopes.shape, net.gdim, net.gdim)
        curvatures = np.einsum("cfegh,cfg,cfh->cfe", hessians, normals, normals)
        columns = rule.weights[:, :, None], heights[:, :, None], rule.own(0)[..., 0]
        return np.stack(np.broadcast_arrays(*columns, slopes, curvatures), axis=1)

    rows = for_each_cell(comm, net, (facet_centres(width), weights), measure)[
        np.argsort(trial.places)
    ]
    volumes, heights, *derivatives = rows.swapaxes(0, 1)
    return _Sides(volumes[:, :, 0].real, heights[:, :, 0].real, *derivatives)


def _effects(
    norm: Norm, kinks: Floats, loads: Floats, widths: Floats, reach: Floats, sides: _Sides
) -> tuple[Floats, Floats]:
    """The errors in the cell and in the body, if these jumps belong at the strips' other sides.

    They are those of -u'' = f along a bar through the facet. There, a misplaced kink shifts the
    values by its size times the width. A misplaced load P changes the slopes by about P / 2, and
    the values by P / 4 times the bar's length.
    """
    tdim = widths.shape[1] - 1
    extent = sides.volumes[:, 0].sum() ** (1 / tdim)
    areas = tdim * sides.volumes / sides.heights
    slopes = kinks + loads
    if norm == "H1":
        near = slopes * np.sqrt(widths * areas)
        return near, near + loads / 2 * np.sqrt(areas * extent)
    near = slopes * reach
    far = near + loads / 4 * extent
    if norm == "L2":
        return near * np.sqrt(sides.volumes), far * np.sqrt(areas * extent)
    return near, far


def _doubtful(trial: Trial, facets: Ints, in_cell: Floats, is_step: Mask) -> Mask:
    plan = trial.plan
    width = plan.base.width
    in_coarse = parent_columns(descendants(plan.graded[1], plan.base.cells))
    is_within = dimensions(width)[in_coarse[:, facet_columns(width)]] == width - 1
    is_untagged = ~plan.gradings["is_interface"][plan.facet_holders]
    # The slope also jumps beside an unresolved layer, but one of the two cells shows that error.
    is_explained = (in_cell / STANDS_OUT) ** trial.found.power <= trial.found.errors[:, None]
    stands_out = np.bincount(facets.ravel(), is_explained.ravel())[facets] == 0
    return stands_out & (is_within | (is_step & is_untagged))


def with_layers_at_kinks(trial: Trial, strips: Strips, tol: float) -> Plan:
    """The trial's plan, with strips that are too narrow to hide this error."""
    plan = trial.plan
    found = trial.found
    base = plan.base
    _, cells = plan.graded
    facets = plan.facet_holders

    def summed(errors: Floats) -> Floats:
        by_facet = np.broadcast_to(errors, facets.shape).ravel()
        return np.bincount(facets.ravel(), by_facet, len(base.dimensions))

    explained = summed(found.errors[:, None])
    stands_out = summed((strips.in_cell / STANDS_OUT) ** found.power) > explained
    # Any solution's curvature jumps a little, and that bound is large even so.
    hidden = summed(np.where(strips.is_step, strips.doubtful, strips.in_body) ** found.power)
    is_kink = (base.dimensions == base.width - 2) & stands_out
    is_kink &= ~plan.gradings["is_interface"]
    # Layers that end in the cells around a graded point or edge would spoil those.
    at_point, _ = plan.graded_cells
    is_graded_edge = (plan.layers > 0) & (base.dimensions == 1) & (base.width == 4)
    is_singular = at_point | is_graded_edge[base.entities].any(axis=1)
    is_taken = np.isin(base.cells.nodes, base.cells.nodes[is_singular])
    is_kink[base.entities[is_taken @ members(base.width).T]] = False
    allowed = (HIDDEN_SHARE * tol) ** found.power / max(is_kink.sum(), 1)
    excess = (np.maximum(is_kink * hidden, TINY) / allowed) ** (1 / found.power)
    # The error in H1 goes like the root of the strip's width.
    more = np.ceil(np.log(excess) / -np.log(np.sqrt(SIGMA)))
    spoilt = rounding.at_most(trial, rounding.thickness(base)) / max(tol, FAINTEST)
    most_layers = np.minimum(base.most_layers, np.floor(np.log(spoilt) / np.log(SIGMA)))
    more = np.minimum(more, most_layers - plan.layers)
    for most in range(MOST_LAYERS, 0, -1):
        gradings = plan.gradings.copy()
        gradings["depth"] += more.clip(0, most)
        layered = plan.with_gradings(gradings)
        if layered.equals(plan) or len(layered.graded[1].nodes) <= MOST_GROWTH * len(cells.nodes):
            return layered
    return plan
