"""Tell ordinary execution from PyTorch's transforms."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_TYPES = (Tensor, nn.Parameter)


def is_plain(*tensors: Tensor) -> bool:
    """Whether the compiled kernels may read these tensors.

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
        if type(tensor) not in _TYPES or not tensor.is_cpu or not torch._C._has_storage(tensor):
            return False
    return True
