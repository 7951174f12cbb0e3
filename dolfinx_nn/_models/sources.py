"""The tensors in which a function may be differentiated, wherever it keeps them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from dolfinx_nn._core.pytorch import untraced
from dolfinx_nn._models.differences import irregular

T = TypeVar("T")
Steps = Sequence[tuple[Tensor, float]]
"""Tensors, each with the size of a change."""


def sources_of(f: Callable[[], object]) -> list[Tensor]:
    """The tensors from outside a call that it reads, and that take a gradient or have a tangent."""
    with_gradients = torch.is_grad_enabled()
    with torch.no_grad(), _Reads() as reads:
        f()
    return [
        tensor
        for tensor in reads.from_outside.values()
        if (with_gradients and tensor.requires_grad)
        or forward_ad.unpack_dual(tensor).tangent is not None
    ]


@contextmanager
def perturbed(steps: Steps) -> Iterator[None]:
    """Within the block, each entry of these tensors is off by up to its step.

    The tensors get other memory meanwhile, so nothing is overwritten.
    """
    plain = [torch.func.debug_unwrap(source) for source, _ in steps]
    with untraced():
        originals = [tensor.data for tensor in plain]
        for tensor, original, (_, step) in zip(plain, originals, steps):
            tensor.data = original + step * irregular(tensor.numel()).view(tensor.shape).to(tensor)
    try:
        yield
    finally:
        with untraced():
            for tensor, original in zip(plain, originals):
                tensor.data = original


class _Reads(TorchFunctionMode):
    """Collects the arguments that no operation of its block has made, except to detach them."""

    def __init__(self) -> None:
        super().__init__()
        self.from_outside: dict[int, Tensor] = {}
        self._made: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., T], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> T:
        kwargs = kwargs or {}
        for tensor in _tensors([*args, *kwargs.values()]):
            if id(tensor) not in self._made and func is not Tensor.detach:
                self.from_outside[id(tensor)] = tensor
        result = func(*args, **kwargs)
        self._made.update((id(tensor), tensor) for tensor in _tensors(result))
        return result


def _tensors(nested: object) -> Iterator[Tensor]:
    if isinstance(nested, Tensor):
        yield nested
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from _tensors(part)
