"""Take a linear constraint, such as ``div u = 0``, and its multiplier out of the equations in time.

The modes are the multipliers ``p`` and the others ``v``. With the weights ``g`` of the lifts, the
equations that the two test are

    [1, g] @ E + v @ B = 0    and    r(v) + gamma * p @ D = 0.

So ``v = [1, g] @ S + z @ Z``, where ``S = -E @ pinv(B)``, and the rows of ``Z`` span the null space
of ``B``. Tests in the null space of ``D`` give equations in ``z`` alone, which are about a third as
many. Afterwards, ``p = -r(v) @ pinv(D) / gamma`` for all steps at once. The solution is the same.

Sources: Benzi, Golub and Liesen, "Numerical solution of saddle point problems" (2005), section 6,
the null space method; for the pressure, Kean and Schneier, "Error analysis of supremizer pressure
recovery for POD based reduced-order models of the time-dependent Navier-Stokes equations" (2020).
"""

from __future__ import annotations

import numpy as np
import torch
from scipy.linalg import null_space, pinv, svdvals
from torch import Tensor, nn

from dolfinx_nn._core.space import Floats, Mask
from dolfinx_nn._models.tables import Float64Module
from dolfinx_nn._reduced.equations import ParameterDependence, ReducedEquations
from dolfinx_nn._reduced.steps import States

ROUNDING = 1e-11
"""Terms that differ from multiples of one table by less, relative to the largest, are multiples."""

MAX_CONDITION = 1e4
"""The elimination magnifies rounding errors by the condition numbers of ``B`` and ``D``."""


class Elimination(Float64Module):
    """Equations without their constraint, and the way back to the weights of all modes.

    The rows of ``S`` become further lifts, whose weights are ``[1, g]``. In the initial states
    those weights are zero, so these need not meet the constraint.

    Attributes:
        dependence: The factors of the equations, with the weights of the further lifts.
        equations: Those in ``z``.
    """

    def __init__(
        self,
        dependence: ParameterDependence,
        equations: ReducedEquations,
        starts: Floats,
        multipliers: Mask,
        constraint: Floats,
        D: Floats,
        gammas: Floats,
    ) -> None:
        """``constraint`` is ``E`` above ``B``. ``gammas`` are the operators' shares of ``D``."""
        identity = np.eye(equations.size)
        others = identity[~multipliers]
        E, B = np.split(constraint, [1 + equations.nlifts])
        S = -E @ pinv(B) @ others
        Z = null_space(B.T).T @ others
        trial = np.vstack([S, Z])
        super().__init__(
            trial=trial,
            multipliers=identity[multipliers],
            gammas=gammas,
            starts=np.vstack([starts, S]) @ Z.T,
        )
        self.nlifts = equations.nlifts
        self.equations = equations.projected(trial, null_space(D).T @ others, len(S))
        self._recovery = equations.projected(trial, -pinv(D).T @ others, len(S))
        self.dependence = dependence._replace(factors=dependence.factors.repeating(self.nlifts))
        self.parts = nn.ModuleList([self.dependence.factors])

    def weights(self, states: States, factors: Tensor) -> Tensor:
        """``(m, nsteps, ...)``: those of the first lifts and of all modes."""
        tables = self.on(factors.device)
        present = states.weights[:, :, -1]
        gamma = factors[..., : len(tables["gammas"])] @ tables["gammas"][:, None]
        p = self._recovery.residuals(self.dependence, states) / gamma
        a = present[..., self.nlifts :] @ tables["trial"] + p @ tables["multipliers"]
        return torch.cat([present[..., : self.nlifts], a], 2)


def eliminate(
    dependence: ParameterDependence, equations: ReducedEquations, starts: Floats
) -> Elimination | None:
    """That of a stepper's equations and starts, if they have such a constraint."""
    nlifts = equations.nlifts
    operators = equations.arrays["operators"]
    multipliers = _only_in_operators(equations)
    by_multiplier = operators[:, nlifts:][:, multipliers]
    if not 0 < 2 * multipliers.sum() < equations.size or by_multiplier[..., multipliers].any():
        return None
    loads = equations.arrays["loads"][:, None, multipliers]
    if loads[len(operators) :].any():
        return None
    rows = np.append(np.ones(nlifts, bool), ~multipliers)
    terms = np.hstack([-loads[: len(operators)], operators[:, rows][..., multipliers]])
    _, constraint = _common_table(terms)
    gammas, D = _common_table(by_multiplier[..., ~multipliers])
    if not (_has_full_rank(constraint[1 + nlifts :]) and _has_full_rank(D)):
        return None
    return Elimination(dependence, equations, starts, multipliers, constraint, D, gammas)


def _only_in_operators(equations: ReducedEquations) -> Mask:
    """Which modes occur in no earlier state and no nonlinear term, as trial or as test function."""
    size = equations.size
    memory = equations.arrays["memory"]
    occurs = memory[:, -size:].any(axis=(0, 2, 3)) | memory.any(axis=(0, 1, 2))
    for integrand in equations.nonlinear:
        by_state = integrand.arrays["state"][1:].any(axis=(1, 2)).reshape(len(memory) + 1, -1)
        occurs |= by_state[:, -size:].any(axis=0) | integrand.arrays["matrix"].any(axis=0)
    if equations.quadratic is not None:
        tables = equations.quadratic.arrays
        occurs |= (tables["trials"][-size:] > 0) | (tables["tests"] > 0)
    return ~occurs


def _common_table(terms: Floats) -> tuple[Floats, Floats]:
    """``shares`` and ``table`` with ``terms[q] = shares[q] * table``, or else zeros."""
    flat = terms.reshape(len(terms), -1)
    largest, entry = np.unravel_index(np.abs(flat).argmax(), flat.shape)
    pivot = flat[largest, entry]
    shares = flat[:, entry] / (pivot or 1.0)
    are_multiples = np.abs(flat - np.outer(shares, flat[largest])).max() <= ROUNDING * abs(pivot)
    return shares * are_multiples, terms[largest] * are_multiples


def _has_full_rank(matrix: Floats) -> bool:
    if not np.isfinite(matrix).all():
        return False
    values = svdvals(matrix)
    return bool(values[0] < MAX_CONDITION * values[-1])
