"""A linear solve in the operators that ONNX has."""

from __future__ import annotations

import torch
from torch import Tensor


def solve_by_elimination(A: Tensor, b: Tensor) -> Tensor:
    """Solve ``(m, n, n)`` systems by Gauss-Jordan elimination with partial pivoting."""
    n = A.shape[1]
    rows = torch.arange(n, device=A.device)

    def unfinished(k: Tensor, table: Tensor) -> Tensor:
        return k < n

    def eliminate(k: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        column = table.index_select(2, k[None])[:, :, 0]
        pivot = torch.where(rows >= k, column.abs(), -1.0).argmax(1, keepdim=True)
        is_pivot, is_current = (rows == pivot)[:, :, None], (rows == k)[:, None]
        chosen = table.gather(1, pivot[:, :, None].expand(-1, 1, n + 1))
        table = torch.where(is_pivot, table.index_select(1, k[None]), table)
        chosen = chosen / chosen.index_select(2, k[None])
        return k + 1, torch.where(
            is_current, chosen, table - table.index_select(2, k[None]) * chosen
        )

    start = torch.zeros((), dtype=torch.int64, device=A.device), torch.cat([A, b[:, :, None]], 2)
    return torch.while_loop(unfinished, eliminate, start)[1][:, :, n]
