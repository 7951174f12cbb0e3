"""Correct a solution until it is right to rounding, in each of its fields."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from dolfinx_nn._space import Floats, Ints

_TARGET = 1e-12
_SLOW = 0.1
_MAX_STEPS = 40
_TINY = 1e-290
# Corrections that stay above this fraction of the solution are no rounding errors of a regular
# system. For a singular one they are about as large as the solution.
NOISE = 1e-5


class Uncertainty(NamedTuple):
    """The error that is left, relative to its own field and to the largest field."""

    by_field: float
    overall: float


class Fields:
    """The owned DOFs of each sub-space of a mixed space. Their units may differ."""

    def __init__(self, V: fem.FunctionSpace) -> None:
        owned = V.dofmap.index_map.size_local * V.dofmap.index_map_bs
        self.comm = V.mesh.comm
        self.dofs: list[Ints | slice] = [slice(None)]
        if V.ufl_element().is_mixed:
            listed = (np.unique(V.sub(i).dofmap.list) for i in range(V.num_sub_spaces))
            self.dofs = [dofs[dofs < owned] for dofs in listed]

    def sizes(self, x: Floats) -> Floats:
        """The largest magnitude in each field, or infinity. Collective."""
        sizes = np.array([np.abs(x[dofs]).max(initial=0.0) for dofs in self.dofs])
        sizes[np.isnan(sizes)] = np.inf
        self.comm.Allreduce(MPI.IN_PLACE, sizes, MPI.MAX)
        return sizes


def refine(
    x: Floats,
    correction: Callable[[Floats], Floats],
    refresh: Callable[[], bool],
    fields: Fields,
    floor: float = 0.0,
    last_step: Floats | None = None,
) -> Uncertainty:
    """Add corrections to ``x`` for as long as they shrink. Collective.

    Args:
        x: The owned entries, which are changed.
        correction: Gives the next step, from a factorisation that may be of a nearby matrix.
        refresh: Factorises the present matrix, and says whether that changed anything.
        fields: The fields of ``x``.
        floor: The size below which a field counts as zero.
        last_step: The correction that led to ``x``, if it came from the same factorisation.
    """
    previous, refreshed = None if last_step is None else fields.sizes(last_step), np.inf
    for _ in range(_MAX_STEPS):
        step = correction(x)
        x += step
        sizes, scales = fields.sizes(step), fields.sizes(x)
        if not np.isfinite(scales).all():
            return Uncertainty(np.inf, np.inf)
        scales = np.maximum(scales, max(floor, _TINY))
        now = (sizes / scales).max()
        rate = 1.0 if previous is None else now / max((previous / scales).max(), now, _TINY)
        if now * rate <= _TARGET:
            return Uncertainty(_TARGET, _TARGET)
        if previous is not None and rate > _SLOW:
            if now <= 1e3 * _TARGET or now > refreshed / 2 or not refresh():
                sizes = np.maximum(sizes, previous)
                break
            previous, refreshed = None, now
        else:
            previous = sizes
    return Uncertainty((sizes / scales).max(), sizes.max() / scales.max())
