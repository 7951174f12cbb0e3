"""A mesh, ready for locating points in it."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.maps import CellMaps
from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.evaluate.points import Points
from dolfinx_nn._core.evaluate.reference_basis import ReferenceBasis
from dolfinx_nn._core.evaluate.search import IndexedMesh
from dolfinx_nn._core.evaluate.sides import (
    OtherRanks,
    for_float32,
    has_tiny_cells,
    into_cells,
    ways_inward,
)
from dolfinx_nn._core.evaluate.task import SearchResult
from dolfinx_nn._core.geometry.regions import (
    CellPoints,
    Region,
    boundary_facets,
    facet_keys,
    facets_with_keys,
)
from dolfinx_nn._core.inputs import TensorLike, as_cells, as_facets, as_points
from dolfinx_nn._core.pytorch import untraced
from dolfinx_nn._core.reference.cells import CELLS
from dolfinx_nn._core.search.index import INSIDE, Hints, Located
from dolfinx_nn._core.space import Floats, Ints, Mesh, node_space

if TYPE_CHECKING:
    from mpi4py import MPI

SEARCHED_SHARDS: ContextVar[list[Domain] | None] = ContextVar("searched shards", default=None)


@contextmanager
def searched_shards() -> Iterator[list[Domain]]:
    """A list of the shards' meshes that are searched within the block, as by a user's function."""
    found: list[Domain] = []
    token = SEARCHED_SHARDS.set(found)
    try:
        yield found
    finally:
        SEARCHED_SHARDS.reset(token)


class Domain(IndexedMesh):
    """The mesh as models see it. It never changes, so they share it freely.

    A whole mesh and one rank's part of a mesh have the same methods. Those that involve other ranks
    do nothing here, and ``ShardDomain`` overrides them.

    Attributes:
        maps: The cells' maps, for evaluation.
        comm: The ranks that hold its parts, or None if it is whole.
        first_cell: The global number of this rank's first cell.
        total_cells: The number of cells of all ranks together.
    """

    comm: MPI.Comm | None = None
    _other_ranks: OtherRanks | None = None

    def __init__(self, mesh: Mesh, hints: Hints | None = None) -> None:
        super().__init__(mesh, hints)
        self.maps = CellMaps(self.geometry)
        self.first_cell = 0
        self.total_cells = mesh.ncells
        self._whole_regions: dict[bool, Region] = {}

    @cached_property
    def checksum(self) -> int:
        """Tells this mesh from others."""
        return zlib.crc32(self.mesh.nodes.ravel().data, zlib.crc32(self.mesh.x.ravel().data))

    @cached_property
    def bounds(self) -> Floats:
        """``(2, gdim)``: the corners of a box that holds all cells."""
        bulge = self.geometry.bulge
        if len(bulge):
            nodes = self.mesh.x[self.mesh.nodes]
            low = nodes.min(axis=1) - bulge
            high = nodes.max(axis=1) + bulge
        else:
            low = high = self.mesh.x
        return np.array([low.min(0, initial=np.inf), high.max(0, initial=-np.inf)])

    @cached_property
    def least_thickness(self) -> float:
        """Roughly that of this rank's thinnest cell."""
        return 1.0 / float(
            np.abs(self.geometry.inverse_jacobians).max(initial=np.finfo(float).tiny)
        )

    @cached_property
    def node_basis(self) -> ReferenceBasis:
        """That of the vector fields whose coefficients are their values at this rank's nodes."""
        with untraced():
            return ReferenceBasis(node_space(self.mesh), self.kind)

    def locate(self, x: TensorLike, outside: Outside, device: torch.device) -> Points:
        """Search for a user's ``(..., gdim)`` points."""
        given = as_points(x, self.kind.gdim)
        flat = given if given.device == device else given.to(device)
        if flat.ndim != 2:
            flat = flat.reshape(-1, self.kind.gdim)
        return Points(self, flat, given.shape[:-1], self.search(flat, outside), outside)

    def in_cells(self, points: CellPoints, outside: Outside, device: torch.device) -> Points:
        """Points that evaluate in the cells that made them, without a search. Collective."""
        x = torch.from_numpy(points.x).to(device)
        located = self._located(points)
        if device.type != "cpu":
            located = Located._make(torch.from_numpy(array).to(device) for array in located)
        return Points(self, x, x.shape[:1], SearchResult(located, False, False), outside)

    @staticmethod
    def _located(points: CellPoints) -> Located:
        states = np.full(len(points.x), INSIDE, np.uint8)
        return Located(points.cells.astype(np.int32), np.ascontiguousarray(points.X), states)

    def normals(self, points: CellPoints) -> Floats:
        """``(n, gdim)``: the unit normals at points on facets, out of their cells."""
        return 0.0 - ways_inward(self.index, points)[0] if len(points.x) else points.x.copy()

    def projectors(self, points: Points) -> Tensor:
        """``(n, gdim, gdim)``: the gradient of ``x``, which projects onto the cells' tangents."""
        return points.field(self.node_basis, points.x.new_tensor(self.mesh.x).flatten(), 1)

    def region(self, cells: TensorLike | None, facets: TensorLike | None, boundary: bool) -> Region:
        """Some cells, some facets, the boundary, or by default all cells.

        With facets or the boundary, the cells choose the side. On a shard, a region of facets is
        collective, and so is drawing points from it.
        """
        if facets is not None and boundary:
            raise ValueError("Give either facets or boundary=True, and not both.")
        if cells is not None and (facets is not None or boundary):
            with self.together("choosing the side of facets"):
                named = self.boundary_facets() if facets is None else self._own_facets(facets)
                chosen = self._own_cells(cells)
            return self._region(self._seen_from(chosen, named))
        if cells is not None:
            return self._region(self._own_cells(cells))
        if facets is not None:
            with self.together("taking facets"):
                return self._region(self._own_facets(facets))
        # These two are kept, since training draws from them at each step.
        if boundary not in self._whole_regions:
            members = self.boundary_facets() if boundary else np.arange(self.mesh.ncells)
            self._whole_regions[boundary] = self._region(members)
        return self._whole_regions[boundary]

    def into_cells(self, points: CellPoints) -> Floats:
        """The coordinates at which points evaluate in the cells that made them. Collective."""
        return into_cells(self.index, self._other_ranks, points)

    def for_float32(self, x: Floats, on_facets: bool, strict: bool) -> Floats:
        """A region's points, moved so that a cast keeps their cells. Collective on facets."""
        return for_float32(self.index, self._other_ranks if on_facets else None, x, strict)

    def boundary_facets(self) -> Ints:
        """``(n, 2)``: the cell and local facet of each facet of the boundary."""
        return boundary_facets(self.mesh)

    def _region(self, members: Ints) -> Region:
        if members.ndim == 2:
            return Region(self.mesh, members, partial(into_cells, self.index, self._other_ranks))
        if self._has_tiny_cells:
            return Region(self.mesh, members, partial(into_cells, self.index, None))
        return Region(self.mesh, members, None)

    @cached_property
    def _has_tiny_cells(self) -> bool:
        return has_tiny_cells(self.geometry)

    def _own_cells(self, cells: TensorLike) -> Ints:
        """This rank's among a user's cells, in local numbers."""
        local = as_cells(cells, self.total_cells) - self.first_cell
        return local[(local >= 0) & (local < self.mesh.ncells)]

    def _own_facets(self, facets: TensorLike) -> Ints:
        """This rank's among a user's facets, with local cell numbers."""
        count = len(CELLS[self.mesh.cell].facets)
        local = as_facets(facets, self.total_cells, count)
        local[:, 0] -= self.first_cell
        return local[(local[:, 0] >= 0) & (local[:, 0] < self.mesh.ncells)]

    def _seen_from(self, cells: Ints, facets: Ints) -> Ints:
        """Name each facet by one of these cells, and drop it if none has it. Collective."""
        nodes = self.owned_rows()[1]
        fits = np.isin(facets[:, 0], cells)
        keys = self.allgather(facet_keys(self.mesh.cell, nodes, facets[~fits]))
        opposite = facets_with_keys(self.mesh.cell, nodes, cells, keys)
        found = np.concatenate([facets[fits], opposite])
        if len(keys) and not self.agree("choosing the side of facets", len(found))[0]:
            raise ValueError("None of these cells has one of the facets, so they choose no side.")
        return found

    def moved_mesh(self, x: Floats) -> Mesh:
        """The mesh, with a copy of other coordinates."""
        return replace(self.mesh, x=np.array(x, np.float64, order="C"))

    def with_nodes(self, x: Floats) -> Domain:
        """The same cells with other coordinates.

        Raises:
            ValueError: If a cell is degenerate or folded.
        """
        return Domain(self.moved_mesh(x))

    def prepare(self, device: torch.device, outside: Outside) -> None:
        """Make the tables that ``torch.compile`` will read, since it cannot follow their making."""
        self.maps.affine(device)
        if not self.kind.affine:
            self.maps.newton(device)
        if outside.reach:
            self.maps.newton(device, within_face=True)

    def together(self, step: str) -> AbstractContextManager[None]:
        """A block whose errors a shard raises on all ranks. ``step`` names it in messages."""
        return nullcontext()

    def agree(self, step: str, *values: float) -> Sequence[float]:
        """Some numbers; on a shard, the maximum of each over the ranks. Collective."""
        return values

    def require_alike(self, tensors: Iterable[Tensor], what: str) -> None:
        """On a shard, raise if the ranks' copies of some parameters differ. Collective."""

    def allgather(self, rows: np.ndarray) -> np.ndarray:
        """Some rows; on a shard, those of all ranks. Collective."""
        return rows

    def total(self, term: Tensor) -> Tensor:
        """A tensor; on a shard, its sum over the ranks, which counts once in a loss. Collective."""
        return term

    @property
    def rank_and_size(self) -> tuple[int, int]:
        """This process's number among those that hold the mesh, and how many those are."""
        return (0, 1) if self.comm is None else (self.comm.rank, self.comm.size)

    def global_nodes(self) -> Ints:
        """The global number of each row of the coordinates."""
        return np.arange(len(self.mesh.x))

    def owned_rows(self) -> tuple[Floats, Ints]:
        """The coordinates and the cells' nodes; on a shard, this rank's rows of them."""
        return self.mesh.x, self.mesh.nodes

    def __reduce__(self) -> tuple[type[Domain], tuple[Mesh]]:
        return Domain, (self.mesh,)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
