"""Fit the default branch directly, choosing its kernel by leave-one-out errors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import LinAlgError, cholesky, solve_triangular
from torch import Tensor

from dolfinx_nn._space import Floats
from dolfinx_nn._surrogates.branch import KernelBranch, Scaling, kernel

_POWERS = (0.5, 4.0, 64.0)


class _Trial(NamedTuple):
    """One choice of kernel: its leave-one-out errors, and how far it is from interpolating."""

    errors: Floats
    misfit: float
    basis: Floats
    weight: Floats


def fit_branch(
    mu: Floats, weights: Floats, sizes: Floats, slack: float
) -> tuple[KernelBranch, Tensor, Floats]:
    """Interpolate modal weights, with the scaling and kernel that predict left-out ones best.

    Args:
        mu: ``(nsnapshots, nparameters)``, all different.
        weights: ``(nsnapshots, rank)``.
        sizes: ``(nsnapshots,)``: the norms to which errors are relative.
        slack: The relative error that the snapshots' own weights may get.

    Returns:
        The branch; which parameters are to be scaled logarithmically; and each snapshot's
        relative error when it is left out.
    """
    seen, count = torch.from_numpy(mu), mu.shape[1]

    def attempt(choice: Floats) -> _Trial | None:
        z = Scaling(seen, torch.from_numpy(choice[:count] > 0))(seen)
        K = kernel(z, z, torch.from_numpy(np.exp(choice[count:-1])), choice[-1]).numpy()
        try:
            factor = cholesky(K, check_finite=False)
        except LinAlgError:
            return None
        basis = solve_triangular(factor, np.eye(len(K)), check_finite=False)
        weight = solve_triangular(factor, weights, trans="T", check_finite=False)
        # Rippa's formula gives all leave-one-out errors from one factorisation.
        errors = np.linalg.norm(basis @ weight, axis=1) / np.square(basis).sum(axis=1) / sizes
        misfit = np.linalg.norm(K @ basis @ weight - weights, axis=1) / sizes
        return _Trial(errors, misfit.max(), basis, weight)

    def cost(choice: Floats) -> tuple[float, float]:
        trial = attempt(choice)
        return (
            (np.inf, np.inf)
            if trial is None
            else (max(trial.misfit, slack), np.square(trial.errors).sum())
        )

    positive = (mu > 0).all(axis=0)
    best = min(
        (
            np.array([*np.logical_and(positive, logs).tolist(), *[length] * count, power])
            for logs in (False, True)
            for power in _POWERS
            for length in (-12.0, -7.0, *np.arange(-4.0, 5.0))
        ),
        key=cost,
    )
    if cost(best)[0] == np.inf:
        raise ValueError("Some snapshots' parameters are too close to tell apart.")
    axes = np.eye(len(best))
    moves = [
        sign * move for move in (*axes[count:-1], axes[count:-1].sum(axis=0)) for sign in (1, -1)
    ]
    for step in (1.0, 0.5, 0.5, 0.25, 0.25, 0.125):
        flips = [axes[k] * (1 - 2 * best[k]) for k in np.flatnonzero(positive)]
        lowest = cost(best)
        for move in [step * move for move in moves] + flips:
            if (reached := cost(best + move)) < lowest:
                best, lowest = best + move, reached
    trial, branch = attempt(best), KernelBranch(len(mu), count, weights.shape[1])
    assert trial is not None
    logarithmic, unit = torch.from_numpy(best[:count] > 0), np.abs(weights).max(axis=0)
    # Each mode's weights are of size 1, so that one learning rate suits them all.
    state = {
        "centres": Scaling(seen, logarithmic)(seen),
        "lengths": np.exp(best[count:-1]),
        "power": best[-1],
    }
    state |= {"basis": trial.basis, "unit": unit, "weight": trial.weight / unit}
    branch.load_state_dict({name: torch.as_tensor(value) for name, value in state.items()})
    return branch, logarithmic, trial.errors
