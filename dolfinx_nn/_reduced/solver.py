"""Solve the reduced equations of a steady problem."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from dolfinx_nn._core.space import Floats
from dolfinx_nn._models.tables import Float64Module
from dolfinx_nn._reduced.dense import solve_rows
from dolfinx_nn._reduced.equations import AssembledTerms, ParameterDependence, ReducedEquations
from dolfinx_nn._reduced.newton import damped_newton, undamped_newton
from dolfinx_nn._reduced.scaling import Scaling
from dolfinx_nn._reduced.steps import Steps


class ReducedSolver(Float64Module):
    """Solves square equations for batches of parameters.

    Args:
        anchors: ``(nanchors, nparameters)``: scaled parameters.
        starts: ``(nanchors, size)``: Newton's method starts from the row of the nearest anchor.
        several_solutions: Whether the start decides which solution is found. There is then one
            start, the user's, and only :func:`undamped_newton` may set out from it.
    """

    def __init__(
        self,
        dependence: ParameterDependence,
        equations: ReducedEquations,
        scaling: Scaling,
        anchors: Floats,
        starts: Floats,
        several_solutions: bool = False,
    ) -> None:
        super().__init__(anchors=anchors, starts=starts)
        self.dependence = dependence
        self.equations = equations
        self.scaling = scaling
        self.several_solutions = several_solutions
        self.parts = nn.ModuleList(part for part in dependence if part is not None)
        self.steps = Steps()
        self.batch = equations.batch

    def weights(self, mu: Tensor, start: Tensor | None = None) -> Tensor:
        """The weights of the lifts, of the modes and of the displacement. NaN where that fails.

        Args:
            mu: ``(m, nparameters)``.
            start: ``(m, size)``: weights near the solutions, in place of the solver's own starts.
        """
        batch = self.batch
        if not torch.compiler.is_compiling():
            if len(mu) > batch:
                batches = mu.split(batch)
                starts = [None] * len(batches) if start is None else start.split(batch)
                return torch.cat(list(map(self._solve, batches, starts)))
        elif not torch.compiler.is_exporting() and (self.steps.depth or self.equations.nonlinear):
            # The compiler would unroll the steps, and cannot follow Newton's method.
            return torch.compiler.disable(self.weights)(mu, start)
        return self._solve(mu, start)

    def with_initial(self, mu: Tensor, weights: Tensor) -> Tensor:
        """The weights as a user gets them. A steady problem has no initial state to add."""
        return weights

    def assemble(self, mu: Tensor) -> AssembledTerms:
        """The equations of some parameters."""
        equations = self.equations
        geometry, factors = self.dependence.values(mu)
        return equations.assemble(mu, geometry, factors, equations.lifts(factors))

    def split(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weights of the lifts and those of the modes."""
        nlifts = self.equations.nlifts
        return weights[..., :nlifts], weights[..., nlifts : nlifts + self.equations.size]

    def projected(self, modes: Floats) -> ReducedSolver:
        """The solver for ``(k, size)`` orthonormal combinations of the modes."""
        return ReducedSolver(
            self.dependence,
            self.equations.projected(modes, modes),
            self.scaling,
            self.arrays["anchors"],
            self.arrays["starts"] @ modes.T,
            self.several_solutions,
        )

    @property
    def has_anchors(self) -> bool:
        """Whether Newton's method starts from the solution of the nearest known parameters."""
        return not (self.equations.is_affine or self.several_solutions or self.steps.depth)

    def with_more_starts(self, nkept: int, mu: Floats, starts: Floats) -> ReducedSolver:
        """The same solver, with its first ``nkept`` starts and these further ones."""
        anchors = np.vstack([self.arrays["anchors"][:nkept], self.scaling.scaled(mu)])
        starts = np.vstack([self.arrays["starts"][:nkept], starts])
        return ReducedSolver(self.dependence, self.equations, self.scaling, anchors, starts)

    def with_starts(
        self, mu: Floats, starts: Floats, several_solutions: bool = False
    ) -> ReducedSolver:
        """The same solver, which starts from these rows near these parameters."""
        anchors = self.scaling.scaled(mu)
        return ReducedSolver(
            self.dependence, self.equations, self.scaling, anchors, starts, several_solutions
        )

    def _solve(self, mu: Tensor, start: Tensor | None) -> Tensor:
        terms = self.assemble(mu)
        a = self._weights_of_modes(terms, start)
        if self.equations.nlifts or self.dependence.geometry is not None:
            return torch.cat([terms.known, a, terms.geometry], 1)
        return a

    def _weights_of_modes(self, terms: AssembledTerms, start: Tensor | None) -> Tensor:
        if not self.equations.nonlinear:
            return solve_rows(terms.matrix, terms.load)
        if start is not None:
            return damped_newton(self.equations, terms, start)
        tables = self.on(terms.mu.device)
        # A parameter that has no logarithm lies below its range.
        scaled = self.scaling(terms.mu.detach()).nan_to_num(-1.0)
        anchors = tables["anchors"]
        # This is the squared distance, less a term that is the same for all anchors.
        nearest = torch.addmm(anchors.square().sum(1), scaled, anchors.T, alpha=-2).argmin(1)
        newton = undamped_newton if self.several_solutions else damped_newton
        return newton(self.equations, terms, tables["starts"][nearest])
