"""``save`` and ``load``."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torch import nn

from dolfinx_nn._files import layers, networks, parts, surrogates
from dolfinx_nn._files.container import File, reading
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.network import Network
from dolfinx_nn._optional import needs_dolfinx
from dolfinx_nn._surrogates.surrogate import Surrogate


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a network, a shard, a layered network or a surrogate. Collective for a shard only.

    Whatever happens during the call, ``path`` holds either its old contents or all of the new.
    Shards go into a folder beside it.

    Raises:
        TypeError: If the model is none of those.
        OSError: If the file cannot be written.
    """
    if isinstance(model, Network) and model.is_shard:
        from dolfinx_nn._mpi.files import save_shard

        save_shard(model, Path(path))
    elif isinstance(model, Network):
        parts.replace(Path(path), *networks.pack(model))
    elif isinstance(model, Layered):
        parts.replace(Path(path), *layers.pack(model))
    elif isinstance(model, Surrogate):
        parts.replace(Path(path), *surrogates.pack(model))
    else:
        raise TypeError(
            f"Expected a network, a layered network or a surrogate, not {type(model).__name__}. "
            "Other modules are saved by their state_dict."
        )


def load(path: str | os.PathLike[str], *, comm: Any = None, branch: nn.Module | None = None) -> Any:
    """Read what :func:`save` wrote. It needs neither DOLFINx nor MPI, and runs no code of the file.

    Args:
        path: The file.
        comm: An MPI communicator, to load a network as one shard on each rank. Collective.
        branch: For a surrogate with a branch of your own: such a module, to load the weights into.

    Raises:
        ValueError: If the file is truncated, damaged, foreign or newer, or a shard is missing.
    """
    path = Path(path)
    if comm is not None:
        with needs_dolfinx("Loading shards"):
            from dolfinx_nn._mpi.files import load_shard
        return load_shard(path, comm)
    with reading(path):
        file = File(path)
        file.verify()
        kind = file.header["kind"]
        if kind == "layered":
            return layers.unpack(file)
        source = parts.Source(file)
        if kind == "shards":
            source.verify(slice(None))
        if kind == "surrogate":
            return surrogates.unpack(source, branch)
        if kind not in ("network", "shards"):
            raise ValueError(f"{kind!r} is no kind of network")
        return networks.unpack(source)
