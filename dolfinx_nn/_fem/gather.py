"""Join the ranks' partitions into one network."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from mpi4py import MPI

from dolfinx_nn._fem.collective import allgather_rows
from dolfinx_nn._fem.extract import Partition
from dolfinx_nn._space import Block, Space


def join(comm: MPI.Comm, part: Partition) -> tuple[Space, np.ndarray, np.ndarray | None]:
    """The whole space, its coefficients and its fixed DOFs, in global order. Collective."""
    if comm.size == 1:
        return part.space, part.coefficients, part.fixed
    mesh = part.space.mesh
    nodes, dofs = (numbers.to_global().astype(np.int32) for numbers in (part.nodes, part.dofs))
    space = replace(
        part.space,
        mesh=replace(
            mesh,
            x=allgather_rows(comm, mesh.x[: part.nodes.owned]),
            nodes=allgather_rows(comm, nodes[mesh.nodes]),
        ),
        blocks=tuple(
            Block(block.element, allgather_rows(comm, dofs[block.dofmap]))
            for block in part.space.blocks
        ),
        ndofs=part.dofs.total,
    )
    coefficients = np.ascontiguousarray(allgather_rows(comm, part.coefficients.T).T)
    return space, coefficients, None if part.fixed is None else allgather_rows(comm, part.fixed)
