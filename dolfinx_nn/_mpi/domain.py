"""A mesh and a space of which each rank holds one part."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from dolfinx_nn._core.evaluate.basis import Basis, Entries
from dolfinx_nn._core.evaluate.domain import SEARCHED_SHARDS, Domain
from dolfinx_nn._core.evaluate.outside import MEASURED, Outside, farthest, outside_error
from dolfinx_nn._core.geometry.regions import CellPoints, facet_keys
from dolfinx_nn._core.inputs import TensorLike, as_points
from dolfinx_nn._core.pytorch import as_array, is_plain
from dolfinx_nn._core.space import Floats, Ints, Mesh, Space
from dolfinx_nn._mpi.backward import exchanges
from dolfinx_nn._mpi.collectives import (
    agree,
    allgather_rows,
    any_rank,
    raise_together,
    shared_duplicate,
)
from dolfinx_nn._mpi.exchange import NOT_PLAIN, Halo
from dolfinx_nn._mpi.linear import counted_once, summation
from dolfinx_nn._mpi.partition import Numbering, global_dofmaps, owned_rows
from dolfinx_nn._mpi.points import ShardPoints
from dolfinx_nn._mpi.replicas import KEEP_ALIKE, require_alike
from dolfinx_nn._mpi.routing import Assignment, Router
from dolfinx_nn._mpi.training import watch_optimisers

_SINGLE_PRECISION = 2e-6
"""How far a float32 module's results at one point may differ between batches, by their size."""


class ShardDomain(Domain):
    """This rank's cells, and where the other ranks' are. Making one is collective.

    Attributes:
        comm: The ranks.
        cells: Numbers the cells. There are no ghosts.
        nodes: Numbers the rows of the coordinates.
    """

    comm: MPI.Comm

    def __init__(self, comm: MPI.Comm, mesh: Mesh, cells: Numbering, nodes: Numbering) -> None:
        with raise_together(comm):
            super().__init__(mesh)
        self.comm = shared_duplicate(comm)
        self.cells = cells
        self.nodes = nodes
        self.first_cell = cells.first
        self.total_cells = cells.total
        boxes = np.array(comm.allgather(self.bounds))
        self.bounds = np.array([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)])
        self.router = Router(self.comm, self.index, self.bounds)
        if comm.size > 1:
            self._other_ranks = self.router

    def locate(self, x: TensorLike, outside: Outside, device: torch.device) -> ShardPoints:
        """Find the rank and the cell of each point. Collective."""
        if (searched := SEARCHED_SHARDS.get()) is not None:
            searched.append(self)
        with raise_together(self.comm, "a search"):
            given = as_points(x, self.kind.gdim)
            if not is_plain(given):
                raise ValueError(NOT_PLAIN)
        flat = given.reshape(-1, self.kind.gdim)
        step = f"a search with outside={outside.choice!r} and tolerance={outside.tolerance}"
        (eps,) = agree(self.comm, step, self.precision(flat.dtype if len(flat) else torch.float64))
        coordinates = as_array(flat.double())
        assignment = self.router.assign(coordinates, eps, outside.reach)
        if outside.raises and any_rank(self.comm, len(assignment.lost)):
            raise self._refusal(coordinates[assignment.lost], len(flat), eps)
        return ShardPoints(self.comm, self, flat, given.shape[:-1], assignment, outside)

    def in_cells(self, points: CellPoints, outside: Outside, device: torch.device) -> ShardPoints:
        """Points that evaluate in the cells of this rank that made them. Collective."""
        assignment = Assignment(None, self._located(points), [], np.empty(0, np.int64))
        x = torch.from_numpy(points.x)
        return ShardPoints(self.comm, self, x, x.shape[:1], assignment, outside)

    def together(self, step: str) -> AbstractContextManager[None]:
        """A block whose errors are raised on all ranks. Collective."""
        return raise_together(self.comm, step)

    def agree(self, step: str, *values: float) -> list[float]:
        """The maximum of each number over the ranks. Collective."""
        return agree(self.comm, step, *values)

    def allgather(self, rows: np.ndarray) -> np.ndarray:
        """The rows of all ranks. Collective."""
        return allgather_rows(self.comm, rows)

    def total(self, term: Tensor) -> Tensor:
        """The sum of the ranks' tensors. Each gets the sum's gradient. Collective."""
        return summation(self.comm)(term.reshape(-1)).reshape(term.shape)

    def boundary_facets(self) -> Ints:
        """Those on the border of this rank's cells that no other rank has. Collective."""
        facets = super().boundary_facets()
        keys = facet_keys(self.mesh.cell, self.owned_rows()[1], facets)
        # A rank's own facets are among those of all, so the others count more than two.
        both = np.concatenate([keys, self.allgather(keys)])
        _, numbers, counts = np.unique(both, axis=0, return_inverse=True, return_counts=True)
        return facets[counts[numbers.ravel()[: len(keys)]] == 2]

    def global_nodes(self) -> Ints:
        """The global number of each owned and ghost node."""
        return self.nodes.to_global()

    def owned_rows(self) -> tuple[Floats, Ints]:
        """This rank's rows of the whole mesh's coordinates and cells, in global numbers."""
        return owned_rows(self.mesh, self.nodes, np.int64)

    def with_nodes(self, x: Floats) -> ShardDomain:
        """The same cells with other coordinates for this rank's nodes and ghosts. Collective.

        Raises:
            ValueError: If the ranks move a node that they share to different places.
        """
        owned = torch.from_numpy(np.array(x[: self.nodes.owned], np.float64))
        from_owners = self._node_halo.complete(owned, 0).numpy()
        gap = np.abs(x - from_owners).max(initial=0.0)
        shift = np.abs(x - self.mesh.x).max(initial=0.0)
        gap, shift = self.agree("moving a mesh", gap, shift)
        size = shift + np.ptp(self.bounds, axis=0).max()
        if gap > _SINGLE_PRECISION * size + np.spacing(2 * np.abs(self.bounds).max()):
            raise ValueError(
                f"The ranks disagree by {gap:.3g} on where a node that they share moves. "
                f"{KEEP_ALIKE}"
            )
        return ShardDomain(self.comm, self.moved_mesh(x), self.cells, self.nodes)

    def require_alike(self, tensors: Iterable[Tensor], what: str) -> None:
        """Raise a ``ValueError`` if the ranks' copies of some parameters differ. Collective."""
        require_alike(self.comm, tensors, what)

    @cached_property
    def _node_halo(self) -> Halo:
        return Halo(self.comm, self.nodes)

    def _refusal(self, lost: Floats, total: int, eps: float) -> ValueError:
        some = lost[:MEASURED]
        distances = self.router.distances(some, eps)
        example = farthest(allgather_rows(self.comm, some), allgather_rows(self.comm, distances))
        return outside_error(self.comm.allreduce(len(lost)), self.comm.allreduce(total), *example)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A shard is one part of a network, and cannot be pickled. Use dolfinx_nn.save on all "
            "ranks, or pickle net.gather()."
        )


class ShardBasis(Basis):
    """The basis functions on this rank's cells. Making one is collective.

    Attributes:
        dofs: Numbers the DOFs.
        ranks: The exchanges among the ranks.
    """

    domain: ShardDomain

    def __init__(self, domain: ShardDomain, space: Space, dofs: Numbering) -> None:
        super().__init__(domain, space)
        self.dofs = dofs
        self.size = dofs.owned
        self.total = dofs.total
        self.halo = Halo(domain.comm, dofs)
        self.ranks = exchanges(domain.comm)
        if domain.comm.size > 1:
            watch_optimisers()

    @cached_property
    def signature(self) -> list[int]:
        """One that neither a whole network nor another rank's shard has."""
        checksum, *rest = super().signature
        comm = self.domain.comm
        # The checksum takes 32 bits, and the rank the next 20.
        return [checksum + (comm.rank << 32) + (comm.size << 52), *rest]

    def on_domain(self, domain: Domain) -> ShardBasis:
        """The same space on a result of :meth:`ShardDomain.with_nodes`. Collective."""
        assert isinstance(domain, ShardDomain)
        return ShardBasis(domain, replace(self.space, mesh=domain.mesh), self.dofs)

    def with_ghosts(self, c: Tensor) -> Tensor:
        """Append the ghost DOFs to the owned ones. Collective."""
        return self.halo.complete(c)

    def owned(self, c: Tensor) -> Tensor:
        """Coefficients for cells that have no ghost DOFs."""
        return counted_once(self.domain.comm, c)

    def look_up(self, entries: Entries, rows: Tensor, dofs: Tensor) -> Tensor:
        """``entries(rows, dofs)``, asked of the ranks that own the DOFs. Collective."""
        return self.halo.look_up(entries, rows, dofs)

    def global_dofs(self) -> Ints:
        """The global number of each owned and ghost DOF."""
        return self.dofs.to_global()

    def global_dofmaps(self) -> list[Ints]:
        """The dofmap of each block, in global numbers."""
        return global_dofmaps(self.space, self.dofs, np.int64)
