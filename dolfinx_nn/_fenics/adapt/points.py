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
LEAST_SHARE = 0.01
"""Where data jump, these steps cannot vouch for an error below this share of ``tol``."""
GROWS = 2
"""The steps end if their change has grown by this factor, and rounding can explain that."""
HIDDEN_SHARE = 0.03
"""The strip between a vertex and the first quadrature point may hide this share of ``tol``."""
ROUNDINGS = 1000
"""A cell of length h in a body of length L spoils a solve by about so many roundings times L/h."""
NEIGHBOURS = 21
"""A cell is compared with so many of the nearest, itself included."""
AS_LARGE = 0.9
"""Cells that differ by less than this factor count as equally large."""
STANDS_OUT = 8
"""A jump shows so many times more in its cell than in most of those."""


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
    zoom = Zoom(trial, trial.plan.centres[:0])
    earlier: list[Trial] = []
    least_change = np.inf
    for _ in range(MOST_STEPS):
        trial = zoom.trial
        hidden = kinks.strips_of(solves.comm, trial).doubtful.max(axis=1)
        can_shrink = trial.plan.diameters > shortest
        may_hide = can_shrink & (hidden > HIDDEN_SHARE * tol)
        suspects = may_hide | (can_shrink & holds_jump(trial))
        plan = trial.plan.shrunk(suspects, HALVINGS)
        agrees = len(earlier) == 2 and zoom.pollution < SETTLED * tol and not may_hide.any()
        if agrees or plan.equals(trial.plan):
            break
        earlier = [*earlier[-1:], trial]
        finer = solves.trial(plan, trial.degree)
        change = max(LEAST_SHARE * tol, *(solves.change(finer, other) for other in earlier))
        by_rounding = rounding.CONTRAST * rounding.within_line(solves, finer)
        if GROWS * least_change < change < by_rounding:
            break
        if len(earlier) == 2:
            least_change = min(change, least_change)
        zoom = Zoom(finer, np.vstack([zoom.centres, trial.plan.centres[suspects]]), change)
    return zoom._replace(pollution=zoom.pollution + rounding.within_line(solves, zoom.trial))


def holds_jump(trial: Trial) -> Mask:
    """The graded cells whose error is no rounding, and far exceeds that of the cells nearby."""
    found = trial.found
    centres = trial.plan.centres
    _, nearby = KDTree(centres).query(centres, np.arange(min(NEIGHBOURS, len(centres))) + 1)
    errors = found.errors[nearby]
    # Any large cell stands out among small ones, but not from another large one.
    diameters = trial.plan.diameters[nearby]
    is_as_large = diameters[:, 1:] > AS_LARGE * diameters[:, :1]
    among_large = errors[:, 1:].min(axis=1, where=is_as_large, initial=np.inf)
    usual = np.maximum(np.median(errors, axis=1), np.nan_to_num(among_large, posinf=0))
    return ~found.is_rounding & (found.errors > STANDS_OUT**found.power * usual)


def around(plan: Plan, centres: Floats) -> tuple[Plan, Plan]:
    """Two plans with small cells where a zoom had them.

    In the first, no cell has two of its centres within half a diameter. The second is a step finer.
    """
    tree = KDTree(np.unique(centres, axis=0))
    while True:
        counts = tree.query_ball_point(plan.centres, plan.diameters / 2, return_length=True)
        shrunk = plan.shrunk(counts > 1)
        if shrunk.equals(plan):
            return plan, plan.shrunk(counts > 0)
        plan = shrunk
