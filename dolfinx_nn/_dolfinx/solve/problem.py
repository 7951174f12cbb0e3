"""Solve an equation for given inputs, on plain arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from dolfinx import fem, la
from petsc4py import PETSc

from dolfinx_nn._dolfinx.solve.equation import Background, Equation, assemble_owned
from dolfinx_nn._dolfinx.solve.forms import is_linear, jacobian
from dolfinx_nn._dolfinx.solve.jacobian import Jacobian
from dolfinx_nn._dolfinx.solve.options import Options, reason_name, register
from dolfinx_nn._dolfinx.solve.refinement import NOISE, refine
from dolfinx_nn._mpi.collectives import any_rank
from dolfinx_nn._space import Floats

_Reason = PETSc.SNES.ConvergedReason


class Problem:
    """An equation with its solvers. Making one is collective, and so is solving."""

    def __init__(self, equation: Equation, petsc_options: Options | None = None) -> None:
        # Under MPI, petsc4py frees the matrices and factors of dropped solvers only when asked to.
        PETSc.garbage_cleanup(equation.comm)
        J = jacobian(equation.F, equation.unknown.symbol)
        prefix = register(self, petsc_options)
        self.equation, self.jacobian = equation, Jacobian(equation, J, prefix)
        self.linear = is_linear(equation.F, J, equation.unknown.symbol)
        self._form = fem.form(equation.F)
        self._newton = None if self.linear else _Newton(equation, self._form, self.jacobian, prefix)

    def solve(
        self,
        values: Sequence[Floats],
        guess: Floats | None = None,
        background: Background | None = None,
    ) -> Floats:
        """The owned DOFs of the solution. The user's Functions and mesh stay as they are.

        Args:
            values: For each input, the DOFs that this rank owns, or all of a Constant's values,
                flattened. One more array gives the owned DOFs of ``equation.displacement``.
            guess: The owned DOFs from which Newton's method starts. By default, those of ``u``.
            background: The other Functions and the mesh. By default, as they are now.

        Raises:
            ValueError: If a value is not finite, or the displacement turns a cell over.
            RuntimeError: If the problem is singular, or a solver does not converge.
        """
        equation, unknown = self.equation, self.equation.unknown
        start = np.array(unknown.array[: unknown.owned] if guess is None else guess)
        if self.linear:
            start[:] = 0.0
        equation.require_valid([start, *values], background)
        with equation.loaded([start, *values], background):
            boundary = equation.dirichlet_values()
            if self._newton is not None:
                return self._newton.solve(start, boundary)
            unknown.write(boundary)
            self.jacobian.update()
            return boundary - self.jacobian.solve(assemble_owned(self._form))


class _Newton:
    """PETSc's SNES, followed by corrections with its last factors."""

    def __init__(self, equation: Equation, form: fem.Form, jacobian: Jacobian, prefix: str) -> None:
        self._equation, self._form, self._jacobian = equation, form, jacobian
        self._prefix = prefix
        self._snes = self._new_solver()

    def _new_solver(self) -> PETSc.SNES:
        equation, jacobian = self._equation, self._jacobian
        self._x, self._f = jacobian.matrix.createVecs()
        snes = PETSc.SNES().create(equation.comm)
        snes.setOptionsPrefix(self._prefix)
        snes.setKSP(jacobian.ksp)
        # The callbacks must not hold this object, or its factors would wait for Python's collector.
        snes.setFunction(_residual, self._f, args=(equation, self._form, jacobian))
        snes.setJacobian(_jacobian, jacobian.matrix, args=(equation, jacobian))
        snes.setFromOptions()
        return snes

    def solve(self, start: Floats, boundary: Floats) -> Floats:
        snes, jacobian, equation = self._snes, self._jacobian, self._equation
        self._x.array[:] = start
        try:
            snes.solve(None, self._x)
        except PETSc.Error as error:
            # After an exception in a callback, Ctrl-C included, PETSc keeps the vectors locked.
            self._snes = self._new_solver()
            raise error.__cause__ or error from None
        code, x = snes.getConvergedReason(), self._x.array_r.copy()
        failure = RuntimeError(
            f"Newton's method did not converge: {reason_name(_Reason, code)} after "
            f"{snes.getIterationNumber()} steps, with a residual of {self._f.norm():.3g}. Try a "
            "better guess, or another snes_linesearch_type in petsc_options."
        )
        if code == _Reason.DIVERGED_LINEAR_SOLVE:
            jacobian.require_converged(jacobian.ksp)
        # The line search also fails when the residual is down to rounding.
        if code < 0 and not (jacobian.direct and code == _Reason.DIVERGED_LINE_SEARCH):
            if snes.getIterationNumber():
                jacobian.require_regular(suspect=True)
            raise failure
        x[equation.fixed] = boundary[equation.fixed]
        if not jacobian.direct:
            return x

        def correction(x: Floats) -> Floats:
            equation.unknown.write(x)
            return -jacobian.apply_inverse(np.where(equation.fixed, 0, assemble_owned(self._form)))

        def refresh() -> bool:
            equation.unknown.write(x)
            return jacobian.update()

        # SNES measures the residual against the first one, and so may stop with few right digits.
        if not snes.getIterationNumber():
            refresh()
        floor = 1e-12 * jacobian.fields.sizes(start).max()
        left = refine(x, correction, refresh, jacobian.fields, floor)
        jacobian.require_regular(suspect=left.by_field > NOISE)
        if left.overall > NOISE:
            raise failure
        return x


def _residual(
    _: PETSc.SNES, x: PETSc.Vec, f: PETSc.Vec, equation: Equation, form: fem.Form, J: Jacobian
) -> None:
    """The residual, linearised towards the Dirichlet values for as long as ``x`` misses them."""
    unknown, fixed = equation.unknown, equation.fixed
    unknown.write(x.array_r)
    miss = x.array_r[fixed] - equation.dirichlet_values()[fixed]
    vector = fem.assemble_vector(form)
    if any_rank(equation.comm, miss.any()):
        fem.apply_lifting(vector.array, [J.form], [equation.bcs], [unknown.array], alpha=-1.0)
    vector.scatter_reverse(la.InsertMode.add)
    f.array[:] = vector.array[: unknown.owned]
    f.array[fixed] = miss


def _jacobian(
    _: PETSc.SNES, x: PETSc.Vec, _J: PETSc.Mat, _P: PETSc.Mat, equation: Equation, J: Jacobian
) -> None:
    equation.unknown.write(x.array_r)
    J.update()
