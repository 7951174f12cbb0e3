"""Close in on single points within cells, where the solution is singular.

Each step divides the size of a few cells by four, so the check can afford many of them.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.adapt.base import SIGMA
from dolfinx_nn._fenics.adapt.indicators import TINY
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.simplex import dimensions
from dolfinx_nn._fenics.adapt.trials import Solves, Trial

HALVINGS = 2
"""How often a step halves the cells' size."""
MOST_STEPS = 20
"""So many lead to about 1e-12 of a cell, near the limit of its coordinates."""
SHARE_IN_L2 = 0.1
"""In L2, a hidden error adds to the rest in full, and not in squares. So it gets this share."""
CLOSED_IN = 1.5
"""A zoom has neared a vertex if it has come closer than so many layers would."""


class Zoom(NamedTuple):
    """The last solve of some steps.

    Attributes:
        trial: The solve.
        centres: ``(n, gdim)``: those of all the cells that the steps have shrunk.
        pollution: The error that is left in it beyond what its indicators show.
    """

    trial: Trial
    centres: Floats
    pollution: float = 0.0

    @classmethod
    def none(cls, trial: Trial) -> Self:
        """The solve before any step."""
        return cls(trial, trial.plan.centres[:0])


def at_singularities(solves: Solves, trial: Trial, tol: float) -> Zoom:
    """Shrink the cells that may hide a singular point, until they cannot hide this error."""
    centres = trial.plan.centres[:0]
    last_steps = [trial]
    if all(field.norm == "L2" for field in trial.fields):
        tol *= SHARE_IN_L2
    for _ in range(MOST_STEPS):
        suspects = trial.strategy.hiding_points(trial.degree + 1, tol)
        plan = trial.plan.shrunk(suspects, HALVINGS)
        if plan.equals(trial.plan):
            break
        centres = np.vstack([centres, trial.plan.centres[suspects]])
        trial = solves.trial(plan, trial.degree, trial)
        last_steps = [*last_steps[-2:], trial]
    if trial.found.power == 2 or len(last_steps) == 1:
        return Zoom(trial, centres)
    # No cell shows the error at a cusp's tip. With r^(1/4), two steps leave as much as they gain.
    return Zoom(trial, centres, solves.change(trial, last_steps[0]))


def around(plan: Plan, centres: Floats, zoomed: Plan) -> Plan:
    """The plan with small cells where a zoom had them: none holds two of its centres.

    Among long cells that may take far more than the zoom had, so the steps end at that number.
    """
    while not (shrunk := shrunk_at(plan, centres, fewest=2)).equals(plan):
        if len(shrunk.base.widths) > len(zoomed.base.widths):
            break
        plan = shrunk
    return plan


def layered(plan: Plan, centres: Floats, share: float) -> Plan:
    """The plan with layers at the vertices that a zoom has neared, to a share of its depth."""
    base = plan.base
    is_vertex = dimensions(base.width) == 0
    gaps, _ = KDTree(centres).query(base.x[base.cells.nodes])
    depths = np.log(np.maximum(gaps, TINY) / base.widths[:, :1]) / np.log(SIGMA)
    vertices = base.entities[:, is_vertex]
    layers = np.minimum(np.ceil(share * depths) * (depths > CLOSED_IN), base.most_layers[vertices])
    gradings = plan.gradings.copy()
    np.maximum.at(gradings["depth"], vertices, layers)
    return plan.with_gradings(gradings)


def shrunk_at(plan: Plan, points: Floats, fewest: int = 1) -> Plan:
    """Shrink the cells that have so many of these points within half their diameter."""
    tree = KDTree(np.unique(points, axis=0))
    counts = tree.query_ball_point(plan.centres, plan.diameters / 2, return_length=True)
    return plan.shrunk(counts >= fewest)
