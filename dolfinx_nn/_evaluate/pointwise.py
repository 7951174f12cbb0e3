"""Search and evaluation of one point from start to end, for a thread of a GPU.

The steps are those that the CPU's kernels take for a block of points at a time.
"""

from __future__ import annotations

from typing import Any

from dolfinx_nn._evaluate.lanes import Places, change_basis, mixed_value
from dolfinx_nn._evaluate.plan import Layout
from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline
from dolfinx_nn._jit.unrolled import run
from dolfinx_nn._search.newton import CROSSINGS, conclude, enter, iterate
from dolfinx_nn._search.ownership import below_apex
from dolfinx_nn._search.tables import INSIDE, MOVING, OUTSIDE, UNSURE, Index, Located, Reference
from dolfinx_nn._search.walk import STEPS, bin_of, step
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.interpreter import Program

NAN = float("nan")


@inline
def find(
    p: int,
    values: Any,
    index: Index,
    links: Ints,
    reference: Reference,
    program: Program,
    kind: Any,
    points: Floats,
    rounding: float,
    found: Located,
) -> None:
    """The quick search. ``kind`` holds tuples of length ``gdim``, ``tdim`` and ``plain``."""
    gdim, tdim, plain = len(kind[0]), len(kind[1]), len(kind[2]) > 0
    x, X = v.load(points[p], 0, gdim), v.ZERO
    cell = -2 if len(index.grids) else -1
    while cell < -1:
        cell = index.seeds[bin_of(index.grids[-2 - cell], x, gdim)]
    state = MOVING if cell >= 0 else OUTSIDE
    for taken in range(STEPS):
        if state != MOVING:
            break
        state, cell, X = step(
            index.frames,
            links,
            index.bend,
            reference.planes,
            x,
            cell,
            taken,
            rounding,
            gdim,
            tdim,
            plain,
        )
    X = below_apex(X, reference.apex)
    for _ in range(0 if plain else CROSSINGS):
        if state != UNSURE:
            break
        values[0] = 1.0
        enter(index, values, cell, x, gdim, tdim)
        iterate(program, values, X, tdim, reference.apex)
        state, cell, X = conclude(
            index, links, reference, program, values, x, cell, rounding, gdim, tdim
        )
    found.cells[p], found.states[p] = cell, INSIDE if state == INSIDE else OUTSIDE
    v.store(found.X[p], 0, tdim, X)


@inline
def evaluate(
    p: int,
    values: Any,
    program: Program,
    places: Places,
    layout: Layout,
    coefficients: Floats,
    out: Floats,
) -> None:
    """The point's results. ``values`` has room for the program and one cell's DOF values."""
    cell, npartials = places.cells[p], out.shape[4]
    modal, raw = 1 + program.ninputs, 1 + program.ninputs
    if len(layout.matrix):
        raw += program.nlinear + len(program.rows)
    _begin(values, program, places.geometry, cell, places.X[p])
    for member in range(out.shape[0]):
        for part in range(out.shape[1]):
            for target in range(len(layout.targets)):
                entry, copy = layout.targets[target, 0], layout.targets[target, 1]
                if cell >= 0:
                    _collect(values, raw, layout, cell, copy, coefficients[member, :, part])
                    change_basis(layout.matrix, values, raw, modal)
                    run(program, values, program.nshared, len(program.rows))
                for k in range(len(program.outputs)):
                    result = values[program.outputs[k]] if cell >= 0 else NAN
                    out[member, part, p, entry + k // npartials, k % npartials] = result


@inline
def _collect(values: Any, first: int, layout: Layout, cell: int, copy: int, c: Floats) -> None:
    dofs, mixing = layout.dofmap[cell, copy], layout.mixing
    for j in range(len(dofs)):
        if len(mixing.shifts):
            values[first + j] = mixed_value(mixing, mixing.orientations[cell], j, dofs, c)
        else:
            values[first + j] = c[dofs[j]]


@inline
def _begin(values: Any, program: Program, geometry: Floats, cell: int, X: Floats) -> None:
    if cell >= 0:
        values[0] = 1.0
        for i in range(program.ninputs):
            k = i - len(X)
            values[1 + i] = X[i] if k < 0 else geometry[cell, k] if k < geometry.shape[1] else 0.0
        run(program, values, 0, program.nshared)
