"""The module that users hold."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._network.field import Field
from dolfinx_nn._network.prepared import Prepared
from dolfinx_nn._network.probe import Probe
from dolfinx_nn._network.search import CHOICES
from dolfinx_nn._space import Space


class Network(Field):
    """A finite element field as a PyTorch module. :func:`to_torch` and :func:`load` make one.

    Points are float32 or float64 tensors or array-likes of shape ``(..., gdim)``, or ``(..., 3)``
    padded with zeros. Results have the dtype of the coefficients.

    Attributes:
        coefficients: The one parameter: DOLFINx's DOF values ``(ndofs,)``, or
            ``(nfunctions, ndofs)`` for a list of Functions.
        name: The field's name.
    """

    def __init__(
        self,
        space: Space | Prepared,
        coefficients: Any,
        *,
        name: str = "f",
        outside: str = "raise",
        fixed: Any = None,
    ) -> None:
        super().__init__(coefficients, fixed)
        self.name = name
        self.prepared = space if isinstance(space, Prepared) else Prepared(space)
        self.outside = outside
        if self._ndofs != self.space.ndofs:
            raise ValueError(f"The space has {self.space.ndofs} DOFs, and not {self._ndofs}.")

    @property
    def space(self) -> Space:
        """The mesh, the elements and the dofmaps, as plain arrays."""
        return self.prepared.space

    @property
    def gdim(self) -> int:
        """Number of coordinates of a point."""
        return self.prepared.shape.gdim

    @property
    def value_shape(self) -> tuple[int, ...]:
        """Shape of the field's value at one point."""
        return self.space.value_shape

    @property
    def affine(self) -> bool:
        """Whether every cell is an affine image of the reference cell."""
        return self.prepared.shape.affine

    @property
    def outside(self) -> str:
        """What a point outside the mesh gets: ``"raise"``, ``"nan"`` or ``"nearest"``. Settable."""
        return self._outside

    @outside.setter
    def outside(self, choice: str) -> None:
        if choice not in CHOICES:
            raise ValueError(f"outside must be one of {CHOICES}, not {choice!r}.")
        old = self.prepared
        if choice == "nearest" and not old.nearest:
            self.prepared = Prepared(old.space, True, old.frames, (old.index, old.shape))
        self._outside = choice

    def forward(self, x: Any, coefficients: Any = None) -> Tensor:
        """Evaluate the field.

        Args:
            x: ``(..., gdim)`` points.
            coefficients: ``(*batch, ndofs)``, to use instead of the network's own.

        Returns:
            ``(*batch, ..., *value_shape)``.

        Raises:
            ValueError: If a point lies outside the mesh, unless ``outside`` allows it.
        """
        return self.at(x)(coefficients)

    def grad(self, x: Any, coefficients: Any = None) -> Tensor:
        """``(*batch, ..., *value_shape, gdim)``: the gradient, tangential on a surface."""
        return self.at(x).grad(coefficients)

    def locate(self, x: Any) -> Tensor:
        """``(...)`` int32: the cell of each point, or -1 outside the mesh."""
        return Probe(self, x, "nan").cells

    def at(self, x: Any) -> Probe:
        """Search for points once, to evaluate there many times."""
        return Probe(self, x, self._outside)

    def extra_repr(self) -> str:
        """Describe the field."""
        mesh = self.space.mesh
        elements = " x ".join(
            f"{'P' if block.element.continuous else 'DG'}{block.element.degree}"
            for block in self.space.blocks
        )
        held = "" if self.fixed is None else f", fixed={int(self.fixed.sum())}"
        return (
            f"{self.name!r}, {elements} on {mesh.ncells} {'' if self.affine else 'non-affine '}"
            f"{mesh.cell} cells in {self.gdim}D, value_shape={self.value_shape}, "
            f"coefficients={tuple(self.coefficients.shape)} {self.coefficients.dtype}{held}, "
            f"outside={self._outside!r}"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def get_extra_state(self) -> Tensor:
        """A fingerprint of the space, by which ``load_state_dict`` refuses another one's state."""
        space, checksum = self.space, 0
        for array in (space.mesh.x, space.mesh.nodes, *(block.dofmap for block in space.blocks)):
            checksum = zlib.crc32(array.reshape(-1).data, checksum)
        # The last digits of an element's matrix vary between machines.
        entries = np.concatenate([block.element.matrix.ravel() for block in space.blocks])
        projection = np.sin(np.arange(entries.size)) @ entries / np.linalg.norm(entries)
        return torch.tensor([checksum, sum(space.components), round(1e9 * projection)])

    def set_extra_state(self, state: Tensor) -> None:
        """Check a fingerprint."""
        slack = torch.tensor([0, 0, 10])
        if ((state.cpu() - self.get_extra_state()).abs() > slack).any():
            raise RuntimeError(
                "The state_dict comes from another mesh, element or DOF numbering, so its "
                "coefficients would mean another field here. To move a whole network, use save "
                "and load; to move a field onto another space, to_function."
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # PyTorch would check the fingerprint only after it has overwritten the coefficients.
        self.set_extra_state(state.setdefault(f"{prefix}_extra_state", self.get_extra_state()))
        super()._load_from_state_dict(state, prefix, *rest)
