"""How the rounding of a solver's matrix limits the thinness of cells.

The rows of a stiffness matrix should sum to zero. In a cell of thickness h and degree p they miss
that by about ``eps p³ / h``, which acts like a spring that pulls the values to zero. It does no
harm beside a wall whose values are given. Elsewhere, ever thinner cells end by holding the solution
at zero, and then all further solves agree with each other.
"""

import numpy as np
import torch
from scipy.spatial import KDTree

from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._core.symbolic.tabulate import images
from dolfinx_nn._fenics.adapt.base import SIGMA, Base
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.simplex import facet_centres
from dolfinx_nn._fenics.adapt.trials import Solves, Trial

CONTRAST = 1000
"""The check's own cells leave room for a material that is so many times stiffer than the rest."""
HELD = 1000
"""A facet's values are given if two solves agree on them to so many roundings."""


def at_most(trial: Trial, thickness: Floats | float) -> Floats | float:
    """The error that cells of this thickness, as a share of the body, may cause."""
    return CONTRAST * _spring(trial) / thickness


def thickness(base: Base) -> Floats:
    """That of the thinnest cell at each entity, as a share of the body."""
    return base.reduce(np.minimum, base.widths[:, -1:], np.inf) / base.diameter


def of_new_layers(layered: Trial, before: Plan) -> float:
    """:func:`at_most` for the thinnest layer that a plan of the same base cells did not have."""
    plan = layered.plan
    layers = thickness(plan.base) * SIGMA**plan.layers
    return float(at_most(layered, layers[plan.layers > before.layers].min()))


def within_line(solves: Solves, trial: Trial) -> float:
    """The error that the cells of a line cause, even if all coarse vertices have given values."""
    plan = trial.plan
    distances, _ = KDTree(solves.coarse.base.x).query(plan.centres)
    return _spring(trial) * float((distances / plan.diameters).sum())


def at_free_facets(solves: Solves, trial: Trial, negligible: float) -> float:
    """The change that the thinnest layers make, unless their facets' values are given. Collective.

    It takes two solves on the coarse cells, with and without those layers. If these cells' own
    error may explain the change, the trial's cells are tried too.
    """
    deep = solves.coarse.with_layers_of(trial.plan)
    cut = _with_safe_layers(deep, trial)
    if cut.equals(deep):
        return 0.0
    with_all = solves.trial(deep, trial.degree)
    with_fewer = solves.trial(cut, trial.degree)
    if _agree_on_facets(with_all, with_fewer, cut.layers < deep.layers):
        return 0.0
    change = solves.change(with_all, with_fewer)
    if change < negligible or change > with_all.strategy.estimate + with_fewer.strategy.estimate:
        return change
    return solves.change(trial, solves.trial(_with_safe_layers(trial.plan, trial), trial.degree))


def _with_safe_layers(plan: Plan, trial: Trial) -> Plan:
    """The facets' layers end at ``sqrt(eps)`` of the body, where the spring is still weak."""
    base = plan.base
    safe = np.sqrt(trial.network.space.mesh.eps)
    most = (np.log(safe / thickness(base)) // np.log(SIGMA)).clip(1)
    is_deep = (base.dimensions == base.width - 2) & (plan.layers > most)
    gradings = plan.gradings.copy()
    gradings["depth"][is_deep] = most[is_deep]
    return plan.with_gradings(gradings)


@torch.no_grad()
def _agree_on_facets(first: Trial, second: Trial, chosen: Mask) -> bool:
    """Whether two solves on the same base cells have the same values on some of their facets."""
    plan = second.plan
    mesh = second.network.space.mesh
    centres = images(mesh, facet_centres(plan.base.width))
    x = torch.from_numpy(centres[chosen[plan.facet_holders[second.places]]])
    nets = first.network, second.network
    y, other = (net.call(net.search(x, Outside("nearest")), 0) for net in nets)
    noise = HELD * mesh.eps * second.network.coefficients.abs().max()
    return bool((y - other).abs().max() <= noise)


def _spring(trial: Trial) -> float:
    return trial.network.space.mesh.eps * (trial.degree + 1) ** 3
