"""The field that ``approximate`` is given: a function, a PyTorch module or a model."""

import numpy as np
import torch
from dolfinx.mesh import Mesh
from torch import Tensor

from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._fenics.interpolate.api import Field
from dolfinx_nn._fenics.refine.topology import vertex_nodes
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.callables import as_field, as_input, with_gradient
from dolfinx_nn._models.model import Model
from dolfinx_nn._mpi.collectives import allgather_rows, raise_together

PROBES = 5
"""So many points, unlike any number of coordinates, show the shape of a function's values."""


class GivenField:
    """A field on a mesh. Making it is collective.

    Attributes:
        may_jump: Whether the mesh has a slit, where each side has its own values.
        name: That of a model, or ``"f"``.
        shape: That of its values.
    """

    def __init__(self, f: Field, msh: Mesh) -> None:
        self._f = f
        self._on_surface = msh.topology.dim < msh.geometry.dim
        self.may_jump = _has_slit(msh)
        self.name = str(getattr(f, "name", "f"))
        self.shape = _value_shape(f, msh)

    def values(self, x: Tensor) -> Tensor:
        """``(n, *shape)`` finite values. Collective on a shard."""
        f = self._f
        if isinstance(f, Model) and f.outside == "raise":
            y = f.call(f.search(x, f.policy._replace(choice="nan")), 0)
        else:
            y = as_field(f, x, self.shape)
        is_missing = ~y[..., None].isfinite().flatten(1).all(1).cpu()
        if is_missing.any():
            message = f"f has no finite value at {tuple(x[is_missing][0].tolist())}."
            if isinstance(f, Model):
                message += ' If its mesh does not cover msh, set f.outside = "nearest" first.'
            raise ValueError(message)
        return y

    @torch.no_grad()
    def truth(self, x: Tensor, order: int) -> Tensor | None:
        """The values or gradients at one rank's points, if that rank can tell them alone."""
        f = self._f
        if (order and self._on_surface) or (isinstance(f, Model) and f.is_shard):
            return None
        if isinstance(f, Model):
            return f.call(f.search(x, Outside("nearest")), order)
        if not order:
            return as_field(f, x, self.shape)
        try:
            return with_gradient(f, x, self.shape)[1]
        except (TypeError, RuntimeError):
            # It computes outside PyTorch, so only the finer fit can judge its gradient.
            return None


def _has_slit(msh: Mesh) -> bool:
    """Whether two nodes lie at the same place. Collective."""
    x = allgather_rows(msh.comm, msh.geometry.x[: msh.geometry.index_map().size_local])
    return len(np.unique(x, axis=0)) < len(x)


@torch.no_grad()
def _value_shape(f: Field, msh: Mesh) -> tuple[int, ...]:
    """That of a model, or of a function's values at the centres of some cells. Collective."""
    if isinstance(f, Model | Layered):
        return f.value_shape
    centres = msh.geometry.x[vertex_nodes(msh)[:PROBES], : msh.geometry.dim].mean(axis=1)
    x = torch.from_numpy(allgather_rows(msh.comm, centres)).double()
    with raise_together(msh.comm):
        if not callable(f):
            raise TypeError(f"f must be a function of points or a model, not {type(f).__name__}.")
        shape = tuple(torch.as_tensor(f(as_input(f, x[np.arange(PROBES) % len(x)]))).shape)
        if shape[:1] != (PROBES,):
            raise ValueError(
                f"For points of shape {(PROBES, x.shape[1])}, f must give a row for each point, "
                f"but gives the shape {shape}."
            )
    return () if shape[1:] == (1,) else shape[1:]
