"""``read_result``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from dolfinx import mesh
from mpi4py import MPI

from dolfinx_nn._dolfinx.convert import to_torch
from dolfinx_nn._dolfinx.results.files import read_contents
from dolfinx_nn._dolfinx.results.request import Contents, ElementHints
from dolfinx_nn._models.model import Model


def read_result(
    path: str | os.PathLike[str],
    name: str | Sequence[str] | None = None,
    time: float | None = None,
    *,
    comm: MPI.Comm | None = None,
    **hints: Unpack[ElementHints],
) -> Model:
    """Read a file that DOLFINx wrote, as :func:`to_torch` would have converted its Functions.

    Args:
        path: XDMF, VTU, PVTU, PVD, VTX or VTKHDF, or an io4dolfinx checkpoint. It may have been
            written on any number of ranks.
        name: The field to read, or a list of them. By default, all.
        time: The step to read. By default, all.
        comm: An MPI communicator, to get one shard on each rank. Collective.
        **hints: What the file leaves open about the elements: ``shape``, ``symmetric`` and
            ``variant``; for a checkpoint also ``degree`` and ``discontinuous``.

    Returns:
        A network for one field at one time, a time series for one field with several steps, and
        named fields for several fields.

    Raises:
        ValueError: If the file is unknown or damaged, lacks the field or the time, or leaves open
            what its values mean.
    """
    contents = read_contents(MPI.COMM_SELF if comm is None else comm, Path(path), name, time, hints)
    return to_model(contents, gather=comm is None)


def to_model(contents: Contents, gather: bool) -> Model:
    """One model of all the fields. Collective."""
    first, *others = contents.fields.values()
    source = contents.fields if others or isinstance(first, mesh.MeshTags) else first
    return to_torch(source, gather=gather, **({"times": contents.times} if contents.times else {}))
