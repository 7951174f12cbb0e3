"""How far the Jacobians of reduced equations are from singular.

A projection of an indefinite Jacobian can be singular where the Jacobian itself is not. Solutions
show that only very close to such parameters, but the sign of the determinant shows it from afar.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.space import Floats
from dolfinx_nn._reduced.solver import ReducedSolver

PROBES = 4
"""The number of random vectors that estimate the norm of an inverse."""


class Stability(NamedTuple):
    """For each of some solutions, its Jacobian's sign and about the norm of its inverse."""

    signs: Floats
    inverse_norms: Floats

    @property
    def crosses_zero(self) -> bool:
        """Whether the Jacobian is singular somewhere between the parameters."""
        return bool(self.signs.min() < 0 < self.signs.max())


def stability(solver: ReducedSolver, mu: Floats, weights: Floats) -> Stability:
    """That of ``(m, n)`` solutions."""
    n = weights.shape[1]
    probes = torch.from_numpy(np.random.default_rng(0).normal(size=(n, PROBES)))
    signs = []
    norms = []
    for start in range(0, len(mu), solver.batch):
        rows = slice(start, start + solver.batch)
        LU, pivots, _ = torch.linalg.lu_factor_ex(jacobians(solver, mu[rows], weights[rows]).mT)
        swaps = (pivots != torch.arange(1, n + 1)).sum(1)
        signs.append(LU.diagonal(dim1=1, dim2=2).sign().prod(1) * (-1.0) ** swaps)
        responses = torch.linalg.lu_solve(LU, pivots, probes.expand(len(LU), -1, -1))
        norms.append(responses.norm(dim=(1, 2)).nan_to_num(torch.inf))
    return Stability(torch.cat(signs).numpy(), torch.cat(norms).numpy())


def jacobians(solver: ReducedSolver, mu: Floats, weights: Floats) -> Tensor:
    """``(m, n, n)``, with a row for each trial function."""
    terms = solver.assemble(torch.from_numpy(mu))
    return solver.equations.linearise(terms, torch.from_numpy(weights))[1]


def weakest_pair(solver: ReducedSolver, mu: Floats, weights: Floats) -> Floats:
    """``(2, n)``: the trial and the test function of one Jacobian's least singular value."""
    (jacobian,) = jacobians(solver, mu[None], weights[None])
    trial, _, test = np.linalg.svd(jacobian.nan_to_num(0, 0, 0))
    return np.array([trial[:, -1], test[-1]])
