"""A UFL expression as a module."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn

from dolfinx_nn._evaluate.domain import Domain
from dolfinx_nn._evaluate.points import Points
from dolfinx_nn._expressions.derivatives import gradient
from dolfinx_nn._expressions.formula import Formula
from dolfinx_nn._expressions.graph import Graph, Input
from dolfinx_nn._inputs import TensorLike, as_tensor
from dolfinx_nn._models.composite import Composite, Fixed, copy_with
from dolfinx_nn._models.coordinates import Coordinates
from dolfinx_nn._models.network import Network
from dolfinx_nn._torch import is_plain, untraced

COORDINATES, CONSTANTS, FIRST_FIELD = range(3)
"""The sources of a graph's inputs. All Constants are joined into one."""
_CHUNK = 1 << 15
"""With so many points at a time, the formula's intermediate results stay in the cache."""
_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}

Read = Callable[[Network, int], Tensor]
"""Gives a network's derivatives of some order at the points."""


class Expression(Composite):
    """A UFL expression as a :class:`Model`, whose parameters are its Functions' coefficients.

    Attributes:
        functions: A network for each Function, and fixed fields for sizes and normals of cells.
        constants: The flattened values of all Constants, as they were when the expression was
            converted. They stay in double precision. For a list of expressions they have a
            leading axis, as have the coefficients and the results.
        graph: The formula.
    """

    placed: Tensor

    def __init__(
        self,
        domain: Domain,
        graph: Graph,
        functions: Sequence[Network | Fixed],
        constants: TensorLike,
    ) -> None:
        super().__init__(domain, graph.shape, "expression")
        self.graph, self.functions = graph, nn.ModuleList(functions)
        self.constants = _double(as_tensor(constants).detach().cpu()).clone()
        self.register_buffer("placed", self.constants.real.new_zeros(()), persistent=False)
        self._trainable = [
            i for i, f in enumerate(functions, FIRST_FIELD) if isinstance(f, Network)
        ]
        self._check_inputs()
        self._formulas, self._coordinates = [Formula(graph)], Coordinates(domain)
        # torch.compile cannot follow the making of a formula.
        self._formula(1)
        self.converted()

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.placed.device

    @property
    def fields(self) -> list[Network | Fixed]:
        """The same as ``functions``, with their type."""
        return cast("list[Network | Fixed]", list(self.functions))

    @property
    def networks(self) -> list[Network]:
        """The networks of the Functions."""
        return [f for f in self.functions if isinstance(f, Network)]

    def evaluate(
        self,
        points: Points,
        order: int,
        coefficients: TensorLike | Mapping[str, TensorLike] | None = None,
    ) -> Tensor:
        """The expression or its derivatives at located points.

        ``coefficients`` replace those of its only Function, or of several by name.
        """
        with self.domain.together("an expression"):
            given = self._by_network(coefficients)

        def read(net: Network, order: int) -> Tensor:
            return net.evaluate(points, order, given.get(net))

        return self.combine(points, order, read, self.constants[..., None, :])

    def combine(self, points: Points, order: int, read: Read, constants: Tensor) -> Tensor:
        """Run the formula on what ``read`` gives, and on ``(..., 1 or n, all)`` constants."""
        formula, tables = self._formula(order), {}
        for source, _, axes in formula.inputs:
            if (source, len(axes)) not in tables and source != CONSTANTS:
                tables[source, len(axes)] = self._table(points, source, len(axes), read)
        dtypes = [t.dtype for (source, _), t in tables.items() if source in self._trainable]
        dtype = reduce(torch.promote_types, dtypes or [self.placed.dtype])
        n, batch = points.x.shape[0], constants.shape[:-2]
        batch = torch.broadcast_shapes(batch, *(table.shape[:-2] for table in tables.values()))
        tables[CONSTANTS, 0] = constants.expand(*constants.shape[:-2], n, -1)
        if is_plain(*tables.values()) and n > _CHUNK:
            chunks = zip(*(table.split(_CHUNK, -2) for table in tables.values()))
            y = torch.cat([self._run(formula, dict(zip(tables, c)), batch) for c in chunks], -2)
        else:
            y = self._run(formula, tables, batch)
        if points.result.lost and points.outside.fill is None:
            # A condition or a formula without Functions would hide the NaN.
            y = torch.where(points.lost[:, None], math.nan, y)
        y = y.to(
            torch.promote_types(dtype, torch.complex64)
            if y.is_complex()
            else _REAL.get(dtype, dtype)
        )
        return y.reshape((*batch, n, *formula.graph.shape))

    def _table(self, points: Points, source: int, order: int, read: Read) -> Tensor:
        """``(..., n, entries)``: a source's derivatives of one order, flattened."""
        if source == COORDINATES:
            y, rank = self._coordinates.evaluate(points, order), 1
        else:
            field = self.fields[source - FIRST_FIELD]
            y = read(field, order) if isinstance(field, Network) else field.evaluate(points, order)
            rank = len(field.value_shape)
        return y.flatten(-rank - order) if rank + order else y[..., None]

    def _run(
        self, formula: Formula, tables: dict[tuple[int, int], Tensor], batch: Sequence[int]
    ) -> Tensor:
        columns = {key: _double(t).unbind(-1) for key, t in tables.items() if t.shape[-1]}
        inputs = {s: columns[s.source, len(s.axes)][self._column(s)] for s in formula.inputs}
        constants = tables[CONSTANTS, 0]
        shape = *batch, constants.shape[-2]
        return torch.stack([y.to(constants.device).expand(shape) for y in formula(inputs)], -1)

    def _column(self, scalar: Input) -> int:
        column = scalar.component
        for axis in scalar.axes:
            column = column * self.gdim + axis
        return column

    def _formula(self, order: int) -> Formula:
        formulas = self._formulas
        while len(formulas) <= order:
            with untraced():
                graph = gradient(formulas[-1].graph, self.gdim, CONSTANTS)
                self._formulas = formulas = [*formulas, Formula(graph)]
        return formulas[order]

    def _by_network(
        self, coefficients: TensorLike | Mapping[str, TensorLike] | None
    ) -> dict[Network, TensorLike]:
        if coefficients is None:
            return {}
        networks, names = self.networks, [net.name for net in self.networks]
        if not isinstance(coefficients, Mapping) and len(networks) == 1:
            return {networks[0]: coefficients}
        if not isinstance(coefficients, Mapping) or any(names.count(k) != 1 for k in coefficients):
            raise ValueError(
                f"The expression's Functions are named {names}. Pass coefficients as a dict, in "
                "which each key is the name of exactly one of them."
            )
        return {networks[names.index(name)]: c for name, c in coefficients.items()}

    def _check_inputs(self) -> None:
        sizes = [self.gdim, self.constants.shape[-1]]
        sizes += [math.prod(f.value_shape) for f in self.fields]
        for source, component, axes in self.graph.inputs:
            known = source < len(sizes) and component < sizes[source]
            if not known or max(axes, default=0) >= self.gdim or (axes and source == CONSTANTS):
                raise ValueError("a formula reads an input that does not exist")
        if any(net.coefficients.shape[:-1] != self.constants.shape[:-1] for net in self.networks):
            raise ValueError("a formula's Functions and Constants differ in their leading shape")

    def __getitem__(self, index: int) -> Expression:
        """One expression of a list."""
        if self.constants.ndim == 1:
            raise TypeError("Only a list of expressions can be indexed. Index the result instead.")
        rows: dict[int, object] = {id(net): net[index] for net in self.networks}
        return copy_with(self, rows | {id(self.constants): self.constants[index].clone()})

    def converted(self) -> None:
        """Move the Constants along, and prepare the coordinates."""
        super().converted()
        self.constants = self.constants.to(self.device)
        self._coordinates = self._coordinates.prepared(self.domain, self.device, self.policy)

    def write_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add the Constants."""
        state[f"{prefix}constants"] = self.constants.detach().clone()

    def read_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Take the Constants."""
        constants = state.pop(f"{prefix}constants", self.constants)
        if constants.shape != self.constants.shape:
            raise RuntimeError("The state_dict comes from an expression with other Constants.")
        self.constants = _double(constants.detach()).clone()

    def extra_repr(self) -> str:
        """Describe the expression."""
        return (
            f"{self.name!r}, value_shape={self.value_shape}, {len(self.graph.nodes)} nodes, "
            f"outside={self.outside!r}"
        )


def _double(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64))
