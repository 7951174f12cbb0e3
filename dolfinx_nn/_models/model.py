"""The class of all models, and the moved model that each of them can make of itself."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, KeysView, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Literal,
    NoReturn,
    Protocol,
    Self,
    TypeVar,
    cast,
    get_args,
)

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.basis import Basis
from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.geometry.regions import Region
from dolfinx_nn._core.inputs import TensorLike
from dolfinx_nn._core.pytorch import untraced
from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._models.arguments import Arguments, Shape, prepare
from dolfinx_nn._models.base import BaseModel, Result, Rule
from dolfinx_nn._models.deformation import (
    Deformation,
    Displacement,
    MovedProbe,
    check_displacement,
    uncompiled,
)
from dolfinx_nn._models.graphs import DofGraph
from dolfinx_nn._models.grids import on_grid
from dolfinx_nn._models.guard import guarded
from dolfinx_nn._models.moving import Body
from dolfinx_nn._models.moving_rules import following_nodes
from dolfinx_nn._models.probe import Probe

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pyvista import UnstructuredGrid
    from ufl.core.expr import Expr

M = TypeVar("M", bound="Model")
Formulas = Literal["original", "deformed"]
"""To which body the derivatives and coordinates in a moved formula refer."""


class Model(BaseModel[Result]):
    """A function on a mesh, as a PyTorch module.

    Points are float32 or float64 tensors or array-likes of shape ``(..., gdim)``, or ``(..., 3)``
    padded with zeros. Some models take further arguments, such as a time. On a shard, every call
    that takes points is collective.

    Attributes:
        name: The field's name.
        value_shape: Shape of its value at one point.
        metadata: Anything about it that JSON can hold, such as its units. Files keep it.
    """

    equals_parent: ClassVar[bool] = False
    """Set by a class whose own methods give its parent's values. A file may hold it as that."""

    @property
    def needs_original_mesh(self) -> bool:
        """Whether it reads coordinates or integrals of its mesh, which a moved copy would lack."""
        return False

    def at(self, x: TensorLike) -> Probe[Result]:
        """Search for points once, to evaluate there many times."""
        return Probe(self, x)

    def moved(self, displacement: Displacement, *, formulas: Formulas | None = None) -> Moved[Self]:
        """This model on the mesh with displaced nodes, differentiable in the displacement.

        Args:
            displacement: A vector model, or any module or function of ``(n, gdim)`` points.
            formulas: Needed for an expression whose value depends on the geometry, as one with
                derivatives or coordinates does. With ``"original"``, each material point keeps its
                value. With ``"deformed"``, the formula is evaluated anew on the deformed body.

        Raises:
            ValueError: If it folds the mesh, or if ``formulas`` is needed.
        """
        return Moved(self, displacement, formulas, Deformation())

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        name: str | None = None,
        component: int | str | None = None,
        slice: str | None = None,
        bounds: TensorLike | None = None,
        axes: Axes | None = None,
        cmap: str | None = None,
        limits: tuple[float, float] | None = None,
        **arguments: TensorLike,
    ) -> Figure:
        """Draw the model. In 3D, that shows the body's surface. Collective for a shard.

        Args:
            path: A file to write, whose suffix gives the format. A notebook shows the result.
            name: One of the named fields. By default, each gets a panel.
            component: Its name, such as ``"xy"``. Or its position in the flattened value, in which
                real and imaginary parts count separately. By default, the magnitude.
            slice: In 3D, a plane to show instead: ``"y=0.3"``, or ``"y"`` for the middle.
            bounds: ``(2, gdim)`` corners of the box to show. By default, the whole mesh.
            axes: Matplotlib axes to draw one panel into.
            cmap: The name of a colour map.
            limits: The values at its ends.
            arguments: One value of each of the model's arguments, such as ``mu``. A series shows
                its last step unless it gets ``t``.
        """
        # Matplotlib is optional.
        from dolfinx_nn._models.plot import PlotOptions, plot

        units = self.metadata.get("units")
        options = PlotOptions(component, slice, bounds, axes, cmap, limits, units)
        return plot(self.part(name), arguments, options, path)

    def to_pyvista(
        self,
        *,
        degree: int | None = None,
        cells: TensorLike | None = None,
        facets: TensorLike | None = None,
        boundary: bool = False,
        **arguments: TensorLike,
    ) -> UnstructuredGrid:
        """The mesh with the fields and tags, for PyVista. Collective for a shard's own cells.

        Args:
            degree: That of its Lagrange cells. By default, the highest of the fields and the mesh.
            cells: Only this region, as for :meth:`sample`.
            facets: As for :meth:`sample`. The grid then has the tags of facets too.
            boundary: As for :meth:`sample`.
            arguments: As for :meth:`plot`.
        """
        # PyVista is optional.
        from dolfinx_nn._models.unstructured import to_pyvista

        return to_pyvista(self, arguments, degree, cells, facets, boundary)

    def grid(
        self, shape: int | Sequence[int], bounds: TensorLike | None = None, **arguments: TensorLike
    ) -> tuple[Result, Tensor]:
        """The values on a regular grid, with their derivatives. Collective for a shard.

        Args:
            shape: The number of points along x, y and z, or one number for all.
            bounds: ``(2, gdim)``: the first and the last point. By default, :attr:`bounds`.
            arguments: Those of a call, such as ``t`` or ``mu``. Several times add a leading axis.

        Returns:
            ``(*batch, *shape, *value_shape)`` values, and a mask of the points in the body. The
            others follow :attr:`outside`, but get 0 where that would raise. If ``mu`` moves the
            mesh, the mask has a leading axis too.
        """
        return on_grid(self, shape, bounds, arguments)

    def graph(self) -> DofGraph:
        """The points of its DOFs, and the edges between them. An expression has none."""
        raise TypeError(
            "Only a model of one space has DOFs, and so a graph. Of named fields, take one. Of an "
            "expression, take one of its networks."
        )

    def __bool__(self) -> bool:
        """Python would otherwise ask for the length, which only lists have."""
        return True

    @property
    def parts(self) -> Mapping[str, Model]:
        """The models that ``model[name]`` gives."""
        return {}

    def part(self, name: str | None) -> Model:
        """One of the :attr:`parts`, or the whole model for its own name or for none."""
        if name is None or (name == self.name and not self.named_outputs):
            return self
        parts = self.parts
        if name not in parts:
            raise ValueError(f"There is no field {name!r}, but only {list(parts) or [self.name]}.")
        return parts[name]

    def movable(self, formulas: Formulas | None) -> Model[Result]:
        """This model, or one with the same parameters, whose values on a moved mesh are as asked.

        Raises:
            ValueError: If they depend on a choice that was not made, or that it cannot follow.
        """
        for child in self.children():
            if isinstance(child, Model) and child.movable(formulas) is not child:
                raise ValueError(f'{type(self).__name__} takes only formulas="deformed".')
        return self

    def on_body(self, body: Body) -> Self:
        """A copy with the same coefficients on a moved mesh."""
        replacements: dict[int, object] = {id(self.domain): body.domain}
        for part in self.modules():
            if isinstance(part, Model) and part.needs_original_mesh:
                raise TypeError(
                    f"A moved {type(part).__name__} model cannot be frozen or saved, since it "
                    "needs the original mesh. Save the model and its displacement, or export it "
                    "to ONNX."
                )
            if isinstance(part, Model) and part.domain is self.domain:
                replacements |= {id(basis): body.basis(basis) for basis in part.own_bases()}
        return copy_with(self, replacements)

    def own_bases(self) -> list[Basis]:
        """The spaces that this model holds itself, and not through a submodule."""
        return []

    def for_saving(self) -> Model:
        """The model that a file holds for this one."""
        return self


class _Parts(Protocol):
    """What a :class:`Moved` model passes on, if its field has it."""

    times: Tensor
    tags: Mapping[str, Model]

    def __getitem__(self, key: str | slice | TensorLike, /) -> Model: ...

    def __len__(self) -> int: ...

    def find(self, *values: int) -> Ints: ...

    def append(self, u: Expr | Mapping[str, Expr], t: float, /) -> None: ...


class Moved(Model, Generic[M]):
    """A model on its mesh with displaced nodes. :meth:`Model.moved` makes one.

    It follows the displacement's parameters: each call evaluates the displacement at the nodes,
    and prepares the mesh again if they have changed. On a shard, ``sample``, ``quadrature`` and
    ``bounds`` are therefore collective.

    Attributes:
        field: The model on the original mesh.
        displacement: From ``(n, gdim)`` points of the original mesh to their displacements.
    """

    def __init__(
        self,
        field: M,
        displacement: Displacement,
        formulas: Formulas | None,
        deformation: Deformation,
    ) -> None:
        super().__init__(field.domain, field.value_shape, field.name)
        check_displacement(displacement)
        if formulas is not None and formulas not in get_args(Formulas):
            raise ValueError(f'formulas must be "original" or "deformed", not {formulas!r}.')
        self.field = field
        self.displacement = displacement
        self._formulas = formulas
        self._deformation = deformation
        self._movable = _MovableCache()
        self._movable.get(field, formulas)
        self.adopt_settings(field)
        self._update()

    @property
    def device(self) -> torch.device:
        """Where the model computes."""
        return self.field.device

    @property
    def arguments(self) -> Arguments:
        """Those of the field."""
        return self.field.arguments

    @property
    def named_outputs(self) -> Mapping[str, Shape]:
        """Those of the field."""
        return self.field.named_outputs

    @property
    def parts(self) -> Mapping[str, Model]:
        """The field's parts, on the same body."""
        return {name: self[name] for name in self.field.parts}

    def __getitem__(self, key: str | slice | TensorLike) -> Any:
        """A named field, a set of tags or some steps, on the same body."""
        part = cast(_Parts, self.field)[key]
        moved = Moved(part, self.displacement, self._formulas, self._deformation)
        moved.policy = self.policy
        moved.converted()
        return moved

    def __len__(self) -> int:
        return len(cast(_Parts, self.field))

    @property
    def degree(self) -> int:
        """That of the field."""
        return self.field.degree

    def guard_displacement(self, check: Callable[[], None]) -> Tensor | float:
        """Zero, made from the volume of a displaced cell. Collective on a shard."""
        _, weights = self.quadrature(0, cells=[0])
        return 0.0 * guarded(weights, check).sum()

    def tag_table(self) -> Floats | None:
        """That of the field."""
        return self.field.tag_table()

    def graph(self) -> DofGraph:
        """The field's graph, on the body as it is now. A derivative of its points raises."""
        graph = self.frozen().graph()
        return graph._replace(points=graph.points + self.guard_displacement(_refuse_derivative))

    @property
    def times(self) -> Tensor:
        """The times of the field's steps."""
        return cast(_Parts, self.field).times

    @property
    def tags(self) -> Mapping[str, Model]:
        """The tags among named fields, on the same body."""
        return {name: self[name] for name in cast(_Parts, self.field).tags}

    def keys(self) -> KeysView[str]:
        """The names of a call's results, if it gives a dict."""
        return self.named_outputs.keys()

    def find(self, *values: int) -> Ints:
        """The cells or facets that have any of these tags, if the field is a set of tags."""
        return cast(_Parts, self.field).find(*values)

    def append(self, u: Expr | Mapping[str, Expr], t: float) -> None:
        """Add a step of the original mesh to the field, as :meth:`Series.append` does."""
        cast(_Parts, self.field).append(u, t)

    def frozen(self) -> M:
        """A copy of the field on the body as it is now, which no longer has the displacement."""
        body, _ = self._update()
        other = self._movable.get(self.field, self._formulas).on_body(body)
        other.name = self.name
        return cast(M, other.adopt_settings(self))

    def for_saving(self) -> Model:
        """The frozen copy."""
        return self.frozen()

    def movable(self, formulas: Formulas | None) -> NoReturn:
        """Refuse a second displacement."""
        raise TypeError("The model has been moved already. Move its frozen() copy instead.")

    def weighted_points(
        self,
        rule: Rule,
        cells: TensorLike | None,
        facets: TensorLike | None,
        boundary: bool,
        normals: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, ...]:
        """Points, weights and normals that follow the displacement, with their derivatives."""
        body, nodes = self._update()
        on_facets = normals or facets is not None or boundary
        fixed = super().weighted_points(rule, cells, facets, boundary, on_facets, dtype)
        return following_nodes(body.domain, nodes, *fixed)[: 3 if normals else 2]

    def following(self, x: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Any points and weights within the cells, with their derivatives in the displacement."""
        body, nodes = self._update()
        return following_nodes(body.domain, nodes, x, weights)

    def projectors(self, points: Points) -> Tensor:
        """Those of the body, with their derivatives in the displacement."""
        body, nodes = self._update()
        return body.carry(points, nodes).field(body.domain.node_basis, nodes.flatten(), 1)

    def region(self, cells: TensorLike | None, facets: TensorLike | None, boundary: bool) -> Region:
        """A region of the body that :meth:`weighted_points` has just brought up to date."""
        return self.domain.region(cells, facets, boundary)

    def current_domain(self) -> Domain:
        """The body for the present displacement."""
        return self._update()[0].domain

    def at(self, x: TensorLike) -> Probe:
        """Search for points once for each shape that the body takes."""
        return MovedProbe(self, x)

    @uncompiled
    def search(self, x: TensorLike, policy: Outside | None = None) -> Points:
        """Locate points in the body as it is now."""
        return super().search(x, policy)

    @uncompiled
    def evaluate(self, points: Points, order: int, **values: Tensor) -> Tensor | dict[str, Tensor]:
        """The field or its derivatives at located points."""
        field = self._movable.get(self.field, self._formulas)
        return field.evaluate(self._carried(points), order, **values)

    @uncompiled
    def call(self, points: Points, order: int, **given: TensorLike) -> Tensor | dict[str, Tensor]:
        """As for any model, but the points are searched again if the body has moved."""
        points, values = prepare(self.arguments, points, given)
        points = self._carried(points)
        field = self._movable.get(self.field, self._formulas)
        return self.finish(points, field.results(points, order, values), order)

    def _carried(self, points: Points) -> Points:
        """The points in the present body, at which fields get derivatives in the displacement."""
        body, nodes = self._update()
        if points.domain is not body.domain:
            points = body.domain.locate(points.given, points.outside, self.device)
        return body.carry(points, nodes)

    @uncompiled
    def _update(self) -> tuple[Body, Tensor]:
        body, nodes = self._deformation.update(self.field.domain, self.displacement, self.device)
        self.domain = body.domain
        return body, nodes


def _refuse_derivative() -> NoReturn:
    raise RuntimeError(
        "The points of a moved model's graph have no derivative in the displacement. Detach them, "
        "or evaluate the displacement at the points of the original graph."
    )


class _MovableCache:
    """Keeps a model's ``movable`` until any part of it changes. A copy starts afresh."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._revisions: list[object] = []

    def get(self, model: Model, formulas: Formulas | None) -> Model:
        if self._model is model:
            return model
        (changed,) = model.domain.agree("moving a formula", _revisions(model) != self._revisions)
        if changed or self._model is None:
            with untraced():
                self._model = model.movable(formulas)
            self._revisions = _revisions(model)
        return self._model

    def __reduce__(self) -> tuple[type[_MovableCache], tuple[()]]:
        return _MovableCache, ()


def _revisions(model: Model) -> list[object]:
    return [part.revision for part in model.modules() if isinstance(part, Model)]


def copy_with(model: M, replacements: Mapping[int, object]) -> M:
    """A deep copy, in which other objects stand for those with some ``id``."""
    other = copy.deepcopy(model, dict(replacements))
    for part in other.modules():
        if isinstance(part, Model):
            part.converted()
    return other


def check_whole(model: object) -> None:
    """Refuse anything but a model that holds all of its cells."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a model from to_torch, not {type(model).__name__}.")
    if model.is_shard:
        raise TypeError("This takes no shard. Pass net.local() or net.gather().")
