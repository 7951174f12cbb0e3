"""Smaller cells for the check, where a coefficient, a source or a wall's flux may jump within one.

Quadrature misplaces such a jump by a share of the cell's size, which changes the solution in the
whole body. The cells' indicators show where that is, but not how much it matters.
"""

import numpy as np
from scipy.spatial import KDTree

from dolfinx_nn._core.space import Mask
from dolfinx_nn._fenics.adapt import kinks, rounding
from dolfinx_nn._fenics.adapt.indicators import SLOWEST_DECAY
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.points import HALVINGS, MOST_STEPS, Zoom
from dolfinx_nn._fenics.adapt.strategy import DEEPER, SUSPECT
from dolfinx_nn._fenics.adapt.trials import Solves, Trial

WORST = 30
"""The worst cells are those whose error is within this factor of the largest."""
STEP_RATE = 2.5
"""Between the power of the size with which an error falls at a step, 2, and in smooth cells."""
CLEARLY_SMALLER = 0.6
"""Only a cell of at most this share of the size can show that power."""
SMALL_ENOUGH = 0.1
"""A cell of this share of the body times ``tol`` misplaces too little of even a narrow load."""
MOST_GROWTH = 4
"""After the first step, the smaller cells may multiply the nodes by so much."""
ERRATIC = 2
"""Quadrature's error may be so many times the change that smaller cells have made."""
STEADY = 0.4
"""Changes are steady if the least is more than this share of the largest."""
SHIFT = 0.4
"""The share of a layer by which they are shifted. Bisection never gives those places."""
SETTLED = 0.1
"""Solves agree if they differ by less than this share of ``tol``."""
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
BESIDE_SOURCE = 0.15
"""Beside a singular source, a degree leaves this share of the error. Quadrature hides the rest."""
AT_WALLS = 0.4
"""The cells that line a singular wall have this share of all errors."""
SPREAD = 5
"""They have so many times the error of their worst, unlike those at a corner."""


def worst_cells(trial: Trial, among: Mask | bool = True) -> Mask:
    """Among some graded cells, but for the thin ones at edges or facets."""
    found = trial.found
    errors = found.errors * (among & ~trial.plan.is_thin & ~found.is_rounding)
    return errors > errors.max() / WORST**found.power


def resists_refinement(trial: Trial, finer: Trial) -> bool:
    """Whether the finer solve's worst cell has gained little more than one with a jump would.

    At a source's step, a cell's error in the values falls like the square of its size.
    """
    plan = finer.plan
    errors = finer.found.errors * ~finer.found.is_rounding
    # In layers, the errors fall slowly without any jump.
    is_at_point = plan.graded_cells[0][plan.graded[1].parents]
    worst = int(np.argmax(errors * ~is_at_point))
    if errors[worst] <= errors.max() / WORST**finer.found.power or plan.is_thin[worst]:
        return False
    before = trial.cells_at(finer.centres[[worst]])[0]
    shrinking = plan.diameters[worst] / trial.plan.diameters[before]
    if is_at_point[worst] or shrinking > CLEARLY_SMALLER:
        return False
    power = finer.found.power
    rate = STEP_RATE - max(field.order for field in finer.fields)
    if power == 2:
        rate += (plan.base.width - 1) / 2
    return bool(errors[worst] > trial.found.errors[before] * shrinking ** (power * rate))


def is_singular_by_chance(finer: Trial) -> bool:
    """Whether a worst cell touches a graded vertex that bisection has made.

    The data have no reason to be singular just there. More likely they jump beside it.
    """
    plan = finer.plan
    is_new_point = (plan.layers > 0) & (plan.base.dimensions == 0) & ~plan.base.is_coarse
    is_touching = is_new_point[plan.within].any(axis=1)
    is_slow = finer.found.decays > SUSPECT**finer.found.power
    return bool((worst_cells(finer) & is_touching & is_slow).any())


def with_layers_at_rough_walls(trial: Trial) -> Plan | None:
    """The plan with layers at the walls or tagged facets, if the worst cells line them.

    A source may be singular all along such a facet. Smaller cells would converge far too slowly.
    """
    plan = trial.plan
    base = plan.base
    found = trial.found
    is_rough = worst_cells(trial) & (found.decays > BESIDE_SOURCE**found.power)
    is_lined = np.zeros(len(base.dimensions), bool)
    is_lined[plan.facet_holders[is_rough]] = True
    is_lined &= plan.is_ungraded_wall & (base.most_layers >= DEEPER) & base.limits.thin
    beside = found.errors[is_lined[plan.facet_holders].any(axis=1)]
    if beside.sum() <= max(AT_WALLS * found.errors.sum(), SPREAD * beside.max(initial=0)):
        return None
    gradings = plan.gradings.copy()
    gradings["depth"][is_lined] = DEEPER
    return plan.with_gradings(gradings)


def in_body(solves: Solves, trial: Trial, tol: float) -> Zoom:
    """In 2D or 3D, shrink the worst cells, and then the worst of their parts, and so on.

    A jump just beside a vertex changes nothing until the cells are about as small as that gap. So
    solves that agree do not end the steps. Nor do small cells, while the solves still change.
    """
    most_nodes = MOST_GROWTH * trial.plan.nodes(trial.degree)
    smallest = SMALL_ENOUGH * tol * trial.plan.base.diameter
    first = trial
    changes: list[float] = []
    zoom = Zoom.none(trial)
    suspects = worst_cells(trial)
    for step in range(MOST_STEPS):
        trial = zoom.trial
        stands_out = holds_jump(trial) & ~trial.plan.is_thin
        is_changing = bool(changes) and changes[-1] > SETTLED * tol
        is_large = trial.plan.diameters > smallest
        suspects = (suspects & is_changing) | ((suspects | stands_out) & is_large)
        for halvings in range(HALVINGS, 0, -1):
            plan = trial.plan.shrunk(suspects, halvings)
            fits = plan.nodes(trial.degree) <= most_nodes
            if fits:
                break
        if plan.equals(trial.plan) or (step and not fits):
            break
        finer = solves.trial(plan, trial.degree)
        changes.append(solves.change(finer, trial))
        # That error is of first order in the size: of a change, 1 / (2^halvings - 1) is left.
        left = max(ERRATIC * changes[-1] / (2**halvings - 1), _slow_tail(changes))
        if step:
            # Two solves may agree by chance. So a share of all steps' change counts too.
            left = max(left, solves.change(finer, first) / ERRATIC**step)
        centres = np.vstack([zoom.centres, trial.plan.centres[suspects & stands_out]])
        zoom = Zoom(finer, centres, max(left, zoom.pollution / ERRATIC / 2**halvings))
        suspects = worst_cells(finer, suspects[trial.cells_at(finer.centres)])
    return zoom


def _slow_tail(changes: list[float]) -> float:
    """The geometric series of further changes, if the last three fall slowly and steadily.

    At a point support they do not fall at all. At a jump they are erratic.
    """
    if len(changes) < 3 or min(changes[-3:]) <= STEADY * max(changes[-3:]):
        return 0.0
    ratio = min(np.sqrt(changes[-1] / changes[-3]), SLOWEST_DECAY)
    return float(changes[-1] * ratio / (1 - ratio))


def in_layers(solves: Solves, trial: Trial) -> float:
    """The change of a solve when its layers are shifted, unless its own error explains it.

    Thin cells cannot be shrunk one by one, so this measures what a jump among them does.
    """
    plan = trial.plan
    cuts = (np.arange(plan.parts * plan.layers.max()) + SHIFT) / plan.parts
    solution = solves.solution(plan.with_cuts(np.r_[0, cuts, plan.layers.max()]), trial.degree + 1)
    change = float(solves.distances(trial, solution.network).max())
    solves.record(solution, change, is_checked=False)
    return change if change > ERRATIC * trial.strategy.tail_at(trial.degree + 1) else 0.0


def on_line(solves: Solves, trial: Trial, tol: float) -> Zoom:
    """Shrink the cells where data may jump, until three solves in a row agree.

    Quadrature's error at a jump is erratic. So two solves may agree by chance, and both be wrong.
    """
    shortest = ROUNDINGS * trial.network.space.mesh.eps * trial.plan.diameters.sum() / tol
    zoom = Zoom.none(trial)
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
        change = max(solves.change(finer, other) for other in earlier)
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
