"""The gradient of the unknown, free of the rounding of its level.

A kernel sums ``u_i grad(φ_i)``, which rounds by ``ε |u| / h``. Where ``u`` hardly varies, that can
exceed the gradient. The differences ``u_i - u_0`` within each cell are exact there, and have the
same gradient.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import basix.ufl
import ufl
from dolfinx import fem
from ufl.algorithms import expand_derivatives
from ufl.core.expr import Expr

from dolfinx_nn._core.space import Ints
from dolfinx_nn._fenics.linear.spaces import is_nodal


class _Component(NamedTuple):
    """A Lagrange scalar within ``u``: each cell's DOFs, and a Function for their differences."""

    u: fem.Function
    dofs: Ints
    differences: fem.Function


class CellDifferences:
    """Those of each continuous Lagrange component of some Functions. All is collective."""

    def __init__(self, unknowns: Sequence[fem.Function]) -> None:
        self._components: list[_Component] = []
        self._gradients = {}
        for u in unknowns:
            if len(u.ufl_shape) < 2:
                rows = [ufl.grad(u)[i, :] for i in range(len(u))] if u.ufl_shape else [ufl.grad(u)]
                rows = self._rows(u, u.function_space, rows)
                self._gradients[ufl.grad(u)] = ufl.as_tensor(rows) if u.ufl_shape else rows[0]

    def substituted(self, form: ufl.Form) -> ufl.Form:
        """The same form, with the gradients of the differences."""
        return ufl.replace(expand_derivatives(form), self._gradients)

    def update(self) -> None:
        """Take the differences of the Functions' present values."""
        for u, dofs, differences in self._components:
            values = u.x.array[dofs]
            differences.x.array[differences.function_space.dofmap.list] = values - values[:, :1]

    def _rows(self, u: fem.Function, V: fem.FunctionSpace, rows: list[Expr]) -> list[Expr]:
        """What stands for the gradient's ``rows`` that belong to a subspace."""
        element = V.ufl_element()
        if not V.value_shape and is_nodal(V):
            variant = element.lagrange_variant
            broken = basix.ufl.element("DG", element.cell_type, element.degree, variant)
            differences = fem.Function(fem.functionspace(V.mesh, broken))
            self._components.append(_Component(u, V.dofmap.list, differences))
            return [ufl.grad(differences)]
        if V.num_sub_spaces == 0 or len(V.value_shape) > 1:
            return rows
        result: list[Expr] = []
        for part in map(V.sub, range(V.num_sub_spaces)):
            own = rows[len(result) :][: math.prod(part.value_shape)]
            result += self._rows(u, part, own)
        return result
