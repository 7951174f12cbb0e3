"""DOLFINx Lagrange spaces and Functions as exactly equivalent PyTorch networks.

Names are imported on first use, so that importing the package starts neither DOLFINx nor MPI.
"""

from __future__ import annotations

from typing import Any

from dolfinx_nn import _lazy

_HOMES = {
    "Corrected": "_surrogates.corrected",
    "Layered": "_layers.layered",
    "Network": "_network.network",
    "Probe": "_network.probe",
    "ReLU2": "_layers.modules",
    "Report": "_fem.report",
    "Shard": "_fem.shards.shard",
    "SparseLinear": "_layers.modules",
    "Surrogate": "_surrogates.surrogate",
    "entities": "_fem.entities",
    "export_onnx": "_files.onnx",
    "fit": "_surrogates.fit",
    "load": "_files.api",
    "refine_geometric": "_fem.refine",
    "residual_loss": "_fem.residual",
    "save": "_files.api",
    "to_function": "_fem.interpolate",
    "to_sequential": "_layers.build",
    "to_torch": "_fem.convert",
    "verify": "_fem.verify",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = _lazy.fetch(_HOMES[name], name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
