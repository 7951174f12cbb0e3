"""The two kinds of layer that PyTorch lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dolfinx_nn._evaluate.modes import as_array
from dolfinx_nn._evaluate.trilinear import partial
from dolfinx_nn._layers.sparse import add_sparse


class ReLU2(nn.Module):
    """The activation ``max(x, 0)**2``."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply it to each entry."""
        return torch.relu(x).square()


class SparseLinear(nn.Module):
    """``x @ weight.T + bias`` for a sparse matrix with a fixed pattern.

    Attributes:
        rows: ``(nweights,)`` int32, ascending.
        columns: ``(nweights,)`` int32.
        values: The parameter that holds the ``(nweights,)`` weights.
        bias: The ``(out_features,)`` parameter.
        in_features: Number of inputs.
        out_features: Number of outputs.

    Raises:
        ValueError: If the indices do not describe such a matrix.
    """

    rows: Tensor
    columns: Tensor

    def __init__(self, rows: Any, columns: Any, values: Any, bias: Any, in_features: int) -> None:
        super().__init__()
        rows, columns = np.asarray(rows), np.asarray(columns)
        self.in_features, self.out_features = in_features, len(bias)
        valid = rows.shape == columns.shape == (len(values),) and (rows[:-1] <= rows[1:]).all()
        for indices, size in ((rows, len(bias)), (columns, in_features)):
            valid = valid and indices.min(initial=0) >= 0 and indices.max(initial=-1) < size
        if not valid:
            raise ValueError(f"The indices are not those of a {len(bias)} x {in_features} matrix.")
        self.values, self.bias = (nn.Parameter(torch.as_tensor(a)) for a in (values, bias))
        self.register_buffer("rows", torch.from_numpy(rows.astype(np.int32, copy=False)))
        self.register_buffer("columns", torch.from_numpy(columns.astype(np.int32, copy=False)))

    @property
    def weight(self) -> Tensor:
        """``(out_features, in_features)``: a copy of the matrix, as a sparse COO tensor."""
        indices = torch.stack([self.rows, self.columns]).long()
        shape = self.out_features, self.in_features
        return torch.sparse_coo_tensor(
            indices, self.values, shape, check_invariants=False
        ).coalesce()

    @property
    def size(self) -> int:
        """Number of weights and biases that are not zero."""
        return int(self.values.count_nonzero() + self.bias.count_nonzero())

    def forward(self, x: Tensor) -> Tensor:
        """From ``(..., in_features)`` to ``(..., out_features)``."""
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"Inputs must have shape (..., {self.in_features}), not {x.shape}.")
        # Neurons are stored as rows. The result is a transposed view, so the next layer's is free.
        inputs = x.reshape(-1, self.in_features).T.to(self.values.dtype)
        y = partial(_Product(self, inputs.shape[1]), 2, self.values, inputs) + self.bias[:, None]
        return y.T.reshape(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        """Describe the matrix."""
        return f"{self.in_features}, {self.out_features}, weights={len(self.values)}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in (("rows", self.rows), ("columns", self.columns)):
            if not torch.equal(state.get(prefix + name, own).cpu(), own.cpu()):
                raise RuntimeError("The state_dict comes from the layers of another space.")
        super()._load_from_state_dict(state, prefix, *rest)


class _Product:
    """The sum of ``values[k] * inputs[columns[k], p] * outputs[rows[k], p]``."""

    def __init__(self, layer: SparseLinear, n: int) -> None:
        self.rows, self.columns = layer.rows, layer.columns
        self.shapes = layer.rows.shape, (layer.in_features, n), (layer.out_features, n)

    def kernel(self, factors: list[np.ndarray], missing: int) -> None:
        values, inputs, outputs = factors
        add_sparse(as_array(self.rows), as_array(self.columns), values, inputs, outputs, missing)

    def tensors(self, a: Tensor, b: Tensor, missing: int) -> Tensor:
        if missing == 0:
            return (a.index_select(0, self.columns) * b.index_select(0, self.rows)).sum(1)
        sources, targets = (self.columns, self.rows) if missing == 2 else (self.rows, self.columns)
        products = a.unsqueeze(1) * b.index_select(0, sources)
        return products.new_zeros(self.shapes[missing]).index_add(0, targets.long(), products)
