"""The protocol of all models: what one declares and implements, and the calls that follow."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.basis import Basis
from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.evaluate.outside import NAN, Choice, Outside, checked_outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.geometry.regions import Region, WeightedPoints
from dolfinx_nn._core.inputs import TensorLike
from dolfinx_nn._core.pytorch import Module
from dolfinx_nn._core.space import Floats
from dolfinx_nn._models.arguments import (
    Arguments,
    Shape,
    bind,
    call_order,
    leading_shape,
    prepare,
    required,
)

Result = TypeVar("Result", Tensor, dict[str, Tensor])
"""What a model's call gives."""
Rule = Callable[[Region], WeightedPoints]
"""Gives a region's points and weights."""

_EXAMPLE_POINTS = 5
_EXAMPLE_ROWS = 3
"""They differ from each other, and from 0 and 1, which tracing treats specially."""


class BaseModel(Module, Generic[Result]):
    """All of :class:`Model` that probes, pictures and displacements are written against.

    A subclass implements :meth:`evaluate`, and declares any :attr:`arguments` and
    :attr:`named_outputs`. Calls, exports, pictures and the command read those.

    Attributes:
        domain: The mesh.
        policy: What points outside it get.
        revision: An object that is replaced whenever anything but a parameter's values changes.
    """

    def __init__(
        self,
        domain: Domain,
        value_shape: tuple[int, ...],
        name: str = "f",
        outside: Choice = "raise",
        tolerance: float = 0.0,
    ) -> None:
        super().__init__()
        self.domain = domain
        self.value_shape: Shape = value_shape
        self.name: str = name
        self.metadata: dict[str, Any] = {}
        self.policy = checked_outside(outside, tolerance)
        self.revision = object()
        domain.prepare(torch.device("cpu"), self.policy)

    @property
    def arguments(self) -> Arguments:
        """What a call takes besides the points, by name."""
        return {}

    @property
    def named_outputs(self) -> Mapping[str, Shape]:
        """If a call gives a dict: its keys, each with the shape of its value at one point."""
        return {}

    @property
    def parts(self) -> Mapping[str, BaseModel]:
        """The models that ``model[name]`` gives."""
        return {}

    # Each model has its own arguments. ``*args: Any, **kwargs: Any`` admits any such override.
    def evaluate(self, points: Points, order: int, *args: Any, **kwargs: Any) -> Result:
        """``(*batch, n, *value_shape, gdim, ...)``: values (order 0) or derivatives in ``x``.

        This is all that a subclass must implement. It gets the :attr:`arguments` by name.
        """
        raise NotImplementedError

    def call(self, points: Points, order: int, **given: TensorLike) -> Result:
        """:meth:`evaluate`, for a caller's arguments, with the caller's shape and fill value."""
        points, values = prepare(self.arguments, points, given)
        return self.finish(points, self.results(points, order, values), order)

    def results(self, points: Points, order: int, values: Mapping[str, TensorLike]) -> Result:
        """What :meth:`evaluate` gives for prepared arguments, with its shapes checked."""
        y = self.evaluate(points, order, **values)
        self._check_shapes(y, points.x.shape[0], order, values)
        return y

    def _check_shapes(
        self, y: Result, n: int, order: int, values: Mapping[str, TensorLike]
    ) -> None:
        """Refuse what :meth:`evaluate` gave for ``n`` points, unless it is as declared."""
        results: Mapping[str, Tensor] = {self.name: y} if isinstance(y, Tensor) else y
        shapes: Mapping[str, Shape] = self.named_outputs or {self.name: self.value_shape}
        if results.keys() != shapes.keys():
            raise TypeError(
                f"{type(self).__name__}.evaluate must give a dict with the keys of named_outputs, "
                f"{list(self.named_outputs)}, or a tensor if there are none."
            )
        arguments = self.arguments
        if any(arguments[name].optional for name in values):
            return
        rows = leading_shape(arguments, values)
        for name, value_shape in shapes.items():
            expected = rows + (n,) + value_shape + (self.gdim,) * order
            shape = tuple(results[name].shape)
            if len(shape) == len(expected) + 1 and self.holds_list:
                shape = shape[: len(rows)] + shape[len(rows) + 1 :]
            if shape != expected:
                raise ValueError(
                    f"{type(self).__name__}.evaluate must give {name!r} the shape {expected} "
                    f"for {n} points and order {order}, not {tuple(results[name].shape)}."
                )

    def finish(self, points: Points, y: Result, order: int) -> Result:
        """Give results the caller's shape, and fill them in outside the mesh."""
        if isinstance(y, Tensor):
            return points.finish(y, self.value_shape, order)
        shapes = self.named_outputs
        return {name: points.finish(y[name], shapes[name], order) for name in shapes}

    def domain_at(self, **values: TensorLike) -> Domain:
        """The mesh for one value of each argument, which may move it."""
        return self.current_domain()

    def dirichlet_dofs(self) -> tuple[Basis, Tensor | None]:
        """The space in which the model lies, and which of its DOFs are held."""
        raise TypeError(f"Expected a Network or a Surrogate, not {type(self).__name__}.")

    def carry(self, basis: Basis, c: Tensor, points: Points, **values: Tensor) -> Tensor:
        """Another field at located points. It moves along if the arguments move the mesh.

        Args:
            basis: Its space.
            c: Its ``(ndofs,)`` coefficients.
            points: As for :meth:`evaluate`.
            values: As for :meth:`evaluate`.
        """
        return points.field(basis, c, 0)

    def current_domain(self) -> Domain:
        """The mesh as it is now, which differs from call to call for a moved model."""
        return self.domain

    def search(self, x: TensorLike, policy: Outside | None = None) -> Points:
        """Locate points, and treat those outside as this model does unless told otherwise."""
        return self.current_domain().locate(x, policy or self.policy, self.device)

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return next(child for child in self.children() if isinstance(child, BaseModel)).device

    @property
    def holds_list(self) -> bool:
        """Whether it may be made of a list of fields, for which results have a further axis."""
        return any(child.holds_list for child in self.children() if isinstance(child, BaseModel))

    @property
    def degree(self) -> int:
        """The highest degree of its elements. It is 0 only if it is constant in each cell."""
        degrees = [1]
        for part in self.modules():
            if isinstance(part, BaseModel) and part is not self and part.domain is self.domain:
                degrees.append(part.degree)
        return max(degrees)

    def guard_displacement(self, check: Callable[[], None]) -> Tensor | float:
        """Zero. A derivative of it in a displacement calls ``check``, which may raise."""
        return 0.0

    def tag_table(self) -> Floats | None:
        """Of tags: those of this rank's cells, ``(ncells, 1)``, or of their facets. Collective."""
        return None

    @property
    def eps(self) -> float:
        """Machine epsilon of the coarsest coefficients. A user's modules do not count."""
        dtypes = {torch.float64}
        for part in self.modules():
            if isinstance(part, BaseModel):
                dtypes.update(p.dtype for p in part.parameters(recurse=False))
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    @property
    def gdim(self) -> int:
        """Number of coordinates of a point."""
        return self.domain.kind.gdim

    @property
    def is_shard(self) -> bool:
        """Whether each MPI rank holds one part of the model."""
        return self.domain.comm is not None

    @property
    def bounds(self) -> Tensor:
        """``(2, gdim)``: the lower and upper corner of a box that holds the whole mesh."""
        return torch.tensor(self.current_domain().bounds)

    @property
    def outside(self) -> Choice:
        """What points outside get: ``"raise"``, ``"nan"``, ``"nearest"`` or a number. Settable."""
        return self.policy.choice

    @outside.setter
    def outside(self, choice: Choice) -> None:
        self.policy = checked_outside(choice, self.tolerance)
        self.converted()

    @property
    def tolerance(self) -> float:
        """Within this distance of the mesh, a point gets the closest point's value. Settable."""
        return self.policy.tolerance

    @tolerance.setter
    def tolerance(self, distance: float) -> None:
        self.policy = checked_outside(self.outside, distance)
        self.converted()

    def forward(self, *args: Any, **kwargs: Any) -> Result:
        """``(*batch, ..., *value_shape)``: the values at the ``(..., gdim)`` points ``x``.

        Raises:
            ValueError: If a point lies outside the mesh, unless ``outside`` allows it.
        """
        given = bind(self.arguments, args, kwargs, points=True)
        return self.call(self.search(given.pop("x")), 0, **given)

    def grad(self, *args: Any, **kwargs: Any) -> Result:
        """``(*batch, ..., *value_shape, gdim)``: the gradient, tangential on a surface."""
        given = bind(self.arguments, args, kwargs, points=True)
        return self.call(self.search(given.pop("x")), 1, **given)

    def locate(self, x: TensorLike) -> Tensor:
        """``(...)``: the cell of each point, or -1 beyond ``tolerance`` of the mesh."""
        points = self.search(x, NAN._replace(tolerance=self.tolerance))
        return points.cells.reshape(points.shape)

    def example_inputs(self) -> dict[str, Tensor]:
        """Valid inputs of a call, by name and in order."""
        region = self.current_domain().region(None, None, False)
        sampled = region.sample(_EXAMPLE_POINTS, False, np.random.default_rng(0)).x
        x = torch.from_numpy(sampled).to(self.device)
        inputs = {"x": x}
        for name, argument in required(self.arguments).items():
            count = len(x) if argument.broadcasts else _EXAMPLE_ROWS
            inputs[name] = x.new_tensor(argument.example).expand(count, *argument.shape).clone()
        return {name: inputs[name] for name in call_order(self.arguments) if name in inputs}

    def sample(
        self,
        n: int,
        *,
        per_cell: bool = False,
        cells: TensorLike | None = None,
        facets: TensorLike | None = None,
        boundary: bool = False,
        normals: bool = False,
        generator: torch.Generator | None = None,
        dtype: torch.dtype = torch.float64,
    ) -> tuple[Tensor, ...]:
        """Draw random points, uniformly by volume unless ``per_cell`` is set.

        Args:
            n: How many. A shard draws them in its part of the region, or none if it has no part.
            per_cell: Give each cell or facet equally many, so that small ones get their share.
            cells: Draw in these cells only. With ``facets`` or ``boundary``, they choose the side:
                a facet is taken in the one of them that has it, and left out if none does.
            facets: Draw on these facets: ``(m, 2)`` pairs of a cell and one of its local facets,
                as :func:`entities` gives them. The points evaluate in that cell.
                On facets or the boundary, the call is collective on a shard.
            boundary: Draw on the whole boundary.
            normals: Also give the facets' unit normals, out of the cells that name them.
            generator: The source of randomness. By default, PyTorch's global one.
            dtype: That of the results. Float32 points are rounded towards their own cells.

        Returns:
            Points ``(n, gdim)``, and weights ``(n,)`` that sum to the region's measure. With
            ``normals``, those ``(n, gdim)`` come third.
        """
        where = "cpu" if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=where))
        rng = np.random.default_rng(seed)

        def draw(region: Region) -> WeightedPoints:
            count = 0 if self.is_shard and not len(region) else n
            return region.sample(count, per_cell, rng)

        return self.weighted_points(draw, cells, facets, boundary, normals, dtype)

    def quadrature(
        self,
        degree: int,
        *,
        cells: TensorLike | None = None,
        facets: TensorLike | None = None,
        boundary: bool = False,
        normals: bool = False,
        dtype: torch.dtype = torch.float64,
    ) -> tuple[Tensor, ...]:
        """Points and weights that integrate piecewise polynomials exactly on affine cells.

        Args:
            degree: Their degree; on quadrilaterals and hexahedra, along each axis.
            cells: As for :meth:`sample`.
            facets: As for :meth:`sample`.
            boundary: As for :meth:`sample`.
            normals: As for :meth:`sample`.
            dtype: As for :meth:`sample`.

        Returns:
            Points ``(n, gdim)``, positive weights ``(n,)``, and any normals ``(n, gdim)``.
        """
        rule = partial(Region.quadrature, degree=degree)
        return self.weighted_points(rule, cells, facets, boundary, normals, dtype)

    def weighted_points(
        self,
        rule: Rule,
        cells: TensorLike | None,
        facets: TensorLike | None,
        boundary: bool,
        normals: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:
        """The result of :meth:`sample` or :meth:`quadrature`."""
        if dtype not in (torch.float64, torch.float32):
            raise TypeError(f"dtype must be torch.float64 or torch.float32, not {dtype}.")
        on_facets = facets is not None or boundary
        if normals and not on_facets:
            raise ValueError("Normals are those of facets. Pass facets or boundary=True too.")
        x, weights, made = rule(self.region(cells, facets, boundary))
        # The user of a float32 model is likely to cast the points.
        if dtype == torch.float32 or (on_facets and self.eps > torch.finfo(dtype).eps):
            x = self.domain.for_float32(x, on_facets, strict=dtype == torch.float32)
        arrays = [x, weights]
        if normals and made is not None:
            arrays.append(self.domain.normals(made))
        return tuple(torch.from_numpy(array).to(self.device, dtype) for array in arrays)

    def region(self, cells: TensorLike | None, facets: TensorLike | None, boundary: bool) -> Region:
        """The region that the arguments of :meth:`sample` name."""
        return self.current_domain().region(cells, facets, boundary)

    def adopt_settings(self, other: BaseModel) -> Self:
        """Take another model's metadata and treatment of outside points."""
        self.metadata = copy.deepcopy(other.metadata)
        self.policy = other.policy
        self.converted()
        return self

    def converted(self) -> None:
        """Prepare the domain for the present device and treatment of outside points."""
        self.domain.prepare(self.device, self.policy)
        self.revision = object()
