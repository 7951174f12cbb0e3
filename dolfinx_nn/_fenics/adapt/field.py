"""The field that ``approximate`` is given: a function, a PyTorch module or a model."""

import numpy as np
import torch
from dolfinx.mesh import Mesh
from mpi4py import MPI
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
ALIKE = 1e-5
"""The ranks' values may differ by this share of the largest, as rounding in float32 does."""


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
        if isinstance(f, Model) and f.named_outputs:
            raise TypeError("f has named fields. Take one of them, as f[name].")
        x = _probes(msh)
        self.shape = _value_shape(f, x, msh.comm)
        self._require_one_field(x, msh.comm)

    def _require_one_field(self, x: Tensor, comm: MPI.Comm) -> None:
        """Refuse a list of fields, and a field that differs between the ranks. Collective."""
        with raise_together(comm):
            y = self.truth(x, 0)
        if y is None:
            return
        if y.shape != (len(x), *self.shape):
            raise TypeError("f holds a list of fields. Take one of them, as f[k].")
        values = np.nan_to_num(comm.allgather(y.numpy(force=True)))
        if np.abs(values - values[0]).max() > ALIKE * np.abs(values).max():
            raise ValueError(
                "f differs between the ranks. Give each the same weights, as by one seed."
            )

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


def _probes(msh: Mesh) -> Tensor:
    """The centres of some cells, the same on all ranks. Collective."""
    own = msh.geometry.x[vertex_nodes(msh)[:PROBES], : msh.geometry.dim].mean(axis=1)
    centres = allgather_rows(msh.comm, own)
    return torch.from_numpy(centres[np.arange(PROBES) % len(centres)]).double()


@torch.no_grad()
def _value_shape(f: Field, x: Tensor, comm: MPI.Comm) -> tuple[int, ...]:
    """That of a model, or of a function's values at some points. Collective."""
    if isinstance(f, Model | Layered):
        return f.value_shape
    with raise_together(comm):
        if not callable(f):
            raise TypeError(f"f must be a function of points or a model, not {type(f).__name__}.")
        shape = tuple(torch.as_tensor(f(as_input(f, x))).shape)
        if shape[:1] != (PROBES,):
            raise ValueError(
                f"For points of shape {(PROBES, x.shape[1])}, f must give a row for each point, "
                f"but gives the shape {shape}."
            )
    return () if shape[1:] == (1,) else shape[1:]
