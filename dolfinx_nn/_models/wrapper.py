"""A model that is built around another."""

from __future__ import annotations

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.basis import Basis
from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.evaluate.tables import to_tensor
from dolfinx_nn._core.geometry.regions import Region
from dolfinx_nn._core.inputs import TensorLike, as_tensor
from dolfinx_nn._core.space import Floats
from dolfinx_nn._models.arguments import Arguments, Shape, required
from dolfinx_nn._models.graphs import DofGraph, graph_of
from dolfinx_nn._models.model import Model, Moved
from dolfinx_nn._models.time.times import is_beyond

_RESERVED = frozenset(
    "x y z X Y Z time u model grad points order path name component slice bounds axes cmap limits "
    "degree cells facets boundary shape norm basis c".split()
)
"""The names that calls, exports, the command and the like take beside a model's arguments."""


class Wrapper(Model[Tensor]):
    """It shares the inner model's mesh, device and treatment of outside points.

    Args:
        inner: The model.
        attribute: The name under which it becomes a submodule.

    Attributes:
        added_arguments: What a subclass's call takes after the inner model's arguments.
    """

    added_arguments: Arguments = {}

    def __init__(self, inner: Model[Tensor], attribute: str = "field") -> None:
        if isinstance(inner, Moved):
            raise TypeError(
                "A moved model's mesh changes, so no other can be built around it. Build that "
                "around the original, and move the result; or pass the frozen() copy."
            )
        if inner.named_outputs:
            raise TypeError(
                f"{type(self).__name__} is built around one field, and this model has several. "
                f"Pass model[name], for one of {list(inner.named_outputs)}."
            )
        if reserved := _RESERVED.intersection(self.added_arguments):
            raise ValueError(f"A model's argument cannot be called {min(reserved)!r}. Rename it.")
        twice = [name for name in self.added_arguments if name in required(inner.arguments)]
        if twice:
            raise ValueError(
                f"{type(self).__name__} adds the argument {twice[0]}, which its inner model takes "
                "already. A call could not tell the two apart."
            )
        # The base class sets the policy before a submodule can be added. A tuple can be set now.
        self._inner = (inner,)
        super().__init__(inner.domain, inner.value_shape, inner.name, *inner.policy)
        self.add_module(attribute, inner)
        self.metadata = copy.deepcopy(inner.metadata)

    @property
    def inner(self) -> Model[Tensor]:
        """The model that this one is built around."""
        return self._inner[0]

    @property
    def arguments(self) -> Arguments:
        """Those that the inner model needs, and then the added ones."""
        return {**required(self.inner.arguments), **self.added_arguments}

    @property
    def device(self) -> torch.device:
        """Where the inner model computes."""
        return self._inner[0].device

    @property
    def bounds(self) -> Tensor:
        """The inner model's box."""
        return self.inner.bounds

    @property
    def policy(self) -> Outside:
        """The inner model's treatment of outside points."""
        return self._inner[0].policy

    @policy.setter
    def policy(self, policy: Outside) -> None:
        self._inner[0].policy = policy

    def policy_at(self, points: Points) -> Outside:
        """This model's policy or, at the points of a moved model around it, that model's."""
        return self.policy if points.motion is None else points.outside

    def results(self, points: Points, order: int, values: Mapping[str, TensorLike]) -> Tensor:
        """As for any model, with the fill value for a time beyond the inner model's steps.

        :meth:`evaluate` gets the first step's time instead, so it never computes with that value.
        """
        fill = self.policy_at(points).fill
        steps = self._inner_steps
        if fill is None or steps is None:
            return super().results(points, order, values)
        t = as_tensor(values["t"]).to(points.x.device)
        first = float(steps[0])
        beyond = is_beyond(t, first, float(steps[-1]))
        within = torch.where(beyond, t.new_tensor(first), t)
        y = super().results(points, order, {**values, "t": within})

        def filled(y: Tensor, value_shape: Shape) -> Tensor:
            rows = beyond.reshape(-1, *[1] * (len(value_shape) + order))
            return torch.where(rows, y.new_tensor(0.0 if order else fill), y)

        if isinstance(y, Tensor):
            return filled(y, self.value_shape)
        return {name: filled(y[name], shape) for name, shape in self.named_outputs.items()}

    @property
    def _inner_steps(self) -> Floats | None:
        """The steps' times, if this model's ``t`` is the inner model's."""
        time = self.arguments.get("t") if "t" in self.inner.arguments else None
        return None if time is None else time.steps

    def search(self, x: TensorLike, policy: Outside | None = None) -> Points:
        """Locate points as the inner model does."""
        return self._inner[0].search(x, policy)

    def locate(self, x: TensorLike) -> Tensor:
        """The cells as the inner model gives them."""
        return self.inner.locate(x)

    def region(self, cells: TensorLike | None, facets: TensorLike | None, boundary: bool) -> Region:
        """A region as the inner model gives it."""
        return self.inner.region(cells, facets, boundary)

    def domain_at(self, **values: TensorLike) -> Domain:
        """That of the inner model."""
        own = {name: values[name] for name in required(self.inner.arguments)}
        return self.inner.domain_at(**own)

    def graph(self) -> DofGraph:
        """That of the inner model's space, unless the arguments move its mesh."""
        self.region(None, None, False)
        return graph_of(self.dirichlet_dofs()[0], self.device)

    def dirichlet_dofs(self) -> tuple[Basis, Tensor | None]:
        """Those of the inner model, if this one's values have the same shape."""
        if self.named_outputs or self.value_shape != self.inner.value_shape:
            return super().dirichlet_dofs()
        return self.inner.dirichlet_dofs()

    def carry(self, basis: Basis, c: Tensor, points: Points, **values: Tensor) -> Tensor:
        """Another field, moved along as the inner model moves it."""
        own = {name: values[name] for name in required(self.inner.arguments)}
        return self.inner.carry(basis, c, points, **own)


class MeshPointWrapper(Wrapper):
    """A wrapper whose values depend on where its points lie on the original mesh."""

    needs_original_mesh = True

    def mesh_points(self, points: Points) -> Tensor:
        """``(n, gdim)``: where on the original mesh the inner model's values come from.

        Unlike ``points.x``, these are the closest points for ``outside="nearest"``, and keep their
        values when the model is moved.
        """
        nodes = to_tensor(self.domain.mesh.x, points.x.device).flatten()
        return points.field(self.domain.node_basis, nodes, 0)
