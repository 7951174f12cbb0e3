"""The degrees that an adaptive run starts at, and may change to."""

import math

from dolfinx_nn._fenics.adapt.plan import Plan

PER_DIGIT = 1.5
"""In the layers around a singularity, so many more degrees divide the error by ten."""
LOWEST = 2
"""Mixed elements, such as Taylor-Hood, need at least this degree."""
LOWEST_USUAL = 3
"""At lower degrees, the decay of a cell's expansion does not show whether the field is smooth."""
HIGHEST_USUAL = {1: 11, 2: 11, 3: 7}
"""For each dimension. Beyond it, compiling and assembling cost more than the DOFs that it saves."""
LARGEST_STEP = 2
"""The decay of an expansion predicts the error for so many more degrees."""
REACH = 100
"""The degree changes once the error is within this factor of the goal, about what two can gain."""
ABOVE_USUAL = 3
"""A smooth field may get so many degrees more than the usual one."""
HIGHEST = 12
"""The check has one more. At 14, FFCx's rounding of its tables costs a Poisson solve 5e-8."""
FIRST_NODES = 20_000
"""On a mesh that is fine already, the first degree gives at most so many nodes."""
ROOM = 8
"""It also leaves the DOFs room to grow by this factor."""


def usual(tol: float, tdim: int) -> int:
    """The degree at which the layers around a singularity have about this error."""
    degree = round(1 - PER_DIGIT * math.log10(tol))
    return min(max(degree, LOWEST_USUAL), HIGHEST_USUAL[tdim])


def first(coarse: Plan, tol: float, max_dofs: int) -> int:
    """The usual degree, or less on a mesh that is fine already."""
    degree = usual(tol, coarse.base.width - 1)
    while degree > LOWEST and coarse.nodes(degree) > min(FIRST_NODES, max_dofs / ROOM):
        degree -= 1
    return degree


def choices(degree: int, usual: int) -> range:
    """The degrees that may follow this one."""
    return range(degree, min(degree + LARGEST_STEP, usual + ABOVE_USUAL, HIGHEST) + 1)
