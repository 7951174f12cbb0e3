"""Write and read shards in parallel."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mpi4py import MPI

from dolfinx_nn._files import container, networks, parts
from dolfinx_nn._mpi.collectives import raise_together
from dolfinx_nn._mpi.exchange import Halo
from dolfinx_nn._mpi.partition import Numbering, Partition
from dolfinx_nn._mpi.shard import Shard
from dolfinx_nn._space import Ints


def save_shard(shard: Shard, path: Path) -> None:
    """Write one file for each rank into a new folder, and then the file that lists them."""
    comm = shard.comm
    path, folder = comm.bcast((path, parts.new_folder(path)))
    try:
        with raise_together(comm):
            folder.mkdir(exist_ok=True)
            part = shard.partition()
            rows = networks.to_rows(part.numbered(np.int64), part.coefficients, part.fixed)
            header = networks.describe(shard) | {"kind": "part"}
            checksum = container.write(folder / parts.name(comm.rank), header, rows)
        own = {
            "checksum": checksum,
            "counts": [n.owned for n in (part.cells, part.nodes, part.dofs)],
        }
        listed = comm.gather(own)
        with raise_together(comm):
            if listed is not None:
                header |= {"kind": "shards", "folder": folder.name, "parts": listed}
                parts.replace(path, header, networks.elements(shard.space))
    except Exception:
        if comm.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def load_shard(path: Path, comm: MPI.Comm) -> Shard:
    """Give each rank a run of the saved cells, nodes and DOFs."""
    with raise_together(comm), container.reading(path):
        source = parts.Source(container.File(path))
        source.verify(slice(comm.rank, None, comm.size))
    with raise_together(comm), container.reading(path):
        # With as many ranks as parts, each gets back the part that it saved.
        places = np.array([comm.rank, comm.rank + 1]) * (len(source.starts) - 1) / comm.size
        ranges = [np.interp(places, range(len(s)), s).astype(int).tolist() for s in source.starts.T]
        space, c, fixed = networks.from_rows(source, *ranges)
        cells = Numbering(ranges[0][0], space.mesh.ncells, np.empty(0, np.int64), source.totals[0])
        nodes, (local_nodes,) = _localise([space.mesh.nodes], ranges[1], source.totals[1])
        dofs, dofmaps = _localise([b.dofmap for b in space.blocks], ranges[2], source.totals[2])
        name, outside = source.header["name"], source.header["outside"]
    x = Halo(comm, nodes).complete(torch.from_numpy(space.mesh.x), 0).numpy()
    space = space.rebuilt(x, local_nodes, dofmaps, dofs.owned + len(dofs.ghosts))
    return Shard(comm, Partition(space, c, fixed, name, cells, nodes, dofs), outside)


def _localise(tables: list[Ints], owned: Any, total: int) -> tuple[Numbering, list[Ints]]:
    """Number the owned range first, then the other entries that the tables name."""
    first, stop = owned
    foreign = [(table < first) | (table >= stop) for table in tables]
    ghosts = np.unique(np.concatenate([table[mask] for table, mask in zip(tables, foreign)]))
    if stop - first + len(ghosts) >= 2**31:
        raise MemoryError("A rank would hold 2**31 DOFs or more. Use more ranks.")
    local = [table - first for table in tables]
    for table, renumbered, mask in zip(tables, local, foreign):
        renumbered[mask] = stop - first + np.searchsorted(ghosts, table[mask])
    numbering = Numbering(first, stop - first, ghosts.astype(np.int64), total)
    return numbering, [table.astype(np.int32) for table in local]
