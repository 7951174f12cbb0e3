"""Find the tensors that a function reads, wherever it keeps them, and let it read others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from dolfinx_nn._core.inputs import unnested
from dolfinx_nn._core.pytorch import untraced
from dolfinx_nn._models.differences import irregular

T = TypeVar("T")
Steps = Sequence[tuple[Tensor, Tensor | float]]
"""Tensors, each with the size of a change, or of each entry's."""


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


def perturbed(steps: Steps) -> AbstractContextManager[object]:
    """Within the block, each entry of these tensors is read as off by up to its step."""
    substitutes = {}
    with untraced():
        for source, step in steps:
            plain = torch.func.debug_unwrap(source).detach()
            pattern = irregular(plain.numel()).view(plain.shape).to(plain)
            substitutes[id(source)] = plain + (step * pattern).to(plain)
    return _Substitution(substitutes)


def standing_in(now: Sequence[Tensor], earlier: Sequence[Tensor]) -> AbstractContextManager[object]:
    """Within the block, the earlier tensors are read for the present ones, if the lists match."""
    match = [(t.shape, t.dtype) for t in now] == [(t.shape, t.dtype) for t in earlier]
    substitutes = {id(new): old for new, old in zip(now, earlier) if new is not old}
    return _Substitution(substitutes) if match and substitutes else nullcontext()


class _Substitution(TorchFunctionMode):
    """Operations get other tensors for those with some ``id``. Other threads see no change."""

    def __init__(self, substitutes: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._substitutes = substitutes

    def __torch_function__(
        self, func: Callable[..., T], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> T:
        named = {name: self._replaced(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._replaced, args), **named)

    def _replaced(self, given: object) -> object:
        if isinstance(given, list | tuple) and type(given) in (list, tuple):
            return type(given)(map(self._replaced, given))
        return self._substitutes.get(id(given), given)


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


def _tensors(nested: object) -> list[Tensor]:
    return [item for item in unnested(nested) if isinstance(item, Tensor)]
