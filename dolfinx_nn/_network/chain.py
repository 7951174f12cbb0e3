"""The chain rule's last step, from weights of some derivatives to a gradient in the points.

It is one of the three partial derivatives of the sum, over everything, of
``weights[..., p, e, k] * following[..., p, e, successors[k, axis]] * directions[p, axis]``.
The derivatives of each of the three are made of the other two.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._cells.programs import partials
from dolfinx_nn._kernels.products import add_products
from dolfinx_nn._network.modes import as_array, is_plain, is_wanted
from dolfinx_nn._space import Ints


def contract(weights: Tensor, following: Tensor, gdim: int, order: int) -> Tensor:
    """``(n, gdim)``: the gradient of each point's weighted sum, from the next derivatives."""
    shapes = weights.shape, following.shape, (weights.shape[2], gdim)
    return _partial(weights, following, (_terms(gdim, order), shapes, 2))


@cache
def _terms(gdim: int, order: int) -> Ints:
    """``(nterms, 3)``: a partial derivative, the next one along an axis, and that axis."""
    following = partials(gdim, order + 1)
    return np.array(
        [
            (k, following.index(tuple(sorted((*axes, axis)))), axis)
            for k, axes in enumerate(partials(gdim, order))
            for axis in range(gdim)
        ]
    )


def _partial(a: Tensor, b: Tensor, task: tuple[Ints, Any, int]) -> Tensor:
    """The derivative with respect to the missing factor, from the other two in their order."""
    if is_plain(a, b):
        return _Partial.apply(a, b, task)
    terms, shapes, missing = task
    given = [factor for factor in range(3) if factor != missing]
    columns = torch.from_numpy(terms).to(a.device)
    left, right = (t.index_select(-1, columns[:, k]) for t, k in zip((a, b), given))
    products = (left * right).sum((0, 1, 3)) if missing == 2 else left * right.unsqueeze(1)
    return products.new_zeros(shapes[missing]).index_add(-1, columns[:, missing], products)


class _Partial(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, task: tuple[Ints, Any, int]) -> Tensor:
        ctx.task = terms, shapes, missing = task
        ctx.save_for_backward(a, b)
        result = np.zeros(shapes[missing])
        factors = [as_array(a), as_array(b)]
        factors.insert(missing, result)
        add_products(*factors, terms, missing)
        return torch.from_numpy(result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        terms, shapes, missing = ctx.task
        factors = list(ctx.saved_tensors)
        factors.insert(missing, gradient)
        results: list[Tensor | None] = [None] * 3
        for position, k in enumerate(k for k in range(3) if k != missing):
            if is_wanted(ctx, position):
                a, b = factors[:k] + factors[k + 1 :]
                results[position] = _partial(a, b, (terms, shapes, k))
        return tuple(results)
