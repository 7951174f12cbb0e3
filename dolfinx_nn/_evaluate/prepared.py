"""A space's tables, as arrays for the kernels and as buffers for PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dolfinx_nn._evaluate.cpu import Plan, plan
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._search.locate import build_index, with_maps
from dolfinx_nn._search.tables import Index
from dolfinx_nn._space import Space
from dolfinx_nn._symbolic.programs import MeshKind, field_program, newton_program


class Prepared(nn.Module):
    """A space, ready for search and evaluation. It never changes, so copies share its arrays.

    The buffers follow ``.to(device)`` but keep their dtypes: single precision would collapse
    small cells.

    Attributes:
        space: The record from which all else is derived.
        index: The tables of the search. Each is also a buffer of the same name.
        shape: The kind of mesh.
        plans: The blocks of the space. Block ``i`` has buffers ``dofmap{i}`` and ``matrix{i}``.
        nearest: Whether derivatives at points outside the mesh are provided for.
    """

    frames: Tensor
    maps: Tensor
    projectors: Tensor
    _device_plans: list[Plan]

    def __init__(
        self,
        space: Space,
        nearest: bool = False,
        like: Tensor | None = None,
        built: tuple[Index, MeshKind] | None = None,
    ) -> None:
        super().__init__()
        index, shape = built or build_index(space.mesh)
        self.space, self.shape, self.nearest = space, shape, nearest
        self.index = with_maps(space.mesh, index) if nearest else index
        firsts = np.cumsum([0, *(block.dofmap.shape[1] for block in space.blocks)]).tolist()
        self.plans = [plan(*pair, space.components) for pair in zip(space.blocks, firsts)]
        # torch.compile cannot follow the making of a program, so those that it needs are made now.
        flat = shape._replace(degree=1, affine=True)
        self.programs = [[field_program(flat, p.degree, k) for k in (0, 1)] for p in self.plans]
        self.newton = None if shape.affine else newton_program(shape)
        self.projected_newton = newton_program(shape, True) if nearest else None
        self.tdim = CELLS[shape.cell].tdim
        self._place(torch.device("cpu") if like is None else like.device)

    def tables(self) -> list[Tensor]:
        """The buffers that make up the :class:`Index`."""
        return [getattr(self, name) for name in _TABLES]

    def device_plans(self) -> list[Plan]:
        """The plans, with tensors on the buffers' device for arrays."""
        if not self._device_plans:
            # Another thread must not see the list before it is complete.
            plans = []
            for own in self.plans:
                tables: list[Any] = [torch.from_numpy(array).to(self.device) for array in own[1:4]]
                plans.append(Plan(own.degree, *tables))
            self._device_plans = plans
        return self._device_plans

    def is_intact(self) -> bool:
        """Whether the buffers are still ours, and not those of a ``functional_call``."""
        return self._buffers["frames"] is self._placed[0]

    def _place(self, device: torch.device) -> None:
        arrays = self.index._asdict()
        for i, block in enumerate(self.space.blocks):
            arrays[f"dofmap{i}"], arrays[f"matrix{i}"] = block.dofmap, block.element.matrix
        edges = [np.eye(self.tdim), *(face[2] for face in CELLS[self.shape.cell].faces)]
        arrays["projectors"] = np.array([np.linalg.pinv(span) @ span for span in edges])
        with torch.inference_mode(False):
            for name, array in arrays.items():
                table = torch.from_numpy(array).to(device)
                # torch.export.save fails on an empty view of NumPy's memory.
                table = table if array.size else table.new_empty(array.shape)
                self.register_buffer(name, table, persistent=False)
        self._placed, self.device = [self.frames], self.frames.device
        self._device_plans = []

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Prepared:
        device = fn(self.frames.new_empty(0)).device
        if device != self.device:
            self._place(device)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self.space, self.nearest, self.frames.new_empty(0))

    def __deepcopy__(self, memo: dict[int, Any]) -> Prepared:
        return Prepared(self.space, self.nearest, self.frames, (self.index, self.shape))


_TABLES = Index._fields
