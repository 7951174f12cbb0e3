"""The solve of ``approximate``: projection-based interpolation (Demkowicz).

The Function has the field's values at the vertices. On each edge, then each face and each cell,
it is the best fit in H1 to what is left. Interpolation at the nodes would magnify what the degree
cannot represent, and hide where in a cell that is.
"""

import math
from functools import cache

import basix
import basix.ufl
import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import NDArray
from scipy.linalg import block_diag

from dolfinx_nn._core.reference.quadrature import gauss_rule
from dolfinx_nn._core.space import Floats
from dolfinx_nn._fenics.adapt.field import GivenField
from dolfinx_nn._fenics.adapt.simplex import Polynomials, at_points, orthonormal
from dolfinx_nn._fenics.adapt.thin import refit_thin_cells
from dolfinx_nn._fenics.elements import UflElement
from dolfinx_nn._fenics.interpolate.api import to_function

EXTRA_DEGREES = 3
"""Within an entity, the field is taken as its L2 projection onto so many more degrees."""


def fit(f: GivenField, msh: Mesh, degree: int) -> fem.Function:
    """A Lagrange Function that fits ``f``, from its values alone. Collective."""
    shape = f.shape
    element = _element(msh.basix_cell(), degree, msh.geometry.x.dtype.name, f.may_jump)
    blocked = basix.ufl.blocked_element(element, shape) if shape else element
    fitted = to_function(f.values, fem.functionspace(msh, blocked))
    V = fem.functionspace(msh, ("Lagrange", degree, shape))
    u = fem.Function(V, dtype=fitted.x.array.dtype, name=f.name)
    u.interpolate(fitted)
    u.x.scatter_forward()
    refit_thin_cells(u, f)
    return u


@cache
def _element(cell: basix.CellType, degree: int, dtype: str, discontinuous: bool) -> UflElement:
    """The element whose DOFs are those of the fit. Discontinuous, it reads each cell's own side."""
    corners = np.asarray(basix.geometry(cell))
    points = [[corner[None] for corner in corners]]
    matrices: list[list[NDArray]] = [[np.ones((1, 1, 1, 1))] * len(corners)]
    for dim, entities in enumerate(basix.topology(cell)[1:], 1):
        shares, matrix = _functionals(basix.cell.sub_entity_type(cell, dim, 0).name, dim, degree)
        points.append([shares @ corners[vertices] for vertices in entities])
        matrices.append([matrix[:, None, :, None]] * len(entities))
    if discontinuous:
        # Basix wants all DOFs of such an element in the cell itself.
        blocks = [matrix[:, 0, :, 0] for entities in matrices for matrix in entities]
        all_points = np.vstack([own for entities in points for own in entities])
        points = [[own[:0] for own in entities] for entities in points]
        matrices = [[matrix[:0, :, :0] for matrix in entities] for entities in matrices]
        points[-1] = [all_points]
        matrices[-1] = [block_diag(*blocks)[:, None, :, None]]
    span = np.eye(math.comb(degree + len(corners) - 1, degree))
    space = basix.MapType.identity, basix.SobolevSpace.H1
    degrees = degree, degree
    return basix.ufl.custom_element(
        cell, [], span, points, matrices, 0, *space, discontinuous, *degrees, dtype=np.dtype(dtype)
    )


def _functionals(cell: str, dim: int, degree: int) -> tuple[Floats, Floats]:
    """An entity's barycentric points, and the map from values there to its bubbles' best fit."""
    if degree <= dim:
        return np.empty((0, dim + 1)), np.empty((0, 0))
    finer = degree + EXTRA_DEGREES
    table = orthonormal(cell, finer, 2 * finer)
    projection = table.values * table.weights
    count = math.comb(degree - 1, dim)
    bubbles = table.values[:count] * table.shares.prod(axis=1) @ projection.T
    tested = bubbles @ sum(slopes * table.weights @ slopes.T for slopes in table.slopes)
    shares = [table.shares]
    loads = [tested @ projection]
    # Green's formula adds what the projection misses on the boundary, times the bubbles' flux.
    # Without it, a layer between the boundary and the first points would spread over the cell.
    for vertex in range(dim + 1):
        side = _on_facet(cell, dim, vertex, finer)
        others = np.delete(side.shares, vertex, axis=1).prod(axis=1)
        fluxes = -(dim**2) * side.values[:count] * others * side.weights
        loads[0] = loads[0] - fluxes @ side.values.T @ projection
        loads.append(fluxes)
        shares.append(side.shares)
    return np.vstack(shares), np.linalg.solve(tested @ bubbles.T, np.hstack(loads))


def _on_facet(cell: str, dim: int, vertex: int, degree: int) -> Polynomials:
    """A cell's polynomials, at a Gauss rule on the facet that lies opposite a vertex."""
    Y, weights = gauss_rule(("point", "interval", "triangle")[dim - 1], 2 * degree)
    shares = np.insert(np.c_[1 - Y.sum(axis=1), Y], vertex, 0.0, axis=1)
    return at_points(cell, degree, np.ascontiguousarray(shares[:, 1:]), weights)
