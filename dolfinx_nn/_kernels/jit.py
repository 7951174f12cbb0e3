"""How the kernels are compiled and cached."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Without the runtime (_nrt), kernels cannot allocate, and so count no references to their arrays.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}

# Numba notices a change to a kernel's own file only, and not to the functions that it calls.
_SOURCES = [*Path(__file__).parent.glob("*.py"), Path(__file__).parents[1] / "_cells/interpreter.py"]
_STAMP = zlib.crc32(b"".join(path.read_bytes() for path in sorted(_SOURCES)))


def jit(function: F) -> F:
    """Compile a kernel that Python calls, on first use, and cache it on disk."""
    function.__qualname__ += f"_{_STAMP:08x}"
    kernel = numba.njit(**_OPTIONS)(function)
    # Where no cache folder can be written, each process compiles for itself.
    with contextlib.suppress(RuntimeError):
        kernel.enable_caching()
    return cast(F, kernel)


def inline(function: F) -> F:
    """Compile a function that only kernels call, into each of its callers."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**_OPTIONS, **options)(function))
