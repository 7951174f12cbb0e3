"""Located points, at which any field on their domain can be evaluated."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import product
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.autograd import derivatives, direct
from dolfinx_nn._core.evaluate.kernels.cpu import for_reuse
from dolfinx_nn._core.evaluate.kernels.plan import BlockPlan
from dolfinx_nn._core.evaluate.maps import CellMaps
from dolfinx_nn._core.evaluate.matrix import check_size, compress
from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.evaluate.reference_basis import ReferenceBasis
from dolfinx_nn._core.evaluate.task import Blend, SearchResult, Task
from dolfinx_nn._core.evaluate.tensor import basis_rows
from dolfinx_nn._core.inputs import TensorLike, as_points
from dolfinx_nn._core.pytorch import is_eager, is_plain
from dolfinx_nn._core.space import Floats
from dolfinx_nn._core.symbolic.programs import partials


class PointSource(Protocol):
    """What points, and those who hold only points, need of the ``Domain`` that located them."""

    maps: CellMaps
    first_cell: int

    @property
    def bounds(self) -> Floats:
        """The corners of a box that holds all cells."""

    @property
    def comm(self) -> object:
        """None, unless the mesh is spread over ranks."""

    def locate(self, x: TensorLike, outside: Outside, device: torch.device) -> Points:
        """Search for other points."""

    def together(self, step: str) -> AbstractContextManager[None]:
        """A block whose errors are raised on all ranks."""

    def agree(self, step: str, *values: float) -> Sequence[float]:
        """The maximum of each number over the ranks."""


class Motion(Protocol):
    """Makes fields differentiable in the mesh's nodes. ``_models/moving.py`` has it."""

    @property
    def nodes(self) -> Tensor:
        """``(nnodes, gdim)``: the nodes, as a function of their displacement."""

    def field(
        self, points: Points, basis: ReferenceBasis, c: Tensor, order: int, blend: Blend | None
    ) -> Tensor:
        """:meth:`Points.field` with those derivatives, at points that have no motion."""


class Points:
    """Points that have been searched for. :meth:`Domain.locate` makes them.

    Attributes:
        domain: Where they lie.
        x: ``(n, gdim)`` float64, a differentiable function of the caller's points. They are not
            moved onto the mesh, and for a moved model they lie in the deformed body.
        shape: The caller's shape, without the last axis.
        result: Their cells and reference coordinates.
        outside: What those outside the mesh get.
        motion: How the mesh's nodes depend on other tensors, if they do.
    """

    def __init__(
        self,
        domain: PointSource,
        x: Tensor,
        shape: tuple[int, ...],
        result: SearchResult,
        outside: Outside,
    ) -> None:
        self.domain = domain
        self.shape = shape
        self.result = result
        self.outside = outside
        self.motion: Motion | None = None
        self._maps = domain.maps
        self._filled = self.lost[:, None] if result.lost and outside.fill is not None else None
        # :meth:`keep` sets these two.
        self._tables: dict[ReferenceBasis, list[BlockPlan] | None] | None = None
        self._searched: Tensor | None = None
        self._dtype = x.dtype
        self._attach(x)

    @property
    def given(self) -> Tensor:
        """The points in the caller's shape and precision, with which to search again."""
        return self._given.to(self._dtype).reshape(*self.shape, self.x.shape[1])

    @property
    def cells(self) -> Tensor:
        """``(n,)``: the cell that gives each point its value, or -1."""
        return torch.as_tensor(self.result.located.cells)

    @property
    def lost(self) -> Tensor:
        """``(n,)`` bool: which points have no cell."""
        return self.cells < 0

    @property
    def can_pick(self) -> bool:
        """Whether a field may be evaluated on some of them alone, without :meth:`field`."""
        return self.motion is None

    def field(
        self, basis: ReferenceBasis, c: Tensor, order: int, blend: Blend | None = None
    ) -> Tensor:
        """A field's values (order 0) or derivatives, with those of any order in ``x`` and ``c``.

        Args:
            basis: The space. The cells' shapes are those of the points' domain.
            c: ``(*batch, basis.size)`` coefficients.
            order: How many axes of length ``gdim`` the result gets.
            blend: Gives each point its own mix of the rows of ``c``, which are the last batch axis.
                The result lacks that axis.

        Returns:
            ``(*batch, n, *value_shape, gdim, ...)``, in the dtype of ``c``. A point without a cell
            gets NaN. If it is to be filled later it gets 1, so that no NaN reaches a gradient.
        """
        if self.motion is not None:
            return self.motion.field(self.with_motion(None), basis, c, order, blend)
        return self.with_ones(self._field(basis, c, order, blend), basis, order)

    def blended(self, answer: Callable[[Points, Blend], Tensor], blend: Blend) -> Tensor:
        """:meth:`on_owners`, for an answer that takes the points' part of a blend."""

        def with_blend(part: Points, rows: Tensor, shares: Tensor | None = None) -> Tensor:
            return answer(part, blend._replace(rows=rows, shares=shares))

        data = [tensor for tensor in (blend.rows, blend.shares) if tensor is not None]
        return self.on_owners(with_blend, 0, self._missing, *data)

    def with_ones(self, y: Tensor, basis: ReferenceBasis, order: int) -> Tensor:
        """A field's results, with 1 for the points that are to be filled later."""
        if self._filled is None:
            return y
        after = len(basis.space.value_shape) + order
        return torch.where(self._filled.reshape((-1,) + (1,) * after), 1.0, y)

    def finish(self, y: Tensor, value_shape: tuple[int, ...], order: int) -> Tensor:
        """Fill in a model's results outside the mesh, and give its points the caller's shape."""
        after = len(value_shape) + order
        if self._filled is not None:
            fill = 0.0 if order else self.outside.fill or 0.0
            y = torch.where(self._filled.reshape((-1,) + (1,) * after), fill, y)
        if len(self.shape) == 1:
            return y
        return y.reshape(y.shape[: y.ndim - after - 1] + self.shape + y.shape[y.ndim - after :])

    def on_owners(
        self, answer: Callable[..., Tensor], axis: int, missing: float, *data: Tensor
    ) -> Tensor:
        """``answer(points, *data)``, computed where the points' cells are.

        Args:
            answer: Takes points that lie in this process's cells, and their rows of ``data``.
            axis: The axis of the points in its result.
            missing: What a shard gives for a point that no rank has.
            data: Tensors with a row for each point.
        """
        return answer(self, *data)

    def rows(self, basis: ReferenceBasis) -> tuple[Tensor, Tensor]:
        """The DOFs that bear on each point, and their basis functions' values there."""
        return basis_rows(Task(basis, self._maps, self.result, 0), self.x.detach())

    def matrix(self, basis: ReferenceBasis) -> Tensor:
        """The basis functions at the points, as a sparse CSR tensor."""
        check_size(basis.space, len(self.x))
        return compress(basis.space, *self.rows(basis), basis.size)

    def following(self, x: Tensor) -> Self:
        """The same points, as a function of another ``(n, gdim)`` tensor of equal value."""
        other = copy.copy(self)
        other._attach(x)
        return other

    def with_motion(self, motion: Motion | None) -> Self:
        """The same points, on a mesh whose nodes have this motion."""
        other = copy.copy(self)
        other.motion = motion
        return other

    def with_maps(self, maps: CellMaps) -> Self:
        """The same points, with other tensors for the same cells' maps."""
        other = copy.copy(self)
        other._maps = maps
        return other

    def on_mesh(self, closest: Tensor) -> Self:
        """The closest points of the mesh, given as ``(n, gdim)``, as if those had been searched."""
        other = self.following(closest)
        other.result = self.result._replace(projected=False)
        return other

    def keep(self) -> None:
        """Prepare for many evaluations, during which the caller's tensor may change."""
        self._tables = {}
        self._searched = self._given.detach().clone()
        self._attach(self._given.clone())

    def updated(self, x: TensorLike | None) -> Points:
        """These points if ``x`` is None or has their values, or else those of a new search."""
        if x is None:
            return self
        if not torch.compiler.is_compiling():
            given = as_points(x, self.x.shape[1]).to(self.x.device)
            if not self._differs(given):
                return self.following(given.reshape(self.x.shape))
        points = self.domain.locate(x, self.outside, self.x.device)
        points.keep()
        return points

    @property
    def _missing(self) -> float:
        """What :meth:`field` gives for a point without a cell."""
        return math.nan if self.outside.fill is None else 1.0

    def _differs(self, given: Tensor) -> bool:
        searched = self._searched
        if searched is None or given.shape[:-1] != self.shape:
            return True
        now = given.detach().double().reshape(searched.shape)
        if torch.equal(now, searched):
            return False
        return not torch.allclose(now, searched, rtol=0.0, atol=0.0, equal_nan=True)

    def _attach(self, x: Tensor) -> None:
        """Make :attr:`x` a function of this tensor."""
        if x.dtype is not torch.float64:
            x = x.double()
        self._given = x
        if self._filled is not None:
            x = torch.where(self._filled, 0.0, x)
        # Autograd can tell whether a pass needs the gradient of a view, but not that of a leaf.
        self.x = x.view_as(x) if x.requires_grad else x

    def _field(self, basis: ReferenceBasis, c: Tensor, order: int, blend: Blend | None) -> Tensor:
        dtype = c.dtype
        if dtype is torch.complex128 and order == 0 and is_plain(c, self.x):
            # The kernels then write the result as it is stored, which saves a pass over it.
            if (real := basis.real_parts) is not None:
                c = torch.view_as_real(c.resolve_conj()).flatten(-2)
                return torch.view_as_complex(self._field(real, c, 0, blend).contiguous())
        tabulated = None
        if blend is not None:
            blend = blend._replace(width=c.shape[-1])
            c = c.flatten(-2)
        elif order == 0 and self._tables is not None:
            tabulated = self._tabulated(basis, self._tables)
        task = Task(basis, self._maps, self.result, order, tabulated, blend)
        n, gdim = self.x.shape
        shape = (*c.shape[:-1], n, *basis.space.value_shape) + (gdim,) * order
        if dtype is torch.float64 and order < 2:
            if (y := direct(task, self.x, c, shape)) is not None:
                return y
        y = _all_derivatives(task, self.x, c).reshape(shape)
        return y if y.dtype == dtype else y.to(dtype)

    def _tabulated(
        self, basis: ReferenceBasis, tables: dict[ReferenceBasis, list[BlockPlan] | None]
    ) -> list[BlockPlan] | None:
        """From its second use on, the values of a basis at these points."""
        cells, X, _ = self.result.located
        if self._maps.differentiable or not (is_eager() and isinstance(cells, np.ndarray)):
            return None
        if basis not in tables:
            tables[basis] = None
        elif tables[basis] is None:
            tables[basis] = [for_reuse(self._maps.geometry, p, cells, X) for p in basis.plans]
        return tables[basis]


def _all_derivatives(task: Task, x: Tensor, c: Tensor) -> Tensor:
    """:func:`derivatives` for coefficients of any type, and for each order of the axes."""
    batch = math.prod(c.shape[:-1])
    is_complex = c.is_complex()
    if is_complex:
        c = torch.view_as_real(c.resolve_conj())
    if c.dtype not in (torch.float64, torch.float32):
        c = c.float()
    y = derivatives(task, x, c.reshape(batch, task.ndofs, 2 if is_complex else 1))
    if is_complex:
        y = torch.complex(y[:, 0], y[:, 1])
    if task.order < 2:
        return y
    gdim = x.shape[1]
    distinct = partials(gdim, task.order)
    all_axes = product(*[range(gdim)] * task.order)
    return y[..., [distinct.index(tuple(sorted(axes))) for axes in all_axes]]
