"""The kernels that run a field program, with one point in each lane.

With a dofmap, the coefficients are DOF values ``(batch, ndofs, parts)``. With an empty one, they
are float64 modal coefficients ``(batch * parts, ncells, ncopies * nmodal)``.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dolfinx_nn._evaluate.plan import Layout, Mixing
from dolfinx_nn._jit.compile import inline, jit, unsigned
from dolfinx_nn._jit.simd import LANES, prefetch, prefetch_run, split_workspace, vectors
from dolfinx_nn._jit.tiles import add_lanes, load_lanes, store_lanes
from dolfinx_nn._jit.unrolled import execute, run
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.interpreter import Program

Reals = npt.NDArray[np.floating[Any]]
_CACHED = 1 << 16
"""An array of fewer entries stays in the cache, and needs no prefetching."""
_AHEAD = 8
"""The steps of a series are loaded so many points before they are needed."""


class Steps(NamedTuple):
    """A :class:`Blend` as arrays, and the length of a row of coefficients. Empty without one."""

    rows: Ints = np.empty(0, np.int64)
    weights: Floats = np.empty((0, 2))
    stride: int = 0


NO_STEPS = Steps()


class Places(NamedTuple):
    """A row of inputs for each cell, and the points' cells and reference coordinates."""

    geometry: Floats
    cells: Ints
    X: Floats


class Job(NamedTuple):
    """A program, the address of its unrolled code or 0, and what to run it on."""

    program: Program
    code: int
    places: Places
    layout: Layout
    steps: Steps


@inline
def change_basis(matrix: Floats, values: Any, source: int, target: int) -> None:
    """Multiply consecutive rows by a matrix."""
    for i in range(len(matrix)):
        total = matrix[i, 0] * values[source]
        for j in range(1, matrix.shape[1]):
            total = total + matrix[i, j] * values[source + j]
        values[target + i] = total


@inline
def _begin(job: Job, table: Floats, ids: Ints, owners: Ints, first: int, stop: int) -> bool:
    """Give the lanes their points and cells, or -1, and compute the rows that all jobs share.

    Returns:
        Whether some point has no cell.
    """
    program, code, (geometry, cells, X), _, _ = job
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
        load_lanes(table, 1, tdim, X, ids, tdim, 0)
    if used > 0:
        _look_ahead(geometry, width, 0, used, cells[first + count : stop])
        load_lanes(table, 1 + tdim, used, geometry, owners, width, 0)
    if not code:
        run(program, vectors(table), 0, program.nshared)
    return lost < 0


@inline
def _look_ahead(array: Reals, stride: int, shift: int, count: int, later: Ints) -> None:
    """Start loading the next points' runs of an array."""
    for lane in range(min(LANES, len(later)) if array.size > _CACHED else 0):
        prefetch_run(array, later[lane] * stride + shift, count)


@inline
def _look_through(dofmap: Ints, copy: int, values: Reals, later: Ints) -> None:
    """Start loading the DOF values of the next points, and the dofmap of those after them."""
    ndofs = dofmap.shape[2]
    for lane in range(min(LANES, len(later)) if values.size > 4 * _CACHED else 0):
        dofs = dofmap[unsigned(max(later[lane], 0)), unsigned(copy)]
        for j in range(ndofs):
            prefetch(values, dofs[j] * values.shape[1])
    for lane in range(LANES, min(2 * LANES, len(later))):
        start = (later[lane] * dofmap.shape[1] + copy) * ndofs
        for line in range(0, ndofs + 15, 16):
            prefetch(dofmap, start + min(line, ndofs - 1))


@inline
def mixed_value(mixing: Mixing, orientation: int, j: int, dofs: Ints, values: Reals) -> float:
    """The value of the reference element's DOF ``j``, from those of a cell's ``dofs``."""
    turn, total = unsigned(orientation >> mixing.shifts[unsigned(j)] & 7), 0.0
    for k in range(mixing.weights.shape[2]):
        term = turn, unsigned(j), unsigned(k)
        if mixing.weights[term] == 0.0:
            break
        total += mixing.weights[term] * values[unsigned(dofs[unsigned(mixing.columns[term])])]
    return total


@inline
def _distribute(rows: Floats, values: Reals, job: Job, copy: int, owners: Ints, first: int) -> None:
    """The transpose of :func:`_collect` or :func:`_collect_steps`, added to the DOF values."""
    layout, steps = job.layout, job.steps
    mixing, ndofs = layout.mixing, layout.dofmap.shape[2]
    for side in range(2 if steps.stride else 1):
        for lane in range(LANES):
            if owners[lane] < 0:
                continue
            dofs, start, share = layout.dofmap[unsigned(owners[lane]), unsigned(copy)], 0, 1.0
            if steps.stride:
                start = (steps.rows[first + lane] + side) * steps.stride
                share = steps.weights[first + lane, side]
            if len(mixing.shifts) == 0:
                for j in range(ndofs):
                    values[unsigned(start + dofs[j])] += share * rows[unsigned(j * LANES + lane)]
                continue
            for j in range(ndofs):
                turn = unsigned(mixing.orientations[unsigned(owners[lane])] >> mixing.shifts[j] & 7)
                for k in range(mixing.weights.shape[2]):
                    term = turn, unsigned(j), unsigned(k)
                    if mixing.weights[term] == 0.0:
                        break
                    dof = unsigned(start + dofs[unsigned(mixing.columns[term])])
                    values[dof] += share * mixing.weights[term] * rows[unsigned(j * LANES + lane)]


@inline
def _collect(
    rows: Floats, values: Reals, part: int, layout: Layout, copy: int, owners: Ints
) -> None:
    """Copy each lane's DOF values into consecutive rows."""
    dofmap, mixing, ndofs = layout.dofmap, layout.mixing, layout.dofmap.shape[2]
    if len(mixing.shifts):
        for lane in range(LANES):
            cell = unsigned(max(owners[lane], 0))
            dofs, orientation = dofmap[cell, unsigned(copy)], mixing.orientations[cell]
            for j in range(ndofs):
                value = mixed_value(mixing, orientation, j, dofs, values[:, part])
                rows[unsigned(j * LANES + lane)] = value
        return
    flat, entries = dofmap.reshape(-1)[copy * ndofs :], values.reshape(-1)[part:]
    stride, parts = dofmap.shape[1] * ndofs, unsigned(values.shape[1])
    # Four lanes at a time, since the loop is too short to pay for itself otherwise.
    for lane in range(0, LANES, 4):
        a, b = max(owners[lane], 0) * stride, max(owners[lane + 1], 0) * stride
        c, d = max(owners[lane + 2], 0) * stride, max(owners[lane + 3], 0) * stride
        for j in range(ndofs):
            row = j * LANES + lane
            rows[unsigned(row)] = entries[unsigned(flat[unsigned(a + j)]) * parts]
            rows[unsigned(row + 1)] = entries[unsigned(flat[unsigned(b + j)]) * parts]
            rows[unsigned(row + 2)] = entries[unsigned(flat[unsigned(c + j)]) * parts]
            rows[unsigned(row + 3)] = entries[unsigned(flat[unsigned(d + j)]) * parts]


@inline
def _collect_steps(
    rows: Floats, values: Reals, part: int, job: Job, copy: int, first: int, stop: int
) -> None:
    """:func:`_collect`, where each point blends its own two steps."""
    cells, (starts, weights, stride) = job.places.cells, job.steps
    dofmap, mixing, ndofs = job.layout.dofmap, job.layout.mixing, job.layout.dofmap.shape[2]
    flat, entries = dofmap.reshape(-1)[copy * ndofs :], values.reshape(-1)[part:]
    width, parts = dofmap.shape[1] * ndofs, values.shape[1]
    for p in range(first, min(first + LANES, stop)):
        if p + 3 * _AHEAD < stop:
            prefetch(flat, cells[unsigned(p + 3 * _AHEAD)] * width)
        if p + _AHEAD < stop and values.size > _CACHED:
            row = max(cells[unsigned(p + _AHEAD)], 0) * width
            start = starts[unsigned(p + _AHEAD)] * stride
            for j in range(ndofs):
                place = (start + flat[unsigned(row + j)]) * parts
                prefetch(entries, place)
                prefetch(entries, place + stride * parts)
        cell, start = max(cells[unsigned(p)], 0), starts[unsigned(p)] * stride
        a, b, lane = weights[unsigned(p), 0], weights[unsigned(p), 1], p - first
        if len(mixing.shifts):
            dofs, turn = dofmap[cell, copy], mixing.orientations[cell]
            for j in range(ndofs):
                early = mixed_value(mixing, turn, j, dofs, values[start:, part])
                late = mixed_value(mixing, turn, j, dofs, values[start + stride :, part])
                rows[unsigned(j * LANES + lane)] = a * early + b * late
            continue
        for j in range(ndofs):
            place = (start + flat[unsigned(cell * width + j)]) * parts
            early, late = entries[unsigned(place)], entries[unsigned(place + stride * parts)]
            rows[unsigned(j * LANES + lane)] = a * early + b * late


@jit
def gather(
    job: Job, coefficients: Reals, out: Floats, scratch: Floats, start: int, stop: int
) -> None:
    """Write the results of the points from ``start`` to ``stop``."""
    program, code, (_, cells, X), layout, steps = job
    table, ids, owners = split_workspace(scratch)
    batch, parts, _, nentries, npartials = out.shape
    nmodal, modal, outputs = program.nlinear, 1 + program.ninputs, program.outputs
    raw = len(table) - layout.matrix.shape[1] if len(layout.matrix) else modal
    rows, count = table.reshape(-1)[raw * LANES :], len(outputs)
    in_order = outputs[-1] == outputs[0] + count - 1 and len(program.rows) == 0
    for first in range(start, stop, LANES):
        lost, later = _begin(job, table, ids, owners, first, stop), cells[first + LANES : stop]
        for member in range(batch):
            for part in range(parts):
                results, stride = out[member, part].reshape(-1), nentries * npartials
                for target in range(len(layout.targets)):
                    place, copy = layout.targets[target, 0] * npartials, layout.targets[target, 1]
                    if len(layout.dofmap) == 0:
                        values = coefficients[member * parts + part]
                        _look_ahead(values, values.shape[1], copy * nmodal, nmodal, later)
                        load_lanes(
                            table, modal, nmodal, values, owners, values.shape[1], copy * nmodal
                        )
                    else:
                        values = coefficients[member]
                        if steps.stride:
                            _collect_steps(rows, values, part, job, copy, first, stop)
                        else:
                            if X.shape[1]:
                                _look_through(layout.dofmap, copy, values, later)
                            _collect(rows, values, part, layout, copy, owners)
                        change_basis(layout.matrix, vectors(table), raw, modal)
                    execute(program, code, table, program.nshared)
                    width = count if in_order else 1
                    for k in range(0, count, width):
                        store_lanes(table, outputs[k], width, results, ids, stride, place + k)
                    for lane in range(min(LANES, stop - first) if lost else 0):
                        for k in range(count if owners[lane] < 0 else 0):
                            results[(first + lane) * stride + place + k] = np.nan


@jit
def scatter(
    job: Job, coefficients: Reals, weights: Floats, scratch: Floats, start: int, stop: int
) -> None:
    """The transpose of :func:`gather`, added to the coefficients."""
    program, code, (_, cells, X), layout, steps = job
    table, ids, owners = split_workspace(scratch)
    batch, parts, _, nentries, npartials = weights.shape
    nmodal, outputs, lanes = len(program.outputs), program.outputs, vectors(table)
    raw = len(table) - layout.matrix.shape[1]
    modal = raw - nmodal
    rows = table.reshape(-1)[(raw if len(layout.matrix) else modal) * LANES :]
    for first in range(start, stop, LANES):
        _begin(job, table, ids, owners, first, stop)
        later = cells[first + LANES : stop]
        for member in range(batch):
            for part in range(parts):
                given, stride = weights[member, part], nentries * npartials
                for target in range(len(layout.targets)):
                    place, copy = layout.targets[target, 0] * npartials, layout.targets[target, 1]
                    load_lanes(
                        table, 1 + program.ninputs, program.nlinear, given, ids, stride, place
                    )
                    execute(program, code, table, program.nshared)
                    for k in range(nmodal):
                        lanes[modal + k] = lanes[outputs[k]]
                    if len(layout.dofmap) == 0:
                        values, shift = coefficients[member * parts + part], copy * nmodal
                        _look_ahead(values, values.shape[1], shift, nmodal, later)
                        add_lanes(table, modal, nmodal, values, owners, values.shape[1], shift)
                        continue
                    change_basis(layout.matrix.T, lanes, modal, raw)
                    values = coefficients[member]
                    if X.shape[1] and not steps.stride:
                        _look_through(layout.dofmap, copy, values, later)
                    _distribute(rows, values[:, part], job, copy, owners, first)
