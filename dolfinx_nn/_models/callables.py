"""Call a user's module or function as a field."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeGuard

import torch
from torch import Tensor, nn

from dolfinx_nn._core.inputs import TensorLike
from dolfinx_nn._models.base import BaseModel
from dolfinx_nn._models.point_derivatives import value_and_gradient

PointFunction = Callable[[Tensor], TensorLike]


class _Layers(Protocol):
    """The result of ``to_sequential``. Its call gives flat real outputs, and this the field."""

    def field(self, x: Tensor) -> Tensor: ...


def as_field(model: PointFunction, x: Tensor, value_shape: tuple[int, ...]) -> Tensor:
    """``(n, *value_shape)``: a model at ``(n, gdim)`` points, whatever its dtype and device.

    Raises:
        ValueError: If it gives another number of values.
    """
    y = model.field(x) if _is_layers(model) else torch.as_tensor(model(as_input(model, x)))
    if y.shape[:1] != x.shape[:1] or math.prod(y.shape[1:]) != math.prod(value_shape):
        raise ValueError(
            f"For points of shape {tuple(x.shape)}, the model must give values of shape "
            f"{(len(x), *value_shape)}, but gives {tuple(y.shape)}."
        )
    dtype = x.dtype if y.dtype == torch.bool else y.dtype
    return y.reshape(x.shape[:1] + value_shape).to(x.device, dtype)


def with_gradient(model: PointFunction, x: Tensor, value_shape: tuple[int, ...]) -> list[Tensor]:
    """:func:`as_field`, and its gradient by autograd. The model must treat each point on its own.

    Raises:
        TypeError: If its values vary, but autograd does not see why.
    """

    def real_parts(x: Tensor) -> Tensor:
        y = as_field(model, x, value_shape)
        return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]

    y, gradient = value_and_gradient(real_parts, x)
    varies = (y != y[:1]).any(0)
    if (varies & (gradient == 0).all(-1).all(0)).any():
        raise TypeError("The H1 norm needs a function that autograd can differentiate.")
    if y.shape[-1] == 1:
        return [y.squeeze(-1), gradient.squeeze(-2)]
    return [torch.complex(*y.unbind(-1)), torch.complex(*gradient.unbind(-2))]


def as_input(model: PointFunction, x: Tensor) -> Tensor:
    """A copy of a tensor, as a module takes it. The module may change that in place."""
    if not isinstance(model, nn.Module):
        return x.clone()
    parameter = next(model.parameters(), None)
    if parameter is None:
        return x.clone()
    # Rounding would cost a network its small cells.
    exact = any(isinstance(module, BaseModel) for module in model.modules())
    return x.to(parameter.device, x.dtype if exact else parameter.dtype.to_real(), copy=True)


@contextmanager
def in_eval_mode(module: nn.Module) -> Iterator[None]:
    """After this block, each submodule has its own mode again."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _is_layers(model: object) -> TypeGuard[_Layers]:
    return hasattr(model, "covers") and hasattr(model, "field")
