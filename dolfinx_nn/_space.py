"""The record of plain arrays that describes a finite element space.

Everything else is derived from it. Nobody writes to its arrays, so records share them freely.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.integer[Any]]
MAX_ENTRIES = 2**31 - 1
"""The most cells, nodes or DOFs in one process."""


@dataclass(frozen=True, eq=False)
class Element:
    """A scalar Lagrange element on a reference cell.

    Attributes:
        degree: Polynomial degree.
        matrix: ``(ndofs, ndofs)``. ``matrix @ values`` turns one cell's DOF values into
            coefficients of the reference cell's modes.
        continuous: Whether neighbouring cells share DOFs.
    """

    degree: int
    matrix: Floats
    continuous: bool


@dataclass(frozen=True, eq=False)
class Mesh:
    """Cells of one type, and their geometry.

    Attributes:
        cell: The cell type, by its Basix name.
        x: ``(nnodes, gdim)`` coordinates.
        nodes: ``(ncells, nodes per cell)`` int32 rows of ``x``, vertices first, in Basix's order.
        element: The coordinate element.
        eps: Machine epsilon of the type that the coordinates were given in.
    """

    cell: str
    x: Floats
    nodes: Ints
    element: Element
    eps: float

    @property
    def gdim(self) -> int:
        """Number of coordinates of a point."""
        return int(self.x.shape[1])

    @property
    def ncells(self) -> int:
        """Number of cells."""
        return len(self.nodes)


@dataclass(frozen=True, eq=False)
class Block:
    """The components of a field that share one scalar element.

    Attributes:
        element: The scalar element.
        dofmap: ``(ncells, ncomponents, ndofs per cell)`` int32 positions in the coefficients.
    """

    element: Element
    dofmap: Ints


@dataclass(frozen=True, eq=False)
class Space:
    """A Lagrange space: one block, or several for a mixed space.

    Attributes:
        mesh: The cells.
        blocks: The stored components, numbered on through the blocks.
        ndofs: Length of the coefficient vector. A sub-space keeps its parent's vector, so its
            dofmaps need not use every position.
        value_shape: Shape of the field's value at one point.
        components: For each entry of the flattened value, the stored component that gives it.
            A symmetric tensor names some of them twice.
    """

    mesh: Mesh
    blocks: tuple[Block, ...]
    ndofs: int
    value_shape: tuple[int, ...]
    components: tuple[int, ...]

    def rebuilt(self, x: Floats, nodes: Ints, dofmaps: Sequence[Ints], ndofs: int) -> Space:
        """The same kind of space on other cells, or with other numbers."""
        blocks = tuple(Block(b.element, dofmap) for b, dofmap in zip(self.blocks, dofmaps))
        return replace(self, mesh=replace(self.mesh, x=x, nodes=nodes), blocks=blocks, ndofs=ndofs)
