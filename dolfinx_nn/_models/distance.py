"""The L2 or H1 distance between two fields, which may lie on different meshes.

Both meshes supply points, so that the small cells of each are seen. Where their cells have the
volumes ``V_a`` and ``V_b``, a point of ``a`` counts with the share ``V_b / (V_a + V_b)``. That is
the balance heuristic of Veach and Guibas.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.domain import searched_shards
from dolfinx_nn._core.evaluate.outside import NAN, Outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.inputs import TensorLike
from dolfinx_nn._core.pytorch import untracked_array
from dolfinx_nn._core.search.index import INSIDE
from dolfinx_nn._models.arguments import for_all_points, required
from dolfinx_nn._models.callables import PointFunction, as_field, with_gradient
from dolfinx_nn._models.derivative_control import controlled_integral
from dolfinx_nn._models.fit import check_norm
from dolfinx_nn._models.grids import GridField
from dolfinx_nn._models.integration import integral
from dolfinx_nn._models.model import Model, Moved
from dolfinx_nn._models.moving_rules import carried
from dolfinx_nn._models.network import Network
from dolfinx_nn._models.series import Series
from dolfinx_nn._models.slivers import MOST_UNCOVERED, beyond_slivers
from dolfinx_nn._models.smoothness import Smoothness
from dolfinx_nn._models.sources import Steps, perturbed, sources_of

_COVERAGE_POINTS = 4096
_NEAREST = Outside("nearest")
_TRIAL_POINTS = 64
"""A call at so many shows which tensors the fields read."""
_MIXING = 1e-3
"""A function mixes points if another batch changes a value by this share of their spread."""
_SINGLE_ROUNDINGS = 1e-5
"""Or of their size, by which a function in float32 may round otherwise in another batch."""


def distance(
    a: Model, b: Model | PointFunction, norm: str = "L2", **arguments: TensorLike
) -> Tensor:
    """The norm of ``a - b`` over the body of ``a``, to within 1%. Collective on shards.

    It is differentiable in the parameters of both. Equal calls give equal results.

    Args:
        a: A model.
        b: A model on any mesh, or a module or function of ``(n, gdim)`` points. Slivers of the
            body outside that mesh are left out, unless ``b.outside`` gives values.
        norm: ``"L2"``, or ``"H1"`` for values and gradients together.
        arguments: Such as ``t`` or ``mu``, for each model that takes them.

    Returns:
        A float64 tensor, with the leading axes of any lists and arguments. Of shards, all ranks get
        the whole distance, and ``backward`` on all of them counts it once.

    Raises:
        ValueError: If ``b`` covers too little of the body.
        RuntimeError: If the integral does not converge.
    """
    check_norm(norm)
    if isinstance(b, Model) and not isinstance(a, Model):
        a, b = b, a
    _check_fields(a, b, list(arguments))
    f = _SquaredDifference(a, b, norm, arguments)
    if f.sources:
        square = controlled_integral(f, f.sources, Smoothness(f.entries, a, f.ranks, f.eps), f.eps)
    else:
        square = integral(f, f.meshes, f.ranks, f.degree)
    square = square + f.guard()
    # The root's derivative is infinite at zero.
    is_positive = square > 0
    return torch.where(is_positive, torch.where(is_positive, square, 1.0).sqrt(), square)


def _check_fields(a: object, b: object, names: list[str]) -> None:
    if not isinstance(a, Model) or not callable(b) or hasattr(b, "ufl_shape"):
        raise TypeError(
            "distance takes a model, and a model or a function of points. Convert a Function or an "
            f"expression by to_torch. It got {type(a).__name__} and {type(b).__name__}."
        )
    models = [a, b] if isinstance(b, Model) else [a]
    if any(model.named_outputs for model in models):
        raise TypeError("This model has named fields. Take one of them, as model[name].")
    if isinstance(b, Model) and (a.gdim, a.value_shape) != (b.gdim, b.value_shape):
        raise ValueError(
            f"One model has values of shape {a.value_shape} in {a.gdim}D, and the other of shape "
            f"{b.value_shape} in {b.gdim}D."
        )
    for name in names:
        if not any(name in required(model.arguments) for model in models):
            raise TypeError(f"Neither model needs the argument {name}.")


class _SquaredDifference:
    """The integrand. All is collective.

    Attributes:
        models: ``a``, and ``b`` if that is a model.
        meshes: Those that supply points.
        ranks: A mesh that is spread over ranks, if any is. A function may hold that shard.
        degree: Its own, if the models are polynomials.
        sources: The tensors whose derivatives may notice a jump or a kink.
        eps: The fields' precision.
    """

    def __init__(
        self, a: Model, b: Model | PointFunction, norm: str, arguments: dict[str, TensorLike]
    ) -> None:
        self._a = a
        self._b = b
        self._orders = range(2 if norm == "H1" else 1)
        self._arguments = arguments
        self.models = [a, b] if isinstance(b, Model) else [a]
        self.degree = 2 * max(model.degree for model in self.models)
        domains = [model.current_domain() for model in self.models]
        # This refuses a surrogate whose body depends on its parameters.
        self._regions = [model.region(None, None, False) for model in self.models]
        self.ranks = next((domain for domain in domains if domain.comm), domains[0])
        self.meshes = domains
        if not self.ranks.agree("a distance", domains[0].checksum != domains[-1].checksum)[0]:
            self.meshes = domains[:1]
        self._uncovered = self._uncovered_share(self.models[1]) if self.meshes[1:] else 0.0
        with searched_shards() as shards:
            self.sources, self.eps = self._sources_and_eps()
        if shards and not self.ranks.comm:
            self.ranks = shards[0]
        self._require_alike()

    def __call__(self, mesh: int, x: Tensor, weights: Tensor, steps: Steps = ()) -> Tensor:
        """``(*batch, n)``: the weighted squares at points that one of the meshes has supplied."""
        x = x.to(self._a.device)
        weights = weights.to(x.device)
        terms_at = partial(self._terms_after, steps) if steps else self._terms
        if len(self.meshes) == 1:
            return terms_at(x, weights)
        shares = self._shares(mesh, x)
        rows = shares.nonzero()[:, 0]
        terms = terms_at(x[rows], (weights * shares)[rows])
        return terms.new_zeros((*terms.shape[:-1], len(x))).index_copy(-1, rows, terms)

    def entries(self, x: Tensor) -> list[Tensor]:
        """``(n, m)`` for each field: its real numbers that enter the integrand at points."""

        def columns(order: int, y: Tensor) -> Tensor:
            y = y.movedim(-1 - len(self._a.value_shape) - order, 0)[..., None]
            y = torch.stack([y.real, y.imag], -1) if y.is_complex() else y
            return y.flatten(1).to(x)

        return [torch.cat(list(map(columns, self._orders, ys)), 1) for ys in self._both_fields(x)]

    def _require_alike(self) -> None:
        """Beside a shard, the ranks share the work on all that is no shard."""
        own = [len(self.sources), *(mesh.checksum for mesh in self.meshes if not mesh.comm)]
        if np.ptp(self.ranks.allgather(np.array([own])), axis=0).any():
            raise ValueError(
                "Beside a shard, distance needs the same whole model on all ranks, and not a "
                "local() copy. A function must read as many tensors on each."
            )

    def _sources_and_eps(self) -> tuple[list[Tensor], float]:
        region = self._regions[0]
        count = _TRIAL_POINTS if len(region) else 0
        drawn = region.sample(count, False, np.random.default_rng(0))
        x = torch.from_numpy(drawn.x).to(self._a.device)
        fields: list[list[Tensor]] = []
        read = sources_of(lambda: fields.extend(self._both_fields(x)))
        if any(torch.func.debug_unwrap(ys[0]).shape != ys[0].shape for ys in fields):
            raise ValueError("vmap cannot batch a distance, since each needs its own points.")
        if not isinstance(self._b, Model):
            self._require_pointwise(x, *(untracked_array(ys[0].detach()) for ys in fields))
        linear = set(map(id, [*_linear_in(self._a), *_linear_in(self._b)]))
        sources = [tensor for tensor in read if id(tensor) not in linear]
        dtypes = [torch.result_type(y, 1.0) for y in [*sources, *(ys[0] for ys in fields)]]
        roundings = [torch.finfo(dtype).eps for dtype in dtypes]
        return sources, max(*roundings, *(model.eps for model in self.models))

    @torch.no_grad()
    def _require_pointwise(self, x: Tensor, ours: np.ndarray, theirs: np.ndarray) -> None:
        """Refuse a function whose values change when it gets only some of the points."""
        rows = x[:, 0].argsort()[: len(x) // 2]
        again = untracked_array(self._other_values(x[rows], _NEAREST)[0].detach())
        size = max(np.fmax.reduce(abs(y), axis=None, initial=0.0) for y in (ours, theirs))
        spread = np.fmax.reduce(abs(theirs - theirs[:1]), axis=None, initial=0.0)
        changes = abs(again - theirs[untracked_array(rows)])
        is_mixing = (changes > _MIXING * spread + _SINGLE_ROUNDINGS * size).any()
        if self.ranks.agree("a distance", bool(is_mixing))[0]:
            raise ValueError(
                "The function is random, or its value at a point depends on the other points. Does "
                "it have dropout or a batch norm, and need its eval()?"
            )

    def guard(self) -> Tensor | float:
        """Zero. Its derivative in a displacement raises if one mesh would slide over the other.

        That follows from the meshes, however thin their cells or the gaps between them are.
        """
        b = self._b
        is_continuous = isinstance(b, Network) and b.is_continuous and len(self._orders) == 1
        is_covered = is_continuous and not self._uncovered
        if not isinstance(b, Model) or self._move_together() or is_covered:
            return 0.0
        zeros = [torch.as_tensor(m.guard_displacement(_refuse_sliding)) for m in self.models]
        return sum(zero.to(self._a.device) for zero in zeros)

    def _move_together(self) -> bool:
        """Whether both lie on one mesh, and would still after a change of any displacement."""
        first, second = (m.displacement if isinstance(m, Moved) else None for m in self.models)
        return len(self.meshes) == 1 and first is second

    def _both_fields(self, x: Tensor) -> list[list[Tensor]]:
        """The values and any gradients of each."""
        return [self._values(self._a, self._a.search(x, _NEAREST)), self._other_values(x, _NEAREST)]

    def _terms_after(self, steps: Steps, x: Tensor, weights: Tensor) -> Tensor:
        """The terms after a change of some tensors, or before it if that is out of range."""
        before = self._a.current_domain()
        with perturbed(steps), suppress(ValueError):
            return self._terms(*carried(before, self._a.current_domain(), x, weights), _NEAREST)
        return self._terms(x, weights)

    def _terms(self, x: Tensor, weights: Tensor, outside: Outside | None = None) -> Tensor:
        a = self._a
        if isinstance(a, Moved):
            x, weights = a.following(x, weights)
        points = a.search(x, outside)
        ours = self._values(a, points)
        theirs = self._other_values(x, outside)
        squares = []
        for order in self._orders:
            difference = ours[order] - theirs[order].to(x.device)
            if order and a.domain.tdim < a.gdim:
                difference = self._tangential(difference, points)
            axes = len(a.value_shape) + order
            entries = difference[..., None].flatten(-1 - axes)
            # The square of abs has no second derivative at zero.
            squares.append((entries * entries.conj()).real.sum(-1))
        return weights * sum(squares)

    def _values(self, model: Model, points: Points) -> list[Tensor]:
        own = {name: v for name, v in self._arguments.items() if name in model.arguments}
        values = for_all_points(model.arguments, own)
        results = [model.call(points, order, **values) for order in self._orders]
        # The squares of float32 could overflow or vanish.
        return [y.to(torch.promote_types(y.dtype, torch.float64)) for y in results]

    def _other_values(self, x: Tensor, outside: Outside | None) -> list[Tensor]:
        if isinstance(self._b, Model):
            return self._values(self._b, self._b.search(x, outside))
        with self.ranks.together("calling a function"):
            if len(self._orders) == 1:
                return [as_field(self._b, x, self._a.value_shape)]
            return with_gradient(self._b, x, self._a.value_shape)

    def _tangential(self, gradients: Tensor, points: Points) -> Tensor:
        """The part of gradients that lies along the curve or surface of ``a``."""
        domain = self._a.domain
        if isinstance(self._a, Moved):
            P = self._a.projectors(points)
        else:
            P = domain.projectors(points)
        P = P.reshape(len(P), *[1] * len(self._a.value_shape), *P.shape[1:])
        return (P * gradients[..., None, :]).sum(-1)

    def _shares(self, mesh: int, x: Tensor) -> Tensor:
        """The share with which a mesh's points count. It is 0 where either model has no value."""
        in_a = self.meshes[0].locate(x, NAN, x.device)
        in_b = self._in_other(self.models[1], x)
        if self.meshes[0].tdim == self.meshes[1].tdim:
            densities = [self._density(0, in_a), self._density(1, in_b)]
            shares = densities[mesh] / (densities[0] + densities[1])
        else:
            shares = x.new_full((len(x),), float(mesh == 0))
        return torch.where(in_a.lost | self._left_out(in_b).to(x.device), 0.0, shares)

    def _density(self, mesh: int, points: Points) -> Tensor:
        """One over the volume of each point's cell, or 0 outside."""
        measures = self._regions[mesh].measures

        def own(part: Points) -> Tensor:
            cells, _, states = (untracked_array(torch.as_tensor(a)) for a in part.result.located)
            inside = (states == INSIDE) & (cells >= 0) & (len(measures) > 0)
            densities = np.zeros(len(cells))
            densities[inside] = 1.0 / measures[cells[inside]]
            return torch.from_numpy(densities)

        return points.on_owners(own, 0, 0.0).to(self._a.device)

    def _in_other(self, b: Model, x: Tensor) -> Points:
        return self.meshes[1].locate(x, NAN._replace(tolerance=b.tolerance), b.device)

    def _left_out(self, in_b: Points) -> Tensor:
        return in_b.lost & (self.models[1].outside in ("raise", "nan"))

    @torch.no_grad()
    def _uncovered_share(self, b: Model) -> float:
        """How much of the body is left out."""
        region = self._regions[0]
        count = _COVERAGE_POINTS if len(region) else 0
        drawn = region.sample(count, False, np.random.default_rng(0))
        x, weights = (torch.from_numpy(array).to(self._a.device) for array in drawn[:2])
        lost = self._left_out(self._in_other(b, x)).to(x.device)
        is_far = beyond_slivers(self.meshes[1], x[lost], self.ranks, b.device)
        sums = [weights[lost].sum(), weights[lost][is_far].sum(), weights.sum()]
        missing, far, whole = self.ranks.total(torch.stack(sums))
        share = float(missing / whole)
        if share > MOST_UNCOVERED or far > 0:
            raise ValueError(
                f"About {100 * share:.3g}% of the first model's body lies outside the second's "
                "mesh, in more than slivers. If both mesh one curved shape, give the second a "
                "tolerance. Otherwise pass the smaller body first, or set the outside of the "
                'second to "nearest" or a number.'
            )
        return share


def _linear_in(field: Model | PointFunction) -> list[Tensor]:
    """Tensors in which a field is linear, so that they move no kink."""
    if isinstance(field, Moved):
        return _linear_in(field.field)
    if isinstance(field, Series):
        return _linear_in(field.steps)
    if isinstance(field, GridField):
        return [field.values]
    return list(field.parameters()) if isinstance(field, Network) else []


def _refuse_sliding() -> None:
    raise RuntimeError(
        "Between different meshes or displacements, a distance has a derivative in a "
        "displacement only in L2, from a moved model to a continuous Network that covers it. For "
        "the derivatives in the fields alone, call requires_grad_(False) on the displacement."
    )
