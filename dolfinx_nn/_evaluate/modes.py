"""Tell ordinary execution from PyTorch's transforms."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from dolfinx_nn._optional import needs

_TYPES = (Tensor, nn.Parameter)


def on_gpu(tensor: Tensor) -> bool:
    """Whether a tensor is one for the CUDA kernels."""
    return tensor.is_cuda


def gpu() -> Any:
    """The module of the CUDA kernels."""
    with needs("numba-cuda[cu13]"):
        from dolfinx_nn._evaluate import cuda
    return cuda


def is_plain(*tensors: Tensor, cuda: bool = False) -> bool:
    """Whether the compiled kernels may read these tensors: those of the CPU, or of CUDA.

    They know eager reverse mode only. Anywhere else a custom autograd function can lose a
    derivative without a word, or be recorded as a constant.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    ):
        return False
    for tensor in tensors:
        if type(tensor) not in _TYPES or not torch._C._has_storage(tensor):
            return False
        if on_gpu(tensor) != cuda or not (cuda or tensor.is_cpu):
            return False
    return True


def as_array(tensor: Tensor) -> np.ndarray:
    """A plain tensor's values, as the kernels take them."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def is_wanted(ctx: Any, position: int, skipped: int = 0) -> bool:
    """Whether the running backward pass uses an input's gradient, and not only may use it.

    The position counts from the first tensor, before which ``skipped`` other inputs stand.
    """
    if not ctx.needs_input_grad[skipped + position]:
        return False
    node = ctx.next_functions[position][0]
    # The engine does not answer for a leaf.
    return hasattr(node, "variable") or torch._C._will_engine_execute_node(node)
