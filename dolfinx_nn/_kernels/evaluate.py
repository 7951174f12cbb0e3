"""Evaluate fields at located points, and the transpose of that."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dolfinx_nn._cells.programs import Shape, field_program, identity_program
from dolfinx_nn._kernels.lanes import Reals, gather, scatter
from dolfinx_nn._kernels.simd import LANES, workspace
from dolfinx_nn._kernels.tables import Index, height, packed
from dolfinx_nn._kernels.threads import in_chunks, workers
from dolfinx_nn._kernels.unrolled import unrolled
from dolfinx_nn._space import Block, Floats, Ints

_NO_MATRIX, _NO_DOFMAP = np.empty((0, 0)), np.empty((0, 0, 0), np.int32)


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
        out: ``(batch, parts, n, entries of the value, partial derivatives)``.
        transposed: Go the other way: add the product of the transpose and ``out`` to float64
            ``coefficients``.
    """
    geometry = index.frames if shape.affine else index.maps
    recipe = field_program, shape, block.degree, order, transposed
    ncells, ncomponents, nmodes = block.dofmap.shape
    if ncells == 0:
        if not transposed:
            out.fill(np.nan)
    elif len(cells) < 2 * ncells or len(cells) < 8 * LANES:
        _sweep(recipe, geometry, block, cells, X, coefficients, out, transposed)
    else:
        # With several points in each cell, it pays to write down all cells' modal coefficients.
        batch, _, parts = coefficients.shape
        modal = (np.zeros if transposed else np.empty)((batch, parts, ncells, ncomponents, nmodes))
        by_cell = modal.reshape(batch * parts, ncells, ncomponents * nmodes)
        each = block._replace(targets=np.arange(ncomponents).repeat(2).reshape(-1, 2))
        everywhere = np.arange(ncells, dtype=np.int32), np.empty((ncells, 0))
        direct = Plan(0, _NO_DOFMAP, _NO_MATRIX, block.targets)
        stages = [
            ((identity_program, nmodes), geometry, each, *everywhere, coefficients, modal),
            (recipe, geometry, direct, cells, X, by_cell, out),
        ]
        for stage in stages[:: -1 if transposed else 1]:
            _sweep(*stage, transposed)


def _sweep(
    recipe: tuple[Any, ...],
    geometry: Floats,
    block: Plan,
    cells: Ints,
    X: Floats,
    coefficients: Reals,
    out: Floats,
    transposed: bool,
) -> None:
    """Run a kernel over all points, with the program that a function and its arguments make."""
    program, n = packed(*recipe), len(cells)
    jobs = out.shape[0] * out.shape[1] * len(block.targets)
    # Unrolled code repeats for each job what the interpreter computes once for all.
    code = unrolled(n, *recipe) if jobs <= 4 and len(program.rows) else 0
    rows = height(program) + (2 * len(program.outputs) if transposed else len(block.matrix))
    cost = jobs * (len(program.weights) + block.matrix.size)
    grain = min(max(4_000_000 // (cost + 1) // LANES, 1) * LANES, 8192)
    sums = [coefficients]
    if transposed:
        # Each thread has its own sums, unless clearing those is the greater part of the work.
        if coefficients.shape[1] > 8 * n:
            grain = max(grain, n)
        sums += [np.zeros_like(coefficients) for _ in range(workers(n, grain) - 1)]
    kernel = scatter if transposed else gather

    def work(worker: int, start: int, stop: int) -> None:
        own, scratch = sums[worker if transposed else 0], workspace(rows)
        kernel(program, code, geometry, *block[1:], cells, X, own, out, scratch, start, stop)

    in_chunks(work, n, grain)
    for more in sums[1:]:
        coefficients += more
