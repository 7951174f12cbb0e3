"""A network at fixed points."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate import fused, tensors
from dolfinx_nn._evaluate.cpu import for_reuse
from dolfinx_nn._evaluate.modes import is_plain
from dolfinx_nn._evaluate.prepared import Prepared
from dolfinx_nn._evaluate.search import Site, search
from dolfinx_nn._inputs import as_points
from dolfinx_nn._space import MAX_ENTRIES

if TYPE_CHECKING:
    from dolfinx_nn._models.network import Network

MAX_NONZEROS = 500_000_000


class Probe:
    """A network at points that were searched for once. :meth:`Network.at` makes one.

    It reads the network's coefficients at each call, so it follows training. From the second call
    on it may use a table of the basis functions, which changes results only by rounding.
    """

    def __init__(self, network: Network, x: Any, outside: str, site: Site | None = None) -> None:
        self._network, self._prepared = network, network.prepared
        points = as_points(x, self._prepared.shape.gdim)
        self._shape, self._calls = points.shape[:-1], 0
        points = points.to(self._prepared.device)
        if points.ndim != 2:
            points = points.reshape(-1, points.shape[-1])
        self._site = site or search(self._prepared, points, outside)
        # Autograd can tell whether a pass needs the gradient of a view, but not that of a leaf.
        self._x = points.double().view_as(points) if points.requires_grad else points.double()

    def __call__(self, coefficients: Any = None) -> Tensor:
        """``(*batch, ..., *value_shape)``: the field, as :meth:`Network.forward` gives it."""
        return self.evaluate(0, self._network.effective(coefficients))

    def grad(self, coefficients: Any = None) -> Tensor:
        """``(*batch, ..., *value_shape, gdim)``: its gradient."""
        return self.evaluate(1, self._network.effective(coefficients))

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
            ValueError: If it would have more than 500 million entries.
        """
        return self.compress(self._prepared, *self.rows(), self._prepared.space.ndofs)

    def rows(self) -> tuple[Tensor, Tensor]:
        """The columns and entries of :meth:`matrix`, with all rows of a point side by side."""
        prepared, n = self._prepared, len(self._x)
        if (size := n * sum(_widths(prepared))) > MAX_NONZEROS:
            raise ValueError(
                f"The matrix would have {size:,} entries, and the limit is {MAX_NONZEROS:,}. "
                "Call the result of at(x) instead, which needs no matrix."
            )
        frame = tensors.Frame(prepared, self._site, 0, self._x.detach())
        rows: dict[int, tuple[Tensor, Tensor]] = {}
        for i, plan in enumerate(prepared.plans):
            values, dofs = tensors.basis(frame, i, [torch.ones_like(frame.poison)])
            values += frame.poison[:, None]
            rows |= {entry: (dofs[:, stored], values) for entry, stored in plan.targets.tolist()}
        columns, entries = zip(*(rows[entry] for entry in sorted(rows)))
        return torch.cat(columns, 1), torch.cat(entries, 1)

    @staticmethod
    def compress(prepared: Prepared, columns: Tensor, entries: Tensor, ndofs: int) -> Tensor:
        """Turn :meth:`rows` into a CSR tensor."""
        widths = _widths(prepared)
        for own_columns, own_entries in zip(columns.split(widths, 1), entries.split(widths, 1)):
            own_columns[:], order = own_columns.sort(1)
            own_entries[:] = own_entries.gather(1, order)
        offsets = columns.new_tensor(widths).repeat(len(columns)).cumsum(0)
        kind = torch.int32 if ndofs <= MAX_ENTRIES else torch.int64
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            return torch.sparse_csr_tensor(
                torch.nn.functional.pad(offsets, (1, 0)).to(kind),
                columns.flatten().to(kind),
                entries.flatten(),
                (len(offsets), ndofs),
                check_invariants=False,
            )

    def evaluate(self, order: int, c: Tensor) -> Tensor:
        """The value (order 0) or gradient (1) for these coefficients, none held fixed."""
        if order == 0 and self._calls < 2 and is_plain():
            self._calls += 1
            if self._calls == 2 and isinstance(self._site.found.cells, np.ndarray):
                mesh, found = (self._prepared.index, self._prepared.shape), self._site.found[:2]
                plans = [for_reuse(*mesh, plan, *found) for plan in self._prepared.plans]
                self._site = self._site._replace(plans=plans)
        space, batch, dtype = self._prepared.space, c.shape[:-1], c.dtype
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


def _widths(prepared: Prepared) -> list[int]:
    """How many basis functions of a cell bear on each entry of the value."""
    stored = [b.dofmap.shape[2] for b in prepared.space.blocks for _ in range(b.dofmap.shape[1])]
    return [stored[component] for component in prepared.space.components]
