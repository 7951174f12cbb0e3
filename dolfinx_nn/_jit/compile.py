"""How the kernels are compiled."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.ccallback import CFunc

from dolfinx_nn._jit.cache import cached, stamp

F = TypeVar("F", bound=Callable[..., Any])

# Numba's own annotations do not describe how compiled code calls these.
_njit: Any = numba.njit
intrinsic: Any = numba.extending.intrinsic
signed: Any = np.int64
unsigned: Any = np.uint64

# Without the runtime (_nrt), kernels cannot allocate, and so count no references to their arrays.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}


def jit(function: F) -> F:
    """Compile a kernel that Python calls, on first use, and cache it on disk."""
    function.__qualname__ += f"_{stamp(function.__module__):08x}"
    return cast(F, cached(_njit(**_OPTIONS, no_cfunc_wrapper=True)(function)))


def callback(generate: Callable[..., Any], identity: str) -> Any:
    """Compile a C function of one table, whose instructions ``generate`` writes, and cache it.

    Args:
        generate: The code generator of a Numba intrinsic.
        identity: All that the instructions depend on, besides the generator's module.
    """
    signature = numba.void(numba.types.CPointer(numba.float64))
    body = intrinsic(lambda _, table: (signature, generate))
    # Numba cannot cache a closure, so the function gets the generator as its one global.
    function = FunctionType(_calls_body.__code__, {"_body": body, "__name__": __name__})
    digest = hashlib.sha256(f"{stamp(generate.__module__)}{identity}".encode()).hexdigest()
    function.__qualname__ = f"program_{digest[:32]}"
    compiled = cached(CFunc(function, (signature.args, signature.return_type), {}, dict(_OPTIONS)))
    compiled.compile()
    return compiled


_body: Any = None


def _calls_body(table: Any) -> None:
    _body(table)


def device(function: F, **options: Any) -> F:
    """Compile a function that only kernels call."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, _njit(**_OPTIONS, **wrappers, **options)(function))


def inline(function: F) -> F:
    """Compile a function that only kernels call, into each of its callers."""
    return device(function, forceinline=True)
