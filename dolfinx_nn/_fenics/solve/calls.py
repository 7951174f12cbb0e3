"""What the public calls share: reading one call's values and background."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from dolfinx_nn._fenics.pointwise.sites import Copies, Record, Site
from dolfinx_nn._fenics.solve.checkpoints import Backgrounds
from dolfinx_nn._fenics.solve.derivatives import Derivatives
from dolfinx_nn._fenics.solve.equation import LOCK, Background, Equation
from dolfinx_nn._fenics.solve.problem import Problem
from dolfinx_nn._fenics.solve.ranks import GradientRule
from dolfinx_nn._fenics.solve.values import Value, ValueReader
from dolfinx_nn._fenics.solve.variables import BlockVariable
from dolfinx_nn._mpi.backward import exchanges
from dolfinx_nn._mpi.collectives import raise_together


@dataclass
class Findings:
    """What a call's solve has found out for its derivatives.

    Attributes:
        loses_differences: As :meth:`Problem.loses_differences` says; under ``vmap``, of any member.
    """

    loses_differences: bool = False


@dataclass(frozen=True, eq=False)
class SolveCall:
    """What the derivatives of one call need besides tensors. Only a solve has a problem.

    Attributes:
        stages: The derivatives of each site's operands, and under None those of the form in which
            the results of its PyTorch functions are inputs.
    """

    equation: Equation
    derivatives: Derivatives
    background: Background
    problem: Problem | None
    rule: GradientRule
    stages: Mapping[Site | None, Derivatives]
    record: Record
    findings: Findings = field(default_factory=Findings)


class FormFunction:
    """The base of the public calls. Calls leave nothing behind, so copies share their equation."""

    _calls: Calls

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy with its own copies of the PyTorch functions in the form."""
        result = memo[id(self)] = copy.copy(self)
        result._calls = copy.deepcopy(self._calls, memo)
        return result


class Calls:
    """Prepares the calls of one equation. All is collective."""

    def __init__(
        self, equation: Equation, rule: GradientRule, problem: Problem | None = None
    ) -> None:
        self._equation = equation
        self._rule = rule
        self._problem = problem
        self._derivatives = Derivatives(equation)
        self._stages: dict[Site | None, Derivatives] = {None: self._derivatives}
        if equation.sites.uses:
            for site, _ in equation.sites.uses:
                self._stages[site] = Derivatives(equation, site.form, site.test)
            self._stages[None] = Derivatives(equation, equation.sites.explicit)
        self._backgrounds = Backgrounds(equation)
        self._comm = exchanges(equation.comm).comm
        self._readers: dict[int, ValueReader] = {}
        blocks = equation.unknown.blocks
        names = ["u"] if len(blocks) == 1 else [f"u[{i}]" for i in range(len(blocks))]
        self._block_readers = [ValueReader(equation, *pair, rule) for pair in zip(blocks, names)]
        self._copies: Copies = {site.function: site.function for site, _ in equation.sites.uses}

    def __deepcopy__(self, memo: dict[int, object]) -> Calls:
        result = copy.copy(self)
        result._copies = {key: copy.deepcopy(own, memo) for key, own in self._copies.items()}
        return result

    def prepare(
        self,
        unknowns: Sequence[Value | None] | None,
        values: Sequence[Value],
        displacement: Value | None,
    ) -> tuple[SolveCall, list[Tensor]]:
        """A call, and its state as new tensors. Where an unknown has no value, ``u`` gives it."""
        equation = self._equation
        count = len(self._block_readers)
        unknowns = [None] * count if unknowns is None else unknowns
        given = [*values] if displacement is None else [*values, displacement]
        with LOCK:
            # A rank may still be in a backward pass that the others have left.
            with raise_together(self._comm, "a solve or a residual"):
                if len(values) != equation.given:
                    raise TypeError(
                        f"Expected a value for each of the {equation.given} inputs, but got "
                        f"{len(values)}."
                    )
                if not isinstance(unknowns, list | tuple) or len(unknowns) != count:
                    raise TypeError(f"Expected a list with a value for each of {count} unknowns.")
            kinds = [(value is None, callable(value)) for value in (*unknowns, *given)]
            self._require_alike(kinds, "kinds of values")
            linear = self._problem is not None and self._problem.linear
            reads_unknown = any(value is None for value in unknowns) and not linear
            background, record = self._backgrounds.next(reads_unknown, self._copies)
            state = [self._unknown(unknowns, background)]
            for number, value in enumerate(values, 1):
                state.append(self._reader(number)(value, background))
            state += equation.sites.begin(record)
            if displacement is not None:
                state.append(self._reader(len(state))(displacement, background))
            modes = [torch.is_grad_enabled(), *(tensor.requires_grad for tensor in state)]
            self._require_alike(modes, "values that require gradients, or on torch.no_grad()")
        call = SolveCall(
            equation, self._derivatives, background, self._problem, self._rule, self._stages, record
        )
        return call, state

    def boundary(self, state: Sequence[Tensor]) -> Tensor:
        """The Dirichlet values that the inputs give on the owned DOFs, with zeros elsewhere."""
        values = torch.zeros(self._equation.unknown.owned, dtype=torch.float64)
        for number, link in self._equation.links.items():
            dofs, entries = map(torch.from_numpy, link)
            values = values.index_add(0, dofs, state[number][entries])
        return values

    def _unknown(self, values: Sequence[Value | None], background: Background) -> Tensor:
        present = torch.from_numpy(background.unknown.copy())
        if all(value is None for value in values):
            return present
        blocks = [
            present[dofs] if value is None else read(value, background)
            for value, read, dofs in zip(values, self._block_readers, self._equation.layout.slices)
        ]
        # torch.cat drops an empty vector from the graph, but keeps an empty matrix.
        return torch.cat([block[:, None] for block in blocks])[:, 0]

    def _reader(self, number: int) -> ValueReader:
        if number not in self._readers:
            equation = self._equation
            variable = equation.variable(number)
            assert not isinstance(variable, BlockVariable)
            self._readers[number] = ValueReader(
                equation, variable, equation.name(number), self._rule
            )
        return self._readers[number]

    def _require_alike(self, mine: object, what: str) -> None:
        if self._comm.size > 1 and any(theirs != mine for theirs in self._comm.allgather(mine)):
            raise ValueError(f"The ranks disagree on the {what}. All must make the same call.")
