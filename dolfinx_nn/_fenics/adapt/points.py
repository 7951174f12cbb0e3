"""Close in on single points within cells, where the solution is singular or the data jump.

Each step divides the size of a few cells by four, so the check can afford many of them.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._fenics.adapt import kinks, rounding
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.trials import Solves, Trial

HALVINGS = 2
"""How often a step halves the cells' size."""
MOST_STEPS = 20
"""So many lead to about 1e-12 of a cell, near the limit of its coordinates."""
SETTLED = 0.1
"""Solves agree if they differ by less than this share of ``tol``."""
HIDDEN_SHARE = 0.03
"""The strip between a vertex and the first quadrature point may hide this share of ``tol``."""
ROUNDINGS = 1000
"""A cell of length h in a body of length L spoils a solve by about so many roundings times L/h."""
NEIGHBOURS = 7
STANDS_OUT = 8
"""A jump shows so many times more in its cell than in most of those neighbours."""


class Zoom(NamedTuple):
    """The last solve of some steps.

    Attributes:
        trial: The solve.
        centres: ``(n, gdim)``: those of all the cells that the steps have shrunk.
        pollution: The error that quadrature and rounding may have left in it.
    """

    trial: Trial
    centres: Floats
    pollution: float = 0.0


def at_singularities(solves: Solves, trial: Trial, tol: float) -> Zoom:
    """Shrink the cells that may hide a singular point, until they cannot hide this error."""
    centres = trial.plan.centres[:0]
    for _ in range(MOST_STEPS):
        suspects = trial.strategy.hiding_points(trial.degree + 1, tol)
        plan = trial.plan.shrunk(suspects, HALVINGS)
        if plan.equals(trial.plan):
            break
        centres = np.vstack([centres, trial.plan.centres[suspects]])
        trial = solves.trial(plan, trial.degree, trial)
    return Zoom(trial, centres)


def at_jumps(solves: Solves, trial: Trial, tol: float) -> Zoom:
    """On a line, shrink the cells where data may jump, until three solves in a row agree.

    Quadrature's error at a jump is erratic. So two solves may agree by chance, and both be wrong.
    """
    shortest = ROUNDINGS * trial.network.space.mesh.eps * trial.plan.diameters.sum() / tol
    centres = trial.plan.centres[:0]
    earlier: list[Trial] = []
    change = 0.0
    for _ in range(MOST_STEPS):
        hidden = kinks.strips_of(solves.comm, trial).doubtful.max(axis=1)
        can_shrink = trial.plan.diameters > shortest
        may_hide = can_shrink & (hidden > HIDDEN_SHARE * tol)
        suspects = may_hide | (can_shrink & holds_jump(trial))
        plan = trial.plan.shrunk(suspects, HALVINGS)
        agrees = len(earlier) == 2 and change < SETTLED * tol and not may_hide.any()
        if agrees or plan.equals(trial.plan):
            break
        centres = np.vstack([centres, trial.plan.centres[suspects]])
        earlier = [*earlier[-1:], trial]
        trial = solves.trial(plan, trial.degree)
        change = max(solves.change(trial, other) for other in earlier)
    return Zoom(trial, centres, change + rounding.within_line(solves, trial))


def holds_jump(trial: Trial) -> Mask:
    """The graded cells whose error is no rounding, and far exceeds that of the cells nearby."""
    found = trial.found
    centres = trial.plan.centres
    _, nearby = KDTree(centres).query(centres, np.arange(min(NEIGHBOURS, len(centres))) + 1)
    usual = np.median(found.errors[nearby], axis=1)
    return ~found.is_rounding & (found.errors > STANDS_OUT**found.power * usual)


def separating(plan: Plan, points: Floats) -> Plan:
    """The plan, shrunk until no cell has two of these points within half its diameter."""
    tree = KDTree(np.unique(points, axis=0))
    while True:
        counts = tree.query_ball_point(plan.centres, plan.diameters / 2, return_length=True)
        shrunk = plan.shrunk(counts > 1)
        if shrunk.equals(plan):
            return plan
        plan = shrunk
