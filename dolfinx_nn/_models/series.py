"""A field in space and time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar, overload

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.inputs import TensorLike
from dolfinx_nn._core.pytorch import is_eager
from dolfinx_nn._models.arguments import Arguments
from dolfinx_nn._models.composite import Composite
from dolfinx_nn._models.expression import Expression
from dolfinx_nn._models.fingerprint import Fingerprint
from dolfinx_nn._models.graphs import DofGraph
from dolfinx_nn._models.model import Formulas
from dolfinx_nn._models.network import Index, Network, selected_rows
from dolfinx_nn._models.time.append import SpareRows, append_steps
from dolfinx_nn._models.time.interpolation import interpolate, interpolate_number
from dolfinx_nn._models.time.times import Times

if TYPE_CHECKING:
    from ufl.core.expr import Expr

Step = TypeVar("Step", Network, Expression)


class Series(Composite[Tensor], Generic[Step]):
    """A field that is linear in time between its steps. ``to_torch(us, times=t)`` makes one.

    Attributes:
        steps: All steps as one model, whose coefficients and results have a leading axis.
    """

    def __init__(self, steps: Step, times: TensorLike) -> None:
        super().__init__(steps.domain, steps.value_shape, steps.name)
        self.steps: Step = steps
        self.timeline = Times(times)
        self.is_part = False
        self._spare = SpareRows()
        table = steps.constants if isinstance(steps, Expression) else steps.coefficients
        if table.shape[:-1] != (len(self),):
            raise ValueError(f"There are {len(self)} times for {len(table)} steps.")
        self.converted()

    @property
    def arguments(self) -> Arguments:
        """The time ``t``."""
        return self.timeline.arguments

    @property
    def times(self) -> Tensor:
        """``(nsteps,)`` float64: a copy of the steps' times."""
        return torch.tensor(self.timeline.values, device=self.device)

    @property
    def device(self) -> torch.device:
        """Where the steps are."""
        return self.steps.device

    @property
    def holds_list(self) -> bool:
        """The steps give the results no axis."""
        return False

    @property
    def coefficients(self) -> Tensor:
        """``(nsteps, ndofs)``: the parameter of a series of Functions."""
        return self.steps.get_parameter("coefficients")

    @property
    def networks(self) -> list[Network]:
        """The networks that have a row for each step."""
        return [self.steps] if isinstance(self.steps, Network) else self.steps.networks

    @property
    def degree(self) -> int:
        """That of the steps."""
        return self.steps.degree

    def graph(self) -> DofGraph:
        """That of a series of Functions."""
        return self.steps.graph()

    def __len__(self) -> int:
        return self.timeline.count

    @overload
    def __getitem__(self, index: int) -> Step: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> Series[Step]: ...
    @overload
    def __getitem__(self, index: Index) -> Step | Series[Step]: ...
    def __getitem__(self, index: Index) -> Step | Series[Step]:
        """A copy of one step. A slice, a list or a mask gives a series of those, at their times."""
        rows = selected_rows(index, len(self))
        return self.with_rows(rows, {net: net[rows] for net in self.networks})

    def with_rows(self, rows: Tensor, networks: Mapping[Network, Network]) -> Step | Series[Step]:
        """``self[rows]``, given the same rows of each of its networks."""
        if isinstance(self.steps, Network):
            steps = networks[self.steps]
        else:
            steps = self.steps.with_rows(rows, networks)
        part = Series(steps, self.timeline.values[rows.numpy()]) if rows.ndim else steps
        part.name = self.name
        return part.adopt_settings(self)

    def append(self, u: Expr, t: float) -> None:
        """Add a copy of a Function's or an expression's present values as a last step. Collective.

        The parameters are new tensors afterwards, so make an optimiser after the last step.

        Raises:
            ValueError: If it is not in the space of the other steps, or ``t`` is not later.
        """
        if self.is_part:
            raise TypeError("This series is one of several named fields. Append to those.")
        self.append_together([self], [u], t)

    @staticmethod
    def append_together(series: Sequence[Series], fields: Sequence[Expr], t: float) -> None:
        """Give series that have the same times one step each. If any is refused, none changes."""
        steps = [(one.name, one.steps, u) for one, u in zip(series, fields)]
        timeline = append_steps(steps, series[0].timeline, t, series[0]._spare)
        for one in series:
            one.timeline = timeline
            one.converted()

    def forward(self, x: TensorLike, t: TensorLike | None = None) -> Tensor:
        """``(..., *value_shape)``: the values at points and times that broadcast together.

        Raises:
            ValueError: If a point or a time is out of range, unless ``outside`` allows it.
        """
        points = self.search(x)
        return self.call(points, 0) if t is None else self.call(points, 0, t=t)

    def call(self, points: Points, order: int, **given: TensorLike) -> Tensor:
        """As for any model. A time that is a number needs no tensor, which saves microseconds."""
        t = given.get("t")
        if isinstance(t, int | float) and is_eager():
            self._fingerprint.check(self, "times")
            y = interpolate_number(self.steps, self.timeline, points, order, t)
            if y is not None:
                return points.finish(y, self.value_shape, order)
        return super().call(points, order, **given)

    def evaluate(self, points: Points, order: int, t: Tensor) -> Tensor:
        """The field or its derivatives in ``x`` at located points."""
        self._fingerprint.check(self, "times")
        return interpolate(self.steps, self.timeline, points, order, t)

    def movable(self, formulas: Formulas | None) -> Series[Step]:
        """The series of what the steps give."""
        steps = self.steps.movable(formulas)
        if steps is self.steps:
            return self
        other = Series(steps, self.timeline.values)
        other.name = self.name
        return other.adopt_settings(self)

    def converted(self) -> None:
        """Prepare the times too, and treat points outside alike in the steps."""
        super().converted()
        self.timeline.on(self.device)
        self._fingerprint = Fingerprint(self, self.device, self.timeline.values.tobytes())
        self.steps.policy = self.policy
        self.steps.converted()

    def write_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add the times."""
        state[f"{prefix}times"] = self.times

    def read_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Take the times. With another number of steps, the coefficients are refused."""
        self.timeline = self.timeline.from_state(state, prefix)

    def extra_repr(self) -> str:
        """Describe the times."""
        return f"{len(self)} steps from t={self.timeline.first:g} to {self.timeline.last:g}"
