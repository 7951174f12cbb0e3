"""Evaluate fields at located points, and the transpose of that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dolfinx_nn._evaluate.lanes import Reals, gather, scatter
from dolfinx_nn._evaluate.products import multiply
from dolfinx_nn._geometry.geometry import Geometry
from dolfinx_nn._jit.simd import LANES, workspace
from dolfinx_nn._jit.threads import in_chunks, workers
from dolfinx_nn._jit.unrolled import unrolled
from dolfinx_nn._search.tables import height, packed
from dolfinx_nn._space import Block, Floats, Ints
from dolfinx_nn._symbolic.programs import field_program, identity_program

_MOST_TABULATED = 1 << 26
_NO_MATRIX, _NO_DOFMAP = np.empty((0, 0)), np.empty((0, 0, 0), np.int32)


class Plan(NamedTuple):
    """One block of a space, prepared for evaluation.

    Attributes:
        degree: Its polynomial degree.
        dofmap: ``(ncells, ncomponents, nmodes)`` positions in the coefficients.
        matrix: From DOF values to modal coefficients. Empty where they are the same.
        targets: ``(n, 2)``: an entry of the flattened value, and the component that gives it.
        weights: If the dofmap has a row for each of some points instead: the ``(n, nmodes)``
            values of the basis functions there.
    """

    degree: int
    dofmap: Ints
    matrix: Floats
    targets: Ints
    weights: Floats | None = None


def plan(block: Block, first: int, components: tuple[int, ...]) -> Plan:
    """Prepare the block whose stored components are numbered from ``first``."""
    dofmap, matrix = block.dofmap, block.element.matrix
    if np.count_nonzero(matrix) == len(matrix) == np.count_nonzero(matrix == 1.0):
        dofmap, matrix = dofmap.take(matrix.argmax(axis=1), axis=2), _NO_MATRIX
    targets = [(entry, stored - first) for entry, stored in enumerate(components)]
    own = [target for target in targets if 0 <= target[1] < dofmap.shape[1]]
    return Plan(block.element.degree, dofmap, matrix, np.array(own, np.int64).reshape(-1, 2))


def for_reuse(geometry: Geometry, block: Plan, cells: Ints, X: Floats) -> Plan:
    """Tabulate the basis at fixed points, where reading it back is faster than computing it."""
    ncells, ncomponents, nmodes = block.dofmap.shape
    crowded = nmodes > 6 and len(cells) >= 2 * ncells
    if ncells == 0 or crowded or len(cells) * ncomponents * nmodes > _MOST_TABULATED:
        return block
    modal = np.empty((1, 1, len(cells), 1, nmodes))
    unit = Plan(0, np.zeros((ncells, 1, 1), np.int32), _NO_MATRIX, np.zeros((1, 2), np.int64))
    recipe = field_program, geometry.kind, block.degree, 0, True
    _sweep(recipe, geometry.inverse_jacobians, unit, cells, X, np.ones((1, 1, 1)), modal, False)
    weights = modal[0, 0, :, 0] @ block.matrix if block.matrix.size else modal[0, 0, :, 0]
    return block._replace(dofmap=block.dofmap.take(cells, axis=0), weights=weights)


def evaluate(
    geometry: Geometry,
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
        geometry: The cells.
        block: The block.
        order: The order of the derivatives; 0 for values.
        cells: ``(n,)`` the points' cells.
        X: ``(n, tdim)`` their reference coordinates.
        coefficients: ``(batch, ndofs, parts)``, where complex numbers have two parts.
        out: ``(batch, parts, n, entries of the value, partial derivatives)``.
        transposed: Go the other way: add the product of the transpose and ``out`` to float64
            ``coefficients``.
    """
    if block.weights is not None:
        given = block.dofmap, block.weights, block.targets, (0,) * min(block.weights.shape[1], 7)

        def work(own: Reals, start: int, stop: int) -> None:
            multiply(*given, cells, own, out, transposed, start, stop)

        _in_threads(work, len(cells), 1 << 16, coefficients, transposed)
        return
    table = geometry.inverse_jacobians if geometry.kind.affine else geometry.maps
    recipe = field_program, geometry.kind, block.degree, order, transposed
    ncells, ncomponents, nmodes = block.dofmap.shape
    if ncells == 0:
        if not transposed:
            out.fill(np.nan)
    elif len(cells) < 2 * ncells or len(cells) < 8 * LANES:
        _sweep(recipe, table, block, cells, X, coefficients, out, transposed)
    else:
        # With several points in each cell, it pays to write down all cells' modal coefficients.
        batch, _, parts = coefficients.shape
        modal = (np.zeros if transposed else np.empty)((batch, parts, ncells, ncomponents, nmodes))
        by_cell = modal.reshape(batch * parts, ncells, ncomponents * nmodes)
        each = block._replace(targets=np.arange(ncomponents).repeat(2).reshape(-1, 2))
        everywhere = np.arange(ncells, dtype=np.int32), np.empty((ncells, 0))
        direct = Plan(0, _NO_DOFMAP, _NO_MATRIX, block.targets)
        stages = [
            ((identity_program, nmodes), table, each, *everywhere, coefficients, modal),
            (recipe, table, direct, cells, X, by_cell, out),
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
    kernel = scatter if transposed else gather

    def work(own: Reals, start: int, stop: int) -> None:
        kernel(
            program, code, geometry, *block[1:4], cells, X, own, out, workspace(rows), start, stop
        )

    _in_threads(work, n, grain, coefficients, transposed)


def _in_threads(
    work: Callable[[Reals, int, int], None], n: int, grain: int, coefficients: Reals, adding: bool
) -> None:
    """Call ``work(coefficients, start, stop)`` on all points. Adding threads get own sums."""
    if n <= grain:
        return work(coefficients, 0, n)
    sums = [coefficients]
    if adding:
        # With few points, clearing more sums would be the greater part of the work.
        grain = n if coefficients.shape[1] > 8 * n else grain
        sums += [np.zeros_like(coefficients) for _ in range(workers(n, grain) - 1)]
    in_chunks(lambda worker, *chunk: work(sums[worker if adding else 0], *chunk), n, grain)
    for more in sums[1:]:
        coefficients += more
