"""Find the tensors that a function reads, wherever it keeps them, and change them for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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


def tensors_read(f: Callable[[], object]) -> list[Tensor]:
    """Those from outside a call, in the order of their first use."""
    with _Reads() as reads:
        f()
    return list(reads.from_outside.values())


def sources_of(f: Callable[[], object]) -> list[Tensor]:
    """Those among them in which its result may be differentiated, in either mode."""
    with_gradients = torch.is_grad_enabled()
    with torch.no_grad(), _Reads(ignored=Tensor.detach) as reads:
        f()
    return [
        tensor
        for tensor in reads.from_outside.values()
        if (with_gradients and tensor.requires_grad)
        or forward_ad.unpack_dual(tensor).tangent is not None
    ]


def perturbed(steps: Steps) -> AbstractContextManager[None]:
    """Within the block, each entry of these tensors is off by up to its step."""
    pairs = []
    with untraced():
        for source, step in steps:
            plain = torch.func.debug_unwrap(source)
            pattern = irregular(plain.numel()).view(plain.shape).to(plain.data)
            pairs.append((plain, plain.data + step * pattern))
    return _with_values(pairs)


@contextmanager
def standing_in(now: Sequence[Tensor], earlier: Sequence[Tensor]) -> Iterator[None]:
    """Within the block, tensors have the values and the ``requires_grad`` of those they replaced.

    Nothing changes unless the two lists match.
    """
    pairs = [(new, old) for new, old in zip(now, earlier) if new is not old]
    if [(t.shape, t.dtype) for t in now] != [(t.shape, t.dtype) for t in earlier]:
        pairs = []
    toggled = [new for new, old in pairs if new.is_leaf and new.requires_grad != old.requires_grad]

    def toggle() -> None:
        for tensor in toggled:
            tensor.requires_grad_(not tensor.requires_grad)

    toggle()
    try:
        with _with_values([(new, old.data) for new, old in pairs]):
            yield
    finally:
        toggle()


@contextmanager
def _with_values(pairs: Sequence[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Each first tensor has the second's memory in the block, so nothing is overwritten."""
    with untraced():
        originals = [tensor.data for tensor, _ in pairs]
    try:
        with untraced():
            for tensor, values in pairs:
                tensor.data = values
        yield
    finally:
        with untraced():
            for (tensor, _), original in zip(pairs, originals):
                tensor.data = original


class _Reads(TorchFunctionMode):
    """Collects the arguments that no operation of its block has made, by their ``id``."""

    def __init__(self, ignored: object = None) -> None:
        super().__init__()
        self._ignored = ignored
        self.from_outside: dict[int, Tensor] = {}
        self._made: dict[int, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., T], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> T:
        kwargs = kwargs or {}
        for tensor in _tensors([*args, *kwargs.values()]):
            if id(tensor) not in self._made and func is not self._ignored:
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
