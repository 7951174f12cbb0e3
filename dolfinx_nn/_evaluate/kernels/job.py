"""What one run of a kernel reads."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from dolfinx_nn._evaluate.kernels.plan import Layout
from dolfinx_nn._space import Floats, Ints
from dolfinx_nn._symbolic.interpreter import Program

Reals = npt.NDArray[np.floating[Any]]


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
