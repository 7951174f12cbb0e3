"""From a model to the DOF values of a DOLFINx space."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from dolfinx import fem
from torch import Tensor

from dolfinx_nn._dolfinx.elements import scalar_element
from dolfinx_nn._dolfinx.extract import Partition, extract, leaves
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import any_rank, raise_together
from dolfinx_nn._mpi.exchange import replicated
from dolfinx_nn._mpi.shard import Shard
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._space import Element, Floats, Ints, Space
from dolfinx_nn._surrogates.models import Model, as_field
from dolfinx_nn._symbolic.tabulate import images, tabulate

_POINTS_PER_CALL = 1 << 16


def to_function(model: Model, V: fem.FunctionSpace) -> fem.Function:
    """Interpolate any callable on tensors into a Lagrange space. Collective.

    A network on the same cells and elements is copied bit for bit, however the mesh is partitioned.

    Args:
        model: From ``(n, gdim)`` points to ``(n, *value_shape)`` values.
        V: The space, on any mesh.

    Raises:
        ValueError: If the model does not cover a point, or gives a value that is not finite.
    """
    if not isinstance(V, fem.FunctionSpace) or len(V.component()):
        raise TypeError("V must be a FunctionSpace. Collapse a sub-space first.")
    interpolation = Interpolation(V)
    with torch.no_grad():
        c = interpolation.copied(model)
        if c is None:
            c = interpolation.from_values(interpolation.values(model, interpolation.points(model)))
    dtype = V.mesh.geometry.x.dtype
    if any_rank(V.mesh.comm, c.is_complex()):
        dtype = np.result_type(dtype, 1j)
    u = fem.Function(
        V, dtype=dtype, name=model.name if isinstance(model, Network | Layered) else "f"
    )
    u.x.array[: len(c)] = c.numpy(force=True)
    u.x.scatter_forward()
    return u


class _Rule(NamedTuple):
    """How one block's DOFs come from values at points.

    Attributes:
        x: The ``(n, gdim)`` points.
        entries: For each stored component, an entry of the flattened value that gives it.
        matrix: From the values at a cell's points to its DOFs. None where they are the same.
        dofs: ``(results, ncomponents)``: the DOF that each result is for.
    """

    x: Floats
    entries: list[int]
    matrix: Floats | None
    dofs: Ints


class Interpolation:
    """The differentiable map from a model to the DOFs that this rank owns."""

    def __init__(self, V: fem.FunctionSpace) -> None:
        self.comm = V.mesh.comm
        with raise_together(self.comm):
            self.part = extract(V)
        self._elements = [scalar_element(leaf.ufl_element()) for leaf in leaves(V)]
        self._rules: list[_Rule] = []
        self._known: dict[bool, list[_Rule]] = {}
        self._last: tuple[Space, Tensor | None] | None = None

    def copied(self, model: Model) -> Tensor | None:
        """The model's own coefficients, if it is a network of this space. Collective."""
        if not isinstance(model, Network) or model.coefficients.ndim > 1:
            return None
        if self._last is None or self._last[0] is not model.space:
            sources = _match(model, self.part)
            self._last = model.space, None if any_rank(self.comm, sources is None) else sources
        if self._last[1] is None:
            return None
        if isinstance(model, Shard):
            return model.halo.complete(model.effective())[self._last[1]]
        return replicated(self.comm, model.effective().cpu())[self._last[1]]

    def points(self, model: Model) -> Tensor:
        """``(n, gdim)``: where the model is needed."""
        jumps = isinstance(model, Network) and not all(
            b.element.continuous for b in model.space.blocks
        )
        if jumps not in self._known:
            self._known[jumps] = [self._rule(i, jumps) for i in range(len(self._elements))]
        self._rules = self._known[jumps]
        return torch.from_numpy(np.concatenate([rule.x for rule in self._rules]))

    def values(self, model: Model, x: Tensor) -> Tensor:
        """``(n, entries)``: the model there. Collective."""
        shape, whole = self.part.space.value_shape, isinstance(model, Network)
        with raise_together(self.comm):
            # A shard is called equally often on all ranks.
            pieces = [x] if whole else x.split(_POINTS_PER_CALL)
            y = torch.cat([as_field(model, piece, shape) for piece in pieces])
            y = y.reshape(len(x), len(self.part.space.components))
            covered = y.isfinite().all(1)
            if isinstance(model, Layered):
                covered &= model.covers(x).cpu()
            if not covered.all():
                raise ValueError(
                    f"The model has no finite value at {int((~covered).sum())} of {len(x)} "
                    f"points, such as {tuple(x[~covered][0].tolist())}. Does it cover the mesh?"
                )
        return y.to(torch.promote_types(y.dtype, torch.float64))

    def from_values(self, y: Tensor) -> Tensor:
        """``(owned,)`` DOF values, from the model's at the last :meth:`points`."""
        results = []
        for rule, own in zip(self._rules, y.split([len(rule.x) for rule in self._rules])):
            own = own[:, rule.entries]
            if rule.matrix is not None:
                matrix = torch.from_numpy(rule.matrix).to(y.dtype)
                own = matrix @ own.reshape(-1, matrix.shape[1], len(rule.entries))
            results.append(own.flatten())
        dofs = np.concatenate([rule.dofs.ravel() for rule in self._rules])
        return torch.cat(results)[_sources(self.part, dofs, np.arange(len(dofs)))]

    def _rule(self, i: int, jumps: bool) -> _Rule:
        space, e = self.part.space, self._elements[i]
        block, first = space.blocks[i], sum(b.dofmap.shape[1] for b in space.blocks[:i])
        entries = [space.components.index(first + k) for k in range(block.dofmap.shape[1])]
        X, matrix = (
            np.array(e.points),
            None if e.interpolation_is_identity else np.array(e.interpolation_matrix),
        )
        if matrix is None and jumps and e.discontinuous:
            # On a facet, the model might answer for the other side. So stay clear of the facets.
            X += 2.0**-10 * (CELLS[space.mesh.cell].vertices.mean(axis=0) - X)
            matrix = np.linalg.inv(tabulate(space.mesh.cell, block.element, X))
        x = images(space.mesh, X).reshape(-1, space.mesh.gdim)
        dofs = block.dofmap.swapaxes(1, 2).reshape(-1, len(entries))
        if matrix is None:
            once = np.unique(dofs[:, 0], return_index=True)[1]
            x, dofs = x[once], dofs[once]
        return _Rule(x, entries, matrix, dofs)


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
    cells = Network.probe(net, centres[:, 0], "nan").cells.numpy(force=True)
    if (cells < 0).any() or not np.array_equal(
        theirs.mesh.x[theirs.mesh.nodes[cells]], ours.mesh.x[ours.mesh.nodes]
    ):
        return None
    dofs = np.concatenate([block.dofmap.ravel() for block in ours.blocks])
    return _sources(
        part, dofs, np.concatenate([block.dofmap[cells].ravel() for block in theirs.blocks])
    )


def _same(a: Element, b: Element) -> bool:
    return a.continuous == b.continuous and np.allclose(a.matrix, b.matrix, rtol=1e-10, atol=1e-10)
