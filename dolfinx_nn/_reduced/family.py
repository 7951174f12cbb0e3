"""What a surrogate computes from its branch: weights, fields at points, and outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.basis import Basis
from dolfinx_nn._core.evaluate.outside import NAN, Outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.inputs import TensorLike
from dolfinx_nn._core.pytorch import is_eager
from dolfinx_nn._models.arguments import Argument, Arguments, as_rows
from dolfinx_nn._models.model import Model
from dolfinx_nn._models.tables import Float64Module
from dolfinx_nn._models.time.times import Times
from dolfinx_nn._models.wrapper import Wrapper
from dolfinx_nn._reduced.frozen import FrozenModes, OriginalValues
from dolfinx_nn._reduced.galerkin import GalerkinBranch
from dolfinx_nn._reduced.instants import Instants
from dolfinx_nn._reduced.moving import at_moved
from dolfinx_nn._reduced.named import ParameterNames, Parameters
from dolfinx_nn._reduced.outputs import ExpressionOutput, Outputs
from dolfinx_nn._reduced.parts import SurrogateParts
from dolfinx_nn._reduced.steps import States
from dolfinx_nn._reduced.sums import ModeSums

WEIGHTS_AT_ONCE = 1 << 22
"""With a time for each point, each pair of a point and a row of ``mu`` has its own weights."""


class Family(Wrapper):
    """The part of :class:`Surrogate` that answers queries."""

    def __init__(self, parts: SurrogateParts) -> None:
        super().__init__(parts.trunk, "trunk")
        self.trunk = parts.trunk.requires_grad_(False)
        self.branch = parts.branch
        self.scaling = parts.scaling
        moves = parts.displacement
        self.displacement = None if moves is None else moves.requires_grad_(False)
        self.snapshots = Float64Module(
            parameters=parts.history.snapshot_parameters, weights=parts.history.snapshot_weights
        )
        self.timeline = None if parts.times is None else Times(parts.times)
        self.reduced_outputs = parts.outputs or Outputs({}, {})
        self.extrapolate = False
        self._names = parts.names or ParameterNames()
        self._modes = FrozenModes()
        self._original_values = OriginalValues(self.parameters())

    @property
    def arguments(self) -> Arguments:
        """The parameters ``mu``, and in time ``t``."""
        ranges = self.scaling.arrays["ranges"]
        middle = (ranges[0] + ranges[1]) / 2
        mu = Argument(middle.shape, middle, before_points=True, ranges=ranges, convert=self._rows)
        return {"mu": mu} if self.timeline is None else {"mu": mu, **self.timeline.arguments}

    @property
    def needs_original_mesh(self) -> bool:
        """Scalar outputs are integrals over that."""
        return bool(self.reduced_outputs.scalars)

    @property
    def rank(self) -> int:
        """Number of weights, at one time."""
        return self.snapshots.arrays["weights"].shape[-1]

    @property
    def times(self) -> Tensor | None:
        """The times of the steps, with the initial one; or None if the problem is steady."""
        return (
            None
            if self.timeline is None
            else torch.tensor(self.timeline.values, device=self.device)
        )

    @property
    def parts(self) -> Mapping[str, Model]:
        """The outputs that are expressions."""
        return {name: OutputField(self, name) for name in self.reduced_outputs.expressions}

    def __getitem__(self, name: str) -> OutputField:
        """The model of an expression in ``outputs``. It is called as this one is."""
        known = self.reduced_outputs
        if name in known.scalars:
            raise KeyError(f"The output {name!r} is a scalar form. Call outputs(mu)[{name!r}].")
        if name not in known.expressions:
            raise KeyError(f"There is no expression {name!r}, but only {list(known.expressions)}.")
        return OutputField(self, name)

    def outputs(self, mu: Parameters) -> dict[str, Tensor]:
        """The values of the scalar forms in ``outputs``: ``(m,)``, or ``(m, len(times))``."""
        scalars = self.reduced_outputs.scalars
        if not scalars:
            return {}
        given = self.checked(mu)
        states = self._states(given, self.weights(given), "has outputs")
        return {name: output(states) for name, output in scalars.items()}

    def error(self, mu: Parameters) -> Tensor:
        """``(m,)``: estimates of the relative H1 error, in the field where it is largest."""
        return self._galerkin_branch("estimates its error").error(self.checked(mu))

    def weights(self, mu: Parameters) -> Tensor:
        """``(m, rank)``, or ``(m, len(times), rank)``: the weights of the modes."""
        branch = self.branch
        if isinstance(branch, GalerkinBranch):
            return branch(self.checked(mu))
        scaled = self.scaled(mu)
        dtype = next(branch.parameters(), scaled).dtype
        weights = branch(scaled.to(dtype))
        one = self.snapshots.arrays["weights"].shape[1:]
        expected = scaled.shape[0], *one
        if weights.shape not in (expected, (scaled.shape[0], math.prod(one))):
            raise ValueError(f"The branch must give shape {expected}, not {tuple(weights.shape)}.")
        return weights if self.timeline is None else weights.reshape(expected)

    def scaled(self, mu: Parameters) -> Tensor:
        """``(m, nparameters)``: the parameters, with their ranges mapped onto ``[-1, 1]``."""
        given = self.checked(mu)
        if self.extrapolate:
            self.scaling.require_positive(given)
        return self.scaling(given)

    def checked(self, mu: Parameters) -> Tensor:
        """``(m, nparameters)`` float64: the parameters, unless they are out of range."""
        shape = self.scaling.arrays["centre"].shape
        given = as_rows("mu", shape, self._rows(mu), self.device)
        return given if self.extrapolate else self.scaling.within(given)

    def coefficients(self, mu: Parameters) -> Tensor:
        """``(m, ndofs)``, or ``(m, len(times), ndofs)``: the DOF values of the fields."""
        weights = self.weights(mu)
        if self.timeline is None:
            return self._fields(weights).coefficients()
        return self._fields(weights.flatten(0, 1)).coefficients().unflatten(0, weights.shape[:2])

    def search(self, x: TensorLike, policy: Outside | None = None) -> Points:
        """Locate points. If the mesh moves, only ``mu`` decides which of them lie outside."""
        return super().search(x, policy if self.displacement is None else NAN)

    def evaluate(
        self,
        points: Points,
        order: int,
        mu: Parameters,
        t: Tensor | None = None,
        output: ExpressionOutput | None = None,
    ) -> Tensor:
        """The fields or an expression of them, or their derivatives, at located points."""
        if self.timeline is None and output is None:
            weights = self.weights(mu)
            return self._at(self._moves(weights), self.policy, self._fields(weights), points, order)
        given = self.checked(mu)
        weights = self.weights(given)
        if self.timeline is None:
            return self._of_rows(points, order, output, None, given, weights)
        assert t is not None
        instants = Instants(self.timeline, t.to(given.device), self.policy_at(points))
        of_rows = partial(self._of_rows, points, order, output, instants)
        if torch.compiler.is_compiling():
            return instants.filled(of_rows(given, weights), order)
        count = max(1, WEIGHTS_AT_ONCE // max(1, t.numel() * self.rank))
        y = torch.cat(list(map(of_rows, given.split(count), weights.split(count))))
        return instants.filled(y, order)

    def carry(self, basis: Basis, c: Tensor, points: Points, **values: Tensor) -> Tensor:
        """Another field of the mesh at rest, on the displaced meshes. A fill value becomes 0."""
        mu = values["mu"]
        if self.displacement is None:
            return points.field(basis, c, 0)
        policy = self.policy if self.policy.fill is None else self.policy._replace(choice=0.0)
        field = ModeSums(basis, c[None], mu[:, :0])
        return self._at(self._moves(self.weights(mu)), policy, field, points, 0)

    def write_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add any times."""
        if (times := self.times) is not None:
            state[f"{prefix}times"] = times

    def read_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Take any times."""
        if self.timeline is not None:
            self.timeline = self.timeline.from_state(state, prefix)

    def _of_rows(
        self,
        points: Points,
        order: int,
        output: ExpressionOutput | None,
        instants: Instants | None,
        mu: Tensor,
        weights: Tensor,
    ) -> Tensor:
        def state(age: int) -> ModeSums:
            own = weights
            if age:
                own = self._states(mu, weights, "knows earlier states").weights[:, :, -1 - age]
            if instants is not None and instants.is_single:
                return self._fields(instants.of(own))
            return self._fields(own)._replace(instants=instants)

        moves = self._moves(weights)
        if output is None:
            return self._at(moves, self.policy, state(0), points, order)
        inputs = mu
        if instants is not None:
            steps = self._galerkin_branch("has outputs").coarse.steps
            inputs = instants.of(steps.inputs(mu, with_initial=True))
        inputs = inputs if inputs.ndim == 3 else inputs[:, None]
        policy = self.policy
        if moves is None:
            return output.evaluate(points, order, inputs, state, partial(self._at, None, policy))

        # The body at rest must not decide which points lie outside.
        points = points.following(points.x)
        points.result = points.result._replace(lost=False)
        at = partial(self._at, moves, policy if policy.raises else policy._replace(choice="nan"))
        if policy.raises:
            return output.evaluate(points, order, inputs, state, at)
        outside = at(state(0), points, 0).detach().unsqueeze(-1).flatten(2)[:, :, 0].isnan()
        # The fields' NaN there must not reach the gradient in the parameters.
        inputs = torch.where(outside[:, :, None], inputs.detach(), inputs)
        y = output.evaluate(points, order, inputs, state, at)
        fill = math.nan if policy.fill is None else policy.fill * (order == 0)
        return torch.where(outside.reshape(outside.shape + (1,) * (y.ndim - 2)), fill, y)

    def _at(
        self, moves: ModeSums | None, policy: Outside, fields: ModeSums, points: Points, order: int
    ) -> Tensor:
        """Each of some fields on its own body."""
        if moves is None:
            return fields.at(points, order)
        if points.motion is not None:
            raise TypeError("This surrogate moves its own mesh. Move its network(mu) instead.")
        return at_moved(fields, moves, points.x, order, policy)

    def _rows(self, mu: Parameters) -> Tensor:
        return self._names.rows(mu, self.device)

    def _fields(self, weights: Tensor) -> ModeSums:
        modes = self._modes(self.trunk)
        return ModeSums(self.trunk.basis, modes, weights[..., : len(modes) - 1])

    def _moves(self, weights: Tensor) -> ModeSums | None:
        """The displacements, which are the same at all times."""
        moves = self.displacement
        if moves is None:
            return None
        modes = moves.effective()
        own = weights[..., self.rank - len(modes) + 1 :].double()
        return ModeSums(moves.basis, modes, own if self.timeline is None else own[:, 0])

    def _states(self, mu: Tensor, weights: Tensor, ability: str) -> States:
        solver = self._galerkin_branch(ability).coarse
        own = weights[..., : solver.equations.nlifts + solver.equations.size]
        return solver.steps.states(mu, own if self.timeline is None else own[:, 1:], True)

    def _galerkin_branch(self, ability: str) -> GalerkinBranch:
        if not isinstance(self.branch, GalerkinBranch):
            raise TypeError(
                f"Only the branch of from_form {ability}, and this is another. A surrogate from "
                "snapshots has a leave_one_out_error."
            )
        if is_eager() and not self._original_values.still_match(self.parameters()):
            raise RuntimeError(
                f"The modes have changed, so the surrogate no longer {ability}. "
                "Compare it with full solves."
            )
        return self.branch


class OutputField(Wrapper):
    """An expression among a surrogate's ``outputs``, as a model. ``s[name]`` gives one."""

    def __init__(self, surrogate: Family, name: str) -> None:
        super().__init__(surrogate, "surrogate")
        self.surrogate = surrogate
        self.name = self.key = name
        self.value_shape = surrogate.reduced_outputs.expressions[name].expression.value_shape

    def evaluate(self, points: Points, order: int, mu: Tensor, t: Tensor | None = None) -> Tensor:
        """The expression or its derivatives at located points."""
        output = self.surrogate.reduced_outputs.expressions[self.key]
        return self.surrogate.evaluate(points, order, mu, t, output)
