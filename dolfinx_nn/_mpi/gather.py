"""Join the ranks' partitions into one network."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import psutil
from mpi4py import MPI

from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import allgather_rows, raise_together
from dolfinx_nn._mpi.partition import Partition
from dolfinx_nn._space import MAX_ENTRIES


def join(comm: MPI.Comm, part: Partition, outside: str, root: int | None = None) -> Network | None:
    """The whole network, in global order: on all ranks, or on ``root`` alone. Collective.

    Raises:
        MemoryError: If it would not fit.
    """
    space, c, fixed = part.space, part.coefficients, part.fixed
    if root is not None and not 0 <= root < comm.size:
        raise ValueError(f"root must be one of the {comm.size} ranks, not {root}.")
    receives = root in (None, comm.rank)
    if comm.size > 1:
        _check_room(comm, part, receives)
        own = part.numbered(np.int32)
        tables = own.mesh.x, own.mesh.nodes, *(block.dofmap for block in own.blocks)
        x, nodes, *dofmaps = (allgather_rows(comm, table, root) for table in tables)
        space = own.rebuilt(x, nodes, dofmaps, own.ndofs)
        c = np.ascontiguousarray(allgather_rows(comm, c.T, root).T)
        fixed = None if fixed is None else allgather_rows(comm, fixed, root)
    with raise_together(comm):
        return Network(space, c, name=part.name, outside=outside, fixed=fixed) if receives else None


def _check_room(comm: MPI.Comm, part: Partition, receives: bool) -> None:
    mesh, c = part.space.mesh, part.coefficients
    advice = "Keep one shard on each rank instead, with gather=False."
    if max(part.cells.total, part.nodes.total, part.dofs.total) > MAX_ENTRIES:
        raise MemoryError(f"A whole network is limited to {MAX_ENTRIES:,} cells and DOFs. {advice}")
    # The search tables and what making them takes; the nodes; and the maps, if cells can be bent.
    per_cell = 100 * mesh.gdim + 4 * mesh.nodes.shape[1]
    per_cell += 8 * mesh.gdim * mesh.nodes.shape[1] * (mesh.nodes.shape[1] > mesh.gdim + 1)
    per_cell += sum(8 * np.prod(block.dofmap.shape[1:]) for block in part.space.blocks)
    per_dof = 2 * c.itemsize * np.prod(c.shape[:-1])
    need = (
        per_cell * part.cells.total + per_dof * part.dofs.total + 8 * mesh.gdim * part.nodes.total
    )
    machine = comm.Split_type(MPI.COMM_TYPE_SHARED)
    copies = machine.allreduce(int(receives))
    machine.Free()
    with raise_together(comm):
        if receives and need > (room := available_memory(copies)):
            raise MemoryError(
                f"The whole network needs about {need / 1e9:.2g} GB on each rank that gets it, and "
                f"each has {room / 1e9:.2g} GB. {advice}"
            )


def available_memory(sharers: int) -> float:
    """The bytes that this process can take, if as many processes on its machine take as much."""
    process = psutil.Process()
    room = psutil.virtual_memory().available / sharers
    # Containers and batch systems set their limits on a control group, or on the address space.
    for line in Path("/proc/self/cgroup").read_text().splitlines() if psutil.LINUX else ():
        group = Path("/sys/fs/cgroup", line.partition("::/")[2])
        for file in (folder / "memory.max" for folder in (group, *group.parents)):
            if file.is_file() and (limit := file.read_text().strip()).isdigit():
                room = min(room, int(limit) / sharers - process.memory_info().rss)
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        room = min(room, int(limit) - process.memory_info().vms)
    return max(room, 0.0)
