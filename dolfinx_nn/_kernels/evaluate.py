"""Evaluate fields at located points, and the transpose of that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dolfinx_nn._cells.interpreter import Program
from dolfinx_nn._cells.programs import Shape, field_program, identity_program
from dolfinx_nn._kernels.jit import inline, jit
from dolfinx_nn._kernels.newton import run
from dolfinx_nn._kernels.simd import LANES, aligned_zeros, prefetch, vectors
from dolfinx_nn._kernels.tables import Index, height, packed
from dolfinx_nn._kernels.threads import in_chunks, workers
from dolfinx_nn._space import Block, Floats, Ints

Reals = npt.NDArray[np.floating[Any]]
_U = np.uint64
_NO_MATRIX, _NO_DOFMAP = np.empty((0, 0)), np.empty((0, 0, 0), np.int32)
_AHEAD = 16


class Plan(NamedTuple):
    """One block of a space, prepared for evaluation.

    Attributes:
        degree: Its polynomial degree.
        dofmap: ``(ncells, ncomponents, nmodes)`` positions in the coefficients.
        matrix: From DOF values to modal coefficients. Empty where they are the same.
        targets: ``(n, 2)``: an entry of the flattened value, and the component that gives it.
    """

    degree: int
    dofmap: Ints
    matrix: Floats
    targets: Ints


def plan(block: Block, first: int, components: tuple[int, ...]) -> Plan:
    """Prepare the block whose stored components are numbered from ``first``."""
    dofmap, matrix = block.dofmap, block.element.matrix
    if np.count_nonzero(matrix) == len(matrix) == np.count_nonzero(matrix == 1.0):
        dofmap, matrix = dofmap.take(matrix.argmax(axis=1), axis=2), _NO_MATRIX
    targets = [(entry, stored - first) for entry, stored in enumerate(components)]
    own = [target for target in targets if 0 <= target[1] < dofmap.shape[1]]
    return Plan(block.element.degree, dofmap, matrix, np.array(own, np.int64).reshape(-1, 2))


def evaluate(
    index: Index,
    shape: Shape,
    block: Plan,
    order: int,
    cells: Ints,
    X: Floats,
    coefficients: Reals,
    out: Floats,
    transposed: bool = False,
) -> None:
    """Write one block's derivatives of some order into ``out``, and NaN for points with no cell.

    Args:
        index: The mesh.
        shape: Its kind.
        block: The block.
        order: The order of the derivatives; 0 for values.
        cells: ``(n,)`` the points' cells.
        X: ``(n, tdim)`` their reference coordinates.
        coefficients: ``(batch, ndofs, parts)``, where complex numbers have two parts.
        out: ``(batch, n, entries of the value, partial derivatives, parts)``.
        transposed: Go the other way: add the product of the transpose and ``out`` to float64
            ``coefficients``.
    """
    geometry = index.frames if shape.affine else index.maps
    program = packed(field_program, shape, block.degree, order, transposed)
    ncells, ncomponents, nmodes = block.dofmap.shape
    if len(cells) < 2 * ncells or len(cells) < 8 * LANES:
        _sweep(program, geometry, block, cells, X, coefficients, out, transposed)
        return

    # With several points in each cell, it pays to write down all cells' modal coefficients first.
    batch, _, parts = coefficients.shape
    modal = (np.zeros if transposed else np.empty)((batch, ncells, ncomponents, nmodes, parts))
    flat = modal.reshape(batch, ncells * ncomponents * nmodes, parts)
    each = block._replace(targets=np.arange(ncomponents).repeat(2).reshape(-1, 2))
    everywhere = np.arange(ncells, dtype=np.int32), np.empty((ncells, 0))
    stages = [
        (packed(identity_program, nmodes), geometry, each, *everywhere, coefficients, modal),
        (program, geometry, Plan(0, _NO_DOFMAP, _NO_MATRIX, block.targets), cells, X, flat, out),
    ]
    for stage in stages[:: -1 if transposed else 1]:
        _sweep(*stage, transposed, ncomponents)


def _sweep(
    program: Program,
    geometry: Floats,
    block: Plan,
    cells: Ints,
    X: Floats,
    coefficients: Reals,
    out: Floats,
    transposed: bool,
    ncomponents: int = 0,
) -> None:
    """Run a kernel over all points. Without a dofmap, the coefficients come cell by cell."""
    cost = len(coefficients) * len(block.targets) * (len(program.weights) + block.matrix.size)
    grain = min(max(400_000 // (cost + 1) // LANES, 1) * LANES, 4096)
    sums = [coefficients]
    if transposed:
        # Each thread has its own sums, unless clearing those is the greater part of the work.
        if coefficients.shape[1] > 8 * len(cells):
            grain = max(grain, len(cells))
        sums += [np.zeros_like(coefficients) for _ in range(workers(len(cells), grain) - 1)]

    def work(worker: int, start: int, stop: int) -> None:
        spare = 2 * len(program.outputs) if transposed else len(block.matrix)
        table = aligned_zeros(height(program) + spare, LANES)
        (_scatter if transposed else _gather)(
            program,
            geometry,
            block.dofmap,
            block.matrix,
            block.targets,
            ncomponents,
            cells,
            X,
            sums[worker if transposed else 0],
            out,
            table,
            start,
            stop,
        )

    in_chunks(work, len(cells), grain)
    for more in sums[1:]:
        coefficients += more


@inline
def place(program: Program, geometry: Floats, cell: int, X: Floats, values: Any) -> None:
    """Fill in a field program's inputs for one point."""
    for axis in range(len(X)):
        values[_U(1 + axis)] = X[axis]
    for i in range(min(program.ninputs - len(X), geometry.shape[1])):
        values[_U(1 + len(X) + i)] = geometry[_U(cell), i]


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
    geometry: Floats,
    cells: Ints,
    X: Floats,
    table: Floats,
    first: int,
    count: int,
) -> None:
    """Compute the rows that all components share, for the points from ``first``."""
    for lane in range(LANES):
        table[0, lane] = 1.0
    if program.ninputs > X.shape[1]:
        width, used = geometry.shape[1], program.ninputs - X.shape[1]
        for lane in range(count):
            p = _U(first + lane)
            for line in range(0, used + 7, 8):
                ahead = cells[_U(min(first + lane + LANES, len(cells) - 1))]
                prefetch(geometry, ahead * width + min(line, used - 1))
            if cells[p] >= 0:
                place(program, geometry, cells[p], X[p], table[:, lane])
    else:
        for axis in range(min(X.shape[1], program.ninputs)):
            for lane in range(count):
                table[1 + axis, lane] = X[_U(first + lane), axis]
    run(program, vectors(table), 0, program.nshared)


@inline
def _look_ahead(
    dofmap: Ints, cells: Ints, values: Reals, p: int, width: int, component: int, nmodes: int
) -> None:
    """Start loading the coefficients of a later point, and the dofmap of a still later one."""
    last = len(cells) - 1
    cell = max(cells[_U(min(p + _AHEAD, last))], 0)
    if len(dofmap) == 0:
        start = (cell * width + component) * nmodes * values.shape[1]
        for line in range(0, min(nmodes, 64) + 7, 8):
            prefetch(values, start + min(line, nmodes - 1))
    elif len(values) > 1 << 15:
        for mode in range(nmodes):
            prefetch(values, dofmap[_U(cell), _U(component), mode] * values.shape[1])
        cell = cells[_U(min(p + 2 * _AHEAD, last))]
        start = (cell * dofmap.shape[1] + component) * nmodes
        for line in range(0, nmodes + 15, 16):
            prefetch(dofmap, start + min(line, nmodes - 1))


@jit
def _gather(
    program: Program,
    geometry: Floats,
    dofmap: Ints,
    matrix: Floats,
    targets: Ints,
    width: int,
    cells: Ints,
    X: Floats,
    coefficients: Reals,
    out: Floats,
    table: Floats,
    start: int,
    stop: int,
) -> None:
    nmodes, modal = program.nlinear, 1 + program.ninputs
    raw = len(table) - nmodes if len(matrix) else modal
    rows = table.reshape(-1)[raw * LANES :]
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        _begin(program, geometry, cells, X, table, first, count)
        for job in range(len(coefficients) * len(targets) * out.shape[4]):
            rest, part = divmod(job, out.shape[4])
            member, target = divmod(rest, len(targets))
            entry, component = targets[target, 0], targets[target, 1]
            values = coefficients[member]
            for lane in range(count):
                cell = cells[_U(first + lane)]
                if cell < 0:
                    continue
                _look_ahead(dofmap, cells, values, first + lane, width, component, nmodes)
                if len(dofmap):
                    dofs = dofmap[_U(cell), _U(component)]
                    for mode in range(nmodes):
                        rows[_U(mode * LANES + lane)] = values[_U(dofs[mode]), _U(part)]
                else:
                    base = (cell * width + component) * nmodes
                    for mode in range(nmodes):
                        rows[_U(mode * LANES + lane)] = values[_U(base + mode), _U(part)]
            change_basis(matrix, vectors(table), raw, modal)
            run(program, vectors(table), program.nshared, len(program.rows))
            for k in range(len(program.outputs)):
                result = table[program.outputs[k]]
                for lane in range(count):
                    p = _U(first + lane)
                    value = result[lane] if cells[p] >= 0 else np.nan
                    out[_U(member), p, _U(entry), k, _U(part)] = value


@jit
def _scatter(
    program: Program,
    geometry: Floats,
    dofmap: Ints,
    matrix: Floats,
    targets: Ints,
    width: int,
    cells: Ints,
    X: Floats,
    coefficients: Reals,
    weights: Floats,
    table: Floats,
    start: int,
    stop: int,
) -> None:
    nmodes, outputs = len(program.outputs), program.outputs
    modal, raw = len(table) - 2 * nmodes, len(table) - nmodes
    rows = table.reshape(-1)[(raw if len(matrix) else modal) * LANES :]
    lanes = vectors(table)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        _begin(program, geometry, cells, X, table, first, count)
        for job in range(len(coefficients) * len(targets) * weights.shape[4]):
            rest, part = divmod(job, weights.shape[4])
            member, target = divmod(rest, len(targets))
            entry, component = targets[target, 0], targets[target, 1]
            values = coefficients[member]
            for k in range(program.nlinear):
                given = table[1 + program.ninputs + k]
                for lane in range(count):
                    given[lane] = weights[_U(member), _U(first + lane), _U(entry), k, _U(part)]
            run(program, lanes, program.nshared, len(program.rows))
            for mode in range(nmodes):
                lanes[modal + mode] = lanes[outputs[mode]]
            change_basis(matrix.T, lanes, modal, raw)
            for lane in range(count):
                cell = cells[_U(first + lane)]
                if cell < 0:
                    continue
                _look_ahead(dofmap, cells, values, first + lane, width, component, nmodes)
                if len(dofmap):
                    dofs = dofmap[_U(cell), _U(component)]
                    for mode in range(nmodes):
                        values[_U(dofs[mode]), _U(part)] += rows[_U(mode * LANES + lane)]
                else:
                    base = (cell * width + component) * nmodes
                    for mode in range(nmodes):
                        values[_U(base + mode), _U(part)] += rows[_U(mode * LANES + lane)]
