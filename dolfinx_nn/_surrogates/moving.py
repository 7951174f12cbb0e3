"""Sums of modes at points, also where the mesh moves with the parameters."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate.basis import Basis
from dolfinx_nn._evaluate.domain import Domain
from dolfinx_nn._evaluate.outside import NAN, Outside
from dolfinx_nn._evaluate.points import Points
from dolfinx_nn._models.network import Network
from dolfinx_nn._space import Block, Floats, Mesh, Space
from dolfinx_nn._torch import is_eager

_MAX_STEPS = 10
_PAIRS_AT_ONCE = 8192


class Sum(NamedTuple):
    """``m`` fields, each the first mode plus a weighted sum of the others.

    Attributes:
        modes: ``(1 + k, ndofs)``.
        weights: ``(m, k)``.
    """

    basis: Basis
    modes: Tensor
    weights: Tensor

    def of(self, values: Tensor) -> Tensor:
        """``(m, ...)``: the sums of any ``(1 + k, ...)`` values of the modes."""
        flat, w = values.unsqueeze(-1).flatten(1), self.weights.to(values.dtype)
        total = torch.addmm(flat[0], w, flat[1:]) if w.shape[1] else flat.expand(w.shape[0], -1)
        return total.reshape(w.shape[:1] + values.shape[1:])

    def at(self, points: Points, order: int) -> Tensor:
        """``(m, n, ...)``: all fields at all points."""
        # Combine first or evaluate first, whichever is less work.
        if not torch.compiler.is_compiling():
            m, k = self.weights.shape
            if m <= k and m * self.basis.size < 16 * len(points.x):
                return points.field(self.basis, self.of(self.modes), order)
        return self.of(points.field(self.basis, self.modes, order))

    def at_own(self, points: Points, order: int) -> Tensor:
        """``(m * n, ...)``: each field at its own run of ``n`` points."""
        if not torch.compiler.is_compiling() and len(self.weights) == 1:
            return self.at(points, order)[0]
        y, n = points.field(self.basis, self.modes, order), points.shape[1]
        w = self.weights.to(y.dtype).T[:, :, None].expand(-1, -1, n).flatten(1)
        return y[0] + (y[1:] * w.reshape(w.shape + (1,) * (y.ndim - 2))).sum(0)

    def rows(self, chosen: slice) -> Sum:
        """Some of the fields."""
        return self._replace(weights=self.weights[chosen])


def displacement_network(trunk: Network, modes: Floats) -> Network:
    """Vector fields of the mesh's own element, from their values at the nodes."""
    mesh = trunk.space.mesh
    if trunk.domain.tdim < mesh.gdim:
        raise ValueError("The mesh of a surrogate can move only if it is no surface or curve.")
    if any(block.element.value_map.name != "identity" for block in trunk.space.blocks):
        raise ValueError("The mesh of a surrogate cannot move under a Piola-mapped element.")
    return Network(Basis(trunk.domain, node_space(mesh)), modes, name="displacement")


def moved_mesh(displacement: Sum) -> Mesh:
    """The mesh of one displacement."""
    mesh = displacement.basis.space.mesh
    change = displacement.of(displacement.modes).double().numpy(force=True)
    return replace(mesh, x=mesh.x + change.reshape(mesh.x.shape))


def at_moved(field: Sum, displacement: Sum, x: Tensor, order: int, outside: Outside) -> Tensor:
    """``(m, n, ...)``: values or gradients at ``(n, gdim)`` points of the displaced meshes."""
    if torch.compiler.is_compiling():
        return _at_moved(field, displacement, x, order, outside)
    size = max(1, _PAIRS_AT_ONCE // max(1, len(x)))
    runs = [slice(i, i + size) for i in range(0, max(1, len(field.weights)), size)]
    parts = [_at_moved(field.rows(r), displacement.rows(r), x, order, outside) for r in runs]
    return torch.cat(parts)


def _at_moved(field: Sum, displacement: Sum, x: Tensor, order: int, outside: Outside) -> Tensor:
    domain, m = field.basis.domain, field.weights.shape[0]
    target = x.expand(m, -1, -1)
    constant = Sum(displacement.basis, displacement.modes.detach(), displacement.weights.detach())
    X, lost = _undisplaced(constant, target.detach(), outside)
    # Points without a cell stand at a vertex for now, so that no NaN reaches a gradient.
    vertex = x.new_tensor(domain.mesh.x[domain.mesh.nodes[0, 0]].tolist())
    X, target = (torch.where(lost[..., None], vertex, points) for points in (X, target))
    points = domain.locate(X, Outside("nan", _rounding(domain, 1e-9)), x.device)
    X, target = X.flatten(0, 1), target.flatten(0, 1)
    wanted = torch.is_grad_enabled() and (x.requires_grad or displacement.weights.requires_grad)
    if (wanted or not is_eager()) and not torch.compiler.is_exporting():
        # Each Newton step of length zero doubles the order of the derivatives that are exact.
        for _ in range(2):
            step = _newton_step(displacement, points, X, target)
            points = points.following(X := X + (step - step.detach()))
    y = field.at_own(points, order)
    if order:
        inverse = _inverse_gradient(displacement, points).to(y.dtype)
        y = (y.reshape(y.shape[0], math.prod(y.shape[1:-1]), y.shape[-1]) @ inverse).reshape(
            y.shape
        )
    y = y.reshape(lost.shape + y.shape[1:])
    fill = math.nan if outside.fill is None else 0.0 if order else outside.fill
    return torch.where(lost.reshape(lost.shape + (1,) * (y.ndim - 2)), fill, y)


def _undisplaced(displacement: Sum, x: Tensor, outside: Outside) -> tuple[Tensor, Tensor]:
    """The ``(m, n, gdim)`` points that are displaced onto ``x``, and which have none."""
    domain, X, traced = displacement.basis.domain, x, torch.compiler.is_compiling()
    # Outside, the displacement is that of the nearest point, so Newton's method may go there.
    anywhere = Outside("nan", _rounding(domain, 10.0))
    for _ in range(_MAX_STEPS):
        points = domain.locate(X, anywhere, x.device)
        step = _newton_step(displacement, points, X.flatten(0, 1), x.flatten(0, 1)).reshape(x.shape)
        X, moving = X + step, step.abs().amax(-1) > _rounding(domain, 1e-14)
        if not (traced or torch.func.debug_unwrap(moving).any()):
            break
    lost = moving | domain.locate(X, NAN, x.device).lost.reshape(moving.shape)
    if traced or not torch.func.debug_unwrap(lost).any():
        return X, lost
    # Only a search in the displaced mesh can tell for certain that a point lies outside it.
    nodes, found = torch.tensor(domain.mesh.x.ravel(), device=x.device), list(X)
    for i in range(len(x)):
        if torch.func.debug_unwrap(lost[i]).any():
            mesh = moved_mesh(displacement.rows(slice(i, i + 1)))
            moved = Domain(mesh)
            points = moved.locate(
                x[i], outside if outside.raises else outside._replace(choice="nan"), x.device
            )
            found[i] = points.field(Basis(moved, node_space(mesh)), nodes, 0)
    X = torch.stack(found)
    return X, X.isnan().any(-1)


def _newton_step(displacement: Sum, points: Points, X: Tensor, x: Tensor) -> Tensor:
    miss = x - X - displacement.at_own(points, 0)
    return (_inverse_gradient(displacement, points) * miss[:, None]).sum(-1)


def _inverse_gradient(displacement: Sum, points: Points) -> Tensor:
    """``(n, gdim, gdim)``, by cofactors: that is fast, and ONNX has no inverse."""
    gdim = points.x.shape[1]
    F = displacement.at_own(points, 1) + torch.eye(
        gdim, dtype=torch.float64, device=points.x.device
    )
    if gdim == 1:
        return 1 / F
    if gdim == 2:
        cofactors = F.flip(1, 2) * F.new_tensor([[1, -1], [-1, 1]])
    else:
        cofactors = torch.linalg.cross(F.roll(-1, 1), F.roll(-2, 1))
    return cofactors.mT / (F[:, 0] * cofactors[:, 0]).sum(1)[:, None, None]


def _rounding(domain: Domain, fraction: float) -> float:
    return fraction * float(np.abs(domain.bounds).max())


def node_space(mesh: Mesh) -> Space:
    """The space of vector fields whose coefficients are their values at the nodes."""
    dofmap = mesh.gdim * mesh.nodes[:, None] + np.arange(mesh.gdim, dtype=np.int32)[:, None]
    block = Block(mesh.element, np.ascontiguousarray(dofmap, np.int32))
    return Space(mesh, (block,), mesh.x.size, (mesh.gdim,), tuple(range(mesh.gdim)))
