"""One rank's part of a network."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import torch
from mpi4py import MPI
from torch import Tensor

from dolfinx_nn._geometry.regions import Region
from dolfinx_nn._inputs import as_tensor
from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import raise_together, shared_duplicate
from dolfinx_nn._mpi.exchange import Halo
from dolfinx_nn._mpi.gather import join
from dolfinx_nn._mpi.partition import Partition
from dolfinx_nn._mpi.probe import ShardProbe
from dolfinx_nn._mpi.routing import Router


class Shard(Network):
    """A network that is spread over MPI ranks. ``to_torch(u, gather=False)`` makes one.

    Calling it, ``grad``, ``at`` and ``locate`` are collective, and so are their backward passes.
    Each rank passes its own points, anywhere in the domain. ``sample`` and ``quadrature`` cover
    this rank's part of the region.

    Attributes:
        coefficients: The DOFs that this rank owns.
        comm: The ranks.
    """

    is_shard = True

    def __init__(self, comm: MPI.Comm, part: Partition, outside: str) -> None:
        with raise_together(comm):
            options = {"name": part.name, "outside": outside, "fixed": part.fixed}
            super().__init__(part.space, part.coefficients, **options)  # type: ignore[arg-type]
        self.comm = shared_duplicate(comm)
        self.cells, self.nodes, self.dofs = part.cells, part.nodes, part.dofs
        self.halo, self.router = Halo(self.comm, part.dofs), Router(self.comm, self.prepared)

    def probe(self, x: Any, outside: str) -> ShardProbe:
        """:meth:`at`, with another choice for outside points. Collective."""
        return ShardProbe(self, x, outside)

    @torch.no_grad()
    def local(self) -> Network:
        """A copy of this rank's cells, as an ordinary network.

        The call is collective, since it fetches the current ghost values. Using its result is not.
        """
        c = self.halo.complete(self.effective())
        fixed = None if self.fixed is None else self.halo.complete(self.fixed)
        name = f"{self.name} (part {self.comm.rank} of {self.comm.size})"
        return Network(
            copy.deepcopy(self.prepared), c, name=name, outside=self.outside, fixed=fixed
        )

    def gather(self, root: int | None = None) -> Network | None:
        """A copy of the whole network: on all ranks, or on ``root`` and None elsewhere. Collective.

        Raises:
            MemoryError: If it would not fit.
        """
        return join(self.comm, self.partition(), self.outside, root)

    def partition(self) -> Partition:
        """A copy of this rank's present state, as plain arrays."""
        c = self.effective().numpy(force=True).copy()
        fixed = None if self.fixed is None else self.fixed.numpy(force=True)
        return Partition(self.space, c, fixed, self.name, self.cells, self.nodes, self.dofs)

    def sample(self, n: int, **options: Any) -> tuple[Tensor, Tensor]:
        """:meth:`Network.sample` in this rank's part. A rank without any gets no points."""
        region = self._region(*(options.get(k) for k in ("cells", "facets", "boundary")))
        return super().sample(n if len(region) else 0, **options)

    def _region(self, cells: Any, facets: Any, boundary: Any) -> Region:
        if boundary:
            raise ValueError(
                "A shard cannot tell the boundary from the borders of its part. Pass "
                "facets=dolfinx_nn.entities(msh, tdim - 1, exterior_facet_indices(msh.topology))."
            )
        return super()._region(self._own(cells), self._own(facets), False)

    def _own(self, members: Any) -> Any:
        """Keep this rank's cells or facets, and number them locally."""
        if members is None:
            return None
        members = as_tensor(members).numpy(force=True).copy()
        cells = members[:, 0] if members.ndim == 2 else members
        valid = (cells >= 0) & (cells < self.cells.total)
        cells -= self.cells.first * valid
        # What is no cell at all stays, and is refused.
        return members[~valid | ((cells >= 0) & (cells < self.cells.owned))]

    def extra_repr(self) -> str:
        """Describe this rank's part."""
        return f"rank {self.comm.rank} of {self.comm.size}, {super().extra_repr()}"

    def get_extra_state(self) -> Tensor:
        """A fingerprint that neither a whole network nor another rank's shard has."""
        place = torch.tensor([(self.comm.size << 20) + self.comm.rank << 32, 0, 0])
        return super().get_extra_state() + place

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(
            "A shard is one part of a network, and cannot be pickled. Use dolfinx_nn.save on all "
            "ranks, or pickle net.gather()."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Shard:
        memo.update({id(shared): shared for shared in (self.comm, self.halo, self.router)})
        other = object.__new__(Shard)
        other.__setstate__(copy.deepcopy(self.__dict__, memo))
        return other
