"""Add rows to a network's coefficients, at a cost that does not grow with their number."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from dolfinx_nn._models.dirichlet import Dirichlet
from dolfinx_nn._models.network import Network


class Spare:
    """Room behind the coefficients of some networks. A copy starts without any."""

    def __init__(self) -> None:
        self._tables: dict[Network, Tensor] = {}

    def append(self, net: Network, row: Tensor) -> None:
        """Give a network a new parameter with one more row."""
        old = net.coefficients
        count, table = len(old), self._tables.get(net)
        with torch.inference_mode(False), torch.no_grad():
            if table is None or table.data_ptr() != old.data_ptr() or len(table) <= count:
                table = self._tables[net] = _zeros(count + 1 + count // 4, old)
                table[:count] = old
            # Graphs that saved the earlier rows stay valid.
            table.data[count] = row
            net.coefficients = nn.Parameter(table[: count + 1], old.requires_grad)
        if net.dirichlet is not None:
            held = net.dirichlet.held
            new = row[net.dirichlet.mask][None].to(held)
            net.dirichlet = Dirichlet(net.dirichlet.mask, torch.cat([held, new]))
        net.converted()

    def __reduce__(self) -> tuple[type[Spare], tuple[()]]:
        return Spare, ()


def _zeros(rows: int, like: Tensor) -> Tensor:
    """NumPy's memory costs nothing until it is written, and its large pages speed up reading."""
    if not (like.is_cpu and like.numel()):
        return like.new_zeros(rows, like.shape[1])
    memory = np.zeros((rows, like.shape[1] * like.itemsize), np.uint8)
    return torch.from_numpy(memory).view(like.dtype)
