"""A UFL expression that holds PyTorch functions, as a module."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.expressions.formula import Formula
from dolfinx_nn._core.expressions.graph import Graph
from dolfinx_nn._core.pytorch import is_eager
from dolfinx_nn._models.expression import Coefficients, Expression
from dolfinx_nn._models.point_derivatives import pointwise_derivative
from dolfinx_nn._models.pointwise import Partial, PointwiseFunction
from dolfinx_nn._models.wrapper import Wrapper


class Stage(NamedTuple):
    """A function, and the formula of its flattened operands."""

    function: PointwiseFunction
    which: Partial
    operands: Graph


class Applied(Wrapper):
    """It shares the functions that are modules, whose parameters are among its own.

    Args:
        terminals: The vector of the Functions, Constants and gradients that the expression reads.
        stages: The functions. Source 0 of each formula is that vector, and the results of the
            earlier stages follow.
        graph: The formula of the value, from the same sources.
    """

    arguments = Expression.arguments

    def __init__(self, terminals: Expression, stages: Sequence[Stage], graph: Graph) -> None:
        super().__init__(terminals, "terminals")
        self.value_shape = graph.shape
        functions = dict.fromkeys(stage.function.function for stage in stages)
        self.functions = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))
        self._stages = [(stage, Formula(stage.operands)) for stage in stages]
        self._formula = Formula(graph)

    def evaluate(self, points: Points, order: int, coefficients: Coefficients = None) -> Tensor:
        """The expression or its derivatives at located points."""
        jet = [self.inner.evaluate(points, k, coefficients=coefficients) for k in range(order + 1)]
        if not len(jet[0]):
            return jet[0].new_zeros(0, *self.value_shape, *[self.gdim] * order)

        def near(shift: Tensor) -> Tensor:
            """The value at ``x + shift``, from the terminals' Taylor polynomial."""
            terminals = jet[0].double()
            for k, term in enumerate(jet[1:], 1):
                for _ in range(k):
                    term = torch.einsum("n...g,ng->n...", term[: len(shift)].double(), shift)
                terminals = terminals[: len(shift)] + term / math.factorial(k)
            return self._value(terminals)

        shift = jet[0].new_zeros(len(jet[0]), self.gdim, dtype=torch.float64)
        return pointwise_derivative(near, [0] * order, [shift]).to(jet[0].dtype)

    def _value(self, terminals: Tensor) -> Tensor:
        sources = [terminals]
        for (function, which, _), operands in self._stages:
            x = _run(operands, sources)
            function.require_own_tensors()
            y = function(which, x)
            # Points outside the mesh may have NaN.
            if is_eager(x) and x.isfinite().all():
                function.check(which, x, x.requires_grad)
                if y.requires_grad:
                    function.check_parameters(which, x)
                if fault := function.not_finite(which, x, y):
                    raise ValueError(fault)
            sources.append(y.reshape(len(y), -1))
        return _run(self._formula, sources)


def _run(formula: Formula, sources: Sequence[Tensor]) -> Tensor:
    entries = formula({i: sources[i.source][:, i.component] for i in formula.inputs})
    count = len(sources[0])
    columns = [entry.to(sources[0].device).expand(count) for entry in entries]
    return torch.stack(columns, 1).reshape(count, *formula.graph.shape)
