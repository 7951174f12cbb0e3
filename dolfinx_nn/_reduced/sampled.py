"""Integrands at a few points of the mesh, as functions of the parameters and of the solution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from dolfinx_nn._core.expressions.formula import Formula
from dolfinx_nn._core.space import Floats
from dolfinx_nn._models.tables import Float64Module

FIXED, PARAMETER, GEOMETRY, STATE = range(4)
"""The sources of a formula's inputs."""


class SampledIntegrand(Float64Module):
    """One integrand at ``n`` points, and a matrix that takes its values to some results.

    Args:
        formula: The integrand, followed by its derivatives in the inputs that are ``STATE``.
        fixed: ``(ninputs, n)``: the inputs that never change.
        geometry: ``(1 + nweights, ninputs, n)``: those that move with the mesh, as a constant and
            then per unit of each weight of the displacement.
        state: The same for the inputs that are linear in the weights of the solution.
        matrix: ``(n, nresults)``.
    """

    def __init__(
        self, formula: Formula, fixed: Floats, geometry: Floats, state: Floats, matrix: Floats
    ) -> None:
        super().__init__(fixed=fixed, geometry=geometry, state=state, matrix=matrix)
        self.formula = formula

    @property
    def npoints(self) -> int:
        """The number ``n``."""
        return self.arrays["fixed"].shape[1]

    def replaced(self, **arrays: Floats) -> SampledIntegrand:
        """The same integrand with other tables."""
        return SampledIntegrand(self.formula, **(self.arrays | arrays))

    def values(self, mu: Tensor, geometry: Tensor, state: Tensor) -> list[Tensor]:
        """The formula's entries, which broadcast to ``(m, n)``, from ``(m, nweights)`` weights."""
        tables = self.on(mu.device)
        sources = (
            tables["fixed"].unbind(),
            mu[:, :, None].unbind(1),
            _weighted_inputs(tables["geometry"], geometry),
            _weighted_inputs(tables["state"], state),
        )
        return self.formula({i: sources[i.source][i.component] for i in self.formula.inputs})


def _weighted_inputs(table: Tensor, weights: Tensor) -> Sequence[Tensor]:
    """For each input, the ``(m, n)`` values ``table[0] + weights @ table[1:]``."""
    if not table.shape[1]:
        return ()
    flat = table.flatten(1)
    return torch.addmm(flat[0], weights, flat[1:]).unflatten(1, table.shape[1:]).unbind(1)


class ParameterFunctions(Float64Module):
    """The factors ``theta(mu)`` of some terms: ``offset + mu @ slope + sum(values @ matrix)``.

    Args:
        offset: ``(nfactors,)``.
        slope: ``(nparameters, nfactors)``.
        integrands: They give ``values`` and ``matrix``, and do not read the solution.
    """

    def __init__(
        self, offset: Floats, slope: Floats, integrands: Sequence[SampledIntegrand] = ()
    ) -> None:
        super().__init__(offset=offset, slope=slope)
        self.integrands = tuple(integrands)  # faster to iterate than the ModuleList
        self.parts = nn.ModuleList(integrands)

    def values(self, mu: Tensor, geometry: Tensor) -> Tensor:
        """``(m, nfactors)``, from the parameters and the weights of the displacement."""
        tables = self.on(mu.device)
        total = torch.addmm(tables["offset"], mu, tables["slope"])
        for integrand in self.integrands:
            values = integrand.values(mu, geometry, mu)[0]
            total = total + values @ integrand.on(mu.device)["matrix"]
        return total

    def repeating(self, count: int) -> ParameterFunctions:
        """The same factors, followed by 1, and by the last ``count`` of them once more."""

        def extended(table: Floats, one: float = 0.0) -> Floats:
            ones = np.full((*table.shape[:-1], 1), one)
            return np.concatenate([table, ones, table[..., table.shape[-1] - count :]], axis=-1)

        integrands = [
            own.replaced(matrix=extended(own.arrays["matrix"])) for own in self.integrands
        ]
        offset = extended(self.arrays["offset"], 1.0)
        return ParameterFunctions(offset, extended(self.arrays["slope"]), integrands)

    def at(self, mu: Floats) -> Floats:
        """:meth:`values` on arrays, for functions that do not read the displacement."""
        given = torch.from_numpy(mu)
        return self.values(given, given[:, :0]).numpy()
