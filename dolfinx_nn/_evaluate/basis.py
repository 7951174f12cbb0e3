"""A space, ready for evaluation."""

from __future__ import annotations

import zlib
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate.cpu import plan
from dolfinx_nn._evaluate.tables import PerDevice, to_tensor
from dolfinx_nn._space import Ints, Space
from dolfinx_nn._symbolic.programs import field_program

if TYPE_CHECKING:
    from dolfinx_nn._evaluate.domain import Domain


class DevicePlan(NamedTuple):
    """A :class:`Plan` on one device."""

    degree: int
    dofmap: Tensor
    matrix: Tensor
    targets: Tensor


class Basis:
    """The basis functions of a space on a domain. It never changes, so copies share it.

    Attributes:
        domain: The cells.
        space: The elements and dofmaps.
        size: The number of coefficients; on a shard, of those that this rank owns.
        total: The number of coefficients of all ranks together.
        plans: The blocks of the space, as the kernels take them.
        programs: For each block, the programs of values and gradients in terms of the inverse
            Jacobian. ``torch.compile`` cannot follow their making.
    """

    def __init__(self, domain: Domain, space: Space) -> None:
        self.domain, self.space = domain, space
        self.size = self.total = space.ndofs
        firsts = np.cumsum([0, *(block.dofmap.shape[1] for block in space.blocks)]).tolist()
        self.plans = [plan(*pair, space.components) for pair in zip(space.blocks, firsts)]
        flat = domain.kind._replace(degree=1, affine=True)
        self.programs = [[field_program(flat, p.degree, k) for k in (0, 1)] for p in self.plans]
        self._plans: PerDevice[list[DevicePlan]] = PerDevice()

    @cached_property
    def checksum(self) -> int:
        """Tells this mesh and DOF numbering from others."""
        checksum = self.domain.checksum
        for block in self.space.blocks:
            checksum = zlib.crc32(block.dofmap.ravel().data, checksum)
        return checksum

    @cached_property
    def signature(self) -> list[int]:
        """The checksum, and two numbers for the elements. The last may vary by 10 with rounding."""
        entries = np.concatenate([block.element.matrix.ravel() for block in self.space.blocks])
        projection = np.sin(np.arange(entries.size)) @ entries / np.linalg.norm(entries)
        return [self.checksum, sum(self.space.components), round(1e9 * projection)]

    def on(self, device: torch.device) -> list[DevicePlan]:
        """The plans, with tensors for arrays."""

        def make(on: torch.device) -> list[DevicePlan]:
            return [
                DevicePlan(p.degree, *(to_tensor(a, on) for a in (p.dofmap, p.matrix, p.targets)))
                for p in self.plans
            ]

        return self._plans.get(device, make)

    def with_ghosts(self, c: Tensor) -> Tensor:
        """``(..., space.ndofs)``: all DOFs that the dofmaps name. Collective on a shard."""
        return c

    def global_dofs(self) -> Ints:
        """The global number of each of those."""
        return np.arange(self.total)

    def global_dofmaps(self) -> list[Ints]:
        """The dofmap of each block, in global numbers."""
        return [block.dofmap for block in self.space.blocks]

    def __reduce__(self) -> tuple[type[Basis], tuple[Domain, Space]]:
        return Basis, (self.domain, self.space)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self
