"""The proper orthogonal decomposition of distributed snapshots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from dolfinx_nn._dolfinx.extract import extract, unpack
from dolfinx_nn._dolfinx.inner import Gram, inner_product
from dolfinx_nn._inputs import as_tensor
from dolfinx_nn._mpi.collectives import any_rank, raise_together
from dolfinx_nn._mpi.gather import join
from dolfinx_nn._space import Floats
from dolfinx_nn._surrogates.fit import check_norm
from dolfinx_nn._surrogates.tuning import fit_branch

MAX_SNAPSHOTS = 2000


def from_snapshots(
    parameters: Any,
    snapshots: Sequence[fem.Function],
    bcs: Sequence[fem.DirichletBC],
    tol: float,
    norm: str,
) -> tuple[Any, ...]:
    """The arguments of :class:`Surrogate`, the same on all ranks. Collective."""
    V, functions = unpack(list(snapshots))
    comm = V.mesh.comm
    with raise_together(comm):
        mu = _check(parameters, len(functions), tol, norm)
        part, form = extract(functions, bcs), inner_product(V, norm)
        S = part.coefficients.astype(np.result_type(part.coefficients, np.float64))
        if not np.isfinite(S).all():
            raise ValueError(f"Snapshot {np.isfinite(S).all(axis=1).argmin()} is not finite.")
    if any_rank(comm, not np.array_equal(mu, comm.bcast(mu))):
        raise ValueError("The ranks have different parameters. Seed their generators alike.")
    mean, fixed = S.mean(axis=0), np.zeros(S.shape[1], bool) if part.fixed is None else part.fixed
    # An iterative solver leaves errors of its tolerance on the Dirichlet DOFs.
    largest = comm.allreduce(np.abs(S).max(initial=0.0), MPI.MAX)
    if any_rank(comm, (np.abs(S - mean)[:, fixed] > max(1e-2 * tol, 1e-13) * largest).any()):
        raise ValueError(
            "The snapshots' Dirichlet values vary with the parameters, so they cannot be held "
            "fixed. Leave those conditions out of bcs: their values are then fitted like the rest."
        )
    mean[fixed] = S[0, fixed]
    gram = Gram(form)
    sizes = np.sqrt(comm.allreduce(np.array([np.vdot(u, gram.times(u)).real for u in S])))
    sizes = np.where(sizes > 0, sizes, sizes.max() or 1.0)
    Q, R = _orthonormalise(comm, gram, np.where(fixed, 0.0, S - mean))
    U, sigma, Vt = comm.bcast(np.linalg.svd(R, full_matrices=False) if comm.rank == 0 else None)
    tails = np.sqrt(np.cumsum(np.square(U * sigma)[:, ::-1], axis=1)[:, ::-1]) / sizes[:, None]
    rank = int((tails.max(axis=0) > 0.9 * tol).sum())
    weights = np.ascontiguousarray((U * sigma)[:, :rank])
    # The smoothest kernels predict best, but their rounding errors make the surrogate noisy in mu.
    slack = min(0.4 * tol, 1e-9)
    with raise_together(comm):
        fitted = fit_branch(mu, weights, sizes, slack) if comm.rank == 0 else None
    branch, logarithmic, errors = comm.bcast(fitted)
    error = np.sqrt(np.mean(np.square(errors) + np.square(tails[:, rank : rank + 1]).sum(axis=1)))
    trunk = join(comm, replace(part, coefficients=np.vstack([mean, Vt[:rank] @ Q])), "raise")
    return trunk, branch, mu, weights, logarithmic, float(error)


def _check(parameters: Any, count: int, tol: float, norm: str) -> Floats:
    check_norm(norm)
    if not 1e-12 <= tol < 1:
        raise ValueError(f"tol must lie between 1e-12 and 1, not {tol}.")
    mu = as_tensor(parameters).double().numpy(force=True).copy()
    mu = mu[:, None] if mu.ndim == 1 else mu
    if mu.ndim != 2 or len(mu) != count or not np.isfinite(mu).all():
        raise ValueError(
            f"parameters must be {count} rows of finite numbers, one for each snapshot."
        )
    if not 2 <= count <= MAX_SNAPSHOTS:
        raise ValueError(f"A surrogate takes 2 to {MAX_SNAPSHOTS} snapshots, not {count}.")
    if len(np.unique(mu, axis=0)) < count:
        raise ValueError("Some snapshots have the same parameters. Keep one of each.")
    return mu


def _orthonormalise(comm: MPI.Comm, gram: Gram, S: np.ndarray) -> tuple[np.ndarray, Floats]:
    """``S = R @ Q``, with orthonormal or zero rows in ``Q``.

    Gram-Schmidt, done twice, resolves modes down to rounding. The eigenvalues of the snapshots'
    Gram matrix would stop at its square root.
    """
    Q, R = np.zeros_like(S), np.zeros((len(S), len(S)))
    for i, u in enumerate(S):
        for _ in range(2):
            shares = comm.allreduce((Q[:i] @ gram.times(u).conj()).real)
            u, R[i, :i] = u - shares @ Q[:i], R[i, :i] + shares
        length = np.sqrt(max(comm.allreduce(np.vdot(u, gram.times(u)).real), 0.0))
        if length > 1e-14 * np.linalg.norm(R[i]):
            Q[i], R[i, i] = u / length, length
    return Q, R
