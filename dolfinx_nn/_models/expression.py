"""A UFL expression as a module."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import cast

import torch
from torch import Tensor, nn

from dolfinx_nn._core.evaluate.basis import Basis
from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.expressions.graph import Graph
from dolfinx_nn._core.expressions.jet import (
    CLOSEST,
    CONSTANTS,
    COORDINATES,
    FIRST_FIELD,
    Jet,
    Tables,
    in_double,
)
from dolfinx_nn._core.inputs import TensorLike, as_tensor
from dolfinx_nn._core.pytorch import as_array
from dolfinx_nn._core.space import node_space
from dolfinx_nn._models.arguments import Argument
from dolfinx_nn._models.composite import Composite, Fixed
from dolfinx_nn._models.coordinates import Coordinates
from dolfinx_nn._models.fingerprint import Fingerprint
from dolfinx_nn._models.model import Formulas, copy_with
from dolfinx_nn._models.network import Index, Network, selected_rows
from dolfinx_nn._models.pullback import pulled_back

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}

Coefficients = TensorLike | Mapping[str, TensorLike] | None
Read = Callable[[Network, Points, int], Tensor]
"""Gives a network's derivatives of some order at some points."""


class Expression(Composite[Tensor]):
    """A UFL expression as a :class:`Model`, whose parameters are its Functions' coefficients.

    Attributes:
        functions: A network for each Function, and fixed fields for sizes and normals of cells.
        constants: The flattened values of all Constants, as they were when the expression was
            converted. They stay in double precision. For a list of expressions they have a
            leading axis, as have the coefficients and the results.
        graph: The formula.
    """

    arguments = {"coefficients": Argument(optional=True)}
    placed: Tensor

    def __init__(
        self,
        domain: Domain,
        graph: Graph,
        functions: Sequence[Network | Fixed],
        constants: TensorLike,
    ) -> None:
        super().__init__(domain, graph.shape, "expression")
        self.operations = graph
        self.functions = nn.ModuleList(functions)
        self.constants = in_double(as_tensor(constants).detach().cpu()).clone()
        self.register_buffer("placed", self.constants.real.new_zeros(()), persistent=False)
        self._trainable = [
            i for i, f in enumerate(functions, FIRST_FIELD) if isinstance(f, Network)
        ]
        # On a curved surface, a gradient varies along the normal, which must not count.
        self._on_surface = domain.tdim < self.gdim and any(s.axes for s in graph.inputs)
        self._check_inputs()
        self._jet = Jet(graph, self.gdim)
        self._coordinates = Coordinates(domain)
        self.converted()

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.placed.device

    @property
    def holds_list(self) -> bool:
        """Whether it was made of a list of expressions."""
        return self.constants.ndim > 1

    @property
    def fields(self) -> list[Network | Fixed]:
        """The same as ``functions``, with their type."""
        return cast("list[Network | Fixed]", list(self.functions))

    @property
    def networks(self) -> list[Network]:
        """The networks of the Functions."""
        return [f for f in self.functions if isinstance(f, Network)]

    def forward(self, x: TensorLike, coefficients: Coefficients = None) -> Tensor:
        """The values. ``coefficients`` replace those of its only Function, or several by name."""
        points = self.search(x)
        return self.finish(points, self.evaluate(points, 0, coefficients), 0)

    def evaluate(self, points: Points, order: int, coefficients: Coefficients = None) -> Tensor:
        """The expression or its derivatives at located points."""
        with self.domain.together("an expression"):
            given = self._by_network(coefficients)

        def read(net: Network, points: Points, order: int) -> Tensor:
            return net.evaluate(points, order, given.get(net))

        return self.combine(points, order, read, self.constants[..., None, :])

    def combine(self, points: Points, order: int, read: Read, constants: Tensor) -> Tensor:
        """Run the formula on what ``read`` gives, and on ``(..., 1 or n, all)`` constants."""
        self._fingerprint.check(self, "Constants or another formula")
        # A point outside gets the Functions' gradients at the closest point. Those of the fields
        # that are continued beyond the mesh would vanish along the normal.
        may_lie_outside = points.outside.reach > 0 and (self.is_shard or points.result.projected)
        projected = may_lie_outside or self._on_surface
        inside = points.on_mesh(self._coordinates.closest(points, 0)) if projected else points
        formula = self._jet.formula(order, projected)
        n = points.x.shape[0]
        tables = {(CONSTANTS, 0): constants.expand(*constants.shape[:-2], n, -1)}
        for source, _, axes in formula.inputs:
            if (source, len(axes)) not in tables:
                where = points if source == CLOSEST else inside
                tables[source, len(axes)] = self._table(where, source, len(axes), read)
        has_nan = points.result.lost and points.outside.fill is None
        if has_nan:
            # The Functions' NaN at a point outside must not reach the Constants' gradient.
            own = tables[CONSTANTS, 0]
            tables[CONSTANTS, 0] = torch.where(points.lost[:, None], own.detach(), own)
        y = self._jet.run(formula, tables)
        if has_nan:
            # A condition or a formula without Functions would hide the NaN.
            y = torch.where(points.lost[:, None], not_a_number(y), y)
        y = y.to(self._result_type(tables, y.is_complex()))
        return y.reshape((*y.shape[:-1], *formula.graph.shape))

    def _result_type(self, tables: Tables, is_complex: bool) -> torch.dtype:
        """The formula runs in double precision, and its result has that of the Functions."""
        dtypes = [t.dtype for (source, _), t in tables.items() if source in self._trainable]
        dtype = reduce(torch.promote_types, dtypes or [self.placed.dtype])
        if is_complex:
            return torch.promote_types(dtype, torch.complex64)
        return _REAL.get(dtype, dtype)

    def _table(self, points: Points, source: int, order: int, read: Read) -> Tensor:
        """``(..., n, entries)``: a source's derivatives of one order, flattened."""
        if source == CLOSEST:
            return self._coordinates.closest(points, order).flatten(1)
        if source == COORDINATES:
            return self._coordinates.evaluate(points, order).flatten(1)
        f = self.fields[source - FIRST_FIELD]
        y = read(f, points, order) if isinstance(f, Network) else f.evaluate(points, order)
        axes = len(f.value_shape) + order
        return y.flatten(-axes) if axes else y[..., None]

    def _by_network(self, coefficients: Coefficients) -> dict[Network, TensorLike]:
        if coefficients is None:
            return {}
        networks = self.networks
        names = [net.name for net in self.networks]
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
        for source, component, axes in self.operations.inputs:
            known = source < len(sizes) and component < sizes[source]
            if not known or max(axes, default=0) >= self.gdim or (axes and source == CONSTANTS):
                raise ValueError("a formula reads an input that does not exist")
        if any(net.coefficients.shape[:-1] != self.constants.shape[:-1] for net in self.networks):
            raise ValueError("a formula's Functions and Constants differ in their leading shape")

    def __len__(self) -> int:
        if not self.holds_list:
            raise TypeError("Only a list of expressions can be indexed. Index the result instead.")
        return len(self.constants)

    def __getitem__(self, index: Index) -> Expression:
        """A copy of one expression of a list, or of some of them."""
        rows = selected_rows(index, len(self))
        return self.with_rows(rows, {net: net[rows] for net in self.networks})

    def with_rows(self, rows: Tensor, networks: Mapping[Network, Network]) -> Expression:
        """A copy with some rows of the Constants, and with other networks in place of its own."""
        replacements: dict[int, object] = {id(net): networks[net] for net in self.networks}
        replacements[id(self.constants)] = self.constants[rows.to(self.device)].clone()
        return copy_with(self, replacements)

    def movable(self, formulas: Formulas | None) -> Expression:
        """For the ``"original"`` body, the formula that undoes the change of the geometry."""
        cause = self._dependence_on_geometry()
        if cause is None:
            return self
        if formulas is None:
            raise ValueError(
                f"The expression contains {cause}, so its value depends on the body. Pass "
                'formulas="original" to keep the value at each material point, as for a stress '
                'of the reference configuration, or formulas="deformed" to evaluate the formula '
                "on the deformed body, as DOLFINx would after its mesh has moved."
            )
        if formulas == "original":
            return self._pulled_back()
        for field in self.fields:
            if isinstance(field, Fixed):
                raise ValueError(
                    f'An expression with {field.name} takes only formulas="original", since it '
                    "holds the values of the original cells. For those of the deformed cells, "
                    "move DOLFINx's mesh, and convert the expression then."
                )
        return self

    def _dependence_on_geometry(self) -> str | None:
        """In words, a part of the formula whose value changes when the nodes move."""
        if any(scalar.axes for scalar in self.operations.inputs):
            return "derivatives"
        if any(scalar.source == COORDINATES for scalar in self.operations.inputs):
            return "the SpatialCoordinate"
        for field in self.fields:
            if isinstance(field, Fixed):
                return field.name
            if field.is_piola_mapped:
                return f"the Piola-mapped Function {field.name!r}"
        return None

    def _pulled_back(self) -> Expression:
        """An equal expression of the same networks, which keeps its values when it is moved."""
        spaces = {
            source: field.network.space if isinstance(field, Fixed) else field.space
            for source, field in enumerate(self.fields, FIRST_FIELD)
        }
        graph = pulled_back(self.operations, self.domain, spaces, FIRST_FIELD + len(spaces))
        origin = Fixed(_coordinate_network(self.domain)).to(self.device)
        other = Expression(self.domain, graph, [*self.fields, origin], self.constants)
        other.name = self.name
        other.placed = self.placed
        other.constants = self.constants
        return other.adopt_settings(self)

    def converted(self) -> None:
        """Move the Constants along, and prepare the coordinates."""
        super().converted()
        values = b"" if self.constants.is_meta else as_array(self.constants).tobytes()
        self._fingerprint = Fingerprint(self, self.device, repr(self.operations).encode(), values)
        self.constants = self.constants.to(self.device)
        self._coordinates = self._coordinates.prepared(self.domain, self.device, self.policy)
        # torch.compile cannot follow the making of a formula.
        self._jet.formula(1, self.policy.reach > 0 or self._on_surface)

    def write_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add the Constants."""
        state[f"{prefix}constants"] = self.constants.detach().clone()

    def read_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Take the Constants."""
        constants = state.pop(f"{prefix}constants", self.constants)
        if constants.shape != self.constants.shape:
            raise RuntimeError("The state_dict comes from an expression with other Constants.")
        self.constants = in_double(constants.detach()).clone()

    def extra_repr(self) -> str:
        """Describe the expression."""
        return (
            f"{self.name!r}, value_shape={self.value_shape}, {len(self.operations.nodes)} nodes, "
            f"outside={self.outside!r}"
        )


def not_a_number(like: Tensor) -> Tensor:
    """NaN, in both parts of a complex number."""
    return like.new_tensor(complex(math.nan, math.nan) if like.is_complex() else math.nan)


def _coordinate_network(domain: Domain) -> Network:
    """The field whose coefficients are the nodes' coordinates. Collective on a shard."""
    name = "the original coordinates"
    if domain.comm is None:
        return Network(Basis(domain, node_space(domain.mesh)), domain.mesh.x.flatten(), name=name)
    from dolfinx_nn._mpi.coordinates import coordinate_shard

    return coordinate_shard(domain, name)
