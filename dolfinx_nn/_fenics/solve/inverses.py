"""The two ways to apply a matrix's inverse: by a factorisation, and by iteration.

Neither checks its results. ``jacobian.py`` does that for both.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from petsc4py import PETSc

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.linear.ksp import Configure, LinearSolver, linear_solver
from dolfinx_nn._fenics.matrices import FormMatrix, SolveError
from dolfinx_nn._fenics.solve.accuracy import CONTRACTION, Components

# An iterative solver's tolerance for a correction, which needs only its leading digits.
_CORRECTION_RTOL = 1e-3
# Further attempts at a correction, each with that factor more, end near float64's precision.
_TIGHTENINGS = 4
# Below this ratio of diagonal entries, the large rows round to less than the default tolerance.
_HIGH_CONTRAST = 1e5
ASYMMETRY = 1e-12
"""Up to this share of its diagonal, a matrix differs from its transpose by rounding."""


class DirectInverse:
    """A factorisation. All is collective."""

    # Rounding hides most zero pivots.
    may_hide_singularity = True

    def __init__(self, solver: LinearSolver, matrix: FormMatrix, configure: Configure) -> None:
        self.solver = solver
        self._matrix = matrix
        self._configure = configure
        self._transposed_solver: LinearSolver | None = None

    def matrix_changed(self, keep_factors: bool) -> None:
        """Say that the matrix has new entries, and whether the old factors may still serve."""
        self._transposed_solver = None
        self.solver.matrix_changed(keep_factors)

    def solve(self, b: Floats, transposed: bool, rtol: float | None = None) -> Floats:
        """One substitution."""
        solver, transposed = self._solver(transposed)
        return solver.solve(b, transposed, rtol)

    def solve_all(self, rows: Floats, transposed: bool) -> Floats:
        """One substitution for all rows."""
        solver, transposed = self._solver(transposed)
        return solver.solve_all(rows, transposed)

    def correction(self, residual: Floats, transposed: bool) -> Floats:
        """One substitution, whatever absolute tolerance the options have."""
        return self.solve(residual, transposed, _CORRECTION_RTOL)

    def _solver(self, transposed: bool) -> tuple[LinearSolver, bool]:
        """A solver, and whether it still has to transpose."""
        if not transposed or self.solver.is_symmetric:
            return self.solver, False
        if self.solver.can_transpose:
            return self.solver, True
        if self._transposed_solver is None:
            self._transposed_solver = _solver_of_transpose(self._matrix, self._configure)
        return self._transposed_solver, False


class IterativeInverse:
    """A preconditioned iteration for one state of a matrix. All is collective."""

    def __init__(
        self,
        solver: LinearSolver,
        matrix: FormMatrix,
        configure: Configure,
        components: Components,
        fixed: NDArray[np.bool_],
    ) -> None:
        self.solver = solver
        self._matrix = matrix
        self._configure = configure
        self._components = components
        self._fixed = fixed

    @cached_property
    def may_hide_singularity(self) -> bool:
        """Whether the rows of one component differ greatly in size.

        The rounding of the large rows can then hide from the iteration what the small ones decide,
        such as the level of a very good conductor inside a poor one.
        """
        return bool(contrasts(self._matrix, self._components, self._fixed).max() > _HIGH_CONTRAST)

    def matrix_changed(self, keep_factors: bool) -> None:
        """Say that the matrix has new entries. No transposed solve may follow."""
        self.solver.matrix_changed(keep_factors)

    def solve(self, b: Floats, transposed: bool) -> Floats:
        """Iterate to the tolerances of the options."""
        return self._solver(transposed).solve(b)

    def correction(self, residual: Floats, transposed: bool) -> Floats:
        """A rough solution that cuts the true residual in the rows of each component.

        The solver's own norm can miss a component with small units, or a part of the residual that
        the preconditioner drops. The rows that it missed are solved for again, more tightly.

        Raises:
            SolveError: If some are still missed.
        """
        components = self._components
        step = np.zeros_like(residual)
        sizes = components.sizes(residual)
        missed = sizes > 0
        rtol = _CORRECTION_RTOL**2 if self.may_hide_singularity else _CORRECTION_RTOL
        tightenings = 0
        while missed.any():
            # PETSc's norms square the entries, which could overflow or underflow.
            unit = sizes[missed].max()
            rows = np.where(components.per_dof(missed), residual, 0.0) / unit
            change = unit * self._solver(transposed).solve(rows, rtol=rtol)
            step += change
            residual = residual - self._matrix.times(change, transposed)
            left = components.sizes(residual)
            cut = missed & (left <= CONTRACTION * sizes)
            missed &= ~cut
            sizes = left
            if not cut.any():
                tightenings += 1
                rtol *= _CORRECTION_RTOL
            if tightenings == _TIGHTENINGS:
                raise SolveError(
                    f"The linear solver ({self.solver.name}) did not converge: it stops without "
                    "reducing the true residual. The matrix may be singular."
                )
        return step

    def _solver(self, transposed: bool) -> LinearSolver:
        return self._transposed_solver if transposed else self.solver

    @cached_property
    def _transposed_solver(self) -> LinearSolver:
        """A solver of the transposed matrix, since many preconditioners cannot be transposed."""
        if self._matrix.asymmetry() < ASYMMETRY:
            return self.solver
        return _solver_of_transpose(self._matrix, self._configure)


Inverse = DirectInverse | IterativeInverse


def contrasts(matrix: FormMatrix, components: Components, fixed: NDArray[np.bool_]) -> Floats:
    """Each component's largest ratio of two free diagonal entries, zeros aside. Collective."""
    diagonal = np.where(fixed, 0.0, matrix.diagonal())
    reciprocals = np.divide(1.0, diagonal, out=np.zeros_like(diagonal), where=diagonal != 0)
    return np.maximum(components.sizes(diagonal) * components.sizes(reciprocals), 1.0)


def _solver_of_transpose(matrix: FormMatrix, configure: Configure) -> LinearSolver:
    return linear_solver(matrix.mat.transpose(PETSc.Mat()), configure)
