"""How the kernels are compiled and cached."""

from __future__ import annotations

import contextlib
import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Without the runtime (_nrt), kernels cannot allocate, and so count no references to their arrays.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}


@cache
def _stamp(module: str) -> int:
    """A checksum of a module of this package, and of all those that it imports.

    Numba notices a change to a kernel's own file only, and not to the functions that it calls.
    """
    path = Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py")
    if not path.is_file():
        return 0
    source = path.read_text("utf-8")
    imports = re.findall(r"^from (dolfinx_nn\S+) import \W*(\w+)", source, re.MULTILINE)
    stamps = [(_stamp(parent), _stamp(f"{parent}.{name}")) for parent, name in imports]
    return zlib.crc32(f"{source}{stamps}".encode())


def jit(function: F) -> F:
    """Compile a kernel that Python calls, on first use, and cache it on disk."""
    function.__qualname__ += f"_{_stamp(function.__module__):08x}"
    kernel = numba.njit(**_OPTIONS, no_cfunc_wrapper=True)(function)
    # Where no cache folder can be written, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        kernel.enable_caching()
    return cast(F, kernel)


def device(function: F, **options: Any) -> F:
    """Compile a function that only kernels call."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**_OPTIONS, **wrappers, **options)(function))


def inline(function: F) -> F:
    """Compile a function that only kernels call, into each of its callers."""
    return device(function, forceinline=True)
