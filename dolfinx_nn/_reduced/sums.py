"""Weighted sums of modes: a surrogate's fields, and the displacements of its mesh."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.basis import Basis
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.evaluate.task import Blend
from dolfinx_nn._core.search.tensor.loops import Method, cheaper
from dolfinx_nn._core.space import Floats, Mesh, node_space
from dolfinx_nn._models.network import Network
from dolfinx_nn._reduced.instants import Instants

DOFS_PER_POINT = 16
"""Evaluating a field at one point costs about as much as summing this many of its DOFs."""

DOFS_PER_POINT_IN_ONNX = 1000
"""The same in ONNX Runtime, which is slow at gathering many fields' DOFs."""

DOFS_PER_INSTANT = 64
"""The same for giving one point of one field the weights of its own time."""


def weighted_sums(weights: Tensor, values: Tensor) -> Tensor:
    """``values[0] + weights @ values[1:]``, for ``(m, k)`` weights and ``(1 + k, ...)`` values."""
    flat = values.unsqueeze(-1).flatten(1)
    if weights.shape[1]:
        sums = torch.addmm(flat[0], weights.to(values.dtype), flat[1:])
    else:
        sums = flat.expand(weights.shape[0], -1)
    return sums.reshape(weights.shape[:1] + values.shape[1:])


def nan_in_first_mode(values: Tensor, points: Points) -> Tensor:
    """The modes' values, of which only the first is NaN outside the mesh.

    Their sums stay the same, but a loss that masks those points gets finite gradients.
    """
    if not points.result.lost:
        return values
    first = values[:1]
    return torch.cat([first, torch.where(first != first, 0.0, values[1:])])


class ModeSums(NamedTuple):
    """``m`` fields, each the first mode plus a weighted sum of the others.

    Attributes:
        modes: ``(1 + k, ndofs)``.
        weights: ``(m, k)``; or with ``instants``, those of all steps: ``(m, ntimes, k)``.
        instants: A time for each point.
    """

    basis: Basis
    modes: Tensor
    weights: Tensor
    instants: Instants | None = None

    def coefficients(self) -> Tensor:
        """``(m, ndofs)``: the fields' DOFs."""
        return weighted_sums(self.weights, self.modes)

    def at(self, points: Points, order: int) -> Tensor:
        """``(m, n, ...)``: all fields at all points."""
        if self.instants is not None:
            return self._at_instants(self.instants, points, order)

        def sum_first() -> Tensor:
            return points.field(self.basis, self.coefficients(), order)

        def evaluate_first() -> Tensor:
            values = points.field(self.basis, self.modes, order)
            return weighted_sums(self.weights, nan_in_first_mode(values, points))

        return self._cheaper(sum_first, evaluate_first, points, shared=True)

    def at_own(self, points: Points, order: int) -> Tensor:
        """``(m * n, ...)``: each field at its own row of ``(m, n)`` points."""
        m, n = points.shape
        if not torch.compiler.is_compiling() and m == 1:
            return self.at(points, order)[0]

        def sum_first() -> Tensor:
            numbers = torch.arange(m, dtype=torch.int32, device=points.x.device)
            rows = numbers[:, None, None].expand(m, n, 2).reshape(m * n, 2).contiguous()
            blend = Blend(rows, points.x.new_zeros(m * n), m)
            return points.field(self.basis, self.coefficients(), order, blend)

        def evaluate_first() -> Tensor:
            y = points.field(self.basis, self.modes, order)
            instants = self.instants
            weights = self.weights[:, None] if instants is None else instants.of(self.weights)
            by_point = weights.to(y.dtype).expand(-1, n, -1).flatten(0, 1).T
            return y[0] + (y[1:] * by_point.reshape(by_point.shape + (1,) * (y.ndim - 2))).sum(0)

        if self.instants is not None:
            return evaluate_first()
        return self._cheaper(sum_first, evaluate_first, points, shared=False)

    def _at_instants(self, instants: Instants, points: Points, order: int) -> Tensor:
        m, ntimes, _ = self.weights.shape

        def sum_first() -> Tensor:
            steps = weighted_sums(self.weights.flatten(0, 1), self.modes)
            series = steps.reshape(m, ntimes, self.basis.size)
            return instants.field(points, self.basis, series, order)

        def evaluate_first() -> Tensor:
            values = nan_in_first_mode(points.field(self.basis, self.modes, order), points)
            by_point = values[1:].unsqueeze(-1).flatten(2).transpose(0, 1)
            weights = instants.of(self.weights).to(values.dtype)
            sums = (weights.transpose(0, 1) @ by_point).transpose(0, 1)
            return values[0] + sums.reshape(self.weights.shape[:1] + values.shape[1:])

        def summing_is_less_work(m: int, n: int) -> bool:
            return m * ntimes * self.basis.size < (_dofs_per_point() + DOFS_PER_INSTANT * m) * n

        return cheaper(sum_first, evaluate_first, summing_is_less_work, self.weights, points.x)

    def _cheaper(
        self, sum_first: Method, evaluate_first: Method, points: Points, shared: bool
    ) -> Tensor:
        """Whichever is less work, if all fields get the ``shared`` points, or each gets its own."""

        def summing_is_less_work(m: int, n: int) -> bool:
            few_dofs = m * self.basis.size < _dofs_per_point() * n
            return few_dofs & (m <= self.weights.shape[1]) if shared else few_dofs

        return cheaper(sum_first, evaluate_first, summing_is_less_work, self.weights, points.x)

    def rows(self, start: int, count: int = 1) -> ModeSums:
        """Some of the fields."""
        return self._replace(weights=self.weights[start : start + count])


def _dofs_per_point() -> int:
    return DOFS_PER_POINT_IN_ONNX if torch.compiler.is_compiling() else DOFS_PER_POINT


def displacement_network(trunk: Network, modes: Floats) -> Network:
    """Vector fields of the mesh's own element, from their values at the nodes."""
    mesh = trunk.space.mesh
    if trunk.domain.tdim < mesh.gdim:
        raise ValueError("The mesh of a surrogate can move only if it is no surface or curve.")
    if any(block.element.value_map.name != "identity" for block in trunk.space.blocks):
        raise ValueError("The mesh of a surrogate cannot move under a Piola-mapped element.")
    return Network(Basis(trunk.domain, node_space(mesh)), modes, name="displacement")


def moved_mesh(displacement: ModeSums) -> Mesh:
    """The mesh of one displacement."""
    mesh = displacement.basis.space.mesh
    change = displacement.coefficients().double().numpy(force=True)
    return replace(mesh, x=mesh.x + change.reshape(mesh.x.shape))
