"""A network at fixed points."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._kernels.evaluate import for_reuse
from dolfinx_nn._network import fused, tensors
from dolfinx_nn._network.modes import is_plain
from dolfinx_nn._network.points import as_points
from dolfinx_nn._network.search import search

if TYPE_CHECKING:
    from dolfinx_nn._network.network import Network

MAX_NONZEROS = 2**31 - 1


class Probe:
    """A network at points that were searched for once. :meth:`Network.at` makes one.

    It reads the network's coefficients at each call, so it follows training. From the second call
    on it may use a table of the basis functions, which changes results only by rounding.
    """

    def __init__(self, network: Network, x: Any, outside: str) -> None:
        self._network, self._prepared = network, network.prepared
        points = as_points(x, self._prepared.shape.gdim)
        self._shape, self._calls = points.shape[:-1], 0
        points = points.to(self._prepared.device)
        if points.ndim != 2:
            points = points.reshape(-1, points.shape[-1])
        self._site = search(self._prepared, points, outside)
        # Autograd can tell whether a pass needs the gradient of a view, but not that of a leaf.
        self._x = points.double().view_as(points) if points.requires_grad else points.double()

    def __call__(self, coefficients: Any = None) -> Tensor:
        """``(*batch, ..., *value_shape)``: the field, as :meth:`Network.forward` gives it."""
        if self._calls == 1 and isinstance(self._site.found.cells, np.ndarray) and is_plain():
            mesh, found = (self._prepared.index, self._prepared.shape), self._site.found[:2]
            plans = [for_reuse(*mesh, plan, *found) for plan in self._prepared.plans]
            self._site = self._site._replace(plans=plans)
        self._calls = min(self._calls + 1, 2)
        return self._evaluate(0, coefficients)

    def grad(self, coefficients: Any = None) -> Tensor:
        """``(*batch, ..., *value_shape, gdim)``: its gradient."""
        return self._evaluate(1, coefficients)

    @property
    def cells(self) -> Tensor:
        """``(...)`` int32: the cell that gives each point its value, or -1."""
        return torch.as_tensor(self._site.found.cells).reshape(self._shape).clone()

    def matrix(self) -> Tensor:
        """The space's basis functions at the points, as a sparse CSR tensor.

        Returns:
            Float64, ``(npoints * entries of the value, ndofs)``. Its product with the coefficients
            is the flattened field. A point outside the mesh has rows with NaN.

        Raises:
            ValueError: If it would have ``2**31`` entries or more.
        """
        prepared, n = self._prepared, len(self._x)
        widths = [len(plan.targets) * plan.dofmap.shape[2] for plan in prepared.plans]
        if n * sum(widths) > MAX_NONZEROS:
            raise ValueError(
                f"The matrix would have {n * sum(widths):,} entries, and the limit is "
                f"{MAX_NONZEROS:,}. Call the result of at(x) instead, which needs no matrix."
            )
        frame = tensors.Frame(prepared, self._site, 0, self._x.detach())
        rows = {}
        for i, plan in enumerate(prepared.plans):
            values, dofs = tensors.basis(frame, i, [torch.ones_like(frame.poison)])
            values += frame.poison[:, None]
            for entry, component in plan.targets.tolist():
                columns, order = dofs[:, component].int().sort(1)
                rows[entry] = columns, values.gather(1, order)
        columns, entries = zip(*(rows[entry] for entry in sorted(rows)))
        counts = torch.tensor([part.shape[1] for part in columns], device=self._x.device).repeat(n)
        return torch.sparse_csr_tensor(
            torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int(),
            torch.cat(columns, 1).flatten(),
            torch.cat(entries, 1).flatten(),
            (len(counts), prepared.space.ndofs),
            check_invariants=False,
        )

    def _evaluate(self, order: int, coefficients: Any) -> Tensor:
        c, space = self._network.effective(coefficients), self._prepared.space
        batch, dtype = c.shape[:-1], c.dtype
        if dtype.is_complex:
            c = torch.view_as_real(c.resolve_conj())
        if c.dtype not in (torch.float64, torch.float32):
            c = c.float()
        c = c.reshape(math.prod(batch), space.ndofs, 1 + dtype.is_complex)
        y = fused.derivatives(self._prepared, self._site, order, self._x, c)
        if dtype.is_complex:
            y = torch.complex(y[:, 0], y[:, 1])
        y = y.reshape((*batch, *self._shape, *space.value_shape) + (self._x.shape[1],) * order)
        return y if y.dtype == dtype else y.to(dtype)
