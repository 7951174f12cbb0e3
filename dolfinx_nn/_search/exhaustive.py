"""The exhaustive search, for points on or beyond the boundary: ask every cell near the point."""

from __future__ import annotations

from typing import Any

import numpy as np

from dolfinx_nn._geometry.frames import vertex_edges
from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import device, inline, jit, signed
from dolfinx_nn._jit.vectors import Vector
from dolfinx_nn._search.closest import closest_affine, closest_bent
from dolfinx_nn._search.newton import bent_claim, negligible, output
from dolfinx_nn._search.ownership import DIRECTION, HELD, below_apex, claim, worst_facet
from dolfinx_nn._search.tables import INSIDE, OUTSIDE, Index, Located, Reference
from dolfinx_nn._search.tree import allowance, box_distance, cell_box, next_leaf
from dolfinx_nn._search.walk import in_frame, off_surface
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.interpreter import Program


@device
def ask(
    index: Index,
    reference: Reference,
    program: Program,
    values: Any,
    cell: int,
    x: Vector,
    reach: float,
) -> tuple[float, Vector, int, Vector]:
    """Relate a point to one cell.

    Returns:
        The cell's :func:`claim` on the point or its projection; the closest point in reference
        coordinates; its face; and the point's offset from it. Beyond ``reach``, the offset may be
        a lower bound.
    """
    gdim, tdim = index.x.shape[1], len(reference.axes)
    if len(index.bend) and index.bend[cell] > 0.0:
        X, face, offset = closest_bent(index, reference, program, values, cell, x)
        change, strength = output(program, values, 0, tdim), -np.inf
        if v.dot(change, change) < negligible(X[2], reference.apex):
            goal = v.add(X, change)
            strength, _ = bent_claim(program, values, reference.planes, goal, gdim, tdim)
        return strength, X, face, offset
    X, K, r = in_frame(index.frames[cell], x, gdim)
    strength = claim(reference.planes, X, K, v.magnitudes(r))[0]
    if strength >= HELD and tdim == gdim:
        return strength, X, 0, v.ZERO
    least, facet = worst_facet(reference.planes, X)
    inward = v.combine(v.load(reference.planes[facet], 1, 3), K)
    noise = 8.0 * v.EPS * (1.0 + v.dot(v.combine((1.0, 1.0, 1.0), v.absolute(K)), v.magnitudes(r)))
    bound = max(-(least + noise) / v.norm(inward), 0.5 * off_surface(X, tdim))
    if bound > reach:
        return -np.inf, X, 0, (bound, 0.0, 0.0)
    edges = vertex_edges(index.x, index.nodes[cell], reference.axes)
    X, face, offset = closest_affine(reference, edges, v.ZERO, r)
    return strength, X, face, offset


@inline
def _preference(index: Index, cell: int, x: Vector) -> float:
    """A trifle that decides between equal claims, as along a straight boundary, by geometry."""
    inward = v.ZERO
    for node in index.nodes[cell]:
        inward = v.add(inward, v.subtract(v.load(index.x[node], 0, index.x.shape[1]), x))
    return 1e-9 * v.dot(inward, DIRECTION) / (v.norm(inward) + 1e-300)


@inline
def search(
    index: Index,
    reference: Reference,
    program: Program,
    values: Any,
    stack: Ints,
    x: Vector,
    rounding: float,
    reach: float,
) -> tuple[int, int, Vector, float]:
    """The state, cell, reference coordinates and score of one point.

    The strongest claim wins. Without any, the closest cell does, if it is within rounding or
    ``reach``. The score ranks the results from different meshes by the same rule.
    """
    state, owner, X = OUTSIDE, -1, v.ZERO
    strongest, shortest = -np.inf, np.inf
    stack[0] = 1
    top = signed(len(index.order) > 0 and v.dot(x, x) < np.inf)
    while top > 0:
        start, stop, top = next_leaf(index.boxes, len(index.order), stack, top, x, reach, rounding)
        for position in range(start, stop):
            cell = signed(index.order[position])
            low, high = cell_box(index.x, index.nodes, index.bulge, cell)
            allowed = allowance(low, high, x, rounding)
            if box_distance(low, high, x) > reach + allowed:
                continue
            strength, here, face, offset = ask(
                index, reference, program, values, cell, x, reach + allowed
            )
            distance = v.norm(offset)
            if not distance <= reach + allowed:
                continue
            inside = distance <= allowed
            strength = strength + _preference(index, cell, x) if inside else -np.inf
            if strength > strongest or (strength == strongest and distance < shortest):
                strongest, shortest, owner, X = strength, distance, cell, here
                # On a surface, face 0 is the closest one to a point above the cell.
                state = INSIDE if inside else 1 + face
                reach = min(reach, distance)
    score = strongest - HELD if strongest >= HELD else -shortest
    return state, owner, below_apex(X, reference.apex), score


@inline
def settle_point(
    p: int,
    values: Floats,
    stack: Ints,
    index: Index,
    reference: Reference,
    program: Program,
    points: Floats,
    rounding: float,
    reach: float,
    found: Located,
) -> float:
    """Search for a point, if the quick search left it ``OUTSIDE``, and return its score."""
    if found.states[p] != OUTSIDE:
        return np.inf
    x = v.load(points[p], 0, points.shape[1])
    found.states[p], found.cells[p], X, score = search(
        index, reference, program, values, stack, x, rounding, reach
    )
    v.store(found.X[p], 0, found.X.shape[1], X)
    return score


@jit
def settle(
    index: Index,
    reference: Reference,
    program: Program,
    points: Floats,
    rounding: float,
    reach: float,
    found: Located,
    scores: Floats,
    values: Floats,
    stack: Ints,
) -> None:
    """:func:`settle_point` for all points. ``scores`` may be empty."""
    for p in range(len(points)):
        score = settle_point(
            p, values, stack, index, reference, program, points, rounding, reach, found
        )
        if len(scores):
            scores[p] = score
