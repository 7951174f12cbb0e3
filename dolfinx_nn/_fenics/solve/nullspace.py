"""Equations that leave some functions free, such as a pressure's level or a body's rigid motions.

With those functions as the columns of ``N``, the mass matrix ``M`` and ``W = M N``, the equations
are ``F(u) + W λ = 0`` and ``Wᵀ u = 0``, as with one real multiplier for each function. Their matrix
would be indefinite and have dense rows. So one DOF for each function is pinned instead, which
leaves a regular matrix ``K`` of the usual kind, and the inverse is

    (I - N Wᵀ) K⁻¹ (I - W Zᵀ).

Here ``Z`` spans the null space of the transposed Jacobian, and ``Wᵀ N = Wᵀ Z = I``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import NDArray

from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.dofs import Layout
from dolfinx_nn._fenics.matrices import SolveError
from dolfinx_nn._fenics.solve.accuracy import Components
from dolfinx_nn._fenics.solve.derivatives import Derivatives
from dolfinx_nn._fenics.solve.equation import Equation
from dolfinx_nn._fenics.solve.forms import form_sum
from dolfinx_nn._fenics.spaces import same_space
from dolfinx_nn._mpi.collectives import allreduce, any_rank

Blocks = Sequence[fem.Function | None]
"""A Function or None for each unknown."""
NullFunctions = Sequence[fem.Function | Blocks]

# What is smaller than its terms by this factor is their rounding.
_ROUNDING = 1e-10
# Quadrature and interpolation on a coarse mesh leave loads out of balance by up to this share.
_IMBALANCE = 0.1
# The rounding of the rows is estimated from one sample, which lacks that of the element's tables.
_ROUNDING_MARGIN = 1e3


class Projection(NamedTuple):
    """The projections around ``K⁻¹``. Arrays have a row for each function. All is collective."""

    comm: MPI.Comm
    N: Floats
    W: Floats
    Z: Floats

    @property
    def T(self) -> Projection:
        """Those of the transposed matrix."""
        return self._replace(N=self.Z, Z=self.N)

    def balanced(self, rows: Floats) -> Floats:
        """A residual, less the part that no solution could remove."""
        return rows - allreduce(self.comm, self.Z @ rows) @ self.W if len(self.W) else rows

    def orthogonal(self, x: Floats) -> Floats:
        """A solution, less its L2 projection on the null space."""
        return x - allreduce(self.comm, self.W @ x) @ self.N if len(self.W) else x


class NullSpace:
    """The user's functions, as they are now. There may be none. All is collective.

    Attributes:
        projection: That of a Jacobian whose transpose has the same null space.
        pins: One owned DOF for each function. No combination of the functions vanishes at them all.

    Raises:
        TypeError: If those are no Functions.
        ValueError: If they are of other spaces, are dependent, or miss a Dirichlet condition.
    """

    def __init__(self, equation: Equation, functions: NullFunctions) -> None:
        if not isinstance(functions, list | tuple):
            raise TypeError("nullspace must be a list of Functions.")
        self._comm = equation.comm
        self._layout = equation.layout
        self._free = ~equation.fixed
        self._given = np.zeros((len(functions), equation.layout.owned))
        self.pins = np.zeros(equation.layout.owned, bool)
        self.projection = Projection(self._comm, self._given, self._given, self._given)
        if not functions:
            return
        self._components = Components(equation.layout)
        self._derivatives = Derivatives(equation)
        for position, function in enumerate(functions):
            blocks = as_blocks(function, equation.unknown.symbols, f"nullspace[{position}]")
            self._given[position] = self._checked(_dofs(equation.layout, blocks), position)
        N, W = _orthonormal(self._comm, self._given, self._free * _loads(equation, self._given))
        self.projection = Projection(self._comm, N, W, N)
        self._units = _pivots(self._comm, N)
        self.pins = self._units.any(axis=0)

    def __len__(self) -> int:
        """The number of functions."""
        return len(self._given)

    def require_null(self) -> None:
        """Raise a ``ValueError`` unless the loaded state's Jacobian takes each function to zero."""
        for position, x in enumerate(self._given):
            if not self._is_null(x, transposed=False):
                raise ValueError(
                    f"Adding nullspace[{position}] to u changes F, so it is no part of the null "
                    "space. To keep u orthogonal to it, use a real multiplier."
                )

    def require_single_fields(self) -> None:
        """Raise a ``ValueError`` if a function has parts in several fields."""
        fields = allreduce(self._comm, np.abs(self._given) @ self._layout.field_masks().T) > 0
        if (fields.sum(axis=1) > 1).any():
            raise ValueError("For from_form, each Function of nullspace must lie in one field.")

    def linearised(self, solve_transposed: Callable[[Floats], Floats]) -> Projection:
        """The projections of the loaded state. ``K⁻ᵀ`` is needed only if ``Z`` is not ``N``."""
        self.require_null()
        if all(self._is_null(x, transposed=True) for x in self._given):
            return self.projection
        Z = self._units.astype(np.float64)
        for z in Z:
            z -= solve_transposed(self._derivatives.jacobian_times(z, transposed=True))
        products = allreduce(self._comm, Z @ self.projection.W.T)
        return self.projection._replace(Z=np.linalg.solve(products, Z))

    def require_balance(
        self, projection: Projection, x: Floats, residual: Floats, rounding: Floats
    ) -> None:
        """Raise a ``SolveError`` if the projection has taken much from the loads.

        Args:
            projection: That of the loaded state, which is the solution.
            x: The solution.
            residual: The form's own.
            rounding: A sample of its rounding errors.
        """
        # The free DOFs respond to the other loads, including those of the Dirichlet values.
        loads = self._derivatives.jacobian_times(self._free * x, transposed=False)
        allowed = _IMBALANCE * np.abs(loads) + _ROUNDING_MARGIN * rounding
        Z = projection.Z
        imbalance, limit = allreduce(self._comm, [Z @ residual, np.abs(Z) @ allowed])
        if (np.abs(imbalance) > limit).any():
            raise SolveError(
                "The problem has no solution, since its loads do not balance on the nullspace. Do "
                "the sources sum to zero, and does as much flow out as flows in? To balance any "
                "load by a uniform one, use a real multiplier in place of nullspace."
            )

    def _is_null(self, x: Floats, transposed: bool) -> bool:
        """Whether a product is the rounding of its terms, which random weights keep apart."""
        weights = np.random.default_rng(self._comm.rank).uniform(-1, 1, len(x))
        product, terms = (
            self._components.sizes(self._free * self._derivatives.jacobian_times(y, transposed))
            for y in (x, weights * x)
        )
        return bool((product <= _ROUNDING * terms).all())

    def _checked(self, x: Floats, position: int) -> Floats:
        """A function's DOFs, with exact zeros on the Dirichlet DOFs."""
        size = self._components.sizes(x).max()
        if not np.isfinite(size) or any_rank(
            self._comm, any(abs(x[~self._free]) > _ROUNDING * size)
        ):
            raise ValueError(f"nullspace[{position}] must be finite, and 0 where bcs hold u.")
        return self._free * x


def as_blocks(given: fem.Function | Blocks, unknowns: Sequence[fem.Function], name: str) -> Blocks:
    """Place a Function by its space, or check a list of them. Collective.

    Raises:
        TypeError: If it is neither.
        ValueError: If the spaces do not say to which unknown it belongs.
    """
    spaces = [u.function_space for u in unknowns]
    if isinstance(given, fem.Function):
        fits = [given.function_space == V for V in spaces]
        if not any(fits):
            fits = [same_space(V, given.function_space) for V in spaces]
        given = [given if fit else None for fit in fits] if sum(fits) == 1 else []
    if not isinstance(given, list | tuple) or not all(
        isinstance(f, fem.Function | None) for f in given
    ):
        raise TypeError(f"{name} must be a Function, or a list of them.")
    if len(given) != len(spaces) or not all(
        f is None or same_space(V, f.function_space) for V, f in zip(spaces, given)
    ):
        raise ValueError(
            f"{name} must be a Function in the space of exactly one unknown, or a list with a "
            "Function or None for each unknown."
        )
    return given


def _dofs(layout: Layout, blocks: Blocks) -> Floats:
    x = np.zeros(layout.owned)
    for dofs, function in zip(layout.split(x), blocks):
        if function is not None:
            dofs[:] = function.x.array[: len(dofs)]
    return x


def _loads(equation: Equation, vectors: Floats) -> Floats:
    """The product of each vector with the mass matrix."""
    holder = equation.unknown.twin()
    pairs = zip(holder.symbols, equation.layout.arguments(0))
    form = equation.compile(form_sum(ufl.inner(f, v) * ufl.dx for f, v in pairs))
    loads = np.empty_like(vectors)
    for load, vector in zip(loads, vectors):
        holder.write(vector)
        load[:] = form.owned_vector()
    return loads


def _orthonormal(comm: MPI.Comm, N: Floats, W: Floats) -> tuple[Floats, Floats]:
    """Gram-Schmidt with reorthogonalisation, of ``N`` and with it of ``W = M N``."""
    N = N.copy()
    for k in range(len(N)):
        before = allreduce(comm, N[k] @ W[k])
        for _ in range(2):
            shares = allreduce(comm, W[:k] @ N[k])
            N[k] -= shares @ N[:k]
            W[k] -= shares @ W[:k]
        square = allreduce(comm, N[k] @ W[k])
        if not square > _ROUNDING**2 * before:
            raise ValueError(f"nullspace[{k}] is zero, or a combination of those before it.")
        N[k] /= np.sqrt(square)
        W[k] /= np.sqrt(square)
    return N, W


def _pivots(comm: MPI.Comm, N: Floats) -> NDArray[np.bool_]:
    """A unit vector for each row, by Gaussian elimination with partial pivoting."""
    N = N.copy()
    units = np.zeros(N.shape, bool)
    for k, row in enumerate(N):
        largest = comm.allgather(np.abs(row).max(initial=0.0))
        if comm.rank == np.argmax(largest):
            units[k, np.abs(row).argmax()] = True
        column = allreduce(comm, N @ units[k])
        N[k + 1 :] -= np.outer(column[k + 1 :] / column[k], row)
    return units
