"""A network's rows, in one file or spread over the files that MPI ranks wrote."""

from __future__ import annotations

import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from dolfinx_nn._files.container import Arrays, File, FileError, reading, write

CELLS, NODES, DOFS = range(3)


def name(rank: int) -> str:
    """The file of one rank."""
    return f"{rank:05}.safetensors"


def new_folder(path: Path) -> Path:
    """An unused folder for the parts of ``path``, so that the old ones stay until the end."""
    path = path.resolve()
    return path.with_name(f"{path.name}.parts-{uuid.uuid4().hex[:8]}")


def replace(path: Path, header: dict[str, Any], arrays: Arrays) -> None:
    """Write a file, and then remove the parts of the one that it replaces."""
    path, old = path.resolve(), ""
    with suppress(OSError, FileError), reading(path):
        old = str(File(path).header.get("folder", "")) if path.is_file() else ""
    write(path, header, arrays)
    if re.fullmatch(re.escape(path.name) + r"\.parts-[0-9a-f]{8}", old):
        shutil.rmtree(path.with_name(old), ignore_errors=True)


class Source:
    """Reads runs of rows, whichever files they are in.

    Attributes:
        header: The header of the main file.
        starts: ``(nparts + 1, 3)``: the first cell, node and DOF of each part, and the totals.
        totals: The numbers of cells, nodes and DOFs.
    """

    def __init__(self, main: File) -> None:
        self.main, self.header = main, main.header
        kind = self.header["kind"]
        if kind == "part":
            raise FileError(
                f"{main.path} is one shard of a network. Load the file that lies beside its folder."
            )
        if kind == "shards":
            counts = [part["counts"] for part in self.header["parts"]]
        elif "nodes" in main.shapes:
            counts = [[main.shapes[key][0] for key in ("nodes", "x", "coefficients")]]
        else:
            raise FileError(f"{main.path} holds a {kind} network, which has no shards.")
        self.starts = np.cumsum([[0, 0, 0], *counts], axis=0, dtype=np.int64)
        self.totals: list[int] = self.starts[-1].tolist()

    def verify(self, share: slice) -> None:
        """Compare the checksums of some of the parts, and that of their list."""
        if self.header["kind"] == "shards":
            self.main.verify()
        for k in range(len(self.starts) - 1)[share]:
            self._open(k).verify(keep=False)

    def rows(self, array: str, entity: int, start: int, stop: int) -> np.ndarray:
        """Rows of an array that has one for each cell, node or DOF."""
        starts, pieces = self.starts[:, entity], []
        for k in np.flatnonzero((starts[1:] > start) & (starts[:-1] < stop)).tolist() or [0]:
            file = self._open(k)
            if file.shapes[array][0] != starts[k + 1] - starts[k]:
                raise ValueError(f"{array} has the wrong number of rows")
            pieces.append(file.rows(array, max(start - starts[k], 0), max(stop - starts[k], 0)))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _open(self, k: int) -> File:
        if self.header["kind"] != "shards":
            return self.main
        path = self.main.path.resolve().with_name(self.header["folder"]) / name(k)
        if not path.is_file():
            raise FileError(
                f"Shard {k} of {self.main.path} is missing: {path}. Copy the folder with the file."
            )
        with reading(path):
            file = File(path)
        if file.checksum != self.header["parts"][k]["checksum"]:
            raise FileError(f"{path} is a shard of another save than {self.main.path}.")
        return file
