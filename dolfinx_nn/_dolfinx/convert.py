"""Turn DOLFINx's spaces and Functions into networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from dolfinx import fem

from dolfinx_nn._dolfinx.extract import extract, unpack
from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import raise_together
from dolfinx_nn._mpi.gather import join
from dolfinx_nn._mpi.shard import Shard


def to_torch(
    u: fem.Function | fem.FunctionSpace | Sequence[fem.Function],
    *,
    bcs: Sequence[fem.DirichletBC] = (),
    outside: str = "raise",
    gather: bool = True,
) -> Network:
    """Convert a Lagrange field into a PyTorch module that equals it. Collective.

    Args:
        u: A Function; a space, which gives zero coefficients; or a list of Functions on one
            space, which gives the network's results a leading axis.
        bcs: Dirichlet conditions. Their DOFs take the conditions' values, and keep them in
            training. In a list of Functions, each keeps its own values there.
        outside: What a point outside the mesh gets: ``"raise"`` an error, ``"nan"``, or the value
            at the ``"nearest"`` point of the mesh.
        gather: Whether every rank gets the whole network. Otherwise each keeps its :class:`Shard`.

    Returns:
        The network. It owns copies of its data.

    Raises:
        ValueError: If the element is not a Lagrange element, or a cell is degenerate, folded or
            has a coordinate that is not finite.
        MemoryError: If the whole network would not fit on each rank.
    """
    comm = unpack(u)[0].mesh.comm
    with raise_together(comm):
        part = extract(u, bcs)
    return cast(Network, join(comm, part, outside)) if gather else Shard(comm, part, outside)
