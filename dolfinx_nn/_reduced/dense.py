"""Solve a batch of small dense linear systems."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.jit.compile import jit, unsigned
from dolfinx_nn._core.pytorch import is_eager, is_plain
from dolfinx_nn._core.space import Floats, Ints

MAX_KERNEL_SIZE = 64
"""Up to this many unknowns, plain elimination is faster than LAPACK's, which works in blocks."""


def solve_rows(matrix: Tensor, b: Tensor) -> Tensor:
    """The ``(m, n)`` or ``(m, k, n)`` rows ``a`` with ``a @ matrix = b``, or else not finite."""
    if b.ndim == 2 and _suits_kernel(matrix, b):
        m, n = b.shape
        a = np.empty((m, n))
        workspace = np.empty((n + 1, n)), np.empty(n, np.int64)
        _eliminate(matrix.contiguous().numpy(), b.contiguous().numpy(), *workspace, a)
        return torch.from_numpy(a)
    if b.ndim == 2:
        return solve_rows(matrix, b[:, None])[:, 0]
    if is_eager():
        return torch.linalg.solve_ex(matrix.mT, b.mT)[0].mT
    if torch.compiler.is_exporting():
        return torch.linalg.solve(matrix.mT, b.mT).mT
    # Forward mode gives wrong second derivatives of PyTorch's solve, but not of its inverse.
    return b @ torch.linalg.inv_ex(matrix)[0]


def _suits_kernel(matrix: Tensor, b: Tensor) -> bool:
    if matrix.requires_grad or b.requires_grad:
        return False
    return is_plain(matrix, b) and b.shape[1] <= MAX_KERNEL_SIZE


@jit
def _eliminate(matrices: Floats, b: Floats, A: Floats, order: Ints, solutions: Floats) -> None:
    """Gaussian elimination with partial pivoting: ``matrix[order] = L @ U``.

    The workspace ``A`` holds a matrix with its row ``b`` below, which so becomes ``b @ inv(U)``.
    """
    n = len(order)
    for number in range(len(matrices)):
        for i in range(n):
            order[i] = i
            A[n, i] = b[number, i]
            for j in range(n):
                A[i, j] = matrices[number, i, j]
        for k in range(n):
            pivot = k
            for i in range(k + 1, n):
                if abs(A[i, k]) > abs(A[pivot, k]):
                    pivot = i
            if pivot != k:
                order[k], order[pivot] = order[pivot], order[k]
                for j in range(n):
                    A[k, j], A[pivot, j] = A[pivot, j], A[k, j]
            inverse = 1.0 / A[k, k]
            for i in range(k + 1, n + 1):
                factor = A[unsigned(i), unsigned(k)] * inverse
                A[unsigned(i), unsigned(k)] = factor
                for j in range(unsigned(k + 1), unsigned(n)):
                    A[unsigned(i), j] -= factor * A[unsigned(k), j]
        for k in range(n - 1, -1, -1):
            factor = A[n, k]
            solutions[number, order[k]] = factor
            for j in range(unsigned(k)):
                A[n, j] -= factor * A[k, j]
