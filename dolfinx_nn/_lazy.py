"""Imports that wait until they are needed, and say how to install what is missing."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

_FENICS = {"basix", "dolfinx", "io4dolfinx", "mpi4py", "petsc4py", "psutil", "ufl"}


@contextmanager
def starting() -> Iterator[None]:
    """Pause the garbage collector while PyTorch or Numba start, which saves a fifth of the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def fetch(module: str, name: str) -> Any:
    """A name from one of this package's modules, which may be on the DOLFINx side."""
    try:
        with starting():
            return getattr(import_module(f"dolfinx_nn.{module}"), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _FENICS:
            raise
        raise ModuleNotFoundError(
            f"{name} needs DOLFINx and its companions, but {error.name} is not installed. DOLFINx "
            "is not on PyPI: run `conda install -c conda-forge fenics-dolfinx mpich petsc4py "
            "psutil io4dolfinx`. Loading, evaluating and training work without it.",
            name=error.name,
        ) from error


def optional(module: str, package: str) -> ModuleType:
    """A module that only some features need."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {package}: run `pip install '{package}'`."
        ) from error
