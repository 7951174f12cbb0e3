"""Evaluate the PyTorch functions of a form at its quadrature points.

Each operator becomes a Function of a quadrature space. Its operands are assembled too: for a test
function ``v`` of that space, their value at its point is ``∫ operand v / ∫ v``. So they are exactly
what the form would compute, on cells and facets alike, and they have the derivatives of a form.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import basix
import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from torch import Tensor
from ufl import classes
from ufl.core.expr import Expr
from ufl.utils.sorting import canonicalize_metadata

from dolfinx_nn._core.pytorch import checkpoint_runs, is_eager, unwatched
from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.assembly import CompiledForm
from dolfinx_nn._fenics.dofs import Layout
from dolfinx_nn._fenics.pointwise.operator import TorchOperator, operators, scalar_entries
from dolfinx_nn._fenics.solve.meshes import with_own_constants
from dolfinx_nn._fenics.solve.variables import ConstantVariable, FunctionVariable, Variable
from dolfinx_nn._models.pointwise import POINTS_PER_CALL, Partial, PointwiseFunction, Shape
from dolfinx_nn._mpi.collectives import any_rank, raise_together
from dolfinx_nn._mpi.replicas import KEEP_ALIKE

# Processors of different kinds may round a function's results otherwise, by up to this share.
_RANKS_ROUNDING = 1e-10

Copies = Mapping[PointwiseFunction, PointwiseFunction]
"""For the functions of a form, those that a deep copy of its solver calls instead."""


class Site:
    """A function with its operands, at the quadrature points of one integral. All is collective.

    Attributes:
        form: Its entries at a point are the operands, and then 1, all times the point's weight.
        test: A variable of that form's space.
    """

    def __init__(
        self,
        function: PointwiseFunction,
        operands: Sequence[Expr],
        integral: ufl.Integral,
        msh: mesh.Mesh,
        entity_maps: Sequence[mesh.EntityMap],
    ) -> None:
        self.function = function
        self._mesh = msh
        self._rule = integral.metadata()
        self._holders: dict[Partial, FunctionVariable] = {}
        self.test = self._variable((function.size + 1,))
        v = ufl.TestFunction(self.test.space)
        v = v("+") if integral.integral_type() == "interior_facet" else v
        entries = [entry for operand in operands for entry in scalar_entries(operand)]
        self.form = ufl.Form([integral.reconstruct(ufl.dot(ufl.as_vector([*entries, 1]), v))])
        self._compiled = CompiledForm(with_own_constants(self.form), entity_maps)
        weights = self.assemble().reshape(-1, function.size + 1)[:, -1]
        self._count = len(weights)
        # The integral may leave out some of the mesh.
        self._points = torch.from_numpy(np.flatnonzero(weights))

    def holder(self, which: Partial) -> FunctionVariable:
        """The variable that stands for an operator."""
        if which not in self._holders:
            self._holders[which] = self._variable(self.function.shape(which))
        return self._holders[which]

    def assemble(self) -> Floats:
        """The owned entries of ``form``."""
        return self._compiled.owned_vector()

    def operands(self, entries: Tensor) -> Tensor:
        """``(n, size)``: those at the integral's owned points, from the entries of ``form``."""
        rows = entries.reshape(self._count, self.function.size + 1)[self._points]
        return rows[:, :-1] / rows[:, -1:]

    def dofs(self, y: Tensor) -> Tensor:
        """The owned DOFs of a holder, from the values at those points."""
        if len(self._points) < self._count:
            y = y.new_zeros(self._count, *y.shape[1:]).index_add(0, self._points, y)
        return y.flatten()

    def _variable(self, shape: Shape) -> FunctionVariable:
        cell = self._mesh.basix_cell()
        scheme = self._rule["quadrature_rule"]
        if scheme == "custom":
            points, weights = self._rule["quadrature_points"], self._rule["quadrature_weights"]
        elif scheme == "vertex":
            points = basix.geometry(cell)
            weights = np.full(len(points), basix.cell.volume(cell) / len(points))
        else:
            kind = basix.quadrature.string_to_type(scheme)
            points, weights = basix.make_quadrature(cell, self._rule["quadrature_degree"], kind)
        element = basix.ufl.quadrature_element(cell, shape, points=points, weights=weights)
        return FunctionVariable(fem.Function(fem.functionspace(self._mesh, element)))


class Use(NamedTuple):
    """An operator in an integral."""

    site: Site
    which: Partial


class Record(dict[Site, tuple[Floats, dict[Partial, Floats]]]):
    """For each site, the operands that one call saw last, and the operators' DOFs there.

    A backward pass finds the Jacobian's here, whatever has become of the function since.
    """

    def __init__(self, number: int, copies: Copies) -> None:
        super().__init__()
        self.number = number
        self._copies = copies
        # Under a checkpoint, each function's results at made-up operands in the first run.
        self.samples: dict[PointwiseFunction, Floats] = {}

    def function(self, site: Site) -> PointwiseFunction:
        """The one that this call uses there."""
        return self._copies.get(site.function, site.function)


class Sites:
    """Those of one equation. All is collective.

    Args:
        F: Its form, with fixed quadrature rules.
        meshes: Its meshes.
        entity_maps: Their maps, to which those of further submeshes are appended.

    Attributes:
        explicit: ``F`` with holders in place of its operators.
        uses: Those of ``F``, each after the ones in its operands.
        ticket: The number of the call, which stands for the state of the functions.
        variables: The ticket and the holder of each use; or nothing, if there are no uses.
        fault: The last result of this call on this rank that was not finite, in words.
    """

    def __init__(
        self, F: ufl.Form, meshes: Sequence[mesh.Mesh], entity_maps: list[mesh.EntityMap]
    ) -> None:
        self._comm: MPI.Comm = meshes[0].comm
        self._meshes = {(msh.ufl_domain(), "cell"): msh for msh in meshes}
        self._entity_maps = entity_maps
        self._sites: dict[object, Site] = {}
        self._records = weakref.WeakValueDictionary[int, Record]()
        self._tickets = itertools.count(1)
        self.fault: str | None = None
        self.ticket = ConstantVariable(fem.Constant(meshes[0], 0.0))
        self.explicit, self.uses = self._lowered_form(F)
        holders = [site.holder(which) for site, which in self.uses]
        self.variables: list[Variable] = [self.ticket, *holders] if holders else []

    def new_record(self, copies: Copies) -> Record:
        """That of a new call, which the caller must keep."""
        record = Record(next(self._tickets), copies)
        self._records[record.number] = record
        return record

    def begin(self, record: Record) -> list[Tensor]:
        """A call's values of ``variables``."""
        if not self.uses:
            return []
        for function in dict.fromkeys(record.function(site) for site, _ in self.uses):
            function.require_own_tensors()
            if is_eager() and (self._comm.size > 1 or checkpoint_runs()):
                self._require_alike(function, record)
        self.fault = None
        zeros = [np.zeros(site.holder(which).owned) for site, which in self.uses]
        return list(map(torch.from_numpy, [np.array([float(record.number)]), *zeros]))

    def _last_operands(self, record: Record) -> dict[Site, Tensor]:
        """Those that a call saw last at each site, on this rank."""
        return {site: site.operands(torch.from_numpy(seen)) for site, (seen, _) in record.items()}

    def check(self, record: Record, needs_gradient: bool) -> None:
        """Refuse a function that mixes points or has wrong slopes, where a call saw it last."""
        with raise_together(self._comm), unwatched():
            operands = self._last_operands(record)
            for site, which in self.uses:
                if site in operands:
                    record.function(site).check(which, operands[site], needs_gradient)
                    if needs_gradient:
                        record.function(site).check_parameters(which, operands[site])

    def check_second_derivatives(
        self, record: Record, operands: Mapping[Site, Tensor] | None = None
    ) -> None:
        """Refuse a function whose second derivatives are wrong there, or at these operands."""
        with raise_together(self._comm), unwatched():
            operands = operands or self._last_operands(record)
            for site, which in self.uses:
                if site in operands:
                    record.function(site).check_second_derivatives(which, operands[site])

    def samples(self, copies: Copies) -> list[Floats]:
        """Each function's results at made-up operands, which change when it does."""
        return [self._at_samples(function) for function in copies.values()]

    def compile(self, form: ufl.Form, layout: Layout) -> CompiledForm:
        """Compile a form that may hold operators."""
        form, uses = self._lowered_form(form)
        fill = partial(self._fill, uses)
        return CompiledForm(with_own_constants(form), self._entity_maps, layout, fill)

    def _at_samples(self, function: PointwiseFunction) -> Floats:
        with raise_together(self._comm), unwatched():
            return function.at_samples().nan_to_num().numpy()

    def _require_alike(self, function: PointwiseFunction, record: Record) -> None:
        """On all ranks, and in all runs of a checkpoint."""
        own = self._at_samples(function)
        first = self._comm.bcast(own)
        if any_rank(self._comm, np.abs(own - first).max() > _RANKS_ROUNDING * np.abs(first).max()):
            raise ValueError(f"{function.name} differs among the ranks, or is random. {KEEP_ALIKE}")
        if any_rank(self._comm, not np.array_equal(own, record.samples.setdefault(function, own))):
            raise RuntimeError(
                f"{function.name} has changed since the checkpoint's first run, or is random. Set "
                "what it reads inside the checkpointed function, or make that an operand."
            )

    def _lowered_form(self, form: ufl.Form) -> tuple[ufl.Form, list[Use]]:
        """A form with holders in place of its operators, and the uses in it."""
        uses: dict[Use, None] = {}
        integrals = [self._lowered(i, uses) if operators(i) else i for i in form.integrals()]
        return ufl.Form(integrals) if uses else form, list(uses)

    def _fill(self, uses: Sequence[Use]) -> None:
        """Give holders their values in the loaded state."""
        if not uses:
            return
        record = self._records.get(int(self.ticket.array[0]), Record(0, {}))
        assembled = set()
        for site, which in uses:
            if site not in assembled:
                assembled.add(site)
                entries = site.assemble()
                if site not in record or not np.array_equal(entries, record[site][0]):
                    record[site] = entries, {}
            entries, known = record[site]
            with raise_together(self._comm):
                if which not in known:
                    known[which] = self._evaluate(record.function(site), site, which, entries)
            site.holder(which).write(known[which])

    def _evaluate(
        self, function: PointwiseFunction, site: Site, which: Partial, entries: Floats
    ) -> Floats:
        with unwatched():
            x = site.operands(torch.from_numpy(entries))
            y = x.new_empty(len(x), *function.shape(which))
            for first in range(0, len(x), POINTS_PER_CALL):
                rows = slice(first, first + POINTS_PER_CALL)
                y[rows] = function(which, x[rows])
            fault = function.not_finite(which, x, y)
            if fault and x.isfinite().all():
                self.fault = fault
            return site.dofs(y).numpy()

    def _lowered(self, integral: ufl.Integral, uses: dict[Use, None]) -> ufl.Integral:
        on_interior_facets = integral.integral_type() == "interior_facet"

        @cache
        def lower(e: Expr, side: str | None) -> Expr:
            if isinstance(e, classes.Terminal):
                return e
            inner_side = e.side() if isinstance(e, classes.Restricted) else side
            parts = [lower(operand, inner_side) for operand in e.ufl_operands]
            if not isinstance(e, TorchOperator):
                same = all(new is old for new, old in zip(parts, e.ufl_operands))
                return e if same else e._ufl_expr_reconstruct_(*parts)
            operands = [operand(side) if side else operand for operand in parts[1:]]
            site = self._site(e.function, operands, integral)
            uses[Use(site, e.which)] = None
            holder = site.holder(e.which).symbol
            return holder("+") if on_interior_facets and side is None else holder

        return integral.reconstruct(lower(integral.integrand(), None))

    def _site(
        self, function: PointwiseFunction, operands: Sequence[Expr], integral: ufl.Integral
    ) -> Site:
        place = integral.ufl_domain(), integral.integral_type()
        tags = integral.subdomain_id(), id(integral.subdomain_data())
        key = function, tuple(operands), place, tags, canonicalize_metadata(integral.metadata())
        if key not in self._sites:
            _require_one_visit(integral, self._meshes[place[0], "cell"])
            if place not in self._meshes:
                self._meshes[place] = self._facet_mesh(self._meshes[place[0], "cell"], place[1])
            msh = self._meshes[place]
            self._sites[key] = Site(function, operands, integral, msh, self._entity_maps)
        return self._sites[key]

    def _facet_mesh(self, msh: mesh.Mesh, integral_type: str) -> mesh.Mesh:
        """That of all facets over which an integral of this type may run."""
        dim = msh.topology.dim - 1
        if dim == 0 or integral_type not in ("exterior_facet", "interior_facet"):
            raise NotImplementedError("to_ufl works on cells and facets, but not at vertices.")
        msh.topology.create_connectivity(dim, dim + 1)
        facets = mesh.exterior_facet_indices(msh.topology)
        if integral_type == "interior_facet":
            facets = np.arange(msh.topology.index_map(dim).size_local, dtype=np.int32)
        submesh, entity_map = mesh.create_submesh(msh, dim, facets)[:2]
        self._entity_maps.append(entity_map)
        return submesh


def _require_one_visit(integral: ufl.Integral, msh: mesh.Mesh) -> None:
    """A facet has one set of quadrature points, so it cannot hold the values of two cells."""
    entities = integral.subdomain_data()
    if integral.integral_type() != "exterior_facet" or not isinstance(entities, list):
        return
    tdim = msh.topology.dim
    msh.topology.create_connectivity(tdim - 1, tdim)
    links = msh.topology.connectivity(tdim, tdim - 1)
    cells, sides = np.reshape(dict(entities).get(integral.subdomain_id(), []), (-1, 2)).T.astype(
        int
    )
    facets = links.array[links.offsets[cells] + sides]
    if any_rank(msh.comm, not np.isin(facets, mesh.exterior_facet_indices(msh.topology)).all()):
        raise NotImplementedError("to_ufl needs ufl.dS, and not ufl.ds, on interior facets.")
