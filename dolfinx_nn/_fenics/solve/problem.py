"""Solve an equation for given inputs, on plain arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.matrices import SolveError
from dolfinx_nn._fenics.solve.derivatives import TEST, Derivatives, Term
from dolfinx_nn._fenics.solve.equation import Background, Equation
from dolfinx_nn._fenics.solve.forms import is_linear, jacobian
from dolfinx_nn._fenics.solve.jacobian import Jacobian
from dolfinx_nn._fenics.solve.lifting import LiftedResidual
from dolfinx_nn._fenics.solve.newton import Newton
from dolfinx_nn._fenics.solve.nullspace import NullFunctions, NullSpace, Projection
from dolfinx_nn._fenics.solve.options import Options, PetscOptions
from dolfinx_nn._fenics.solve.snes import approach_by_snes

# Each sweep of refinement gains two digits or more, also with the factors that Newton has kept.
_SWEEPS = 3


class Problem:
    """An equation with its solvers. All is collective.

    In each method, ``values`` has for each input the DOFs that this rank owns, or all of a
    Constant's values. One more array gives the owned DOFs of ``equation.displacement``. The user's
    Functions and mesh stay as they are.

    Attributes:
        linear: Whether the residual is affine in the unknown.
        compiled_jacobian: The derivative of the residual in the unknown.
        nullspace: What the equation leaves free. Its pins are among the equation's fixed DOFs.
    """

    def __init__(
        self,
        equation: Equation,
        petsc_options: Options | None = None,
        nullspace: NullFunctions = (),
    ) -> None:
        u = equation.unknown.symbols
        J = jacobian(equation.F, u, equation.layout)
        self.equation = equation
        self.nullspace = NullSpace(equation, nullspace)
        if self.nullspace:
            equation.pin(self.nullspace.pins)
        self.linear = is_linear(equation.F, J, u)
        self._options = PetscOptions(petsc_options)
        self._jacobian = Jacobian(equation, J, self._options)
        self.compiled_jacobian = self._jacobian.form
        self._form = equation.compile(equation.F)

    def solve(
        self,
        values: Sequence[Floats],
        guess: Floats | None = None,
        background: Background | None = None,
        for_derivatives: bool = False,
    ) -> Floats:
        """The owned DOFs of the solution, checked as ``accuracy.py`` says.

        Args:
            values: Those of the inputs.
            guess: The owned DOFs from which Newton's method starts. By default, those of ``u``.
            background: The other Functions and the mesh. By default, as they are now.
            for_derivatives: Whether to factorise the solution's Jacobian now, and not at the first
                :meth:`solve_linearised`. The result is the same.

        Raises:
            ValueError: If a value is not finite, or the displacement turns a cell over.
            SolveError: If the problem is singular, or a solver does not converge.
        """
        equation = self.equation
        background = background or equation.background()
        boundary = equation.dirichlet_values(values, background)
        if self.linear:
            start = boundary
            work = partial(self._solve_linear, boundary)
        else:
            start = background.unknown if guess is None else guess
            work = partial(self._solve_nonlinear, start, boundary, for_derivatives)
        equation.require_valid([start, *values], background)
        try:
            x = equation.run(work, [start, *values], background)
        except SolveError as error:
            for fault in filter(None, equation.comm.allgather(equation.sites.fault)):
                raise SolveError(f"{fault} {error}") from None
            raise
        if equation.sites.uses:
            # The call's record keeps the functions' derivatives at the solution.
            equation.run(self.compiled_jacobian.prepare, [x, *values], background)
        return x

    def solve_all(self, members: Sequence[Sequence[Floats]], background: Background) -> Floats:
        """:meth:`solve` for several sets of values, which leave a linear problem's matrix alike."""
        equation = self.equation
        states = [[equation.dirichlet_values(values, background), *values] for values in members]
        loads = []
        for state in states:
            equation.require_valid(state, background)
            loads.append(equation.run(self._load, state, background))
        starts = equation.run(partial(self._jacobian.substitute, loads), states[-1], background)
        solutions = [
            equation.run(partial(self._solve_linear, state[0], load, start), state, background)
            for state, load, start in zip(states, loads, starts)
        ]
        return np.array(solutions)

    def solve_linearised(
        self, state: Sequence[Floats], background: Background, rows: Floats, transposed: bool
    ) -> Floats:
        """Checked solves with the Jacobian of a state, or its transpose, on the free DOFs.

        ``rows`` and the result have the shape ``(m, owned)``.
        """
        jacobian = self._jacobian

        def work() -> Floats:
            jacobian.update()
            projection = self._projection().T if transposed else self._projection()
            loads = [projection.balanced(b) for b in rows]
            starts = jacobian.substitute(loads, transposed)
            solutions = [jacobian.solve(b, transposed, start) for b, start in zip(loads, starts)]
            return np.array([projection.orthogonal(x) for x in solutions])

        return self.equation.run(work, state, background)

    def loses_differences(self, x: Floats) -> bool:
        """Whether the derivatives at the last solve's result need :meth:`at_exact_solution`."""
        return not self.equation.sites.uses and self._jacobian.loses_differences(x)

    def at_exact_solution(
        self, derivatives: Derivatives, term: Term, directions: Sequence[Floats]
    ) -> Floats:
        """A term at the solution of which the loaded state holds the rounded DOFs.

        In a very good conductor, ``u`` may vary by less than its rounding. One more Newton
        correction, which is kept apart from ``u``, then holds that variation.
        """
        exact = derivatives.by_differences
        self._jacobian.update()
        residual = self._projection().balanced(exact.assemble(Term(TEST, ()), []))
        return exact.with_remainder(term, directions, -self._unchecked_solve(residual))

    def has_one_matrix(self, varying: Iterable[int]) -> bool:
        """Whether the Jacobian is the same in states that differ in these variables."""
        return not any(map(self._jacobian.depends_on, varying))

    def residual(self, values: Sequence[Floats], u: Floats) -> Floats:
        """The residual's owned rows, for these owned DOFs of the unknown."""
        return self.equation.run(self._form.owned_vector, [u, *values])

    def rough_steps(
        self, values: Sequence[Floats], u: Floats, residuals: Sequence[Floats]
    ) -> Floats:
        """``(len(residuals), owned)``: ``-J(u)⁻¹ r`` for each residual, unchecked.

        It is cheap if ``u`` is the last solve's result, since the factors of that solve then serve.
        """

        def work() -> Floats:
            if not self._jacobian.is_current():
                self._jacobian.update()
            projection = self._projection()
            steps = [
                projection.orthogonal(-self._unchecked_solve(projection.balanced(residual)))
                for residual in residuals
            ]
            return np.reshape(steps, (len(residuals), self.equation.unknown.owned))

        return self.equation.run(work, [u, *values])

    def _projection(self) -> Projection:
        """That of the loaded state."""

        def solve_transposed(b: Floats) -> Floats:
            self._jacobian.update()
            return self._jacobian.solve(b, transposed=True)

        return self.nullspace.linearised(solve_transposed)

    def _lifted(self, boundary: Floats, projection: Projection) -> LiftedResidual:
        forms = self._form, self.compiled_jacobian
        return LiftedResidual(self.equation, *forms, boundary, projection.balanced)

    def _unchecked_solve(self, b: Floats) -> Floats:
        jacobian = self._jacobian
        x = jacobian.apply_inverse(b, rough=False)
        if jacobian.has_old_factors and jacobian.inverse.solver.direct:
            for _ in range(_SWEEPS):
                x += jacobian.apply_inverse(b - jacobian.matrix.times(x))
        return x

    def _load(self) -> Floats:
        """A linear problem's right-hand side. Its matrix is assembled too."""
        self._jacobian.update()
        return self._projection().balanced(self._form.owned_vector())

    def _solve_linear(
        self, boundary: Floats, load: Floats | None = None, start: Floats | None = None
    ) -> Floats:
        load = self._load() if load is None else load
        projection = self._projection()
        x = boundary - self._jacobian.solve(load, start=start)
        if self._jacobian.components.has_offset(x) or self._jacobian.is_ill_conditioned:
            x = self._jacobian.refined_by_form(x, partial(self._form_residual, projection))
        self._check_skipped_equations(x, projection, self._options.linear_tolerance)
        return self._unpinned(x, boundary, projection)

    def _unpinned(self, x: Floats, boundary: Floats, projection: Projection) -> Floats:
        """The solution that is orthogonal to the null space, if the loads allow any."""
        if not self.nullspace:
            return x
        x = projection.orthogonal(x)
        rounding = self._lifted(boundary, projection).rounding(x)
        if not self.linear:
            projection = self._projection()
        self.nullspace.require_balance(projection, x, self._form.owned_vector(), rounding)
        return x

    def _check_skipped_equations(self, x: Floats, projection: Projection, share: float) -> None:
        if self._jacobian.may_have_skipped_equations(x):
            self._jacobian.require_solved(self._form_residual(projection, x), x, share)

    def _form_residual(self, projection: Projection, x: Floats) -> Floats:
        self.equation.unknown.write(x)
        return -projection.balanced(self._form.owned_vector())

    def _solve_nonlinear(self, start: Floats, boundary: Floats, for_derivatives: bool) -> Floats:
        projection = self._projection()
        residual = self._lifted(boundary, projection)
        x = residual.with_boundary(self._iterate(residual, start))
        if for_derivatives and self._jacobian.inverse.solver.direct:
            residual.load(x)
            self._jacobian.update()
        self._jacobian.check_regularity()
        self._check_skipped_equations(x, projection, self._options.newton_tolerance)
        return self._unpinned(x, boundary, projection)

    def _iterate(self, residual: LiftedResidual, start: Floats) -> Floats:
        """Newton's method has the last word. SNES goes first if it has options, or that fails."""
        options = self._options
        newton = Newton(residual, self._jacobian, options.newton_tolerance)

        def with_snes() -> Floats:
            x, failure = approach_by_snes(residual, self._jacobian, options.prefix, start)
            if failure is not None and not newton.is_close(x):
                raise failure
            return newton.solve(x)

        if options.for_snes:
            return with_snes()
        try:
            return newton.solve(start)
        except SolveError as error:
            try:
                return with_snes()
            except SolveError:
                raise error from None
