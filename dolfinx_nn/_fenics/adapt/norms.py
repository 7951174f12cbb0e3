"""The norm of each sub-field, and the distance between two fields."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import NDArray
from torch import Tensor

from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.geometry.regions import CellPoints
from dolfinx_nn._core.jit.unrolled import WORTHWHILE
from dolfinx_nn._core.reference.quadrature import gauss_rule
from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._core.symbolic.tabulate import images, jacobians
from dolfinx_nn._fenics.adapt.simplex import with_rim
from dolfinx_nn._fenics.spaces import leaves
from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import allgather_rows, raise_together

Norm = Literal["H1", "L2", "max"]

CONSTANT = 1e6
"""A field that varies by fewer than so many roundings of its values counts as constant."""
MOST_CONSTANT = 1e-5
"""In float32 that would hold for most fields, so it is at most this share of the values."""


class SubField(NamedTuple):
    """One sub-field, and how it is measured.

    Attributes:
        number: Its place among the sub-fields.
        entries: Its part of the flattened value.
        degree: That of its polynomials.
        complete: The highest degree of which it has all polynomials. Raviart-Thomas has one less.
        norm: ``"H1"`` is the L2 norm of the gradient.
        centred: Whether its mean is left out, as for a pressure.
    """

    number: int
    entries: slice
    degree: int
    complete: int
    norm: Norm
    centred: bool

    @property
    def order(self) -> int:
        """That of the derivative which the norm reads."""
        return int(self.norm == "H1")

    @property
    def top(self) -> int:
        """The highest complete degree of that derivative."""
        return max(self.complete - self.order, 0)

    def select(self, y: NDArray) -> NDArray:
        """Its ``(cells, points, k)`` numbers among all ``(cells, points, entries, axes)``."""
        return y[:, :, self.entries].reshape(*y.shape[:2], -1)


def sub_fields(V: fem.FunctionSpace, norm: Norm | Sequence[Norm | None]) -> list[SubField]:
    """The sub-fields to measure. One ``"H1"`` for all means L2 for those that lie only in L2."""
    spaces = list(leaves(V))
    degrees = [space.ufl_element().embedded_superdegree for space in spaces]
    norms = [norm] * len(spaces) if isinstance(norm, str) else list(norm)
    if len(norms) != len(spaces):
        raise ValueError(f"norm has {len(norms)} entries, but there are {len(spaces)} sub-fields.")
    ends = np.cumsum([0, *(math.prod(space.value_shape) for space in spaces)]).tolist()
    fields = []
    for k, (space, own) in enumerate(zip(spaces, norms)):
        is_flux = space.ufl_element().map_type.name != "identity"
        is_pressure = norm == "H1" and not is_flux and degrees[k] < max(degrees)
        if norm == "H1" and (is_flux or is_pressure):
            own = "L2"
        if own is not None:
            centred = is_pressure and degrees[k] > 0
            entries = slice(ends[k], ends[k + 1])
            complete = space.ufl_element().embedded_subdegree
            fields.append(SubField(k, entries, degrees[k], complete, own, centred))
    return fields


class CellRule:
    """A quadrature rule on some cells of a network.

    Attributes:
        x: ``(cells * points, gdim)``.
        weights: ``(cells, points)``.
        jacobians: ``(cells, points, gdim, tdim)``, with one point for all in affine cells.
    """

    def __init__(self, net: Network, cells: Ints, X: Floats, weights: Floats) -> None:
        mesh = replace(net.space.mesh, nodes=net.space.mesh.nodes[cells])
        x = images(mesh, X).reshape(-1, mesh.gdim)
        self.jacobians = jacobians(mesh, X)
        # Unlike the Gram determinant, this is accurate in thin cells.
        R = np.linalg.qr(self.jacobians, mode="r")
        self.weights = weights * np.abs(np.diagonal(R, axis1=2, axis2=3).prod(axis=2))
        points = CellPoints(x, cells.repeat(len(X)), np.tile(X, (len(cells), 1)))
        self._points = net.domain.in_cells(points, net.policy, net.device)
        self.x = self._points.x
        self._net = net

    def own(self, order: int) -> NDArray:
        """The network's ``(cells, points, entries, axes)`` values or gradients."""
        with torch.no_grad():
            return self._shaped(self._net.evaluate(self._points, order), order)

    @torch.no_grad()
    def other(self, net: Network, order: int) -> NDArray:
        """The same of a network on another mesh of the same body."""
        # Rounding may put a point of a thin cell outside.
        points = net.search(self.x, Outside("nearest")).on_mesh(self.x)
        return self._shaped(net.evaluate(points, order), order)

    def _shaped(self, y: Tensor, order: int) -> NDArray:
        y = y.to(torch.promote_types(y.dtype, torch.float64))
        return y.numpy(force=True).reshape(*self.weights.shape, -1, self.x.shape[1] ** order)


def for_each_cell(
    comm: MPI.Comm,
    net: Network,
    reference_rule: tuple[Floats, Floats],
    compute: Callable[[CellRule], NDArray],
) -> NDArray:
    """A row for each cell, from these points and weights. The ranks share them. Collective."""
    with raise_together(comm):
        rows = [compute(rule) for rule in _rules(comm, net, *reference_rule)]
    return allgather_rows(comm, np.concatenate(rows) if rows else [])


def _rules(comm: MPI.Comm, net: Network, X: Floats, weights: Floats) -> Iterator[CellRule]:
    own = np.array_split(np.arange(net.space.mesh.ncells), comm.size)[comm.rank]
    # Larger batches would have machine code compiled for each degree.
    step = max((WORTHWHILE - 1) // len(X), 1)
    for start in range(0, len(own), step):
        yield CellRule(net, own[start : start + step], X, weights)


def sizes(comm: MPI.Comm, net: Network, fields: list[SubField]) -> Floats:
    """The norms that the sub-fields' errors are relative to. Collective."""
    degree = 2 * max(field.degree for field in fields)
    plain = [field._replace(norm="L2", centred=False) for field in fields]
    both, _ = sampled_norms(comm, net, fields + plain, degree, lambda rule, order: rule.own(order))
    own, magnitudes = np.split(both, 2)
    diameter = np.linalg.norm(np.ptp(net.space.mesh.x, axis=0))
    magnitudes /= diameter ** np.array([field.order for field in fields])
    varies = own > min(CONSTANT * net.space.mesh.eps, MOST_CONSTANT) * magnitudes
    is_absolute = [field.norm != "H1" and not field.centred for field in fields]
    return np.where(varies | is_absolute, own, magnitudes)


def distances(
    comm: MPI.Comm,
    net: Network,
    other: Network,
    fields: list[SubField],
    sizes: Floats,
    is_dense: bool = False,
) -> tuple[Floats, Floats]:
    """The sub-fields' relative norms of ``net - other``: in all, and in each cell. Collective.

    A dense rule has twice the points in each direction.
    """

    def difference(rule: CellRule, order: int) -> NDArray:
        return rule.own(order) - rule.other(other, order)

    # A maximum may lie between the points that suffice for an integral.
    is_dense |= any(field.norm == "max" for field in fields)
    degree = (4 if is_dense else 2) * max(field.degree for field in fields)
    total, in_cells = sampled_norms(comm, net, fields, degree, difference)
    sizes = np.where(sizes > 0, sizes, 1)
    return total / sizes, in_cells / sizes


def sampled_norms(
    comm: MPI.Comm,
    net: Network,
    fields: list[SubField],
    degree: int,
    sample: Callable[[CellRule, int], NDArray],
) -> tuple[Floats, Floats]:
    """The sub-fields' norms by a rule of this degree: in all, and in each cell. Collective."""

    def moments(rule: CellRule) -> NDArray:
        """For each cell and sub-field: the volume, the norm, and the mean that it leaves out."""
        samples = {order: sample(rule, order) for order in {field.order for field in fields}}
        volumes = rule.weights.sum(axis=1)
        rows = np.zeros((len(volumes), len(fields), 2 + math.prod(net.value_shape)), complex)
        rows[:, :, 0] = volumes[:, None]
        for k, field in enumerate(fields):
            y = field.select(samples[field.order])
            if field.centred:
                means = np.einsum("cp,cpk->ck", rule.weights, y) / volumes[:, None]
                rows[:, k, 2 : 2 + y.shape[2]] = means
                y = y - means[:, None]
            if field.norm == "max":
                rows[:, k, 1] = length(y, axis=2).max(axis=1)
            else:
                rows[:, k, 1] = length(np.sqrt(rule.weights)[:, :, None] * y, axis=(1, 2))
        return rows

    is_max = [field.norm == "max" for field in fields]
    # A Galerkin solution often has its largest error at a vertex.
    rule_of = with_rim if any(is_max) else gauss_rule
    rows = for_each_cell(comm, net, rule_of(net.space.mesh.cell, degree), moments)
    volumes = rows[:, :, :1].real
    means = rows[:, :, 2:]
    between_cells = np.sqrt(volumes) * (means - (volumes * means).sum(axis=0) / volumes.sum(axis=0))
    within_cells = rows[:, :, 1].real
    integrated = np.hypot(length(within_cells, axis=0), length(between_cells, axis=(0, 2)))
    return np.where(is_max, within_cells.max(axis=0), integrated), within_cells


def length(y: NDArray, axis: int | tuple[int, ...]) -> Floats:
    """The Euclidean norm, of numbers whose squares may underflow, as in the tail of a peak."""
    magnitudes = np.abs(y)
    scale = magnitudes.max(initial=0.0) or 1.0
    return scale * np.sqrt(np.square(magnitudes / scale).sum(axis=axis))
