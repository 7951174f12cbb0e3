"""Relate each point to one cell: its reference coordinates, and the cell's claim on it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from dolfinx_nn._jit.vectors import EPS
from dolfinx_nn._search.newton import ITERATIONS
from dolfinx_nn._search.ownership import CLEAR, DIRECTION
from dolfinx_nn._search.tensor import vectors as v
from dolfinx_nn._search.tensor.loops import run, while_loop
from dolfinx_nn._search.tensor.tables import TensorIndex
from dolfinx_nn._search.tensor.vectors import Matrix, Vector
from dolfinx_nn._symbolic.programs import MeshKind, newton_program

UNCLAIMED = -3.0
"""A cell that does not hold a point has at most this claim on it."""


class Frame(NamedTuple):
    """Points in the affine approximations of their cells.

    Attributes:
        offset: From the cell's origin to the point.
        K: The inverse Jacobian.
        X: ``K @ offset``.
        bend: How far the cell is from its approximation. None if all cells are affine.
    """

    offset: Vector
    K: Matrix
    X: Vector
    bend: Tensor | None


class Tangent(NamedTuple):
    """A bent cell's map at a reference point, in units of the cell's size.

    Attributes:
        change: Newton's step.
        offset: From the image of the reference point to the given point.
        edges: The images of the reference axes.
        K: The inverse Jacobian.
        converged: Whether the step after this one would be lost in rounding.
    """

    change: Vector
    offset: Vector
    edges: Matrix
    K: Matrix
    converged: Tensor


def in_frame(index: TensorIndex, x: Vector, cells: Tensor) -> Frame:
    """Look up the cells' frames."""
    gdim, row = len(x), v.lookup(index.frames, cells)
    offset, K = v.subtract(x, row), v.matrix(row[gdim : gdim * (1 + index.cell.tdim)], gdim)
    return Frame(offset, K, v.apply(K, offset), None if index.kind.affine else row[-1])


def vertex_edges(index: TensorIndex, cells: Tensor) -> Matrix:
    """The edges from each cell's first vertex along the reference axes."""
    nodes = v.lookup(index.nodes, cells)
    first, *ends = (v.lookup(index.x, nodes[k].long()) for k in (0, *index.cell.axis_vertices))
    return tuple(v.subtract(end, first) for end in ends)


def margins(index: TensorIndex, X: Vector) -> Vector:
    """How far reference points are inside each facet."""
    results = []
    for constant, *normal in index.cell.planes.tolist():
        along = v.total(entry for entry, factor in zip(X, normal) if factor)
        results.append(constant - along if constant else along)
    return tuple(results)


def below_apex(kind: MeshKind, X: Vector) -> Vector:
    """Keep points off a pyramid's apex, where its modes are 0 / 0."""
    if kind.cell != "pyramid":
        return X
    return *X[:2], torch.minimum(X[2], 1.0 - 0.5 * v.largest(X[:2]).clamp(min=2.0 * EPS))


def negligible(kind: MeshKind, X: Vector) -> Tensor | float:
    """The squared length of a Newton step after which the next would be lost in rounding."""
    return 1e-16 * (1.0 - X[2]).abs() + 16.0 * EPS * EPS if kind.cell == "pyramid" else 1e-16


def newton_inputs(index: TensorIndex, frame: Frame, cells: Tensor) -> Vector:
    """All inputs of the Newton program but the reference point. The scale follows the target."""
    assert index.maps is not None
    row = v.lookup(index.maps, cells)
    return *v.scaled(frame.offset, row[0]), *row


def linearise(kind: MeshKind, inputs: Vector, X: Vector) -> Tangent:
    """Run the Newton program."""
    gdim, tdim = kind.gdim, len(X)
    results = tuple(run(newton_program(kind), [*X, *inputs]))
    change, offset, rest = results[:tdim], results[tdim : tdim + gdim], results[tdim + gdim :]
    J, K = v.matrix(rest[: gdim * tdim], tdim), v.matrix(rest[gdim * tdim :], gdim)
    return Tangent(change, offset, v.transposed(J), K, v.dot(change, change) < negligible(kind, X))


def invert(kind: MeshKind, inputs: Vector, X: Vector) -> tuple[Vector, Tensor]:
    """Newton's method, but for its last step. Also gives the squared length of that step."""
    State = tuple[Tensor, Tensor, Vector, Tensor]

    def body(rows: Tensor, state: State) -> State:
        count, _, X, _ = state
        change = tuple(run(newton_program(kind), [*X, *rows.unbind(0)])[: len(X)])
        size = v.dot(change, change)
        busy = size >= negligible(kind, X)
        return count + 1, busy.any(), v.choose(busy, below_apex(kind, v.add(X, change)), X), size

    count, X = X[0].new_zeros((), dtype=torch.int64), below_apex(kind, X)
    start = count, count == 0, X, torch.zeros_like(X[0])
    return while_loop(lambda s: (s[0] < ITERATIONS) & s[1], body, torch.stack(inputs), start)[2:]


def claims(index: TensorIndex, X: Vector, K: Matrix, sizes: Vector) -> Tensor:
    """``(nfacets, n)``: the least of these is :func:`dolfinx_nn._search.ownership.claim`.

    A facet that a point lies beyond gives its margin plus ``UNCLAIMED``.
    """
    planes = index.planes.unbind(0)
    constant, normal = planes[0], planes[1:]
    noise = v.apply(tuple(map(v.magnitudes, K)), sizes)
    tolerance = (4.0 * EPS * (constant + v.dot(v.magnitudes(normal), noise))).clamp(max=CLEAR)
    here, inward = torch.stack(margins(index, X)), v.combine(normal, K)
    cosine = v.dot(inward, DIRECTION) / v.norm(inward)
    held = torch.where(here > tolerance, 2.0, cosine)
    return torch.where(here >= -tolerance, held, here + UNCLAIMED)


def bent_claims(
    index: TensorIndex, frame: Frame, tangent: Tangent, X: Vector
) -> tuple[Tensor, Vector]:
    """:func:`claims` in a mesh with bent cells, and the points after Newton's last step."""
    assert frame.bend is not None
    bent = frame.bend > 0.0
    X = v.choose(bent, v.add(X, tangent.change), frame.X)
    K = tuple(v.choose(bent, *rows) for rows in zip(tangent.K, frame.K))
    sizes = tuple(2.0 * v.total(v.magnitudes(row)) for row in v.transposed(tangent.edges))
    return claims(index, X, K, v.choose(bent, sizes, v.magnitudes(frame.offset))), X
