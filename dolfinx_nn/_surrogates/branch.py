"""The default map from parameters to modal weights: kernel interpolation, fitted directly."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import LinAlgError, cholesky, solve_triangular
from torch import Tensor, nn

from dolfinx_nn._network.points import require
from dolfinx_nn._space import Floats

_POWERS = (0.5, 4.0, 64.0)


class Scaling(nn.Module):
    """Maps parameters so that those ``seen`` fill ``[-1, 1]``, some by way of their logarithm."""

    logarithmic: Tensor
    factor: Tensor
    shift: Tensor

    def __init__(self, seen: Tensor, logarithmic: Tensor) -> None:
        super().__init__()
        self.register_buffer("logarithmic", logarithmic)
        low, high = self._warp(seen).aminmax(dim=0)
        self.register_buffer("factor", 2.0 / torch.where(high > low, high - low, 2.0))
        self.register_buffer("shift", -0.5 * (low + high) * self.factor)

    def forward(self, mu: Tensor) -> Tensor:
        """Scale ``(m, nparameters)`` parameters."""
        return torch.addcmul(self.shift, self._warp(mu), self.factor)

    def _warp(self, mu: Tensor) -> Tensor:
        arguments = mu.where(self.logarithmic, 1.0)
        message = (
            "A parameter that is scaled by its logarithm must be positive, as in the snapshots."
        )
        require(arguments > 0, message)
        return arguments.log().where(self.logarithmic, mu)


def _kernel(a: Tensor, b: Tensor, lengths: Tensor, power: Tensor | float) -> Tensor:
    """The rational quadratic kernel: an inverse multiquadric for power 1/2, a Gaussian for large."""
    offsets = (a.unsqueeze(-2) - b) / lengths
    return torch.exp(-power * torch.log1p(torch.linalg.vecdot(offsets, offsets) / power))


class KernelBranch(nn.Module):
    """Kernel functions at the snapshots' parameters, made orthonormal, then a trainable layer.

    It stays in float64, since smooth kernels need the digits.
    """

    centres: Tensor
    lengths: Tensor
    power: Tensor
    basis: Tensor
    unit: Tensor

    def __init__(self, nsnapshots: int, nparameters: int, rank: int) -> None:
        super().__init__()
        shapes = {"centres": (nsnapshots, nparameters), "lengths": (nparameters,), "power": ()}
        for name, shape in (shapes | {"basis": (nsnapshots, nsnapshots), "unit": (rank,)}).items():
            self.register_buffer(name, torch.ones(shape, dtype=torch.float64))
        self.weight = nn.Parameter(torch.zeros(nsnapshots, rank, dtype=torch.float64))

    def forward(self, scaled: Tensor) -> Tensor:
        """From ``(m, nparameters)`` to ``(m, rank)``."""
        features = _kernel(scaled, self.centres, self.lengths, self.power) @ self.basis
        return features @ self.weight * self.unit

    def _apply(self, fn, recurse=True):  # type: ignore[no-untyped-def]
        return super()._apply(lambda t: t.to(fn(t.new_empty(0)).device), recurse)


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
        K = _kernel(z, z, torch.from_numpy(np.exp(choice[count:-1])), choice[-1]).numpy()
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
            np.array([*(positive & logs), *[length] * count, power])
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
