"""Some of PyTorch's operations, written out so that all their derivatives are right.

PyTorch's own keep an LU factorisation or a norm, which higher derivatives take for a constant.
Those are then wrong or NaN, without an error. So a user's law gets these in their place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import signature
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class _SignAndLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _det(A: Tensor) -> Tensor:
    """Laplace's expansion along the first row, for the sizes of a tensor in space."""
    if A.shape[-2:] not in ((2, 2), (3, 3)):
        return torch.linalg.det(A)
    # Products of contiguous entries are vectorised, and so are their derivatives.
    entries = A.flatten(-2).movedim(-1, 0).contiguous().unbind()
    if len(entries) == 4:
        a, b, c, d = entries
        return a * d - b * c
    a, b, c, d, e, f, g, h, i = entries
    return a * (e * i - f * h) + b * (f * g - d * i) + c * (d * h - e * g)


def _logdet(A: Tensor) -> Tensor:
    return _det(A).log() if A.shape[-1] <= 3 else torch.logdet(A)


def _slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    if A.shape[-1] > 3:
        return torch.linalg.slogdet(A)
    det = _det(A)
    return _SignAndLog(det.sign(), det.abs().log())


def _solve(A: Tensor, B: Tensor) -> Tensor:
    inverse = torch.linalg.inv(A)
    holds_vectors = B.shape == A.shape[:-1]
    return (inverse @ B[..., None])[..., 0] if holds_vectors else inverse @ B


def _layer_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    axes = tuple(range(-len(shape), 0))
    centred = x - x.mean(axes, keepdim=True)
    y = centred * (centred.square().mean(axes, keepdim=True) + eps).rsqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return torch.group_norm(x, x.shape[1], weight, bias, eps)
    return functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return torch.stack(list(accumulate(x.unbind(dim), torch.logaddexp)), dim)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


_REPLACED: dict[object, Callable[..., object]] = {
    **dict.fromkeys([torch.det, torch.linalg.det, Tensor.det], _det),
    **dict.fromkeys([torch.logdet, Tensor.logdet], _logdet),
    **dict.fromkeys([torch.slogdet, torch.linalg.slogdet, Tensor.slogdet], _slogdet),
    torch.linalg.solve: _solve,
    **dict.fromkeys([functional.layer_norm, torch.layer_norm], _layer_norm),
    functional.instance_norm: _instance_norm,
    **dict.fromkeys([torch.logcumsumexp, Tensor.logcumsumexp], _logcumsumexp),
    torch._weight_norm: _weight_norm,
}
_OPTIONS = {func: signature(own).parameters.keys() for func, own in _REPLACED.items()}


class Replacing(TorchFunctionMode):
    """Replaces those operations in its block."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        kwargs = kwargs or {}
        # Some replacements lack an option of their original.
        if func in _REPLACED and kwargs.keys() <= _OPTIONS[func]:
            func = _REPLACED[func]
        return func(*args, **kwargs)
