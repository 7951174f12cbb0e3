"""A safetensors file with a version, a header and a checksum, which is replaced in one step."""

from __future__ import annotations

import json
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

VERSION = 1
Arrays = dict[str, np.ndarray]
_NUMBERS_PER_READ = 1 << 22


class FileError(ValueError):
    """A file that cannot be loaded."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a file to write, which takes the place of ``path`` only once it is complete."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}: it is not a regular file.")
    draft = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}.tmp")
    try:
        draft.touch(exist_ok=False)
        mode = (path if path.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"Cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def write(path: Path, header: dict[str, Any], arrays: Arrays) -> str:
    """Write a file, and return its checksum."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    text = json.dumps(header)
    checksum = _checksum(text, ((name, a.shape, [a]) for name, a in sorted(arrays.items())))
    metadata = {"dolfinx_nn": str(VERSION), "header": text, "checksum": checksum}
    with replacing(path) as draft:
        save_file(arrays, draft, metadata)
    return checksum


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for whatever its contents make go wrong in the block."""
    try:
        yield
    except FileError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        AttributeError,
        SafetensorError,
    ) as error:
        raise FileError(f"{path} is damaged: {type(error).__name__}: {error}") from error


class File:
    """An open file.

    Attributes:
        header: What it says of itself.
        checksum: As it is recorded.
        shapes: The shape of each array.

    Raises:
        FileError: If it is truncated, foreign or newer.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            start = file.read(9)
        try:
            self._file = safe_open(path, "numpy")
        except SafetensorError as error:
            if len(start) == 9 and start[8:] != b"{":
                raise FileError(f"{path} is not a dolfinx_nn file, nor safetensors.") from error
            raise FileError(f"{path} is truncated, or damaged in its header: {error}") from error
        metadata = self._file.metadata() or {}
        if "dolfinx_nn" not in metadata:
            raise FileError(f"{path} is safetensors, but not a dolfinx_nn file.")
        self.version = int(metadata["dolfinx_nn"])
        if self.version > VERSION:
            raise FileError(
                f"{path} has format version {self.version}, which is newer than this release's "
                f"{VERSION}. Upgrade dolfinx_nn."
            )
        self._text, self.checksum = metadata["header"], metadata["checksum"]
        self.header = json.loads(self._text)
        names = sorted(self._file.keys())
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in names}
        self._whole: Arrays = {}

    def verify(self, keep: bool = True) -> None:
        """Compare the checksum. Unless the arrays are to be kept, that takes little memory."""
        if keep:
            self._whole = {name: self._file.get_tensor(name) for name in self.shapes}

        def pieces(name: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
            step = max(1, _NUMBERS_PER_READ // max(1, int(np.prod(shape[1:]))))
            for start in range(0, shape[0], step) if 0 not in shape else [0]:
                yield self.rows(name, start, start + step)

        contents = ((name, shape, pieces(name, shape)) for name, shape in self.shapes.items())
        if self.version < 1 or _checksum(self._text, contents) != self.checksum:
            raise FileError(f"{self.path} is damaged: its checksum does not match.")

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Some rows of an array."""
        shape = self.shapes[name]
        start, stop, _ = slice(start, stop).indices(shape[0])
        if name in self._whole or 0 in shape:
            whole = self._whole[name] if name in self._whole else self._file.get_tensor(name)
            return whole[start:stop]
        if start >= stop:
            return self._file.get_slice(name)[:1][:0]
        return self._file.get_slice(name)[start:stop]


def checked(
    array: np.ndarray, dtypes: str, shape: tuple[int | None, ...], bound: int | None = None
) -> np.ndarray:
    """Refuse an array of another dtype or shape, or with an index outside ``range(bound)``."""
    fits = array.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, array.shape))
    if not fits or array.dtype.name not in dtypes.split():
        raise ValueError(f"expected {dtypes} of shape {shape}, not {array.dtype} of {array.shape}")
    if bound is not None and array.size and not 0 <= array.min() <= array.max() < bound:
        raise ValueError(f"an index lies outside range({bound})")
    return array


def _checksum(
    text: str, arrays: Iterable[tuple[str, tuple[int, ...], Iterable[np.ndarray]]]
) -> str:
    total = zlib.crc32(text.encode())
    for name, shape, pieces in arrays:
        for k, piece in enumerate(pieces):
            if k == 0:
                total = zlib.crc32(f"{name} {piece.dtype.name} {list(shape)}".encode(), total)
            total = zlib.crc32(piece.reshape(-1).view(np.uint8), total)  # type: ignore[arg-type]
    return f"{total:08x}"
