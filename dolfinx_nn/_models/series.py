"""A field in space and time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

import torch
from torch import Tensor

from dolfinx_nn._evaluate.points import Points
from dolfinx_nn._evaluate.task import Blend
from dolfinx_nn._inputs import TensorLike
from dolfinx_nn._models.composite import Composite
from dolfinx_nn._models.expression import Expression
from dolfinx_nn._models.growth import Spare
from dolfinx_nn._models.network import Network
from dolfinx_nn._models.times import Intervals, Times, as_times, broadcast, fill
from dolfinx_nn._optional import needs_dolfinx
from dolfinx_nn._torch import is_eager

if TYPE_CHECKING:
    from ufl.core.expr import Expr

Step = TypeVar("Step", Network, Expression)


class Series(Composite, Generic[Step]):
    """A field that is linear in time between its steps. ``to_torch(us, times=t)`` makes one.

    Attributes:
        steps: All steps as one model, whose coefficients and results have a leading axis.
    """

    arguments = ("t",)

    def __init__(self, steps: Step, times: TensorLike) -> None:
        super().__init__(steps.domain, steps.value_shape, steps.name)
        self.steps: Step = steps
        self.timeline, self.spare, self.named = Times(times), Spare(), False
        table = steps.constants if isinstance(steps, Expression) else steps.coefficients
        if table.shape[:-1] != (len(self),):
            raise ValueError(f"There are {len(self)} times for {len(table)} steps.")

    @property
    def times(self) -> Tensor:
        """``(nsteps,)`` float64: a copy of the steps' times."""
        return torch.tensor(self.timeline.values, device=self.device)

    @property
    def coefficients(self) -> Tensor:
        """``(nsteps, ndofs)``: the parameter of a series of Functions."""
        return self.steps.coefficients  # type: ignore[return-value]

    def __len__(self) -> int:
        return self.timeline.count

    def __getitem__(self, index: int) -> Step:
        """One step."""
        step = self.steps[index].adopt_settings(self)
        step.name = self.name
        return step

    def append(self, u: Expr, t: float) -> None:
        """Add a copy of a Function's or an expression's present values as a last step. Collective.

        The parameters are new tensors afterwards, so make an optimiser after the last step.

        Raises:
            ValueError: If it is not in the space of the other steps, or ``t`` is not later.
        """
        if self.named:
            raise TypeError("This series is one of several named fields. Append to those.")
        with needs_dolfinx("Appending a step"):
            from dolfinx_nn._dolfinx.steps import append
        append([(self, u)], t)

    def forward(self, x: TensorLike, t: TensorLike | float | None = None) -> Tensor:
        """``(..., *value_shape)``: the values at points and times that broadcast together.

        Raises:
            ValueError: If a point or a time is out of range, unless ``outside`` allows it.
        """
        return self.call(self.search(x), 0, t)

    def call(self, points: Points, order: int, t: TensorLike | float | None = None) -> Tensor:
        """:meth:`evaluate`, with the shape of the points and times, and the fill value."""
        return super().call(broadcast(points, t), order, t)

    def evaluate(self, points: Points, order: int, t: TensorLike | float | None = None) -> Tensor:
        """The field or its derivatives in ``x`` at located points."""
        with self.domain.together("finding times"):
            times = as_times(t).to(points.x.device)
            times = times.expand(points.shape).reshape(-1) if times.ndim else times
            found = self.timeline.locate(times, points.outside)
        per_point = (-1,) + (1,) * (len(self.value_shape) + order)
        y = self._between(points, order, found, found.weights.reshape(per_point))
        if found.beyond is None:
            return y
        return fill(y, found.beyond.reshape(per_point), points.outside, order)

    def _between(self, points: Points, order: int, found: Intervals, weights: Tensor) -> Tensor:
        """The results, by the cheapest of three ways. No way makes a pass over unused steps."""
        first, last, in_time = self._range(found)
        used, steps = slice(first, last + 2), self.steps
        if first == last and isinstance(steps, Network) and self._is_small(points, found, steps):
            c = _rows(steps, used)
            return points.field(
                steps.basis, torch.lerp(c[0], c[-1], found.weights.to(c.dtype)), order
            )
        if points.result.lost and points.outside.fill is None:
            # The NaN of a point outside must not reach the gradient of a time that others share.
            lost = points.lost.reshape((-1,) + (1,) * (weights.ndim - 1))
            weights = torch.where(lost, weights.detach(), weights)
        if first == last:
            ends = self._read(points, order, used, None)
            return torch.lerp(ends[0], ends[-1], weights.to(ends.dtype))
        n = points.x.shape[0]
        rows = (found.steps - first).expand(n)

        def read(pair: Tensor, later: int = 0) -> Tensor:
            blend = Blend(rows, pair.expand(n, 2), last + 2 - first)
            return self._read(points, order, used, blend, later)

        if isinstance(steps, Expression):
            ends = read(weights.new_tensor([1.0, 0.0])), read(weights.new_tensor([0.0, 1.0]), 1)
            return torch.lerp(*ends, weights.to(ends[0].dtype))
        share = found.weights.detach()
        y = read(torch.stack([1 - share, share], -1))
        if in_time:
            y = y + (weights - weights.detach()).to(y.dtype) * read(weights.new_tensor([-1.0, 1.0]))
        return y

    def _range(self, found: Intervals) -> tuple[int, int, bool]:
        """The first and last interval that any rank may use, and whether its times may vary."""
        if not is_eager(found.steps):
            return 0, max(len(self) - 2, 0), not torch.compiler.is_exporting()
        first, last = map(int, found.steps.aminmax()) if found.steps.numel() else (len(self), 0)
        own = -first, last, found.weights.requires_grad
        negated, last, in_time = map(int, self.domain.agree("choosing steps", *own))
        return min(-negated, last), last, bool(in_time)

    def _is_small(self, points: Points, found: Intervals, net: Network) -> bool:
        """Whether the coefficients between two steps cost less than a second evaluation."""
        if self.is_shard or found.steps.ndim or not is_eager():
            return False
        return net.basis.size < 20_000 + 8 * points.x.shape[0]

    def _read(
        self, points: Points, order: int, used: slice, blend: Blend | None, later: int = 0
    ) -> Tensor:
        """Some steps along a leading axis, or a blend of them, with the Constants of one side."""

        def read(net: Network, order: int) -> Tensor:
            return points.field(net.basis, _rows(net, used), order, blend)

        if isinstance(self.steps, Network):
            return read(self.steps, order)
        table = self.steps.constants[used]
        table = table[:, None] if blend is None else table.index_select(0, blend.rows + later)
        return self.steps.combine(points, order, read, table)

    def example_inputs(self) -> dict[str, Tensor]:
        """Arguments with which to trace :meth:`forward`, by name."""
        x = super().example_inputs()["x"]
        return {"x": x, "t": x.new_full(x.shape[:1], self.timeline.first)}

    def converted(self) -> None:
        """Prepare the times too, and treat points outside alike in the steps."""
        super().converted()
        self.timeline.on(self.device)
        self.steps.policy = self.policy
        self.steps.converted()

    def write_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add the times."""
        state[f"{prefix}times"] = self.times

    def read_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Take the times. With another number of steps, the coefficients are refused."""
        times = state.pop(f"{prefix}times", None)
        if times is not None and len(times) == len(self):
            self.timeline = Times(times)

    def extra_repr(self) -> str:
        """Describe the times."""
        return f"{len(self)} steps from t={self.timeline.first:g} to {self.timeline.last:g}"


def _rows(net: Network, used: slice) -> Tensor:
    """Some steps' coefficients, without a pass over all the others."""
    if net.dirichlet is None or net.is_shard:
        return net.effective()[used]
    c = net.parameter("coefficients")[used]
    mask, values = net.dirichlet.on(c.device)
    return torch.where(mask, values[used].to(c.dtype), c)
