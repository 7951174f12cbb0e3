"""The solves of one adaptive run, and what each shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from dolfinx import fem
from tqdm import tqdm

from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.space import Floats, Ints
from dolfinx_nn._core.symbolic.tabulate import images
from dolfinx_nn._fenics.adapt import degrees, norms
from dolfinx_nn._fenics.adapt.indicators import Indicators, indicators
from dolfinx_nn._fenics.adapt.meshes import Mesher
from dolfinx_nn._fenics.adapt.norms import Norm, SubField
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.result import Step
from dolfinx_nn._fenics.adapt.strategy import Strategy
from dolfinx_nn._fenics.convert.api import to_torch
from dolfinx_nn._fenics.refine.driver import Refinement
from dolfinx_nn._models.network import Network


class Solution(NamedTuple):
    """The user's solution on a plan. Cell ``i`` of its mesh is the graded cell ``places[i]``."""

    degree: int
    refinement: Refinement
    places: Ints
    function: fem.Function
    network: Network


class Trial(NamedTuple):
    """A solve of one degree more than ``degree``, which tells the errors at ``degree``."""

    plan: Plan
    degree: int
    network: Network
    fields: list[SubField]
    sizes: Floats
    places: Ints
    found: Indicators
    strategy: Strategy

    @property
    def centres(self) -> Floats:
        """Those of the graded cells, in the body as it is curved."""
        mesh = self.network.space.mesh
        width = self.plan.base.width
        centres = images(mesh, np.full((1, width - 1), 1 / width)).reshape(-1, mesh.gdim)
        return centres[np.argsort(self.places)]

    def cells_at(self, x: Floats) -> Ints:
        """The graded cells that hold some points of the body."""
        # Rounding may put a point of a thin cell outside.
        points = self.network.search(torch.from_numpy(x), Outside("nearest"))
        return self.places[points.cells.numpy()]

    def dofs(self, plan: Plan, degree: int) -> float:
        """Those of another solve. They are exact for Lagrange elements of one degree."""
        ratio = plan.nodes(degree) / self.plan.nodes(self.degree + 1)
        return ratio * self.network.coefficients.numel()

    def lowest_degree(self, goal: float) -> int:
        """The lowest that should have this error on the same mesh, or else its own."""
        degree = self.degree
        while degree > degrees.LOWEST and self.strategy.estimate_at(degree - 1) < goal:
            degree -= 1
        return degree


class Solves:
    """Calls the user's solver on plans. All is collective.

    Attributes:
        coarse: The plan of the user's mesh.
        history: A step for each solve that has been recorded.
        had_thin_cells: Whether any trial had them.
    """

    def __init__(
        self,
        solve: Callable[[Refinement, int], fem.Function],
        mesher: Mesher,
        norm: Norm | Sequence[Norm | None],
        bar: tqdm,
    ) -> None:
        self._solve = solve
        self._mesher = mesher
        self._norm = norm
        self._bar = bar
        self.comm = mesher.comm
        self.coarse = mesher.coarse
        self.history: list[Step] = []
        self.had_thin_cells = False

    def solution(self, plan: Plan, degree: int) -> Solution:
        """Solve. The caller records it, once its error is known."""
        refinement, places = self._mesher.build(plan)
        u = self._solve(refinement, degree)
        return Solution(degree, refinement, places, u, to_torch(u))

    def trial(self, plan: Plan, degree: int, before: Trial | None = None) -> Trial:
        """Solve at one degree more, and estimate. The change from ``before`` calibrates layers."""
        self.had_thin_cells |= plan.has_thin_cells
        solution = self.solution(plan, degree + 1)
        net = solution.network
        places = solution.places
        fields = norms.sub_fields(solution.function.function_space, self._norm)
        sizes = norms.sizes(self.comm, net, fields)
        found = indicators(self.comm, net, fields, sizes, places)
        changes = None
        if before is not None and plan.layers.any():
            _, in_cells = norms.distances(self.comm, net, before.network, fields, sizes)
            changes = (in_cells[np.argsort(places)] ** found.power).sum(axis=1)
        strategy = Strategy(plan, degree, found, changes)
        self.record(solution, strategy.estimate_at(degree + 1), is_checked=False)
        return Trial(plan, degree, net, fields, sizes, places, found, strategy)

    def distances(self, trial: Trial, net: Network) -> Floats:
        """The relative distance of each sub-field of a network from a trial on a finer mesh."""
        distances, _ = norms.distances(self.comm, trial.network, net, trial.fields, trial.sizes)
        is_max = [field.norm == "max" for field in trial.fields]
        if not any(is_max):
            return distances
        # A maximum may lie at a vertex of either mesh.
        return np.maximum(distances, self.on_own_cells(trial, net) * is_max)

    def on_own_cells(self, trial: Trial, net: Network) -> Floats:
        """The same distances, by a dense rule on the network's cells."""
        nets = net, trial.network
        return norms.distances(self.comm, *nets, trial.fields, trial.sizes, is_dense=True)[0]

    def in_cells(self, finer: Trial, coarser: Trial) -> Floats:
        """The distance of two trials in each graded cell of the finer, like ``found.errors``."""
        nets = finer.network, coarser.network
        _, distances = norms.distances(self.comm, *nets, finer.fields, finer.sizes)
        return (distances[np.argsort(finer.places)] ** finer.found.power).sum(axis=1)

    def change(self, finer: Trial, coarser: Trial) -> float:
        """The largest of those between two trials."""
        return float(self.distances(finer, coarser.network).max())

    def record(self, solution: Solution, error: float, is_checked: bool) -> None:
        """Add a step to the history and to the progress bar."""
        net = solution.network
        degree = solution.degree
        dofs = net.coefficients.numel()
        self.history.append(Step(degree, net.space.mesh.ncells, dofs, error, is_checked))
        self._bar.set_postfix_str(f"degree {degree}, {dofs:,} DOFs, error {error:.1e}", False)
        self._bar.update()
