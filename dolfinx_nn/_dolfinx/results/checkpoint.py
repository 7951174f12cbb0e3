"""Convert an io4dolfinx checkpoint, which records a Function's values but not its element."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import basix.ufl
import io4dolfinx
import numpy as np
from dolfinx import fem
from mpi4py import MPI

from dolfinx_nn._dolfinx.convert import to_torch
from dolfinx_nn._dolfinx.verify import verify
from dolfinx_nn._files.api import save
from dolfinx_nn._mpi.collectives import raise_together


def convert(arguments: Any, begin: Callable[[str], None]) -> str:
    """Read, convert, verify and save, calling ``begin`` at each step. Collective.

    Returns:
        The report of the verification.
    """
    comm = MPI.COMM_WORLD
    begin("reading")
    u = _read(comm, arguments)
    begin("converting")
    net = to_torch(u, outside=arguments.outside, gather=not arguments.shards)
    begin("verifying")
    report = verify(net, u)
    if not report.ok:
        raise ValueError(f"The network does not equal the Function, so nothing is saved.\n{report}")
    begin("saving")
    if arguments.shards:
        save(net, arguments.output)
    else:
        with raise_together(comm):
            if comm.rank == 0:
                save(net, arguments.output)
    return str(report)


def is_first_rank() -> bool:
    """Whether this is the process that reports."""
    return MPI.COMM_WORLD.rank == 0


def _read(comm: MPI.Comm, arguments: Any) -> fem.Function:
    path: Path = arguments.checkpoint
    backend = "h5py" if path.suffix in (".h5", ".hdf5") else "adios2"
    with raise_together(comm):
        path.stat()
    with raise_together(comm):
        try:
            names = _names(comm, path, backend)
        except (KeyError, RuntimeError, OSError) as error:
            raise ValueError(
                f"{path} is no io4dolfinx checkpoint of a Function: {error}"
            ) from error
    name = _choose("name", sorted(names), arguments.name, path)
    times = io4dolfinx.read_timestamps(path, comm, name, backend=backend).tolist()
    time = _choose("time", times, arguments.time, path)
    msh = io4dolfinx.read_mesh(path, comm, backend=backend)
    reader = io4dolfinx.get_backend(backend)
    options = reader.get_default_backend_args(None)
    values, _ = reader.read_dofs(path, comm, name, time, options)
    entries = len(reader.read_dofmap(path, comm, name, options).array)
    element = basix.ufl.element(
        "Lagrange",
        msh.basix_cell(),
        arguments.degree,
        lagrange_variant=basix.LagrangeVariant[arguments.variant],
        discontinuous=arguments.discontinuous,
        shape=tuple(arguments.shape) or None,
        symmetry=arguments.symmetric or None,
        dtype=msh.geometry.x.dtype,
    )
    V = fem.functionspace(msh, element)
    ncells = msh.topology.index_map(msh.topology.dim).size_global
    ndofs, per_cell = comm.allreduce(np.array([len(values), entries])) // [1, ncells]
    expected = V.dofmap.index_map.size_global * V.dofmap.index_map_bs, V.element.space_dimension
    if (ndofs, per_cell) != expected:
        raise ValueError(
            f"{name!r} has {ndofs} DOFs, {per_cell} in each cell, but the element given has "
            f"{expected[0]} and {expected[1]}. Check --degree, --shape and --discontinuous."
        )
    u = fem.Function(V, name=name, dtype=values.dtype)
    io4dolfinx.read_function(path, u, time, name, backend=backend)
    return u


def _names(comm: MPI.Comm, path: Path, backend: str) -> list[str]:
    if backend != "adios2":
        return io4dolfinx.read_function_names(path, comm, backend=backend)
    # io4dolfinx cannot list the Functions in this format.
    from adios2 import FileReader

    with FileReader(str(path), comm) as file:
        return [key[:-7] for key in file.available_variables() if key.endswith("_dofmap")]


def _choose(option: str, available: list[Any], given: Any, path: Path) -> Any:
    if given is None and len(available) == 1:
        return available[0]
    for value in available:
        if value == given or (isinstance(given, float) and np.isclose(value, given, 1e-12, 0)):
            return value
    raise ValueError(f"Choose with --{option} among those in {path}: {available}.")
