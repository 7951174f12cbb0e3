"""The L2 and H1 inner products of a space, as PETSc matrices."""

from __future__ import annotations

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.fem import petsc
from petsc4py import PETSc


def inner_product(V: fem.FunctionSpace, norm: str) -> ufl.Form:
    """The bilinear form of ``"L2"`` or ``"H1"``.

    Raises:
        ValueError: If DOLFINx cannot assemble forms on the space.
    """
    if len(V.component()):
        raise ValueError("DOLFINx has no forms on a sub-space. Use the whole mixed Function.")
    if V.mesh.geometry.x.dtype != PETSc.RealType:
        raise ValueError(f"PETSc computes in {np.dtype(PETSc.RealType)}, so the mesh must too.")
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    slopes = ufl.inner(ufl.grad(u), ufl.grad(v)) if norm == "H1" else 0
    return (ufl.inner(u, v) + slopes) * ufl.dx


class Gram:
    """An assembled inner product, applied to the owned entries of vectors. All is collective."""

    def __init__(self, form: ufl.Form, bcs: list[fem.DirichletBC] | None = None) -> None:
        self.matrix = petsc.assemble_matrix(fem.form(form), bcs=bcs or [])
        self.matrix.assemble()
        self._given, self._result = self.matrix.createVecs()
        self._solver: PETSc.KSP | None = None

    def times(self, values: np.ndarray) -> np.ndarray:
        """The product with the matrix."""
        if np.iscomplexobj(values):
            return self.times(values.real) + 1j * self.times(values.imag)
        self._given.array[:] = values
        self.matrix.mult(self._given, self._result)
        return self._result.array.real.copy()

    def solve(self, values: np.ndarray) -> np.ndarray:
        """The product with its inverse. Options for PETSc have the prefix ``dolfinx_nn_``."""
        if self._solver is None:
            self._solver = PETSc.KSP().create(self.matrix.comm)
            self._solver.setOperators(self.matrix)
            self._solver.setType("preonly")
            self._solver.getPC().setType("cholesky")
            self._solver.getPC().setFactorSolverType("mumps")
            self._solver.setErrorIfNotConverged(True)
            self._solver.setOptionsPrefix("dolfinx_nn_")
            self._solver.setFromOptions()
        self._given.array[:] = values
        self._solver.solve(self._given, self._result)
        return self._result.array.real.copy()
