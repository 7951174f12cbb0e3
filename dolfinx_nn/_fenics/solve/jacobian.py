"""The Jacobian as a matrix, and checked solves with it or its transpose on the free DOFs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import ufl

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.linear.ksp import ZeroPivotError
from dolfinx_nn._fenics.matrices import FormMatrix, SolveError
from dolfinx_nn._fenics.pointwise.operator import operators
from dolfinx_nn._fenics.solve.accuracy import CONTRACTION, LEAST_ACCURACY, Components
from dolfinx_nn._fenics.solve.derivatives import Derivatives
from dolfinx_nn._fenics.solve.equation import Equation
from dolfinx_nn._fenics.solve.fallback import Fallback
from dolfinx_nn._fenics.solve.inverses import DirectInverse, Inverse, contrasts
from dolfinx_nn._fenics.solve.methods import methods
from dolfinx_nn._fenics.solve.options import PetscOptions
from dolfinx_nn._fenics.solve.variables import as_variable, is_among
from dolfinx_nn._mpi.collectives import any_rank

T = TypeVar("T")

_EPS = np.finfo(np.float64).eps
# Each correction gains a digit or more, so this many reach rounding.
_MAX_CORRECTIONS = 16
# The rounding of a row is estimated from one random sample, which may be this much too small.
_ROUNDING_MARGIN = 10
# The rounding of a row of some tens of terms, beside its diagonal term.
_ROW_ROUNDING = 1e-14
# Rounding that is alike in many rows adds up, and may then exceed the tolerance from here on.
_NOTABLE_ROUNDING = 1e-12
# The loads of a singular problem may be out of balance by this share of its softest rows.
_IMBALANCE = 1e-8
# A derivative may lose up to this share to the solution's rounding. It is a tenth of
# LEAST_ACCURACY, since the estimate of that loss is rough.
_LOST_SHARE = 1e-6
# The first steps of the power method only bring the components to matching units.
_POWER_STEPS = 3
# Refinement by the form has stalled if a correction is more than this share of the one before.
_SLOW_CONTRACTION = 0.5
# At that rate, this many corrections reach rounding.
_MAX_SLOW_CORRECTIONS = 52
_SINGULAR = (
    "The Jacobian is singular, or too ill-conditioned for float64. Is a Dirichlet condition "
    "missing, or does a coefficient vanish? If a pressure or a rigid motion is meant to be free, "
    "pass it as nullspace."
)
_NO_SOLUTION = (
    "The Jacobian is singular to the precision of float64, and the problem then has no solution "
    "for these data. Do the loads balance, and does as much flow out as flows in?"
)


class Jacobian:
    """The matrix of the state that was loaded at the last :meth:`update`. All is collective.

    Its results depend on that state alone, unless the update kept the factors.

    Attributes:
        has_old_factors: Whether the inverse is that of an earlier matrix.
    """

    matrix: FormMatrix
    _fallback: Fallback

    def __init__(self, equation: Equation, J: ufl.Form, options: PetscOptions) -> None:
        if J.empty():
            raise ValueError("The derivative of F in u is zero.")
        self.comm = equation.comm
        self.form = equation.compile(J)
        self.components = Components(equation.layout)
        self._equation = equation
        self._derivatives = Derivatives(equation)
        self._tolerance = options.linear_tolerance
        self._methods = methods(options, equation.layout, equation.fixed)
        self._is_default = not options.for_ksp
        self._symbols = [*J.coefficients(), *J.constants()]
        if operators(J):
            self._symbols.append(equation.sites.ticket.symbol)
        self._arrays = [as_variable(symbol).array for symbol in self._symbols]
        self._arrays += equation.nodes
        # Copies of those arrays. None until an update has ended, and after any failure.
        self._assembled: list[Floats] | None = None
        # The inverse by which the matrix has proved to be regular.
        self._regular_by: Inverse | None = None
        # By how much the entries' rounding changes a solution, once `require_regular` has run.
        self._rounding_share = 0.0
        self.has_old_factors = False
        random = np.random.default_rng(equation.comm.rank).uniform(-1, 1, (2, len(equation.fixed)))
        self._column_weights, self._row_weights = random

    @property
    def inverse(self) -> Inverse:
        """That of the method in use."""
        return self._fallback.inverse

    @property
    def is_ill_conditioned(self) -> bool:
        """Whether :meth:`require_regular` has found that rounding changes a solution notably."""
        return self._rounding_share > _NOTABLE_ROUNDING

    def depends_on(self, number: int) -> bool:
        """Whether the matrix changes with the equation's variable of this number."""
        if number > len(self._equation.inputs):
            return True
        symbols = self._equation.variable(number).symbols
        return any(is_among(symbol, self._symbols) for symbol in symbols)

    def is_current(self) -> bool:
        """Whether the matrix is that of the loaded state."""
        if self._assembled is None:
            return False
        return not any_rank(self.comm, not all(map(np.array_equal, self._assembled, self._arrays)))

    def update(self, keep_factors: bool = False) -> None:
        """Assemble the loaded state, unless that was the last one, and renew the inverse.

        Args:
            keep_factors: Whether the last factors, or the last preconditioner, stay instead.

        Raises:
            SolveError: If an entry is not finite, or a row is zero.
        """
        current = self.is_current()
        if current and keep_factors:
            return
        if current and not self.has_old_factors:
            self._fallback.restart()
            return
        # PETSc's objects may have failed, or may have been interrupted halfway.
        usable = self._assembled is not None
        self._assembled = None
        if not usable:
            self.matrix = FormMatrix(self.form, self._equation.bcs)
            fixed = self._equation.fixed
            self._fallback = Fallback(self._methods, self.matrix, self.components, fixed)
        if not current:
            self._assemble()
        self.has_old_factors = usable and keep_factors
        self._fallback.matrix_changed(self.has_old_factors)
        self._regular_by = None
        self._rounding_share = 0.0
        self._assembled = [array.copy() for array in self._arrays]

    def solve(self, b: Floats, transposed: bool = False, start: Floats | None = None) -> Floats:
        """Solve by iterative refinement, until a correction is small.

        The fixed DOFs are ignored in ``b``, and zero in the result. A ``start`` is what
        :meth:`substitute` has given for ``b``.

        Raises:
            SolveError: If the matrix is singular, or no method converges.
        """
        b = np.where(self._equation.fixed, 0.0, b)
        if not self.components.is_finite(b):
            raise SolveError("The right-hand side of a linear solve is not finite.")
        self._fallback.restart()
        while True:
            try:
                x = self.apply_inverse(b, transposed, rough=False) if start is None else start
                return self._refined(b, x, transposed)
            except SolveError:
                start = None
                if self._assembled is None or not self._guarded(self._fallback.give_way):
                    raise

    def substitute(
        self, rows: Sequence[Floats], transposed: bool = False
    ) -> Sequence[Floats | None]:
        """Unchecked solutions by one substitution, or None for each where that gains nothing."""
        if len(rows) == 1:
            return [None]
        block = np.where(self._equation.fixed, 0.0, rows)
        self._fallback.restart()

        def apply(inverse: Inverse) -> Sequence[Floats | None]:
            if not isinstance(inverse, DirectInverse):
                return [None] * len(block)
            return list(np.where(self._equation.fixed, 0.0, inverse.solve_all(block, transposed)))

        return self._guarded(partial(self._fallback.first_success, apply))

    def apply_inverse(self, b: Floats, transposed: bool = False, rough: bool = True) -> Floats:
        """An unchecked solution on the free DOFs. If it is ``rough``, it may have three digits."""
        fixed = self._equation.fixed
        b = np.where(fixed, 0.0, b)

        def apply(inverse: Inverse) -> Floats:
            return inverse.correction(b, transposed) if rough else inverse.solve(b, transposed)

        return np.where(fixed, 0.0, self._guarded(partial(self._fallback.first_success, apply)))

    def refined_by_form(
        self, x: Floats, residual: Callable[[Floats], Floats], transposed: bool = False
    ) -> Floats:
        """Iterative refinement of ``x``, with residuals that are assembled from the form.

        The form takes differences first. So a stiff part that hangs on a very soft one moves
        without strain, where the matrix's rounded entries would resist.

        Raises:
            SolveError: If that stalls early, and the matrix alone gives too few digits too.
        """
        components = self.components
        # A stiff part's rounding can be most of the residual, and would drown a rough solution.
        rough = not self.is_ill_conditioned
        previous = np.array(np.inf)
        for _ in range(_MAX_SLOW_CORRECTIONS):
            step = self.apply_inverse(residual(x), transposed, rough)
            x = x + step
            sizes = components.sizes(step)
            small = sizes <= components.tolerances(x, CONTRACTION * self._tolerance)
            if (small | (sizes >= _SLOW_CONTRACTION * previous)).all():
                break
            previous = sizes
        accurate = components.is_finite(x) and (sizes <= LEAST_ACCURACY * components.sizes(x)).all()
        if not accurate and self._rounding_share > LEAST_ACCURACY:
            raise SolveError(_SINGULAR)
        return x

    def rounding(self, x: Floats, more: Floats | float = 0.0, transposed: bool = False) -> Floats:
        """The sizes of the corrections that rounding explains, ``|A⁻¹| (ε |A| |x| + more)``.

        Raises:
            SolveError: If the matrix is singular, when rounding would explain anything.
        """
        self.require_regular()
        rows = _EPS * self._row_sizes(self.components.sizes(x), transposed) + more
        sizes = _ROUNDING_MARGIN * self.components.sizes(self.apply_inverse(rows, transposed))
        if self._rounding_share > LEAST_ACCURACY:
            return np.minimum(sizes, LEAST_ACCURACY * self.components.sizes(x))
        return sizes

    def check_regularity(self) -> None:
        """:meth:`require_regular`, unless the user's own iteration may solve a singular problem."""
        if self._is_default or self.inverse.may_hide_singularity:
            self.require_regular()

    def require_regular(self) -> None:
        """Raise a ``SolveError`` if the matrix is singular, whatever its components' units.

        Rounding hides most zero pivots, and a problem's own right-hand side may not excite them.
        The condition number in the best units is the spectral radius of ``|A⁻¹| |A|``. The power
        method estimates it, with random signs as rounding errors have them.

        If the matrix's rounding leaves too few digits, the form may still hold them. The matrix
        then counts as regular if refinement by the form solves for a random right-hand side.
        """
        if self._regular_by is self.inverse:
            return
        sizes = self.components.sizes(np.ones(len(self._row_weights)))
        for _ in range(_POWER_STEPS):
            rows = self._row_weights * self._row_sizes(sizes, transposed=False)
            grown = self.components.sizes(self.apply_inverse(rows))
            if not np.isfinite(grown).all():
                raise SolveError(_SINGULAR)
            self._rounding_share = _EPS * np.max(grown / np.maximum(sizes, np.finfo(float).tiny))
            if self._rounding_share <= LEAST_ACCURACY:
                break
            sizes = grown
        else:
            self.refined_by_form(
                self.apply_inverse(rows), partial(self._form_residual, rows, False)
            )
        self._regular_by = self.inverse

    def may_have_skipped_equations(self, x: Floats) -> bool:
        """Whether a small correction of ``x`` can leave some equations unsolved.

        MUMPS may have dropped them as dependent. An iteration may not have seen their residual
        beside the rounding of an offset, unless it has proved the matrix to be regular.
        """
        if self.inverse.solver.null_pivots():
            return True
        return self._regular_by is not self.inverse and self.components.has_offset(x)

    def require_solved(self, residual: Floats, x: Floats, share: float) -> None:
        """Raise a ``SolveError`` unless a small correction of ``x`` removes its whole residual.

        The rounding of ``x`` leaves a residual that can hide an imbalance of the loads. A
        correction that is kept apart from ``x`` removes that part, and leaves the imbalance.

        Args:
            residual: The form's own, at ``x``.
            x: The solution.
            share: The tolerance of the solve.
        """
        components = self.components
        fixed = self._equation.fixed
        ratios = contrasts(self.matrix, components, fixed)
        # Beyond this contrast, MUMPS drops equations that are not dependent.
        if _EPS * ratios.max() > LEAST_ACCURACY:
            raise SolveError(_SINGULAR)
        loads = components.sizes(self.matrix.times(np.where(fixed, 0.0, x)))
        # A dependent equation collects the rounding of all the others.
        rounding = _ROUNDING_MARGIN * _EPS * self.comm.allreduce(len(x)) * loads
        step = np.zeros_like(x)
        for _ in range(_MAX_CORRECTIONS):
            left = np.where(fixed, 0.0, residual - self.matrix.times(step))
            variations = components.variations(x) + components.variations(step)
            rows = np.where(fixed, 0.0, self._row_sizes(variations, transposed=False))
            allowed = max(share, _IMBALANCE) * components.sizes(rows) / ratios + rounding
            if (components.sizes(left) <= allowed).all():
                break
            step += self.apply_inverse(left)
        else:
            raise SolveError(_NO_SOLUTION)
        sizes = components.sizes(step)
        large = sizes > max(share, LEAST_ACCURACY) * components.sizes(x)
        if large.any() and (sizes > self.rounding(x))[large].any():
            raise SolveError(_SINGULAR)

    def loses_differences(self, x: Floats) -> bool:
        """Whether the rounding of ``x`` may be notable beside its variation in the stiffest part.

        Under one flux, that part varies less than the whole by the contrast of the matrix.
        """
        components = self.components
        ratios = contrasts(self.matrix, components, self._equation.fixed)
        rounding = _EPS * components.sizes(x)
        return bool((ratios * rounding > _LOST_SHARE * components.variations(x)).any())

    def _guarded(self, work: Callable[[], T]) -> T:
        assembled = self._assembled
        # If the last method fails, or PETSc is interrupted, the next update replaces its objects.
        self._assembled = None
        try:
            result = work()
        except ZeroPivotError:
            raise SolveError(_SINGULAR) from None
        self._assembled = assembled
        return result

    def _refined(self, b: Floats, x: Floats, transposed: bool) -> Floats:
        self.check_regularity()
        if self._rounding_share <= LEAST_ACCURACY:
            x = self._refined_by_matrix(b, x, transposed)
        if self._rounding_share > self._tolerance or self.components.has_offset(x):
            x = self.refined_by_form(x, partial(self._form_residual, b, transposed), transposed)
        return x

    def _refined_by_matrix(self, b: Floats, x: Floats, transposed: bool) -> Floats:
        previous = x
        for _ in range(_MAX_CORRECTIONS):
            residual = b - self.matrix.times(x, transposed)
            if self.inverse.solver.direct and self._is_rounding(residual, x):
                return x
            step = self.apply_inverse(residual, transposed)
            x = x + step
            if not self.components.is_finite(x):
                break
            rounding = partial(self.rounding, x, transposed=transposed)
            if self.components.is_settled(x, step, previous, self._tolerance, rounding):
                return x
            previous = step
        name = self.inverse.solver.name
        raise SolveError(f"{_SINGULAR} Or does the linear solver ({name}) not suit the matrix?")

    def _form_residual(self, b: Floats, transposed: bool, x: Floats) -> Floats:
        return b - self._derivatives.jacobian_times(x, transposed)

    def _assemble(self) -> None:
        self.matrix.assemble()
        rows = self.matrix.times(self._column_weights)
        if not self.components.is_finite(rows):
            raise SolveError("The Jacobian is not finite. Is F differentiable at these values?")
        if any_rank(self.comm, not rows.all()):
            raise SolveError(_SINGULAR)

    def _is_rounding(self, residual: Floats, x: Floats) -> bool:
        """Whether each row's residual is only the rounding of its diagonal term.

        The correction of a regular matrix would then be rounding too, and need not be computed.
        """
        limits = _ROW_ROUNDING * self.components.per_dof(self.components.variations(x))
        within = np.abs(residual) <= limits * np.abs(self.matrix.diagonal())
        return self.components.is_finite(x) and not any_rank(self.comm, not within.all())

    def _row_sizes(self, sizes: Floats, transposed: bool) -> Floats:
        """A random sample of ``|A| |x|``, for a vector whose components have these sizes."""
        x = self._column_weights * self.components.per_dof(sizes)
        return np.abs(self.matrix.times(x, transposed))
