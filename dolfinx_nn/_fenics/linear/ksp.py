"""PETSc's linear solvers, on the owned entries of plain arrays.

MUMPS adds the ranks' terms in the order in which they arrive. So that equal calls give equal bits,
one rank does all the work where more would gain little.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np
import torch
from petsc4py import PETSc

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.matrices import SolveError, to_array
from dolfinx_nn._mpi.collectives import allgather_rows, raise_together

# One rank factorises a matrix of this many entries in tenths of a second, and more gain little.
_ONE_RANK_ENTRIES = 500_000
# MUMPS's numbers of its results.
_NEGATIVE_PIVOTS = 12
_NULL_PIVOTS = 28
# PETSc's number of the error by which CHOLMOD refuses a matrix.
_NOT_DEFINITE = 81

Configure = Callable[[PETSc.KSP], None]
"""Chooses the method and the options of a KSP that already has its matrix."""


class ZeroPivotError(SolveError):
    """A factorisation met a pivot that is exactly zero, or Cholesky's met a negative one."""


class LinearSolver:
    """A KSP. :func:`linear_solver` makes one. All is collective.

    Attributes:
        name: Its method and preconditioner.
        direct: Whether the preconditioner is a complete factorisation.
        is_symmetric: Whether that is Cholesky's, which is its own transpose.
        can_transpose: Whether it also solves with the transpose. Many preconditioners do not.
    """

    def __init__(self, mat: PETSc.Mat, configure: Configure) -> None:
        self._ksp = PETSc.KSP().create(mat.comm)
        self._ksp.setOperators(mat)
        configure(self._ksp)
        self._given = mat.createVecLeft()
        self._result = mat.createVecRight()
        self.name = f"{self._ksp.getType()} with {self._ksp.getPC().getType()}"
        self.direct = self._ksp.getPC().getType() in ("lu", "cholesky")
        self.is_symmetric = self._ksp.getPC().getType() == "cholesky"
        # PETSc's transposed solves with the factors of SuperLU_DIST are wrong.
        package = self._ksp.getPC().getFactorSolverType()
        self.can_transpose = self.direct and package != "superlu_dist"
        self._rtol, self._atol, _, _ = self._ksp.getTolerances()

    def solve(self, b: Floats, transposed: bool = False, rtol: float | None = None) -> Floats:
        """PETSc's solution, unchecked. ``rtol`` replaces the tolerances of the options.

        Raises:
            SolveError: If PETSc reports a failure. The solver is of no use afterwards.
        """
        if rtol is None:
            self._ksp.setTolerances(rtol=self._rtol, atol=self._atol)
        else:
            self._ksp.setTolerances(rtol=rtol, atol=0.0)
        self._given.array[:] = b
        self._result.zeroEntries()
        solve = self._ksp.solveTranspose if transposed else self._ksp.solve
        self._run(partial(solve, self._given, self._result))
        return to_array(self._result)

    def solve_all(self, rows: Floats, transposed: bool) -> Floats:
        """Like :meth:`solve` for each row, but by one substitution of the whole block."""
        sizes = self._given.getSizes(), (PETSc.DECIDE, len(rows))
        x = np.zeros(rows.shape)
        create: Callable[..., PETSc.Mat] = PETSc.Mat.createDense
        given = create(PETSc.Mat(), sizes, array=rows.reshape(-1), comm=self._ksp.comm)
        result = create(PETSc.Mat(), sizes, array=x.reshape(-1), comm=self._ksp.comm)
        solve = self._ksp.matSolveTranspose if transposed else self._ksp.matSolve
        self._run(partial(solve, given, result))
        return x

    def matrix_changed(self, keep_preconditioner: bool) -> None:
        """Say that the matrix has new entries, and whether the old factors may still serve."""
        self._ksp.getPC().setReusePreconditioner(keep_preconditioner)

    def negative_pivots(self) -> int:
        """How many the last solve's Cholesky factors have, or 0 if MUMPS did not run."""
        return self._mumps_result(_NEGATIVE_PIVOTS)

    def null_pivots(self) -> int:
        """How many equations MUMPS has dropped as dependent, under ``mat_mumps_icntl_24``."""
        return self._mumps_result(_NULL_PIVOTS)

    def _mumps_result(self, number: int) -> int:
        if not uses_mumps(self._ksp):
            return 0
        return self._ksp.getPC().getFactorMatrix().getMumpsInfog(number)

    def _run(self, solve: Callable[[], None]) -> None:
        try:
            solve()
        except PETSc.Error as error:
            if error.args[0] == _NOT_DEFINITE:
                raise ZeroPivotError("The matrix is not positive definite.") from None
            # A preconditioner in Python may have been interrupted.
            raise error.__cause__ or error from None
        if cast(int, self._ksp.getConvergedReason()) < 0:
            raise self._failure()

    def _failure(self) -> SolveError:
        cause = reason_name(PETSc.KSP.ConvergedReason, cast(int, self._ksp.getConvergedReason()))
        code = self._ksp.comm.tompi4py().allreduce(self._ksp.getPC().getFailedReason(), max)
        if code:
            cause = reason_name(PETSc.PC.FailedReason, code)
        message = (
            f"The linear solver ({self.name}) did not converge: {cause} after "
            f"{self._ksp.getIterationNumber()} iterations. The matrix may be singular, or need "
            "another preconditioner."
        )
        if cause == "FACTOR_OUTMEMORY":
            message += " If it is not, raise mat_mumps_icntl_14."
        return ZeroPivotError(message) if "ZEROPIVOT" in cause else SolveError(message)


class _OneRankSolver(LinearSolver):
    """A direct solver for which rank 0 holds a copy of the whole matrix, and does all the work."""

    def __init__(self, mat: PETSc.Mat, configure: Configure) -> None:
        self._mat = mat
        self._comm = mat.comm.tompi4py()
        self._counts = np.diff(mat.getOwnershipRanges())
        count = mat.getSize()[0] if self._comm.rank == 0 else 0
        self._rows = PETSc.IS().createStride(count, 0, 1, comm=PETSc.COMM_SELF)
        self._copies = mat.createSubMatrices(self._rows, self._rows)
        super().__init__(self._copies[0], configure)

    def solve(self, b: Floats, transposed: bool = False, rtol: float | None = None) -> Floats:
        return self._on_first_rank(partial(super().solve, transposed=transposed, rtol=rtol), b)

    def solve_all(self, rows: Floats, transposed: bool) -> Floats:
        solve_all = super().solve_all
        return self._on_first_rank(lambda whole: solve_all(whole.T.copy(), transposed).T, rows.T).T

    def matrix_changed(self, keep_preconditioner: bool) -> None:
        self._mat.createSubMatrices(self._rows, self._rows, self._copies)
        super().matrix_changed(keep_preconditioner)

    def _on_first_rank(self, solve: Callable[[Floats], Floats], b: Floats) -> Floats:
        whole = allgather_rows(self._comm, np.ascontiguousarray(b), root=0)
        with raise_together(self._comm):
            if self._comm.rank == 0:
                whole = np.ascontiguousarray(solve(whole))
        x = np.empty(b.shape)
        self._comm.Scatterv([whole, self._counts * math.prod(b.shape[1:])], x)
        return x

    def _mumps_result(self, number: int) -> int:
        return self._comm.bcast(super()._mumps_result(number) if self._comm.rank == 0 else None)


def linear_solver(mat: PETSc.Mat, configure: Configure) -> LinearSolver:
    """A solver of an assembled matrix. Collective."""
    # Under MPI, petsc4py frees the matrices and factors of dropped solvers only when asked to.
    PETSc.garbage_cleanup(mat.comm)
    solver = LinearSolver(mat, configure)
    if solver.direct and is_left_to_one_rank(mat):
        return _OneRankSolver(mat, configure)
    return solver


def is_left_to_one_rank(mat: PETSc.Mat) -> bool:
    """Whether one of several ranks would factorise this matrix alone. Collective.

    It does so with a small matrix, and with any if PyTorch is set to deterministic algorithms.
    Otherwise all ranks do, and equal solves then differ by rounding.
    """
    if mat.comm.size == 1:
        return False
    # By default, PETSc sums over the ranks.
    entries = mat.getInfo()["nz_used"]
    return entries <= _ONE_RANK_ENTRIES or torch.are_deterministic_algorithms_enabled()


def uses_mumps(ksp: PETSc.KSP) -> bool:
    """Whether the preconditioner is a factorisation by MUMPS."""
    pc = ksp.getPC()
    return pc.getType() in ("lu", "cholesky") and pc.getFactorSolverType() == "mumps"


def reason_name(reasons: type, code: int) -> str:
    """The name of a code in one of PETSc's enumerations."""
    return max((name for name, value in vars(reasons).items() if value == code), key=len)
