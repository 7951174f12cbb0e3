"""The fit of ``approximate`` within thin faces and cells.

A fit in the reference cell spreads its error over all directions. Across a thin cell, the slope
then has that error divided by the thickness. So such cells are fitted in their own H1 norm. It is
taken from differences along their edges on a lattice, which need no gradient, and vanish exactly
where the field does not vary across the cell.
"""

from dataclasses import replace
from itertools import combinations

import basix
import numpy as np
import torch
from dolfinx import fem
from numpy.typing import NDArray

from dolfinx_nn._core.space import Floats, Ints, Mask, Mesh
from dolfinx_nn._core.symbolic.tabulate import images
from dolfinx_nn._fenics.adapt.field import GivenField
from dolfinx_nn._fenics.interpolate.api import Interpolation
from dolfinx_nn._fenics.interpolate.limits import from_inside
from dolfinx_nn._fenics.refine.topology import vertex_nodes
from dolfinx_nn._fenics.spaces import extract_mesh
from dolfinx_nn._mpi.collectives import any_rank

THIN = 5
"""A face or cell is thin if one of its edges is more than so many times as long as another."""
STEPS_PER_DEGREE = 3
"""On a lattice so many times finer than the nodes, a least-squares fit is stable."""


def refit_thin_cells(u: fem.Function, f: GivenField) -> None:
    """Give the DOFs within thin faces, and then within thin cells, their best fit. Collective."""
    V = u.function_space
    msh = V.mesh
    element = V.element.basix_element
    corners = msh.geometry.x[vertex_nodes(msh)]
    cells = np.flatnonzero(_is_thin(_edge_lengths(corners)))
    if not any_rank(msh.comm, len(cells)):
        return
    steps = STEPS_PER_DEGREE * element.degree
    lattice = _lattice(steps, msh.topology.dim)
    X = lattice[:, 1:] / steps
    table = np.asarray(element.tabulate(0, X.astype(element.dtype)), np.float64)[0, :, :, 0]
    whole = extract_mesh(msh, ghosts=True)
    mesh = replace(whole, nodes=whole.nodes[cells])
    y = _sample(f, V, mesh, X, (lattice == 0).any(axis=1))
    dofs = V.dofmap.list[cells]
    coefficients = u.x.array.reshape(-1, V.value_size)
    for entities, bubbles in zip(basix.topology(element.cell_type)[2:], element.entity_dofs[2:]):
        for vertices, own in zip(entities, bubbles):
            lengths = _edge_lengths(corners[cells][:, vertices])
            thin = _is_thin(lengths)
            weights = (lengths[thin].min(axis=1, keepdims=True) / lengths[thin]) ** 2
            residuals = y[thin] - table @ coefficients[dofs[thin]]
            loads = _loads(lattice, vertices, table[:, own])
            coefficients[dofs[thin][:, own]] += _best_fit(loads, table[:, own], weights, residuals)
    u.x.scatter_forward()


def _edge_lengths(corners: Floats) -> Floats:
    """``(n, edges)``, for the pairs of vertices in the order of ``combinations``."""
    first, second = np.triu_indices(corners.shape[1], 1)
    return np.linalg.norm(corners[:, first] - corners[:, second], axis=2).astype(np.float64)


def _is_thin(lengths: Floats) -> Mask:
    return lengths.max(axis=1) > THIN * lengths.min(axis=1)


def _lattice(steps: int, tdim: int) -> Ints:
    """``(points, tdim + 1)``: all barycentric coordinates that are multiples of ``1 / steps``."""
    grid = np.indices((steps + 1,) * tdim).reshape(tdim, -1).T
    grid = grid[grid.sum(axis=1) <= steps]
    return np.c_[steps - grid.sum(axis=1), grid]


def _sample(
    f: GivenField, V: fem.FunctionSpace, mesh: Mesh, X: Floats, on_boundary: Mask
) -> NDArray:
    """``(cells, points, entries)``: the field at the images of reference points. Collective."""
    count = mesh.ncells * len(X)
    if f.may_jump and count:
        x, weights, targets = from_inside(mesh, X, on_boundary, np.arange(count), abs(mesh.x).max())
    else:
        x, weights, targets = images(mesh, X), np.ones(count), np.arange(count)
    with torch.no_grad():
        values = Interpolation(V).values(f.values, torch.from_numpy(x.reshape(-1, mesh.gdim)))
    samples = weights[:, None] * values.numpy(force=True)
    y = np.zeros((count, V.value_size), samples.dtype)
    np.add.at(y, targets, samples)
    return y.reshape(mesh.ncells, len(X), V.value_size)


def _loads(lattice: Ints, vertices: list[int], bubbles: Floats) -> Floats:
    """``(edges, bubbles, points)``: ``(D b)ᵀ D``, with the differences D along an entity's edge."""
    places = np.zeros((lattice.max() + 1,) * (lattice.shape[1] - 1), int)
    places[tuple(lattice[:, 1:].T)] = np.arange(len(lattice))
    in_entity = lattice[:, vertices].sum(axis=1) == lattice.max()
    unit = np.eye(lattice.shape[1], dtype=int)
    edges = list(combinations(vertices, 2))
    loads = np.zeros((len(edges), *bubbles.shape))
    for load, (first, second) in zip(loads, edges):
        starts = np.flatnonzero(in_entity & (lattice[:, first] > 0))
        following = lattice[starts] - unit[first] + unit[second]
        ends = places[tuple(following[:, 1:].T)]
        differences = bubbles[ends] - bubbles[starts]
        load[ends] += differences
        load[starts] -= differences
    return loads.swapaxes(1, 2)


def _best_fit(loads: Floats, bubbles: Floats, weights: Floats, residuals: NDArray) -> NDArray:
    """The coefficients c that minimise the sum over the edges of ``weight |D (r - b c)|²``."""
    matrices = np.tensordot(weights, loads @ bubbles, 1)
    tested = np.tensordot(residuals, loads, (1, 2))
    return np.linalg.solve(matrices, np.einsum("ne,nkeb->nbk", weights, tested))
