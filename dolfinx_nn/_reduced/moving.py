"""Find points in a body that moves with the parameters, and evaluate fields there.

Newton's method solves ``X + displacement(X) = x`` for the point ``X`` of the body at rest. So the
search tables of that body serve all parameters.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.outside import NAN, Outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.evaluate.roots import with_derivatives
from dolfinx_nn._core.evaluate.tables import to_tensor
from dolfinx_nn._core.pytorch import as_array, untraced
from dolfinx_nn._core.reference.cells import CELLS
from dolfinx_nn._core.search.index import Located
from dolfinx_nn._core.search.ownership import CLEAR, DIRECTION
from dolfinx_nn._core.search.tensor.loops import EXECUTOR, while_loop
from dolfinx_nn._core.space import Ints, Mesh
from dolfinx_nn._models.moving import Body
from dolfinx_nn._reduced.sums import ModeSums, weighted_sums

MAX_STEPS = 12
"""Newton's method needs fewer for a point inside. The others get a search of the displaced mesh."""

CONTRACTION = 0.9
"""A Newton step is halved unless it is this much shorter than all before it."""

LAST_STEP = 1e-14
"""A step below this fraction of the largest coordinate is rounding."""

NUDGE = 1e-13
"""A point on a facet moves by this fraction of its size, which is more than Newton's errors."""

NUDGE_STEPS = 3
"""Each step may take a point into another cell around its vertex."""

BOUNDARY_NOISE = 1e-7
"""Another runtime rounds the weights otherwise, and may move the body by this share of its size."""

SEEDS = 256
"""An export compares each point with so many displaced nodes, to start Newton's method."""

ANY_DISTANCE = 1e3
"""As a multiple of the largest coordinate."""

PAIRS_AT_ONCE = 8192
"""All modes are evaluated at each pair of a parameter and a point, so they go in batches."""


def at_moved(
    field: ModeSums, displacement: ModeSums, x: Tensor, order: int, outside: Outside
) -> Tensor:
    """``(m, n, ...)``: values or gradients at ``(n, gdim)`` points of the displaced meshes."""
    if order > 1:
        raise ValueError("On a mesh that moves, take higher derivatives by autograd.")
    if torch.compiler.is_exporting():
        return _exported(field, displacement, x, order, outside)
    if torch.compiler.is_compiling():
        return torch.compiler.disable(at_moved)(field, displacement, x, order, outside)
    batch = max(1, PAIRS_AT_ONCE // max(1, len(x)))
    results = []
    for start in range(0, max(1, len(field.weights)), batch):
        fields = field.rows(start, batch)
        moves = displacement.rows(start, batch)
        y, lost = _by_newton(fields, moves, x, order)
        if not _any(lost):
            results.append(y)
            continue
        # Only a search in the displaced mesh can tell for certain that a point lies outside it.
        for i in range(len(y)):
            if _any(lost[i]):
                results.append(_by_search(fields.rows(i), moves.rows(i), x, order, outside))
            else:
                results.append(y[i : i + 1])
    return torch.cat(results)


def _exported(
    field: ModeSums, displacement: ModeSums, x: Tensor, order: int, outside: Outside
) -> Tensor:
    """An exported model cannot build the search tables of a displaced mesh."""
    if outside.reach > 0:
        raise ValueError(
            "An export cannot find the closest point of a body that moves with the parameters. Set "
            'tolerance = 0, and outside to anything but "nearest"; or export network(mu), the '
            "field on one body."
        )
    y, lost = _by_newton(field, displacement, x, order)
    fill = math.nan
    if outside.fill is not None:
        fill = 0.0 if order else outside.fill
    y = torch.where(lost.reshape(lost.shape + (1,) * (y.ndim - 2)), fill, y)
    # Parameters out of range have NaN for weights, and must not get the fill value.
    invalid = displacement.weights.sum(1).isnan()
    return torch.where(invalid.reshape((-1,) + (1,) * (y.ndim - 1)), math.nan, y)


def _by_search(
    field: ModeSums, displacement: ModeSums, x: Tensor, order: int, outside: Outside
) -> Tensor:
    """One field, by displacing all nodes. That takes a time that grows with the mesh."""
    domain = field.basis.domain
    at_rest = to_tensor(domain.mesh.x, x.device)
    nodes = at_rest + displacement.coefficients().reshape(at_rest.shape)
    with untraced():
        values = as_array(torch.func.debug_unwrap(nodes).detach())
        if values.shape != domain.mesh.x.shape:
            raise ValueError("Under vmap over mu, all points must lie within the displaced meshes.")
        body = Body(domain, values)
    points = body.domain.locate(x, outside, x.device)
    carried = body.carry(points, nodes)
    if field.instants is not None:
        y = field.at(carried, order)
    else:
        y = carried.field(field.basis, field.coefficients(), order)
    return points.finish(y, field.basis.space.value_shape, order)


def _by_newton(
    field: ModeSums, displacement: ModeSums, x: Tensor, order: int
) -> tuple[Tensor, Tensor]:
    """The fields at the points ``X`` with ``X + displacement(X) = x``, and where there is none."""
    basis, modes, weights, _ = displacement
    target = x.expand(weights.shape[0], -1, -1)
    fixed = ModeSums(basis, modes.detach(), weights.detach())
    X, lost = _points_at_rest(fixed, target.detach())
    # Points without a cell get 1 for now, so that no NaN reaches a gradient.
    located = field.basis.domain.locate(X, Outside(1.0), x.device)
    lost = lost | located.lost.reshape(lost.shape)
    located = _in_owning_cells(fixed, located)
    X = torch.where(lost[..., None], 0.0, X).flatten(0, 1)
    target = torch.where(lost[..., None], 0.0, target).flatten(0, 1)

    def step(X: Tensor, target: Tensor, modes: Tensor, weights: Tensor) -> Tensor:
        return _newton_step(ModeSums(basis, modes, weights), located.following(X), X, target)

    points = located.following(with_derivatives(step, X, target, modes, weights))
    y = field.at_own(points, order)
    if order:
        # The chain rule: grad_x = grad_X @ inv(F).
        rows = y.reshape(y.shape[0], math.prod(y.shape[1:-1]), y.shape[-1], 1)
        y = (rows * _inverse_gradient(displacement, points)[:, None]).sum(2).to(y).reshape(y.shape)
    return y.reshape(lost.shape + y.shape[1:]), lost


class _Owners(NamedTuple):
    cells: Tensor
    reference: Tensor
    active: Tensor
    steps: Tensor


def _in_owning_cells(displacement: ModeSums, located: Points) -> Points:
    """Give each point on a facet the cell that it enters along ``DIRECTION`` in the displaced mesh.

    At rest, that direction is ``inv(F) @ DIRECTION``, where ``F`` is that of the cell itself. So
    this is a fixed-point iteration. Where the direction leaves the mesh, the point keeps its cell.
    """
    domain = displacement.basis.domain
    X = located.x
    cells, reference, states = (torch.as_tensor(a, device=X.device) for a in located.result.located)
    planes = X.new_tensor(CELLS[domain.mesh.cell].planes.tolist())
    margins = planes[:, :1] + planes[:, 1:] @ reference.T
    on_facet = (margins.amin(0) < CLEAR) & (cells >= 0)
    if not (torch.compiler.is_exporting() or _any(on_facet)):
        return located
    length = NUDGE * (X.abs().amax(1, keepdim=True) + domain.least_thickness)
    direction = X.new_tensor(DIRECTION[: X.shape[1]])

    def as_points(state: _Owners) -> Points:
        found = Located._make((state.cells, state.reference, states))
        result = located.result._replace(located=found)
        return Points(domain, X, located.shape, result, located.outside)

    def step(state: _Owners) -> _Owners:
        at_rest = (_inverse_gradient(displacement, as_points(state)) * direction).sum(2)
        found = domain.locate(X + length * at_rest, NAN, X.device).result.located
        owners, nudged, _ = (torch.as_tensor(a, device=X.device) for a in found)
        # A point that has the right cell keeps its exact coordinates.
        changed = on_facet & (owners >= 0) & (owners != state.cells)
        new_cells = torch.where(changed, owners, state.cells)
        new_reference = torch.where(changed[:, None], nudged, state.reference)
        return _Owners(new_cells, new_reference, changed, state.steps + 1)

    start = _Owners(cells, reference, on_facet, X.new_zeros(()))
    return as_points(_iterate(step, start, NUDGE_STEPS))


class _PointsAtRest(NamedTuple):
    X: Tensor
    closest: Tensor
    shortest_step: Tensor
    active: Tensor
    steps: Tensor


def _points_at_rest(displacement: ModeSums, x: Tensor) -> tuple[Tensor, Tensor]:
    """Newton's method for the ``(m, n, gdim)`` points at rest, and where it did not converge.

    A step may leave the mesh. The next one then starts from the closest point of the mesh.
    Where the displacement has kinks, full steps can run in a cycle, which halving them breaks.
    """
    domain = displacement.basis.domain
    size = float(np.abs(domain.bounds).max())
    nodes = to_tensor(domain.mesh.x, x.device).flatten()
    rounding = LAST_STEP * x.abs().amax(-1).clamp(min=size)
    # Rounding must not carry a point of the boundary out of the mesh.
    allowed = rounding + BOUNDARY_NOISE * float(np.ptp(domain.bounds, axis=0).max())
    # An export has no search of the displaced mesh to fall back on, so it takes more care.
    exporting = torch.compiler.is_exporting()

    def step(state: _PointsAtRest) -> _PointsAtRest:
        points = domain.locate(state.X, Outside("nan", ANY_DISTANCE * size), x.device)
        points = points.on_mesh(points.x)
        closest = points.field(displacement.basis, nodes, 0)
        change = _newton_step(displacement, points, closest, x.flatten(0, 1))
        X = (closest + change).reshape(x.shape)
        length = (X - state.X).abs().amax(-1)
        contracts = length < CONTRACTION * state.shortest_step
        X = torch.where(contracts[..., None], X, (X + state.X) / 2)
        shortest = torch.minimum(length, state.shortest_step)
        active = length > rounding
        if exporting:
            normal = state.X.flatten(0, 1) - closest
            leaves = ((normal * change).sum(1) > 0).reshape(active.shape)
            leaves = leaves & (normal.abs().amax(1).reshape(active.shape) > allowed)
            along = closest + _along_boundary(displacement, points, change, normal)
            X = torch.where(leaves[..., None], along.reshape(x.shape), X)
            shortest = torch.where(leaves, math.inf, shortest)
            active = active | leaves
        return _PointsAtRest(X, closest.reshape(x.shape), shortest, active, state.steps + 1)

    start = _nearest_seeds(displacement, x) if exporting else x
    everywhere = torch.ones_like(rounding, dtype=torch.bool)
    no_step = torch.full_like(rounding, math.inf)
    state = _PointsAtRest(start, start, no_step, everywhere, x.new_zeros(()))
    state = _iterate(step, state, MAX_STEPS)
    if not exporting:
        return state.X, state.active
    on_mesh = (state.X - state.closest).abs().amax(-1) <= allowed
    return torch.where(on_mesh[..., None], state.closest, state.X), state.active


def _along_boundary(
    displacement: ModeSums, points: Points, change: Tensor, normal: Tensor
) -> Tensor:
    """The step within the boundary's plane that ends closest to Newton's, in the displaced body.

    That is ``d - G n (n . d) / (n . G n)`` for the step ``d`` and the normal ``n``, with
    ``G = inv(F) @ inv(F).T``. In a squeezed body, the closest point at rest may be far off.
    """
    inverse = _inverse_gradient(displacement, points)
    displaced_normal = (inverse * normal[:, :, None]).sum(1)
    direction = (inverse * displaced_normal[:, None]).sum(2)
    share = (normal * change).sum(1) / displaced_normal.square().sum(1)
    return change - share[:, None] * direction


def _nearest_seeds(displacement: ModeSums, x: Tensor) -> Tensor:
    """For each point, the node at rest that is displaced nearest to it, of a few hundred."""
    mesh = displacement.basis.domain.mesh
    chosen = _spread_nodes(mesh)
    at_rest = to_tensor(mesh.x[chosen], x.device)
    dofs = to_tensor((mesh.gdim * chosen[:, None] + np.arange(mesh.gdim)).ravel(), x.device)
    shifts = weighted_sums(displacement.weights, displacement.modes[:, dofs]).double()
    seeds = at_rest - at_rest[0] + shifts.reshape(-1, *at_rest.shape)
    # This is the squared distance, less a term that is the same for all seeds.
    excess = seeds.square().sum(-1)[:, None] - 2 * (x - at_rest[0]) @ seeds.mT
    return at_rest[excess.argmin(-1)]


def _spread_nodes(mesh: Mesh) -> Ints:
    """Farthest-point sampling: each node is the one farthest from all earlier ones."""
    chosen = [0]
    distances = np.full(len(mesh.x), np.inf)
    for _ in range(min(SEEDS, len(mesh.x)) - 1):
        distances = np.minimum(distances, np.square(mesh.x - mesh.x[chosen[-1]]).sum(axis=1))
        chosen.append(int(distances.argmax()))
    return np.array(chosen)


State = TypeVar("State", _Owners, _PointsAtRest)


def _iterate(step: Callable[[State], State], state: State, max_steps: int) -> State:
    """Repeat a step until no point is active."""

    def goes_on(state: State) -> Tensor:
        return state.active.any() & (state.steps < max_steps)

    exporting = torch.compiler.is_exporting()
    # ONNX takes the search's loops within another, but torch.export must unroll the outer one.
    if exporting and EXECUTOR.get(None) is not None:
        return while_loop(goes_on, lambda _, now: step(now), (), state)
    for _ in range(max_steps):
        state = step(state)
        if not (exporting or _any(state.active)):
            break
    return state


def _newton_step(displacement: ModeSums, points: Points, X: Tensor, x: Tensor) -> Tensor:
    miss = x - X - displacement.at_own(points, 0)
    return (_inverse_gradient(displacement, points) * miss[:, None]).sum(-1)


def _any(conditions: Tensor) -> bool:
    """Under ``vmap``, this asks all members of the batch."""
    return bool(torch.func.debug_unwrap(conditions).any())


def _inverse_gradient(displacement: ModeSums, points: Points) -> Tensor:
    """``inv(F)`` for ``F = I + grad(displacement)``, by cofactors, since ONNX has no inverse."""
    gdim = points.x.shape[1]
    slopes = torch.where(points.lost[:, None, None], 0.0, displacement.at_own(points, 1))
    F = slopes + torch.eye(gdim, dtype=slopes.dtype, device=slopes.device)
    if gdim == 1:
        return 1 / F
    if gdim == 2:
        (a, b), (c, d) = (row.unbind(1) for row in F.unbind(1))
        cofactors = torch.stack([d, -c, -b, a], 1).reshape(F.shape)
    else:

        def shifted(i: int, j: int) -> Tensor:
            rows = torch.cat([F[:, i:], F[:, :i]], 1)
            return torch.cat([rows[:, :, j:], rows[:, :, :j]], 2)

        cofactors = shifted(1, 1) * shifted(2, 2) - shifted(1, 2) * shifted(2, 1)
    return cofactors.mT / (F[:, 0] * cofactors[:, 0]).sum(1)[:, None, None]
