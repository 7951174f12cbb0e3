"""The per-point functions as CUDA kernels, on PyTorch's tensors and its current stream."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numba_cuda  # noqa: F401  Without it, Numba would fall back on its own outdated target.
import numpy as np
import torch
from numba import cuda
from numba.core.dispatcher import Dispatcher
from torch import Tensor

from dolfinx_nn._evaluate import pointwise
from dolfinx_nn._evaluate.lanes import Places
from dolfinx_nn._evaluate.plan import Plan
from dolfinx_nn._search import exhaustive
from dolfinx_nn._search.locate import constants, relative_rounding
from dolfinx_nn._search.tables import Index, Located, height, packed, reference_tables
from dolfinx_nn._search.tree import STACK
from dolfinx_nn._symbolic.programs import MeshKind, field_program, newton_program

_THREADS = 128
_MOST_ROWS = 1 << 15


_copies: WeakKeyDictionary[Any, dict[torch.device, list[Tensor]]] = WeakKeyDictionary()


def locate(index: Any, *arguments: Any) -> Any:
    """``locate(index, x, eps, reach)``: the CPU's search, with tensors for arrays."""
    if isinstance(index, list):
        shape, x, eps, nearest = arguments
        return _locate(index, shape, x, eps, np.inf if nearest else 0.0)
    x, eps, reach = arguments
    copies = _copies.setdefault(index, {})
    if x.device not in copies:
        copies[x.device] = [torch.from_numpy(table).to(x.device) for table in index.tables]
    return _locate(copies[x.device], index.geometry.kind, x, eps, float(reach))


def _locate(tables: list[Tensor], shape: MeshKind, x: Tensor, eps: float, reach: float) -> Any:
    index, x, kind = Index(*tables), x.double().contiguous(), constants(shape)  # type: ignore[arg-type]
    parts = [((), torch.int32), ((len(kind[1]),), torch.float64), ((), torch.uint8)]
    found = Located(*(x.new_empty((len(x), *row), dtype=dtype) for row, dtype in parts))  # type: ignore[arg-type]
    reference = _resident(x.device, reference_tables, shape.cell)
    program = _resident(x.device, packed, newton_program, shape)
    rounding, rows = relative_rounding(shape, eps), 1 if shape.affine else height(program)
    links = tables[Index._fields.index("frames")].view(torch.int32)
    _launch(pointwise.find, rows, x, index, links, reference, program, kind, x, rounding, found)
    _launch(_settle, rows, x, index, reference, program, x, rounding, reach, found)
    return found


def evaluate(
    geometry: Tensor,
    shape: MeshKind,
    block: Plan,
    order: int,
    cells: Tensor,
    X: Tensor,
    c: Tensor,
    out: Tensor,
) -> None:
    """:func:`dolfinx_nn._evaluate.cpu.evaluate`, with tensors for arrays."""
    recipe = field_program, shape, block.degree, order, False, block.value_map
    program, places = _resident(c.device, packed, *recipe), Places(geometry, cells, X)  # type: ignore[arg-type]
    given = program, places, block.layout, c.detach().contiguous(), out
    _launch(pointwise.evaluate, height(program) + block.layout.matrix.shape[1], X, *given)


def _settle(p, values, index, reference, program, points, rounding, reach, found):  # type: ignore[no-untyped-def]
    stack = cuda.local.array(STACK, np.int64)
    exhaustive.settle_point(
        p, values, stack, index, reference, program, points, rounding, reach, found
    )


@cache
def on_device(function: Any) -> Any:
    """Compile a function for the GPU, together with the CPU's functions that it calls."""
    source = getattr(function, "py_func", function)

    def translate(value: Any) -> Any:
        if isinstance(value, ModuleType) and value.__name__.startswith("dolfinx_nn."):
            twin = ModuleType(value.__name__)
            vars(twin).update(
                {name: translate(getattr(value, name)) for name in names if hasattr(value, name)}
            )
            return twin
        return on_device(value) if isinstance(value, Dispatcher) else value

    names = source.__code__.co_names
    known = source.__globals__
    scope = {name: translate(known[name]) for name in names if name in known}
    copy = FunctionType(source.__code__, scope | {"__name__": source.__module__})
    return cuda.jit(copy, device=True)


@cache
def thread(function: Any, rows: int) -> Callable[..., None]:
    """What each thread does: call the function for its point, with a local table of values."""
    work = on_device(function)

    def run(n, arguments):  # type: ignore[no-untyped-def]
        p = cuda.grid(1)
        values = cuda.local.array(rows, np.float64)
        if p < n:
            work(p, values, *arguments)

    return run


@cache
def _kernel(function: Any, rows: int) -> Any:
    return cuda.jit(thread(function, rows))


def _launch(function: Any, rows: int, points: Tensor, *arguments: Any) -> None:
    if rows > _MOST_ROWS:
        raise ValueError("This degree and order of derivative are beyond a GPU thread's memory.")
    if n := len(points):
        kernel = _kernel(function, 1 << (rows - 1).bit_length())
        with cuda.gpus[points.device.index or 0], warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Grid size")
            kernel[-(-n // _THREADS), _THREADS, stream(points.device)](n, _each(view, arguments))


def stream(device: torch.device) -> Any:
    """PyTorch's current stream."""
    return cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)


def view(tensor: Tensor) -> Any:
    """A tensor's memory as an array for a kernel."""
    return cuda.as_cuda_array(tensor.detach(), sync=False)


@cache
def _resident(device: torch.device, make: Any, *arguments: Any) -> Any:
    """Small tables, copied to the device once."""

    def upload(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32) if array.dtype == np.uint32 else array).to(
            device
        )

    return _each(upload, make(*arguments))


def _each(change: Callable[[Any], Any], value: Any) -> Any:
    """Change each array or tensor in nested tuples."""
    if isinstance(value, tuple):
        items = [_each(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return change(value) if isinstance(value, Tensor | np.ndarray) else value
