"""Search and evaluation of one point from start to end, for a thread of a GPU.

The steps are those that the CPU's kernels take for a block of points at a time.
"""

from __future__ import annotations

from typing import Any

from dolfinx_nn._evaluate.lanes import change_basis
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
    geometry: Floats,
    dofmap: Ints,
    matrix: Floats,
    targets: Ints,
    cells: Ints,
    X: Floats,
    coefficients: Floats,
    out: Floats,
) -> None:
    """The point's results. ``values`` has room for the program and one more set of modes."""
    cell, nmodes = cells[p], program.nlinear
    modal, raw = 1 + program.ninputs, 1 + program.ninputs
    if len(matrix):
        raw += nmodes + len(program.rows)
    _begin(values, program, geometry, cell, X[p])
    for member in range(out.shape[0]):
        for part in range(out.shape[1]):
            for target in range(len(targets)):
                entry, component = targets[target, 0], targets[target, 1]
                if cell >= 0:
                    for mode in range(nmodes):
                        values[raw + mode] = coefficients[
                            member, dofmap[cell, component, mode], part
                        ]
                    change_basis(matrix, values, raw, modal)
                    run(program, values, program.nshared, len(program.rows))
                for k in range(len(program.outputs)):
                    out[member, part, p, entry, k] = (
                        values[program.outputs[k]] if cell >= 0 else NAN
                    )


@inline
def _begin(values: Any, program: Program, geometry: Floats, cell: int, X: Floats) -> None:
    if cell >= 0:
        values[0] = 1.0
        for i in range(program.ninputs):
            k = i - len(X)
            values[1 + i] = X[i] if k < 0 else geometry[cell, k] if k < geometry.shape[1] else 0.0
        run(program, values, 0, program.nshared)
