"""Find the boundary layers that no cell shows, at walls whose values are not imposed strongly.

Under a flux, a layer of thickness ε changes a cell of size h by only about ε / h of its height. But
one very thin cell along the wall takes the true slope there, or with a weakly imposed value, the
whole height. So a solve with such cells tells which walls need layers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dolfinx_nn._core.reference.quadrature import gauss_rule
from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._fenics.adapt import norms, rounding
from dolfinx_nn._fenics.adapt.base import SIGMA
from dolfinx_nn._fenics.adapt.indicators import ROUNDINGS, TINY
from dolfinx_nn._fenics.adapt.norms import CellRule, length
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.simplex import members
from dolfinx_nn._fenics.adapt.trials import Solution, Solves, Trial

WALL_GAP = 0.02
"""In 2D, the quadrature points on a wall are at most this share of the body apart."""
THICKNESS = 1e-5
"""That of the thin cells, as a share of the body. They show layers a thousand times thinner."""
THINNEST = 1e-8
"""Cells so small that theirs would be thinner than this get none, as it would spoil the solve."""
FEWEST_LAYERS = 3
"""On a mesh that is fine already, a thin cell still lies so many layers deep."""
DEGREES = {1: (3, 12), 2: (3, 12), 3: (3, 3)}
"""For each dimension, the range of that solve's degree. Within it, the result's is taken."""
STANDS_OUT = 10
"""A layer changes the thin cells so many times more than it does the cell behind them."""
MOST = 0.4
"""That must hold along this share of a facet, and not only where another wall's layer ends."""
MATTERS = 0.2
"""It counts if it changes the solution by this share of ``tol``."""
RESOLVED = 0.3
"""Its cells' own error is at most this share of that. Otherwise thin cells only do harm."""


class Suspects(NamedTuple):
    """The facets of a plan that may hide a layer, and the depth of the cells that show it."""

    plan: Plan
    facets: Mask
    depth: int


def with_short_walls(plan: Plan, degree: int) -> Plan:
    """In 2D, the plan on whose walls a solve of one degree more sees narrow loads."""
    if plan.base.width != 3:
        return plan
    # A Gauss rule for a load of degree p leaves gaps of up to π / (p + 3) of a side.
    body = np.ptp(plan.base.x, axis=0).max()
    return plan.with_short_walls(WALL_GAP * body * (degree + 4) / np.pi)


def with_unseen_layers(solves: Solves, trial: Trial, tol: float) -> Trial | None:
    """The trial with layers at the walls and tagged facets that hide one, if any do. Collective."""
    short = _suspects(solves, trial, with_short_walls(trial.plan, trial.degree), tol)
    if short is None:
        return None
    # A layer along a whole wall needs fewer cells on the trial's own facets.
    if not short.plan.equals(trial.plan) and (long := _suspects(solves, trial, trial.plan, tol)):
        if layered := _confirmed(solves, trial, long, tol):
            return layered
    return _confirmed(solves, trial, short, tol)


def _suspects(solves: Solves, trial: Trial, plan: Plan, tol: float) -> Suspects | None:
    """Solve with one thin cell at each of a plan's walls and tagged facets."""
    is_candidate, depth = _candidates(plan)
    if not is_candidate.any():
        return None
    gradings = np.zeros_like(plan.gradings)
    gradings["depth"] = depth * is_candidate
    probe = Plan(plan.base, gradings).with_cuts(np.array([0.0, depth]))
    solution = solves.solution(probe, int(np.clip(trial.degree, *DEGREES[plan.base.width - 1])))
    solves.record(solution, trial.strategy.estimate, is_checked=False)
    facets = is_candidate & _stands_out(solves, probe, solution, trial, tol)
    return Suspects(plan, facets, depth) if facets.any() else None


def _confirmed(solves: Solves, trial: Trial, suspects: Suspects, tol: float) -> Trial | None:
    """The trial with layers at those suspects where they change it, if there are any."""
    power = trial.found.power
    without, is_found, depth = suspects
    gradings = without.gradings.copy()
    gradings["depth"][is_found] = depth
    plan: Plan | None = without.with_gradings(gradings)
    before = 0.0
    while plan is not None:
        layered = solves.trial(plan, trial.degree)
        changes = _by_entity(plan, solves.in_cells(layered, trial)) * is_found
        errors = _by_entity(plan, layered.found.errors)
        is_kept = changes > errors / RESOLVED**power
        is_kept &= changes > (MATTERS * tol) ** power / is_found.sum()
        if changes[is_kept].sum() > (MATTERS * tol) ** power:
            fewer = plan.with_gradings(np.where(is_kept, plan.gradings, without.gradings))
            return layered if fewer.equals(plan) else solves.trial(fewer, trial.degree)
        change = changes.sum() ** (1 / power)
        # A layer that is thinner still shows more of itself with each step.
        plan = layered.strategy.within_thin_layers() if change > 2 * before else None
        before = change
    return None


def _by_entity(plan: Plan, values: Floats) -> Floats:
    """The sums of the graded cells' values over the deep layers around each base entity."""
    is_deep = plan.is_graded & (plan.distances < SIGMA)
    in_base_cells = np.bincount(plan.graded[1].parents, values * is_deep)
    return plan.base.reduce(np.add, in_base_cells[:, None], 0.0)


def _candidates(plan: Plan) -> tuple[Mask, int]:
    """The walls and tagged facets that have no layers yet, and the depth of their thin cells."""
    base = plan.base
    is_open = plan.is_ungraded_wall
    thickness = rounding.thickness(base)
    thickest = thickness[is_open].max(initial=THICKNESS)
    depth = max(int(np.log(THICKNESS / thickest) / np.log(SIGMA)), FEWEST_LAYERS)
    # The layers belong to the vertices, so all cells there must have room for them.
    is_tight = (base.most_layers < depth) | (thickness * SIGMA**depth < THINNEST)
    at_vertices = is_tight[base.entities[:, 2 ** np.arange(base.width)]]
    is_open[base.entities[at_vertices @ members(base.width).T]] = False
    return is_open, depth


def _stands_out(solves: Solves, probe: Plan, solution: Solution, trial: Trial, tol: float) -> Mask:
    """The base facets whose thin cells differ from the trial far more than those behind them."""
    net = solution.network
    # The slopes of a flux or a pressure say nothing in thin cells, so their values are compared.
    fields = norms.sub_fields(solution.function.function_space, "H1")

    def measure(rule: CellRule) -> NDArray:
        """For each cell and sub-field: its volume, and the four sizes that are unpacked below."""
        rows = np.zeros((5, len(rule.weights), len(fields)))
        rows[0] = rule.weights.sum(axis=1, keepdims=True)
        shares = np.sqrt(rule.weights / rows[0, :, :1])
        for k, field in enumerate(fields):
            known = field.select(rule.other(trial.network, field.order))
            differences = length(field.select(rule.own(field.order)) - known, axis=2)
            # The median leaves out a singular corner.
            rows[1, :, k] = np.median(differences, axis=1)
            rows[2, :, k] = length(shares * differences, axis=1)
            rows[3, :, k] = length(shares[:, :, None] * known, axis=(1, 2))
            rows[4, :, k] = length(field.select(rule.own(0)), axis=2).max(axis=1)
        return rows.swapaxes(0, 1)

    rule = gauss_rule(net.space.mesh.cell, solution.degree)
    rows = norms.for_each_cell(solves.comm, net, rule, measure)[np.argsort(solution.places)]
    volumes, medians, means, sizes, values = rows.swapaxes(0, 1)
    parents = probe.graded[1].parents
    behind = _means(parents[:, None], volumes, means)[parents]
    allowed = tol * length(np.sqrt(volumes / volumes.sum(axis=0)) * sizes, axis=0)
    # By Markov's inequality, a slope magnifies the solve's rounding by the square of the degree.
    magnified = (solution.degree**2 / probe.base.diameter / THICKNESS) ** np.array(
        [field.order for field in fields]
    )
    noise = ROUNDINGS * net.space.mesh.eps * solution.degree**2 * values.max(axis=0) * magnified
    differs = medians > np.maximum(STANDS_OUT * behind, allowed + noise)
    return (_means(probe.facet_holders, volumes, differs, len(probe.gradings)) > MOST).any(axis=1)


def _means(groups: NDArray, weights: Floats, values: Floats, count: int = 0) -> Floats:
    """``(groups, k)``: the weighted means of ``(cells, k)`` values. A cell is in several groups."""
    sums = np.zeros((max(count, groups.max() + 1), 2, values.shape[1]))
    np.add.at(sums, groups, np.stack([weights * values, weights], axis=1)[:, None])
    return sums[:, 0] / np.maximum(sums[:, 1], TINY)
