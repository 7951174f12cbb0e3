"""The kernels that run a field program, with one point in each lane.

With a dofmap, the coefficients are DOF values ``(batch, ndofs, parts)``. With an empty one, they
are float64 modal coefficients ``(batch * parts, ncells, ncomponents * nmodes)``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from dolfinx_nn._jit.compile import inline, jit, unsigned
from dolfinx_nn._jit.simd import LANES, carve, prefetch, prefetch_run, vectors
from dolfinx_nn._jit.tiles import accumulate, fetch, put
from dolfinx_nn._jit.unrolled import execute, run
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.interpreter import Program

Reals = npt.NDArray[np.floating[Any]]
_CACHED = 1 << 16
"""An array of fewer entries stays in the cache, and needs no prefetching."""


@inline
def change_basis(matrix: Floats, values: Any, source: int, target: int) -> None:
    """Multiply consecutive rows by a matrix."""
    for i in range(len(matrix)):
        total = matrix[i, 0] * values[source]
        for j in range(1, len(matrix)):
            total = total + matrix[i, j] * values[source + j]
        values[target + i] = total


@inline
def _begin(
    program: Program,
    code: int,
    geometry: Floats,
    cells: Ints,
    X: Floats,
    table: Floats,
    ids: Ints,
    owners: Ints,
    first: int,
    stop: int,
) -> bool:
    """Give the lanes their points and cells, or -1, and compute the rows that all jobs share.

    Returns:
        Whether some point has no cell.
    """
    count, lost = min(LANES, stop - first), 0
    for lane in range(count):
        ids[lane], owners[lane] = first + lane, cells[unsigned(first + lane)]
        lost |= owners[lane]
    for lane in range(count, LANES):
        ids[lane] = owners[lane] = -1
    tdim, width = X.shape[1], geometry.shape[1]
    used = min(program.ninputs - tdim, width)
    if tdim > 0:
        prefetch_run(X, (first + 4 * LANES) * tdim, LANES * tdim)
        fetch(table, 1, tdim, X, ids, tdim, 0)
    if used > 0:
        _look_ahead(geometry, width, 0, used, cells[first + count : stop])
        fetch(table, 1 + tdim, used, geometry, owners, width, 0)
    if not code:
        run(program, vectors(table), 0, program.nshared)
    return lost < 0


@inline
def _look_ahead(array: Reals, stride: int, shift: int, count: int, later: Ints) -> None:
    """Start loading the next points' runs of an array."""
    for lane in range(min(LANES, len(later)) if array.size > _CACHED else 0):
        prefetch_run(array, later[lane] * stride + shift, count)


@inline
def _look_through(dofmap: Ints, component: int, values: Reals, later: Ints) -> None:
    """Start loading the DOF values of the next points, and the dofmap of those after them."""
    nmodes = dofmap.shape[2]
    for lane in range(min(LANES, len(later)) if values.size > 4 * _CACHED else 0):
        dofs = dofmap[unsigned(max(later[lane], 0)), unsigned(component)]
        for mode in range(nmodes):
            prefetch(values, dofs[mode] * values.shape[1])
    for lane in range(LANES, min(2 * LANES, len(later))):
        start = (later[lane] * dofmap.shape[1] + component) * nmodes
        for line in range(0, nmodes + 15, 16):
            prefetch(dofmap, start + min(line, nmodes - 1))


@inline
def _collect(
    rows: Floats, values: Reals, part: int, dofmap: Ints, component: int, owners: Ints, nmodes: int
) -> None:
    """Copy each lane's DOF values into consecutive rows."""
    flat, entries = dofmap.reshape(-1)[component * nmodes :], values.reshape(-1)[part:]
    stride, parts = dofmap.shape[1] * nmodes, unsigned(values.shape[1])
    # Four lanes at a time, since the loop is too short to pay for itself otherwise.
    for lane in range(0, LANES, 4):
        a, b = max(owners[lane], 0) * stride, max(owners[lane + 1], 0) * stride
        c, d = max(owners[lane + 2], 0) * stride, max(owners[lane + 3], 0) * stride
        for mode in range(nmodes):
            row = mode * LANES + lane
            rows[unsigned(row)] = entries[unsigned(flat[unsigned(a + mode)]) * parts]
            rows[unsigned(row + 1)] = entries[unsigned(flat[unsigned(b + mode)]) * parts]
            rows[unsigned(row + 2)] = entries[unsigned(flat[unsigned(c + mode)]) * parts]
            rows[unsigned(row + 3)] = entries[unsigned(flat[unsigned(d + mode)]) * parts]


@jit
def gather(
    program: Program,
    code: int,
    geometry: Floats,
    dofmap: Ints,
    matrix: Floats,
    targets: Ints,
    cells: Ints,
    X: Floats,
    coefficients: Reals,
    out: Floats,
    scratch: Floats,
    start: int,
    stop: int,
) -> None:
    """Write the results of the points from ``start`` to ``stop``."""
    table, ids, owners = carve(scratch)
    batch, parts, _, nentries, count = out.shape
    nmodes, modal, outputs = program.nlinear, 1 + program.ninputs, program.outputs
    raw = len(table) - nmodes if len(matrix) else modal
    rows = table.reshape(-1)[raw * LANES :]
    in_order = outputs[-1] == outputs[0] + count - 1 and len(program.rows) == 0
    for first in range(start, stop, LANES):
        lost = _begin(program, code, geometry, cells, X, table, ids, owners, first, stop)
        for member in range(batch):
            for part in range(parts):
                results = out[member, part]
                for target in range(len(targets)):
                    entry, component = targets[target, 0], targets[target, 1]
                    if len(dofmap) == 0:
                        values = coefficients[member * parts + part]
                        stride, shift = values.shape[1], component * nmodes
                        _look_ahead(values, stride, shift, nmodes, cells[first + LANES : stop])
                        fetch(table, modal, nmodes, values, owners, stride, shift)
                    else:
                        values = coefficients[member]
                        if X.shape[1]:
                            _look_through(dofmap, component, values, cells[first + LANES : stop])
                        _collect(rows, values, part, dofmap, component, owners, nmodes)
                        change_basis(matrix, vectors(table), raw, modal)
                    execute(program, code, table, program.nshared)
                    width = count if in_order else 1
                    for k in range(0, count, width):
                        put(
                            table,
                            outputs[k],
                            width,
                            results,
                            ids,
                            nentries * count,
                            entry * count + k,
                        )
                    for lane in range(min(LANES, stop - first) if lost else 0):
                        for k in range(count if owners[lane] < 0 else 0):
                            results[first + lane, entry, k] = np.nan


@jit
def scatter(
    program: Program,
    code: int,
    geometry: Floats,
    dofmap: Ints,
    matrix: Floats,
    targets: Ints,
    cells: Ints,
    X: Floats,
    coefficients: Reals,
    weights: Floats,
    scratch: Floats,
    start: int,
    stop: int,
) -> None:
    """The transpose of :func:`gather`, added to the coefficients."""
    table, ids, owners = carve(scratch)
    batch, parts, _, nentries, count = weights.shape
    nmodes, outputs, lanes = len(program.outputs), program.outputs, vectors(table)
    modal, raw = len(table) - 2 * nmodes, len(table) - nmodes
    rows = table.reshape(-1)[(raw if len(matrix) else modal) * LANES :]
    for first in range(start, stop, LANES):
        _begin(program, code, geometry, cells, X, table, ids, owners, first, stop)
        for member in range(batch):
            for part in range(parts):
                given = weights[member, part]
                for target in range(len(targets)):
                    entry, component = targets[target, 0], targets[target, 1]
                    fetch(
                        table,
                        1 + program.ninputs,
                        count,
                        given,
                        ids,
                        nentries * count,
                        entry * count,
                    )
                    execute(program, code, table, program.nshared)
                    for mode in range(nmodes):
                        lanes[modal + mode] = lanes[outputs[mode]]
                    if len(dofmap) == 0:
                        values = coefficients[member * parts + part]
                        stride, shift = values.shape[1], component * nmodes
                        _look_ahead(values, stride, shift, nmodes, cells[first + LANES : stop])
                        accumulate(table, modal, nmodes, values, owners, stride, shift)
                        continue
                    change_basis(matrix.T, lanes, modal, raw)
                    values = coefficients[member]
                    if X.shape[1]:
                        _look_through(dofmap, component, values, cells[first + LANES : stop])
                    for lane in range(min(LANES, stop - first)):
                        dofs = dofmap[unsigned(max(owners[lane], 0)), unsigned(component)]
                        for mode in range(nmodes if owners[lane] >= 0 else 0):
                            share = rows[unsigned(mode * LANES + lane)]
                            values[unsigned(dofs[mode]), unsigned(part)] += share
