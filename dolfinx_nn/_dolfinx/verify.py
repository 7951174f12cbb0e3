"""Compare a network with the field that DOLFINx holds.

True values are Basix's tables times DOLFINx's DOF values, at reference points that we choose.
DOLFINx's own point search would pick wrong cells on a graded mesh.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import basix
import numpy as np
import torch
from dolfinx import fem, la
from mpi4py import MPI

from dolfinx_nn._dolfinx.elements import basix_element
from dolfinx_nn._dolfinx.extract import Partition, coordinate_element, extract, leaves, unpack
from dolfinx_nn._dolfinx.report import Check, Report, merge
from dolfinx_nn._evaluate.outside import NAN
from dolfinx_nn._geometry.frames import build_frames
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.network import Network
from dolfinx_nn._mpi.collectives import raise_together
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.tabulate import node_points

Evaluate = Callable[[Floats], np.ndarray]
_EPS = 2.0**-52
_VALUES_PER_CHUNK = 1 << 20
_INTERIOR_POINTS = 3


def verify(model: torch.nn.Module, u: Any) -> Report:
    """Compare a network with a field at every DOF coordinate, and inside every cell. Collective.

    Args:
        model: The result of :func:`to_torch`, :func:`to_sequential` or :func:`load`.
        u: A Function or a list of them. Or a space: then the model's basis functions must form
            the identity at the DOF coordinates, which is tested on two random vectors.

    Returns:
        The same report on all ranks.

    Raises:
        ValueError: If the model's results do not have the shape of the field's values.
    """
    V, functions = unpack(u)
    comm = V.mesh.comm
    with raise_together(comm):
        part = extract(u)
        evaluate, owned, eps = _bind(model, part, bool(functions))
        spread = _spread(part)
    c = _with_ghosts(V, owned)
    geometry = basix_element(coordinate_element(V.mesh))
    nodes, interior, first = [], [], 0
    for leaf, block in zip(leaves(V), part.space.blocks):
        stored = np.array(part.space.components) - first
        first += block.dofmap.shape[1]
        elements = geometry, basix_element(leaf.ufl_element())
        comparison = _Comparison(comm, part, elements, block.dofmap, stored, c, spread, eps)
        nodes += comparison.at_nodes(evaluate)
        interior += comparison.inside(evaluate)
    return Report(*(merge(comm.allgather(merge(checks))) for checks in (nodes, interior)))


def _bind(model: Any, part: Partition, solved: bool) -> tuple[Evaluate, np.ndarray, Floats]:
    """Fix what is to be compared.

    Returns:
        The model as a map from ``(n, gdim)`` to ``(batch, n, entries)``; the ``(batch, owned)``
        DOF values that it should equal; its dtype's epsilon, and any further relative error.
    """
    layered = isinstance(model, Layered)
    if not (layered or isinstance(model, Network)):
        raise TypeError(f"Expected a Network or a layered network, not {type(model).__name__}.")
    space, dofs = part.space, part.dofs
    ours, theirs = (model.gdim, model.value_shape), (space.mesh.gdim, space.value_shape)
    if ours != theirs:
        raise ValueError(f"The model has (gdim, value shape) = {ours}, but the field has {theirs}.")
    parameter = [*model.parameters()][-1]
    owned, given = np.atleast_2d(part.coefficients), None
    if model.basis if layered else not solved:
        # The last parameter is a network's coefficients, or the bias of a basis's last layer.
        count, shard = parameter.shape[-1], not layered and model.is_shard
        total, first = (dofs.owned, 0) if shard else (dofs.total, dofs.first)
        if count != total:
            raise ValueError(f"The model has {count} basis functions, but the space has {total}.")
        rng = np.random.default_rng(0)
        trial = rng.uniform(0.5, 1.0, (2, total)) * rng.choice([-1, 1], (2, total))
        given = torch.from_numpy(trial).to(parameter.device)
        owned = trial[:, first : first + dofs.owned]
    elif not solved:
        raise ValueError("To compare a layered network with a space, build it with basis=True.")

    @torch.no_grad()
    def evaluate(points: Floats) -> np.ndarray:
        x = torch.from_numpy(points).to(parameter.device)
        if not layered:
            y = model.search(x, NAN).field(
                model.basis, model.effective() if given is None else given, 0
            )
        elif given is None:
            y = model.field(x)
        else:
            pieces = x.split(max(1, 16 * _VALUES_PER_CHUNK // dofs.total))
            y = torch.cat(
                [torch.einsum("nd...,bd->bn...", model.field(p).double(), given) for p in pieces], 1
            )
        if y.numel() != len(owned) * len(x) * len(space.components):
            raise ValueError(f"The model does not hold {len(owned)} functions, as the field does.")
        return y.numpy(force=True).reshape(len(owned), len(x), len(space.components))

    stored = torch.finfo(parameter.dtype).eps if layered or given is None else _EPS
    return evaluate, owned, np.array([stored, model.accuracy if layered else 0.0])


def _with_ghosts(V: fem.FunctionSpace, owned: np.ndarray) -> np.ndarray:
    """``(batch, local DOFs)``: the values of the owners, leaving the user's ghosts as they are."""
    dtype = np.result_type(owned, np.float64)
    vector = la.vector(V.dofmap.index_map, V.dofmap.index_map_bs * len(owned), dtype)
    values = vector.array.reshape(-1, len(owned))
    values[: owned.shape[1]] = owned.T
    vector.scatter_forward()
    return values.T.copy()


def _spread(part: Partition) -> Floats:
    """``(ncells,)``: how much rounding a point by one part in 1 moves its reference coordinates."""
    mesh = part.space.mesh
    gdim, tdim = mesh.gdim, CELLS[mesh.cell].tdim
    frames, _ = build_frames(mesh, node_points(mesh.cell, mesh.element))
    K = frames[:, : tdim * gdim].reshape(-1, tdim, gdim)
    size = np.zeros((mesh.ncells, gdim))
    for column in mesh.nodes.T:
        np.maximum(size, np.abs(mesh.x.take(column, axis=0)), out=size)
    return np.einsum("cag,cg->c", np.abs(K), size)


class _Comparison:
    """Compares the components of one block, a chunk of cells at a time."""

    def __init__(
        self,
        comm: MPI.Comm,
        part: Partition,
        elements: tuple[Any, Any],
        dofmap: Ints,
        stored: Ints,
        c: np.ndarray,
        spread: Floats,
        eps: Floats,
    ) -> None:
        self.comm, self.part, self.dofmap, self.c, self.spread = comm, part, dofmap, c, spread
        self.geometry, self.element = elements
        self.entries = np.flatnonzero((stored >= 0) & (stored < dofmap.shape[1]))
        self.stored = stored[self.entries]
        self.cell = CELLS[part.space.mesh.cell]
        used = np.zeros(c.shape[1], bool)
        used[dofmap] = True
        scale = np.abs(c).max(axis=1, initial=0.0, where=used & np.isfinite(c))
        comm.Allreduce(MPI.IN_PLACE, scale, MPI.MAX)
        # The sums of the basis functions' sizes and slopes say how far errors can grow.
        X = np.vstack([self._draw(128), self._pulled(self.cell.vertices, 2.0**-10)])
        sums = np.abs(self.element.tabulate(1, X)).sum(axis=(2, 3)).max(axis=1)
        size, slope = sums[0], sums[1:].max()
        self.scale = scale[:, None, None]
        self.floor = 2 * eps[0] * size + 16 * _EPS * (size + slope) + eps[1]
        self.growth = 4 * _EPS * slope * self.geometry.degree**2

    def at_nodes(self, evaluate: Evaluate) -> list[Check]:
        """Compare at the DOF coordinates, or at Lagrange's where the basis has none."""
        e, first = self.element, self.dofmap[:, 0]
        if not e.interpolation_is_identity:
            variant = basix.LagrangeVariant.equispaced
            nodal = basix.create_element(
                e.family, e.cell_type, e.degree, variant, discontinuous=True
            )
            return self._sweep(evaluate, np.asarray(nodal.points), None)
        # Of the cells that share a DOF, one is enough.
        places = np.arange(first.size).reshape(first.shape)
        chosen = np.empty(self.c.shape[1], np.int64)
        chosen[first] = places
        once = (chosen[first] == places) & (first < self.part.dofs.owned)
        return self._sweep(evaluate, np.asarray(e.points), once)

    def inside(self, evaluate: Evaluate) -> list[Check]:
        """Compare inside the cells, where a wrong basis shows."""
        return self._sweep(evaluate, self._pulled(self._draw(_INTERIOR_POINTS), 0.1), None)

    def _draw(self, count: int) -> Floats:
        vertices = self.cell.vertices
        return np.random.default_rng(0).dirichlet([0.5] * len(vertices), count) @ vertices

    def _pulled(self, X: Floats, fraction: float) -> Floats:
        return X + fraction * (self.cell.vertices.mean(axis=0) - X)

    def _sweep(self, evaluate: Evaluate, X: Floats, wanted: np.ndarray | None) -> list[Check]:
        ncells, checks = len(self.dofmap), []
        step = max(1, _VALUES_PER_CHUNK // (len(self.c) * self.dofmap.shape[1] * (len(X) + 4)))
        for start in range(0, self.comm.allreduce(ncells, MPI.MAX), step):
            with raise_together(self.comm):
                cells = np.arange(start, min(start + step, ncells))
                mask = np.ones((len(cells), len(X)), bool) if wanted is None else wanted[cells]
                checks.append(self._compare(evaluate, cells, X, mask))
        return checks

    def _compare(self, evaluate: Evaluate, cells: Ints, X: Floats, mask: np.ndarray) -> Check:
        x, errors = self._errors(evaluate, cells, X, mask)
        owners = np.nonzero(mask)[0]
        spread = self.spread[cells[owners]]
        tolerance = self.scale * (self.floor + self.growth * spread)[:, None]
        # Where the field jumps, a point on a facet may get another cell's value. Such a point is
        # compared again from within its own cell, as close to the facet as rounding allows.
        again = ((errors > tolerance) & (errors < np.inf)).any(axis=(0, 2))
        pull = min(max(2.0**-36, 256 * _EPS * spread[again].max(initial=0.0)), 0.5)
        retry = np.zeros_like(mask)
        retry[mask] = again
        rows = retry.any(axis=1)
        _, errors[:, again] = self._errors(
            evaluate, cells[rows], self._pulled(X, pull), retry[rows]
        )
        if not errors.size:
            return Check()
        failed = errors > tolerance
        ranked = np.where(failed, errors, -1.0) if failed.any() else errors
        member, p, entry = np.unravel_index(ranked.argmax(), errors.shape)
        return Check(
            count=len(x),
            max_error=float(errors.max()),
            ok=not failed.any(),
            error=float(errors[member, p, entry]),
            tolerance=float(tolerance[member, p, 0]),
            point=tuple(x[p].tolist()),
            cell=self.part.cells.first + int(cells[owners[p]]),
        )

    def _errors(
        self, evaluate: Evaluate, cells: Ints, X: Floats, mask: np.ndarray
    ) -> tuple[Floats, Floats]:
        """The ``(n, gdim)`` points that the mask picks, and the ``(batch, n, entries)`` errors."""
        mesh = self.part.space.mesh
        rows, columns = np.nonzero(mask)
        nodes = mesh.x.take(mesh.nodes[cells].T, axis=0)
        offsets = np.tensordot(self.geometry.tabulate(0, X)[0, :, :, 0], nodes - nodes[0], 1)
        x = nodes[0, rows] + offsets[columns, rows]
        values = self.c.take(self.dofmap[cells][:, self.stored], axis=1)
        true = np.tensordot(self.element.tabulate(0, X)[0, :, :, 0], values, (1, 3))
        with np.errstate(invalid="ignore"):
            errors = np.abs(evaluate(x)[:, :, self.entries] - true[columns, :, rows].swapaxes(0, 1))
        errors[np.isnan(errors)] = np.inf
        return x, errors
