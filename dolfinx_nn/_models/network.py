"""The module that users hold."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._evaluate.prepared import Prepared
from dolfinx_nn._evaluate.search import CHOICES
from dolfinx_nn._geometry.regions import Region, whole_region
from dolfinx_nn._inputs import as_tensor
from dolfinx_nn._models.field import Field
from dolfinx_nn._models.probe import Probe
from dolfinx_nn._space import Floats, Space


class Network(Field):
    """A finite element field as a PyTorch module. :func:`to_torch` and :func:`load` make one.

    Points are float32 or float64 tensors or array-likes of shape ``(..., gdim)``, or ``(..., 3)``
    padded with zeros. Results have the dtype of the coefficients.

    Attributes:
        coefficients: The one parameter: DOLFINx's DOF values ``(ndofs,)``, or
            ``(nfunctions, ndofs)`` for a list of Functions.
        name: The field's name.
    """

    is_shard = False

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
        if self._ndofs != self.space.ndofs and not self.is_shard:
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
        return self.probe(x, "nan").cells

    def at(self, x: Any) -> Probe:
        """Search for points once, to evaluate there many times."""
        return self.probe(x, self._outside)

    def probe(self, x: Any, outside: str) -> Probe:
        """:meth:`at`, with another choice for outside points than the network's own."""
        return Probe(self, x, outside)

    def sample(
        self,
        n: int,
        *,
        per_cell: bool = False,
        cells: Any = None,
        facets: Any = None,
        boundary: bool = False,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Draw random points, uniformly by volume unless ``per_cell`` is set.

        Args:
            n: How many.
            per_cell: Give each cell or facet equally many, so that small ones get their share.
            cells: Draw in these cells only.
            facets: Draw on these facets: ``(m, 2)`` pairs of a cell and one of its local facets,
                as :func:`entities` gives them.
            boundary: Draw on the whole boundary.
            generator: The source of randomness. By default, PyTorch's global one.

        Returns:
            Float64 points ``(n, gdim)``, and weights ``(n,)`` that sum to the region's measure.
        """
        where = "cpu" if generator is None else generator.device
        seed = torch.randint(2**62, (), generator=generator, device=where)
        rng = np.random.default_rng(int(seed))
        return self._placed(self._region(cells, facets, boundary).sample(n, per_cell, rng))

    def quadrature(
        self, degree: int, *, cells: Any = None, facets: Any = None, boundary: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Points and weights that integrate piecewise polynomials exactly on affine cells.

        Args:
            degree: Their degree; on quadrilaterals and hexahedra, along each axis.
            cells: As for :meth:`sample`.
            facets: As for :meth:`sample`.
            boundary: As for :meth:`sample`.

        Returns:
            Float64 points ``(n, gdim)``, and positive weights ``(n,)``.
        """
        return self._placed(self._region(cells, facets, boundary).quadrature(degree))

    def _region(self, cells: Any, facets: Any, boundary: bool) -> Region:
        if (cells is not None) + (facets is not None) + boundary > 1:
            raise ValueError("Give at most one of cells, facets and boundary.")
        if cells is None and facets is None:
            return whole_region(self.space.mesh, boundary)
        given = as_tensor(facets if cells is None else cells).numpy(force=True)
        return Region(self.space.mesh, given, on_facets=cells is None)

    def _placed(self, arrays: tuple[Floats, Floats]) -> tuple[Tensor, Tensor]:
        x, weights = (torch.from_numpy(a).to(self.coefficients.device) for a in arrays)
        return x, weights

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


def check_whole(net: Any) -> None:
    """Refuse anything but a network that holds all of its cells."""
    if not isinstance(net, Network):
        raise TypeError(f"Expected the Network from to_torch, not {type(net).__name__}.")
    if net.is_shard:
        raise TypeError("This takes no shard. Pass net.local() or net.gather().")
