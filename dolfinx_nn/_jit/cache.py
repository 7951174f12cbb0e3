"""Keep compiled code on disk, safely when many processes start together."""

from __future__ import annotations

import hashlib
import re
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import IndexDataCacheFile


@cache
def stamp(module: str) -> int:
    """A checksum of a module of this package, and of all those that it imports.

    Numba notices a change to a kernel's own file only, and not to the functions that it calls.
    """
    path = Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py")
    if not path.is_file():
        return 0
    source = path.read_text("utf-8")
    imports = re.findall(r"^from (dolfinx_nn\S+) import \W*(\w+)", source, re.MULTILINE)
    stamps = [(stamp(parent), stamp(f"{parent}.{name}")) for parent, name in imports]
    return zlib.crc32(f"{source}{stamps}".encode())


class _Files(IndexDataCacheFile):
    """Names each file by what it holds.

    Numba takes the first free number. Two processes that compile different signatures at once can
    take the same, and later ones would then run the wrong code.
    """

    def save(self, key: Any, data: Any) -> None:
        name = self._data_name(int(hashlib.sha256(repr(key).encode()).hexdigest()[:15], 16))
        # A full disk costs the next process a compilation, and this one nothing.
        with suppress(OSError):
            self._save_data(name, data)
            self._save_index(self._load_index() | {key: name})


def cached(kernel: Any) -> Any:
    """Turn on a kernel's cache, unless no folder for it can be written."""
    with suppress(RuntimeError):
        kernel.enable_caching()
        kernel._cache._cache_file.__class__ = _Files
    return kernel
