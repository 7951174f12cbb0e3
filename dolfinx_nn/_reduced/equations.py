"""The equations of a form, projected onto a few modes.

With the weights ``g`` of the lifts and ``a`` of the modes, the residual is the row vector

    [g, a] @ sum(theta[q] * operators[q]) - theta @ loads + sum(f(mu, g, a) @ matrix),

where ``theta`` and ``g`` depend on the parameters ``mu`` alone, and each ``f`` is a nonlinear
integrand at a few points. A lift is a function that carries Dirichlet values or an initial state.

In time, ``mu`` ends with the time, and the weights ``e`` of the earlier states are known too. They
add ``e @ sum(theta[q] * memory[q])``, and ``f`` reads them. A quadratic term may stand for ``f``.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor, nn

from dolfinx_nn._core.space import Floats
from dolfinx_nn._models.tables import Float64Module
from dolfinx_nn._reduced.quadratic import QuadraticTerm
from dolfinx_nn._reduced.sampled import ParameterFunctions, SampledIntegrand
from dolfinx_nn._reduced.steps import States

NUMBERS_PER_BATCH = 1 << 20
"""Linear equations gain from long batches, and Newton's method from staying in the cache."""

LEAST_BATCH = 8
"""For fewer rows, a product of matrices runs at the speed of the memory."""


class ParameterDependence(NamedTuple):
    """All in the equations that depends on the parameters alone.

    Attributes:
        geometry: The weights of the displacement's modes, if the mesh moves.
        factors: Those of the operators, of the memory and of the loads, then the lifts' weights.
    """

    geometry: ParameterFunctions | None
    factors: ParameterFunctions

    def values(self, mu: Tensor) -> tuple[Tensor, Tensor]:
        """Both, for ``(m, ninputs)`` parameters."""
        geometry = mu[:, :0] if self.geometry is None else self.geometry.values(mu, mu)
        return geometry, self.factors.values(mu, geometry)


class AssembledTerms(NamedTuple):
    """The equations of ``m`` parameters. Their linear part is ``a @ matrix - load``.

    Attributes:
        geometry: The weights of the displacement's modes.
        known: The weights of any earlier states, oldest first, and then those of the lifts.
    """

    mu: Tensor
    geometry: Tensor
    known: Tensor
    matrix: Tensor
    load: Tensor

    def detach(self) -> AssembledTerms:
        """The same numbers, without their derivatives."""
        return AssembledTerms(*(tensor.detach() for tensor in self))


class ReducedEquations(Float64Module):
    """``ntests`` equations in the weights of ``size`` modes.

    Args:
        operators: ``(noperators, nlifts + size, ntests)``.
        loads: ``(nfactors, ntests)``: the right-hand sides. Each operator and each term of the
            memory has one too, from the constant Dirichlet values.
        nlifts: The number of lifts whose weights depend on the parameters.
        nonlinear: Integrands whose results are added to the residual.
        memory: ``(depth, nlifts + size, nterms, ntests)``: the operators of the earlier states.
        quadratic: A term that is added too.

    Attributes:
        is_affine: Whether they are affine in all states.
        batch: For how many parameters they are best assembled at once.
    """

    def __init__(
        self,
        operators: Floats,
        loads: Floats,
        nlifts: int,
        nonlinear: Sequence[SampledIntegrand] = (),
        memory: Floats | None = None,
        quadratic: QuadraticTerm | None = None,
    ) -> None:
        optional = {} if memory is None else {"memory": memory}
        super().__init__(operators=operators, loads=loads, **optional)
        self.nlifts = nlifts
        self.size = operators.shape[1] - nlifts
        self.depth = 0 if memory is None else len(memory)
        self.nonlinear = tuple(nonlinear)  # faster to iterate than the ModuleList
        self.parts = nn.ModuleList(nonlinear)
        self.quadratic = quadratic
        self.is_affine = not nonlinear and quadratic is None
        # A query holds its Jacobian, and about three products of the modes with the points.
        npoints = sum(integrand.npoints for integrand in nonlinear)
        numbers = self.size * (operators.shape[2] + 3 * npoints)
        if quadratic is not None:
            numbers += quadratic.arrays["tensors"][:1].size
        # A batch reads all operators, which is slow beside fewer sums than there are operators.
        self.batch = max(LEAST_BATCH, len(operators), NUMBERS_PER_BATCH // max(1, numbers))

    def projected(self, trial: Floats, test: Floats, new_lifts: int = 0) -> ReducedEquations:
        """The equations of ``(k, size)`` sums of the modes and ``(l, ntests)`` of the tests.

        The first ``new_lifts`` of the sums count as lifts.
        """
        with_lifts = block_diag(np.eye(self.nlifts), trial)
        all_states = block_diag(1.0, *[with_lifts] * (self.depth + 1))
        nonlinear = [
            integrand.replaced(
                state=np.tensordot(all_states, integrand.arrays["state"], 1),
                matrix=integrand.arrays["matrix"] @ test.T,
            )
            for integrand in self.nonlinear
        ]
        operators = with_lifts @ (self.arrays["operators"] @ test.T)
        loads = self.arrays["loads"] @ test.T
        memory = self.arrays.get("memory")
        if memory is not None:
            memory = (with_lifts @ memory.swapaxes(1, 2) @ test.T).swapaxes(1, 2)
        quadratic = self.quadratic
        if quadratic is not None:
            quadratic = quadratic.projected(block_diag(1.0, with_lifts), test)
        nlifts = self.nlifts + new_lifts
        return ReducedEquations(operators, loads, nlifts, nonlinear, memory, quadratic)

    def lifts(self, factors: Tensor) -> Tensor:
        """The weights of the lifts, among ``(..., nfactors + nlifts)`` values."""
        return factors[..., len(self.arrays["loads"]) :]

    def load(self, factors: Tensor) -> Tensor:
        """``(..., ntests)``: the sum of the right-hand sides."""
        loads = self.on(factors.device)["loads"]
        return (factors[..., : len(loads)] if self.nlifts else factors) @ loads

    def matrices(self, factors: Tensor) -> tuple[Tensor, Tensor]:
        """The sums of the operators and of the memory, each with a row for each weight."""
        memory = self.on(factors.device)["memory"].flatten(0, 1)
        return self._matrix(factors), (self._of_memory(factors) @ memory).transpose(0, 1)

    def assemble(
        self, mu: Tensor, geometry: Tensor, factors: Tensor, known: Tensor
    ) -> AssembledTerms:
        """Sum up the linear part, from the values of a :class:`ParameterDependence`."""
        matrix = self._matrix(factors)
        load = self.load(factors)
        if self.depth:
            memory = self.on(mu.device)["memory"]
            by_term = known[:, : -self.nlifts] @ memory.flatten(0, 1).flatten(1)
            by_term = by_term.unflatten(1, memory.shape[2:])
            load = load - (self._of_memory(factors)[:, None] @ by_term)[:, 0]
        if self.nlifts:
            load = load - (known[:, None, -self.nlifts :] @ matrix[:, : self.nlifts])[:, 0]
            matrix = matrix[:, self.nlifts :]
        return AssembledTerms(mu, geometry, known, matrix, load)

    def linearise(
        self, terms: AssembledTerms, a: Tensor, old_jacobian: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ``(m, ntests)`` residual, and its ``(m, size, ntests)`` Jacobian or the old one."""
        residual = (a[:, None] @ terms.matrix)[:, 0] - terms.load
        jacobian = terms.matrix if old_jacobian is None else old_jacobian
        weights = torch.cat([terms.known, a], 1) if self.nlifts else a
        for integrand in self.nonlinear:
            tables = integrand.on(a.device)
            value, *derivatives = integrand.values(terms.mu, terms.geometry, weights)
            residual = residual + value @ tables["matrix"]
            if derivatives and old_jacobian is None:
                modes = tables["state"][1 + terms.known.shape[1] :].unbind(1)
                jacobian = jacobian + _chain_rule(derivatives, modes) @ tables["matrix"]
        if self.quadratic is not None:
            products = self.quadratic.products(terms.mu, terms.geometry, weights)
            residual = residual + self.quadratic.value(products)
            if old_jacobian is None:
                jacobian = self.quadratic.add_jacobian(products, jacobian)
        return residual, jacobian

    def residuals(self, dependence: ParameterDependence, states: States) -> Tensor:
        """``(..., ntests)``: those of states with any leading axes."""
        inputs = states.inputs.flatten(0, -2)
        weights = states.weights.flatten(-2).flatten(0, -2)
        nknown = weights.shape[1] - self.size

        def of_batch(mu: Tensor, weights: Tensor) -> Tensor:
            terms = self.assemble(mu, *dependence.values(mu), weights[:, :nknown])
            return self.linearise(terms, weights[:, nknown:], terms.matrix)[0]

        if torch.compiler.is_compiling():
            rows = of_batch(inputs, weights)
        else:
            rows = torch.cat(list(map(of_batch, *(t.split(self.batch) for t in (inputs, weights)))))
        return rows.unflatten(0, states.inputs.shape[:-1])

    def _matrix(self, factors: Tensor) -> Tensor:
        operators = self.on(factors.device)["operators"]
        matrix = factors[:, : len(operators)] @ operators.flatten(1)
        return matrix.view(factors.shape[0], *operators.shape[1:])

    def _of_memory(self, factors: Tensor) -> Tensor:
        return factors.narrow(1, len(self.arrays["operators"]), self.arrays["memory"].shape[2])


def _chain_rule(derivatives: Sequence[Tensor], modes: Sequence[Tensor]) -> Tensor:
    """``(m, size, npoints)``: an integrand's derivatives in the weights, from those in its inputs.

    For each input, ``modes`` has its ``(size, npoints)`` derivatives in the weights.
    """
    rows = [torch.atleast_1d(derivative).unsqueeze(-2) for derivative in derivatives]
    total = rows[0] * modes[0]
    for row, mode in zip(rows[1:], modes[1:]):
        total = torch.addcmul(total, row, mode)
    return total
