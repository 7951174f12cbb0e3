"""Say how to install a package that only some features need."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_FENICS = {"adios2", "basix", "dolfinx", "io4dolfinx", "mpi4py", "petsc4py", "ufl"}


@contextmanager
def needs_dolfinx(feature: str) -> Iterator[None]:
    """Explain a failure to import DOLFINx or one of its companions in the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _FENICS:
            raise
        raise ModuleNotFoundError(
            f"{feature} needs DOLFINx and its companions, but {error.name} is not installed. "
            "DOLFINx is not on PyPI: run `conda install -c conda-forge fenics-dolfinx mpich "
            "petsc4py io4dolfinx`. Loading, evaluating and training work without it.",
            name=error.name,
        ) from error


@contextmanager
def needs(package: str) -> Iterator[None]:
    """Explain a failure to import a package from PyPI in the block."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {package}: run `pip install '{package}'`.", name=error.name
        ) from error
