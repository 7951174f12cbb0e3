"""DOLFINx Lagrange spaces and Functions as exactly equivalent PyTorch networks.

Names are imported on first use, so that importing the package starts neither DOLFINx nor MPI.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

_HOMES = {
    "Network": "_network.network",
    "Probe": "_network.probe",
    "Report": "_fem.report",
    "entities": "_fem.entities",
    "refine_geometric": "_fem.refine",
    "to_torch": "_fem.convert",
    "verify": "_fem.verify",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
