"""The parts of a surrogate, from the modes that the greedy method has found."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from dolfinx_nn._dolfinx.convert.extract import extract
from dolfinx_nn._dolfinx.reduce.candidates import gathered
from dolfinx_nn._dolfinx.reduce.family import Family
from dolfinx_nn._dolfinx.reduce.reduction import Reduced
from dolfinx_nn._dolfinx.reduce.solutions import Solutions
from dolfinx_nn._dolfinx.reduce.space import ReducedSpace
from dolfinx_nn._dolfinx.reduce.survey import Compression, Survey
from dolfinx_nn._mpi.collectives import raise_together
from dolfinx_nn._mpi.gather import join
from dolfinx_nn._space import Floats
from dolfinx_nn._surrogates.galerkin import GalerkinBranch, Solver
from dolfinx_nn._surrogates.moving import displacement_network
from dolfinx_nn._surrogates.parts import History, Parts

_ANCHORS = 500


class Result(NamedTuple):
    """A branch, and the largest estimate of its error.

    Attributes:
        modes: ``(k, n)``: those that it weights, from the first ``n`` of the space.
        scales: ``(n,)``: the factors that those have here.
    """

    branch: GalerkinBranch
    modes: Floats
    scales: Floats
    worst: float


def branch(reduced: Reduced, survey: Survey, found: Compression, floor: float) -> GalerkinBranch:
    """The branch of the best modes. Newton's method starts from the surveyed solutions."""
    whole = reduced.solver
    kept = _ANCHORS if whole.equations.nonlinear else 0
    anchors = whole.scaling(torch.from_numpy(survey.mu[:kept])).numpy()
    solver = Solver(whole.data, whole.equations, whole.scaling, anchors, survey.weights[:kept])
    lifts, membership = (table.numpy() for table in reduced.norms)
    return GalerkinBranch(
        solver.projected(found.modes),
        found.size,
        lifts=lifts,
        membership=np.square(found.modes) @ membership,
        floor=np.array([floor]),
    )


def parts(family: Family, space: ReducedSpace, solutions: Solutions, result: Result) -> Parts:
    """Gather the modes on all ranks. Collective."""
    comm, n, mu = family.comm, len(result.scales), torch.from_numpy(solutions.mu)
    modes = np.vstack([space.lifts, result.modes * result.scales @ space.vectors[:n]])
    with raise_together(comm):
        part = extract(family.unknown, family.equation.bcs)
    trunk = join(comm, replace(part, coefficients=np.ascontiguousarray(modes[:, : space.owned])))
    assert trunk is not None
    displacement = None
    if family.variables.moves:
        moves = gathered(comm, family.nodes[:, : part.nodes.owned * trunk.gdim]).copy()
        moves[0] = 0.0
        displacement = displacement_network(trunk, moves)
    weights = [
        family.lifts.values(mu, mu[:, :0]).numpy(),
        solutions.coordinates[:, :n] / result.scales @ result.modes.T,
        family.sampler.weights(solutions.mu),
    ]
    history = History(solutions.mu, np.hstack(weights), solutions.count, None, result.worst)
    return Parts(trunk, result.branch, family.ranges.scaling, history, displacement)
