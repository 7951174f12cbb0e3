"""Note what a user's function does that limits its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dolfinx_nn._core.pytorch import transform_depth

T = TypeVar("T")

_SPECTRA: dict[object, int | None] = {
    torch.linalg.eigvalsh: None,
    torch.linalg.svdvals: None,
    torch.linalg.eigvals: None,
    torch.linalg.eigh: 0,
    torch.linalg.eig: 0,
    torch.linalg.svd: 1,
    torch.svd: 1,
}
"""The place of the eigenvalues or singular values among the results, if there are vectors too."""


class Watcher(TorchFunctionMode):
    """Watches the operations in its block.

    Attributes:
        saw_transform: Whether one ran under a further ``torch.func`` transform.
        saw_values: Whether one gave eigenvalues or singular values.
        saw_vectors: Whether one gave their vectors too.
        smallest_gap: That between two such values of a matrix, as a share of its largest.
    """

    def __init__(self) -> None:
        super().__init__()
        self._depth = transform_depth()
        self.saw_transform = False
        self.saw_values = False
        self.saw_vectors = False
        self.smallest_gap = math.inf

    def __torch_function__(
        self, func: Callable[..., T], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> T:
        self.saw_transform |= transform_depth() > self._depth
        result = func(*args, **kwargs or {})
        if func in _SPECTRA:
            place = _SPECTRA[func]
            self.saw_values = True
            self.saw_vectors |= place is not None
            self._note_gaps(cast(Tensor, result if place is None else cast(tuple, result)[place]))
        return result

    def _note_gaps(self, values: Tensor) -> None:
        first, second = torch.triu_indices(values.shape[-1], values.shape[-1], 1)
        gaps = (values[..., first] - values[..., second]).abs() / values.abs().amax(-1, True)
        shares = torch.func.debug_unwrap(gaps.detach().nan_to_num()).flatten().tolist()
        self.smallest_gap = min([self.smallest_gap, *shares])
