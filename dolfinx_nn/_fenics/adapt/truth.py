"""The distance of a result from a known field, from far more points than a fit reads.

The maximum may lie at the tip of a cusp, which no fixed points find. So each cell is taken as the
image of a cube, and the boxes in it that may hold the maximum are cut in three along each axis,
again and again, as in the DIRECT method (Jones, Perttunen and Stuckman, 1993). A box's bound is its
centre's value, plus a multiple of how far the values around it differ from their mean.
"""

from collections.abc import Callable

import numpy as np
import torch
from mpi4py import MPI
from numpy.typing import NDArray
from torch import Tensor

from dolfinx_nn._core.geometry.regions import CellPoints
from dolfinx_nn._core.jit.unrolled import WORTHWHILE
from dolfinx_nn._core.reference.quadrature import from_cube
from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._core.symbolic.tabulate import blend
from dolfinx_nn._fenics.adapt.norms import CellRule, SubField, length, sampled_norms
from dolfinx_nn._fenics.interpolate.limits import CLEARANCE, EPS, MAX_STEP, inverse_sizes
from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import allgather_rows, raise_together

Truth = Callable[[Tensor, int], Tensor | None]
"""A field's values, or for order 1 its gradients, at some points. None if they are unknown."""

TRUTH_POINTS = 200_000
"""About so many points compare a result with a known field."""
MOST_POINTS_PER_AXIS = 40
"""Within a cell. The first of them then lies within a thousandth of the cell from its side."""
PARTS = 3
"""A box is cut into so many along each axis. With an odd number, its centre stays a sample."""
CUTS = 24
"""So many cuts leave a box of about 1e-12 of the cell."""
POINTS_PER_CUT = 10_000
"""Only so many of the boxes with the highest bounds are sampled in each further cut."""
SPREADS = 8
"""Near a tip like r^0.2, a box exceeds its centre's value by up to so many of those differences."""


def distance_from(comm: MPI.Comm, net: Network, truth: Truth, field: SubField) -> float:
    """The norm of ``net - truth``, or 0 if that is unknown. Collective."""
    per_axis = round((TRUTH_POINTS / net.space.mesh.ncells) ** (1 / net.domain.tdim))
    per_axis = min(max(per_axis, field.degree + 2), MOST_POINTS_PER_AXIS)
    if field.norm == "max":
        return _maximum(comm, net, truth, per_axis)

    def sample(rule: CellRule, order: int) -> NDArray:
        return _difference(rule.own(order), truth(rule.x, order))

    total, _ = sampled_norms(comm, net, [field], 2 * per_axis - 1, sample)
    return float(total[0])


def _difference(own: NDArray, true: Tensor | None) -> NDArray:
    if true is None:
        return np.zeros_like(own)
    # Autograd may give NaN at a point where a formula has a kink.
    return np.nan_to_num(own - true.numpy(force=True).reshape(own.shape))


def _maximum(comm: MPI.Comm, net: Network, truth: Truth, per_axis: int) -> float:
    """The maximum of ``|net - truth|``, from so many first samples in each cell. Collective."""
    tdim = net.domain.tdim
    boxes = -(-per_axis // PARTS)
    ncells = net.space.mesh.ncells
    cells = np.arange(ncells).repeat(boxes**tdim)
    centres = np.tile(_grid(boxes, tdim), (ncells, 1))
    width = 1 / boxes
    offsets = _grid(PARTS, tdim) - 0.5
    sampler = _CubeSampler(net, truth)
    largest = 0.0
    for _ in range(CUTS):
        cells = cells.repeat(len(offsets))
        centres = (centres[:, None] + width * offsets).reshape(-1, tdim)
        width /= PARTS
        y = sampler.shared(comm, cells, centres)
        y = y.reshape(-1, len(offsets), y.shape[1])
        values = length(y, axis=2)
        spreads = length(y - y.mean(axis=1, keepdims=True), axis=2).max(axis=1, keepdims=True)
        largest = max(largest, values.max())
        bounds = (values + SPREADS * spreads).ravel()
        kept = np.argsort(-bounds, kind="stable")[: POINTS_PER_CUT // len(offsets)]
        cells = cells[kept]
        centres = centres[kept]
    return float(largest)


def _grid(count: int, tdim: int) -> Floats:
    """``(count ** tdim, tdim)``: the centres of the unit cube's equal boxes."""
    return (np.indices((count,) * tdim).reshape(tdim, -1).T + 0.5) / count


class _CubeSampler:
    """``net - truth`` at points of the unit cube, each of which stands for a point of a cell."""

    def __init__(self, net: Network, truth: Truth) -> None:
        self._net = net
        self._truth = truth
        mesh = net.space.mesh
        # At a slit, rounding must not take a point to the other side.
        rounding = EPS * np.abs(mesh.x).max() * inverse_sizes(mesh).sum(axis=1)
        self._margins = np.minimum(CLEARANCE * rounding, MAX_STEP)

    def shared(self, comm: MPI.Comm, cells: Ints, U: Floats) -> NDArray:
        """``(n, entries)``, or zeros if the field is unknown. The ranks share them. Collective."""
        own = np.array_split(np.arange(len(cells)), comm.size)[comm.rank]
        # Larger batches would have machine code compiled for each degree.
        batches = np.array_split(own, len(own) // (WORTHWHILE - 1) + 1)
        with raise_together(comm):
            rows = [self._at(cells[batch], U[batch]) for batch in batches if len(batch)]
        return allgather_rows(comm, np.concatenate(rows) if rows else [])

    @torch.no_grad()
    def _at(self, cells: Ints, U: Floats) -> NDArray:
        net = self._net
        mesh = net.space.mesh
        # Like Chebyshev's points, they crowd towards the cell's sides.
        X = from_cube(mesh.cell, np.sin(U * np.pi / 2) ** 2)
        X += self._margins[cells, None] * (1 / (X.shape[1] + 1) - X)
        x = np.einsum("pn,png->pg", blend(mesh, X), mesh.x[mesh.nodes[cells]])
        points = net.domain.in_cells(CellPoints(x, cells, X), net.policy, net.device)
        own = net.evaluate(points, 0).numpy(force=True).reshape(len(x), -1)
        return _difference(own, self._truth(points.x, 0))
