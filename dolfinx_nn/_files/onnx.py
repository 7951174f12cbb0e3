"""A layered network in ONNX's standard operators."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from dolfinx_nn._files.atomic import replacing
from dolfinx_nn._layers.build import to_sequential
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._layers.modules import SparseLinear
from dolfinx_nn._optional import needs
from dolfinx_nn._space import Ints

MAX_BYTES = 2**31 - 2**20
_OPSET, _IR_VERSION = 17, 8


def export_onnx(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write layers as an ONNX model from ``x`` ``(n, gdim)`` to ``y`` ``(n, n_outputs)``.

    Args:
        model: The result of :func:`to_sequential`, or a network to write out first.
        path: The file.

    Raises:
        ValueError: If the model exceeds the 2 GB that an ONNX file can hold.
    """
    with needs("onnx"):
        import onnx
    layers = model if isinstance(model, Layered) else to_sequential(model)  # type: ignore[arg-type]
    layers.check_layers()
    if sum(12 * len(m.rows) + 8 * m.out_features for m in layers.linear) * 1.125 > MAX_BYTES:
        raise ValueError(f"{layers.size:,} weights exceed the 2 GB that an ONNX file can hold.")
    graph = _Graph(onnx)
    value, places = graph.node("Transpose", "x"), np.arange(layers.gdim, dtype=np.int32)
    for i, layer in enumerate(layers.linear):
        value, places = _linear(graph, layer, value, places)
        if i + 1 < layers.depth:
            value = graph.node("Relu", value)
            value = value if i < layers.nrelu else graph.node("Mul", value, value)
    graph.nodes.append(
        onnx.helper.make_node("Transpose", [graph.node("Gather", value, places)], ["y"])
    )
    kind = onnx.helper.np_dtype_to_tensor_dtype(layers[0].bias.numpy(force=True).dtype)
    x, y = (
        onnx.helper.make_tensor_value_info(name, kind, ["n", width])
        for name, width in (("x", layers.gdim), ("y", len(places)))
    )
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, layers.name or "f", [x], [y], graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="dolfinx_nn",
    )
    with replacing(Path(path)) as draft:
        draft.write_bytes(proto.SerializeToString())


class _Graph:
    def __init__(self, onnx: Any) -> None:
        self._onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(self, operator: str, *inputs: str | np.ndarray, **attributes: int) -> str:
        """Add an operation on named values and arrays, and name its result."""
        names, result = [], f"v{len(self.nodes)}"
        for given in inputs:
            names.append(given if isinstance(given, str) else f"c{len(self.constants)}")
            if not isinstance(given, str):
                self.constants.append(self._onnx.numpy_helper.from_array(given, names[-1]))
        self.nodes.append(self._onnx.helper.make_node(operator, names, [result], **attributes))
        return result


def _linear(graph: _Graph, layer: SparseLinear, value: str, places: Ints) -> tuple[str, Ints]:
    """ONNX has no sparse product, so rows of about equal length form dense groups.

    Returns:
        The ``(neurons, n)`` result, and where each neuron is in it.
    """
    rows, columns, values, bias = (
        t.numpy(force=True) for t in (layer.rows, layer.columns, layer.values, layer.bias)
    )
    lengths = np.bincount(rows, minlength=len(bias))
    starts, step = np.cumsum(lengths) - lengths, 1 << np.maximum(np.frexp(lengths)[1] - 4, 0)
    padded, groups = np.maximum(-(-lengths // step) * step, 1), []
    for width in np.unique(padded):
        own, within = np.flatnonzero(padded == width)[:, None], np.arange(width)
        entries = np.minimum(starts[own] + within, len(rows) - 1)
        weights = values[entries] * (within < lengths[own])
        terms = graph.node(
            "Mul", graph.node("Gather", value, places[columns[entries]]), weights[..., None]
        )
        groups.append(graph.node("ReduceSum", terms, np.array([1]), keepdims=0))
    order = np.argsort(padded, kind="stable")
    result = graph.node("Add", graph.node("Concat", *groups, axis=0), bias[order, None])
    return result, np.argsort(order).astype(np.int32)
