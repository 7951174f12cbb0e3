"""From a model to the DOF values of a DOLFINx space."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch
from dolfinx import fem
from torch import Tensor

from dolfinx_nn._dolfinx.elements import is_polynomial
from dolfinx_nn._dolfinx.extract import (
    check_cell_type,
    dof_numbering,
    extract,
    extract_mesh,
    leaves,
    orientations,
)
from dolfinx_nn._dolfinx.functionals import Functionals
from dolfinx_nn._evaluate.domain import Domain
from dolfinx_nn._evaluate.outside import NAN
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import any_rank, raise_together
from dolfinx_nn._mpi.exchange import replicated
from dolfinx_nn._mpi.partition import Partition
from dolfinx_nn._mpi.shard import Shard
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._space import Element, Ints, Space
from dolfinx_nn._surrogates.models import Model, as_field
from dolfinx_nn._symbolic.tabulate import images

_POINTS_PER_CALL = 1 << 16


def to_function(
    model: Model,
    V: fem.FunctionSpace | fem.Function,
    *,
    uncovered: Literal["raise", "keep"] = "raise",
) -> fem.Function:
    """Interpolate any callable on tensors into a finite element space. Collective.

    A network on the same cells and elements is copied bit for bit. Where a model jumps, each cell
    of a discontinuous space gets the values on its own side.

    The result carries no derivatives. To train a model through a solve or a residual, use
    :class:`Solver` or :func:`residual_loss`.

    Args:
        model: From ``(n, gdim)`` points to ``(n, *value_shape)`` values.
        V: A space on any mesh, quadrature spaces included. Or a Function or a sub-function, to
            write into.
        uncovered: ``"keep"`` leaves the DOFs that need a point outside the model's mesh, whatever
            its ``outside`` says. A plain callable marks such points by NaN.

    Returns:
        The Function, with its ghosts up to date.

    Raises:
        ValueError: If the model does not cover a point, or gives a value that is not finite. A
            given Function is then unchanged.
    """
    if uncovered not in ("raise", "keep"):
        raise ValueError(f'uncovered must be "raise" or "keep", not {uncovered!r}.')
    u = V if isinstance(V, fem.Function) else None
    if u is None and (not isinstance(V, fem.FunctionSpace) or len(V.component())):
        raise TypeError("V must be a Function or a FunctionSpace. Collapse a sub-space first.")
    space = V if u is None else u.function_space
    with torch.no_grad():
        dofs, c = Interpolation(space).covered(model, keep=uncovered == "keep")
    is_complex = any_rank(space.mesh.comm, c.is_complex())
    if u is None:
        dtype = np.result_type(space.mesh.geometry.x.dtype, 1j if is_complex else 1.0)
        u = fem.Function(space, dtype=dtype, name=str(getattr(model, "name", "f")))
    elif is_complex and not np.iscomplexobj(u.x.array):
        raise TypeError("The model's values are complex, but the Function's are real.")
    u.x.array[dofs] = c.numpy(force=True)
    u.x.scatter_forward()
    return u


class Interpolation:
    """The differentiable map from a model to the DOFs that this rank owns. Collective.

    Try :meth:`copied` first. Otherwise the DOFs are ``f(values(model, f.x))``, for the
    :meth:`functionals` ``f``.

    Attributes:
        comm: The ranks.
        dofs: Numbers the space's DOFs.
    """

    def __init__(self, V: fem.FunctionSpace) -> None:
        check_cell_type(V.mesh)
        self.comm, self._V, self._orientations = V.mesh.comm, V, orientations(V)
        with raise_together(self.comm):
            self.dofs, self._mesh = dof_numbering(V), extract_mesh(V.mesh)
        self._functionals: dict[float | None, Functionals] = {}
        self._last: tuple[Space, Tensor | None] | None = None

    def covered(self, model: Model, keep: bool) -> tuple[Ints | slice, Tensor]:
        """DOFs and their values: all, or with ``keep`` those that the model covers."""
        if (c := self.copied(model)) is not None:
            return slice(len(c)), c
        functionals = self.functionals(model)
        if not keep:
            return functionals.dofs, functionals(self.values(model, functionals.x))
        y, missing = self._evaluate(model, functionals.x, keep)
        y = torch.where(missing[:, None], 0.0, y)
        self._check_finite(functionals.x, y.isfinite().all(1))
        known = ~functionals.reading(missing)
        return functionals.dofs[known.numpy()], functionals(y)[known]

    def copied(self, model: Model) -> Tensor | None:
        """The model's own coefficients, if it is a network of this space."""
        V = self._V
        if not isinstance(model, Network) or model.coefficients.ndim > 1 or len(V.component()):
            return None
        if not all(is_polynomial(leaf.ufl_element()) for leaf in leaves(V)):
            return None
        if self._last is None or self._last[0] is not model.space:
            with raise_together(self.comm):
                sources = _match(model, extract(V))
            self._last = model.space, None if any_rank(self.comm, sources is None) else sources
        if self._last[1] is None:
            return None
        if isinstance(model, Shard):
            return model.basis.with_ghosts(model.effective())[self._last[1]]
        return replicated(self.comm, model.effective().cpu())[self._last[1]]

    def functionals(self, model: Model) -> Functionals:
        """Where the model is needed, and the map from its values there to the DOFs."""
        extent = None
        if isinstance(model, Network) and not all(b.element.continuous for b in model.space.blocks):
            extent = max(self.comm.allgather(float(np.abs(model.space.mesh.x).max(initial=0.0))))
        if extent not in self._functionals:
            with raise_together(self.comm):
                self._functionals[extent] = Functionals(
                    self._V, self._mesh, self._orientations, extent
                )
        return self._functionals[extent]

    def values(self, model: Model, x: Tensor, check: bool = True) -> Tensor:
        """``(n, entries)``: the model at ``(n, gdim)`` points, in double precision.

        Raises:
            ValueError: With ``check``, if a value is not finite. That test fails under ``vmap``.
        """
        y, missing = self._evaluate(model, x, keep=False)
        if check:
            self._check_finite(x, y.isfinite().all(1) & ~missing)
        return y

    @property
    def part(self) -> Interpolation:
        """For callers that do not use :attr:`dofs` yet."""
        return self

    def points(self, model: Model) -> Tensor:
        """For callers that do not use :meth:`functionals` yet."""
        self.from_values = self.functionals(model)
        return self.from_values.x

    def _evaluate(self, model: Model, x: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
        """The values, and which points the model does not cover."""
        shape, whole = tuple(self._V.value_shape), isinstance(model, Network)
        with raise_together(self.comm):
            # A shard is called equally often on all ranks.
            pieces = [x] if whole else x.split(_POINTS_PER_CALL)
            call = (lambda x: model.call(model.search(x, NAN), 0)) if whole and keep else model
            y = torch.cat([as_field(call, piece, shape) for piece in pieces])
            y = y.reshape(len(x), self._V.value_size)
            missing = ~model.covers(x).cpu() if isinstance(model, Layered) else y.isnan().any(1)
        return y.to(torch.promote_types(y.dtype, torch.float64)), missing

    def _check_finite(self, x: Tensor, finite: Tensor) -> None:
        with raise_together(self.comm):
            if not finite.all():
                raise ValueError(
                    f"The model has no finite value at {int((~finite).sum())} of {len(x)} points, "
                    f"such as {tuple(x[~finite][0].tolist())}. Does it cover the mesh? To leave "
                    'the DOFs that it does not cover, pass uncovered="keep".'
                )


def _sources(part: Partition, dofs: Ints, sources: Ints) -> Tensor:
    """For each owned DOF, one of the sources that are paired with it."""
    chosen = np.zeros(part.space.ndofs, np.int64)
    chosen[dofs] = sources
    return torch.from_numpy(chosen[: part.dofs.owned])


def _match(net: Network, part: Partition) -> Tensor | None:
    """Where each owned DOF is among the network's, if it has the same cells and elements."""
    ours, theirs = part.space, net.space

    def kind(space: Space) -> tuple[object, ...]:
        widths = [block.dofmap.shape[1:] for block in space.blocks]
        return space.mesh.cell, space.mesh.gdim, space.value_shape, space.components, widths

    if kind(ours) != kind(theirs) or not all(
        _same(a.element, b.element) for a, b in zip(ours.blocks, theirs.blocks)
    ):
        return None
    centres = images(ours.mesh, CELLS[ours.mesh.cell].vertices.mean(axis=0, keepdims=True))
    cells = Domain.locate(net.domain, centres[:, 0], NAN, torch.device("cpu")).cells.numpy(
        force=True
    )
    if (cells < 0).any() or not np.array_equal(
        theirs.mesh.x[theirs.mesh.nodes[cells]], ours.mesh.x[ours.mesh.nodes]
    ):
        return None
    # Another partition of the same mesh may turn its edges and faces, and so change their DOFs.
    for a, b in zip(ours.blocks, theirs.blocks):
        if b.orientations is not None and not np.array_equal(a.orientations, b.orientations[cells]):
            return None
    dofs = np.concatenate([block.dofmap.ravel() for block in ours.blocks])
    return _sources(
        part, dofs, np.concatenate([block.dofmap[cells].ravel() for block in theirs.blocks])
    )


def _same(a: Element, b: Element) -> bool:
    kinds = [(e.family, e.degree, e.continuous, e.value_map) for e in (a, b)]
    return kinds[0] == kinds[1] and np.allclose(a.matrix, b.matrix, rtol=1e-10, atol=1e-10)
