"""The bisections and layers that should reach an error with the fewest cells.

Each base cell can be halved again and again, and each target can get more and more layers. This
module predicts the error after each of those steps, and ``steps.py`` chooses among them.
"""

import numpy as np

from dolfinx_nn._core.space import Floats, Ints, Mask
from dolfinx_nn._fenics.adapt.base import SIGMA
from dolfinx_nn._fenics.adapt.indicators import SLOWEST_DECAY, TINY, Indicators
from dolfinx_nn._fenics.adapt.plan import Plan
from dolfinx_nn._fenics.adapt.steps import STEPS, Steps
from dolfinx_nn._fenics.adapt.targets import SLOW, SMOOTH_RATE, find_targets, inner_shares

FIRST_RATE = 0.4
"""By so much a layer is expected to lower the error, until that is seen. It holds for r^(2/3)."""
SLOWEST_RATE = 0.9
"""The same, if the error does not fall at all, as while a layer is thinner than the cells."""
FIRST_LAYERS = 2
"""A new target gets at most so many. After that they may grow by half, and by so many more."""
HIDDEN = 30
"""A cell shows at least this share's inverse of the error that its singularity or layer causes."""
THIN_HALVING = 0.7
"""The factor of a thin cell's error when its length is halved, which leaves it as thick."""
LEVEL = 0.1
"""An error is level along an edge with less than this share of its largest squared slope."""
TRUSTED = 30
"""Bisection aims at most this far below the present error, as larger errors pollute the cells."""
CLOSURE = 1.5
"""The cells that one bisection adds, with those that conformity needs."""
MOST_FACTOR = 3 * HIDDEN
"""A measured factor may exceed that guess, but not without bound, as it divides by a difference."""
WHOLE_LAYER = 0.9
"""A rate is measured only from a change of about a whole layer, not from what bisection adds."""
ROUGH = 0.9 * SLOWEST_DECAY
"""A decay this close to the slowest means that the cells do not resolve the field at all."""
DEGREE_GAIN = 1.5
"""At a singularity, one more degree is taken to divide the error by so much."""
HIDDEN_GAIN = 4
"""A finer plan lowers an error up to so many times more if its cells show only a part of it."""
TRIMMED = 3
"""One step takes away at most one in so many layers, and one more: rates hold only nearby."""
LARGEST_EXPONENT = 200
"""Predicted errors grow by at most exp of this, so that their sums cannot overflow."""
KINK_TAIL = 4
"""At a kink, squared errors fall like ``1 / degree²``, whose sum is twice the geometric series.

The rest is a margin for kinks that pass between the quadrature points.
"""
SUSPECT = 0.3
"""A cell whose degrees decay more slowly than this may hold a singular point."""
HIDDEN_IN_CELL = 20
"""Such a point can cause so many times the error that its cell shows."""
HIDDEN_PEAK = 300
"""The same in the maximum norm, as a cell shows only the mean of a narrow peak."""
STANDS_OUT = 5
"""The suspects are those cells whose error is within this factor of the largest among them."""
MOST_SUSPECTS = 3
"""For each dimension. More such cells are no single point, but a kink or an unresolved front."""
MOST_AT_PEAK = 10
"""The same in the maximum norm, where their neighbours are suspects too."""
DEEPER = 3
"""A check that looks deeper adds so many layers at a time. At a corner it may double them."""
DEEPEST_SEARCH = 16
"""It follows a growing error for so many layers, to about 1e-10 of a cell. Then rounding grows."""
HALVINGS_AT_POINT = 4
"""Two layers' worth. Elsewhere a prediction holds for about one halving of a cell's size."""


class Strategy:
    """What one solve says about the next.

    Attributes:
        estimate: Its relative error.
        inner_estimate: The part of that in the innermost cells, which touch a target.
        facet_estimate: The part of that at facets.
        outer_estimate: The part in all other cells.
    """

    def __init__(self, plan: Plan, degree: int, found: Indicators, changes: Floats | None) -> None:
        """``changes`` are the cells' distances from the solve before, like ``found.errors``."""
        self._plan = plan
        self._degree = degree
        self._found = found
        self._tdim = plan.base.width - 1
        self._targets = find_targets(plan, found)
        self._inner = inner_shares(plan, found, self._targets)
        self._outer = 1 - self._inner
        self._is_facet = plan.base.dimensions[self._targets.entities] == self._tdim - 1
        is_level = found.slopes.min(axis=1) < LEVEL * found.slopes.max(axis=1)
        is_level &= found.slopes.argmin(axis=1) != plan.edge_lengths.argmin(axis=1)
        self._is_across = plan.is_thin & is_level & (self._tdim == 2)
        following = self._by_target(self._errors(degree + 1))
        self._decays = following / np.maximum(self._by_target(found.errors), TINY)
        self._records, self._factors = self._learn(changes)
        at_targets = self._factors * self._records["error"]
        inner = at_targets.sum()
        self.facet_estimate = float(at_targets[self._is_facet].sum() ** (1 / found.power))
        outer = found.errors @ self._outer
        self.inner_estimate = float(inner ** (1 / found.power))
        self.outer_estimate = float(outer ** (1 / found.power))
        self.estimate = float((inner + outer) ** (1 / found.power))

    def estimate_at(self, degree: int) -> float:
        """The error of another degree on the same mesh."""
        errors = self._errors(degree)
        total = errors @ self._outer + self._factors @ self._by_target(errors)
        return float(total ** (1 / self._found.power))

    def tail_at(self, degree: int) -> float:
        """The same with all further degrees, which is far more where they decay slowly.

        A cell without layers may hold a kink, where they add up to more than a geometric series.
        """
        errors = self._errors(degree)
        decays = self._found.decays
        further = np.where(self._plan.is_graded, 1.0, KINK_TAIL) * decays / (1 - decays)
        outer = (errors * (1 + further)) @ self._outer
        return float((outer + self._factors @ self._by_target(errors)) ** (1 / self._found.power))

    @property
    def hidden(self) -> float:
        """The part of the error that singularities cause outside their own cells."""
        factors = (self._records["factor"] - 1) ** self._found.power
        return float(factors @ self._records["error"]) ** (1 / self._found.power)

    @property
    def shown_at_facets(self) -> float:
        """The sum of the errors of the innermost cells at facets, like ``found.errors``."""
        return float(self._records["error"][self._is_facet].sum())

    def across_layers(self, degree: int) -> float:
        """The part of the error that varies across thin triangles, which bisection cannot lower."""
        errors = (self._errors(degree) * self._outer)[self._is_across]
        return float(errors.sum() ** (1 / self._found.power))

    def size(self, degree: int, goal: float) -> float:
        """Roughly the nodes that this degree should need for this error."""
        steps = self._bisections(degree) | self._gradings(degree, self._targets.layers)
        goal **= self._found.power
        error, cells = steps.outcome(steps.price(goal))
        # What is out of reach counts like refinement everywhere, at the rate of a singularity.
        growth = (1 + cells / len(self._inner)) * max(error / goal, 1)
        return growth * self._plan.nodes(degree)

    def refined(self, degree: int, goal: float) -> Plan:
        """The next plan on the way to this error, for a solve of this degree."""
        power = self._found.power
        layers = self._targets.layers
        bisections = self._bisections(degree)
        gradings = self._gradings(degree, layers)
        steps = bisections | gradings
        price = steps.price(goal**power)
        safe_price = steps.price(max(goal, self.estimate / TRUSTED) ** power)
        halvings = bisections.taken(safe_price)
        if self.inner_estimate > max(self.outer_estimate, goal):
            price_of_rest = bisections.price((self.inner_estimate / HIDDEN**0.5) ** power)
            halvings = np.minimum(halvings, bisections.taken(price_of_rest))

        stands_out = self._factors * self._records["error"] > self._found.errors.max() / TRUSTED
        more = np.where(stands_out, gradings.taken(price), gradings.taken(safe_price))
        wanted = layers + np.minimum(more, layers // 2 + FIRST_LAYERS)
        is_point = self._plan.base.dimensions[self._targets.entities] == 0
        is_smooth = (self._records["rate"] < SMOOTH_RATE) & (layers <= FIRST_LAYERS)
        wanted[is_point & is_smooth & (layers > 0) & (more == 0)] = 0
        return _bisected(self._with_layers(wanted), halvings)

    def finer(self, degree: int, gain: float) -> Plan:
        """A plan whose error at this degree is so many times smaller, also where it is hidden."""
        power = self._found.power
        bisections = self._bisections(degree)
        halvings = bisections.taken(bisections.price((self.estimate / gain) ** power))
        errors = self._factors * self._records["error"]
        matters = errors * len(errors) > (self.estimate / HIDDEN) ** power
        gains = gain / DEGREE_GAIN * np.minimum(self._records["factor"], HIDDEN_GAIN)
        more = np.ceil(np.log(gains) / -np.log(self._records["rate"])).astype(int)
        more *= matters
        if self._tdim > 1:
            # A facet's error may have been put down to its vertex. The check adds further layers.
            more = np.where(self._is_facet, more.clip(self._targets.layers > 0, DEEPER), more)
        more = np.minimum(more, self._room())
        return _bisected(self._with_layers(self._targets.layers + more), halvings)

    def hiding_points(self, degree: int, tol: float) -> Mask:
        """The few graded cells in which a singular point may hide this error, or none."""
        plan = self._plan
        power = self._found.power
        # A vertex that this solve has just elected may be only near the point.
        is_new = (self._targets.layers == 0) & (plan.base.dimensions[self._targets.entities] == 0)
        is_free = np.append(is_new, True)[self._targets.of_cell]
        is_candidate = is_free & ~plan.graded_cells[1][plan.graded[1].parents]
        errors = is_candidate * self._errors(degree) ** (1 / power)
        if power == 2:
            scores = errors * (self._found.decays > SUSPECT**power)
            hidden = HIDDEN_IN_CELL
            most = MOST_SUSPECTS
        else:
            # The values' decay does not show a cusp. But their error falls slower than the size.
            errors = is_candidate * self._found.errors ** (1 / power)
            scores = errors * ~self._found.is_rounding / plan.diameters
            hidden = HIDDEN_PEAK
            most = MOST_AT_PEAK
        suspects = scores > scores.max() / STANDS_OUT
        may_matter = hidden * errors[suspects].max(initial=0) > tol
        return suspects & may_matter & (suspects.sum() <= most * self._tdim)

    def within_thin_layers(self, slow: float = SLOW) -> Plan | None:
        """The plan with more layers at the facets whose degrees decay more slowly than this.

        A layer of the solution may be thinner than the cells. In H1, its error grows like the root
        of their thinness until they resolve it.
        """
        room = np.clip(DEEPEST_SEARCH - self._targets.layers, 0, self._room())
        is_open = self._is_facet & (self._decays > slow**self._found.power)
        return self._deeper(is_open * np.minimum(room, DEEPER))

    def within_corners(self) -> Plan | None:
        """The plan with many more layers at the singular corners in 2D, and at the edges in 3D.

        The L2 norm needs them. With r^a, a corner's own cells have errors like ``h^(1 + a)``, but
        the error that it causes in the body falls only like ``h^(2 a)``.
        """
        is_corner = self._plan.base.dimensions[self._targets.entities] == self._tdim - 2
        layers = self._targets.layers
        more = np.minimum(np.maximum(layers, DEEPER), self._room())
        return self._deeper(is_corner * (layers > 0) * more)

    def _deeper(self, more: Ints) -> Plan | None:
        """The plan with so many more layers at the targets, unless that changes nothing."""
        return self._with_layers(self._targets.layers + more) if more.any() else None

    def trimmed(self, degree: int, goal: float) -> Plan:
        """The plan without the layers that this error does not need."""
        layers = self._targets.layers
        fewest = np.maximum(layers - layers // TRIMMED - 1, 0)
        gradings = self._gradings(degree, fewest)
        outer = float(self._errors(degree) @ self._outer)
        spare = max(goal**self._found.power - outer, 0)
        return self._with_layers(np.minimum(fewest + gradings.taken(gradings.price(spare)), layers))

    def _errors(self, degree: int) -> Floats:
        return self._found.with_degrees(degree - self._degree)

    def _learn(self, changes: Floats | None) -> tuple[np.ndarray, Floats]:
        """The targets' records after this solve, and the factors of their cells' errors.

        A singularity spreads its error far beyond the cells that show it. The change that the last
        layers have made to the solution measures by how much.
        """
        targets = self._targets
        power = self._found.power
        before = self._plan.gradings[targets.entities]
        records = before.copy()
        records["tried"] = targets.layers
        records["error"] = self._by_target(self._found.errors)
        records["around"] = np.maximum(self._by_patch(self._found.errors) - records["error"], 0)

        added = targets.layers - before["tried"]
        is_new = before["error"] == 0
        has_moved = (np.abs(added) > WHOLE_LAYER) & ~is_new
        old, new = (np.maximum(own["error"], TINY) ** (1 / power) for own in (before, records))
        rates = np.where(is_new, FIRST_RATE, before["rate"])
        rates[has_moved] = (new / old)[has_moved] ** (1 / added[has_moved])
        records["rate"] = np.clip(rates, SIGMA ** (self._degree + 1), SLOWEST_RATE)

        factors = np.maximum(before["factor"], 1)
        if changes is not None:
            has_fallen = has_moved & (added > 0) & (new < old)
            change = self._by_patch(changes)[has_fallen]
            # By the triangle inequality, the other layers may explain twice their own error.
            unexplained = np.maximum(change - 2**power * before["around"][has_fallen], 0)
            low, high = np.array([unexplained, change]) ** (1 / power) / (old - new)[has_fallen]
            factors[has_fallen] = np.clip(factors[has_fallen], low, high)
        # A layer that is thinner than the cells shows more of its error the thinner they get.
        is_rough = self._decays > ROUGH**power
        factors[self._is_facet & is_rough & (is_new | (rates >= 1))] = HIDDEN
        records["factor"] = np.clip(factors, 1, MOST_FACTOR)
        return records, records["factor"] ** power

    def _with_layers(self, wanted: Ints) -> Plan:
        """The plan with these layers at the targets, and with what this solve has shown of them."""
        records = self._records.copy()
        own = self._plan.layers[self._targets.entities]
        has_changed = np.where(own > 0, wanted != own, wanted > self._targets.layers)
        records["depth"][has_changed] = wanted[has_changed]
        gradings = self._plan.gradings.copy()
        gradings[self._targets.entities] = records
        return self._plan.with_gradings(gradings)

    def _gradings(self, degree: int, first: Ints) -> Steps:
        """The steps of the targets, from these numbers of layers on."""
        targets = self._targets
        added = (first - targets.layers)[:, None] + np.arange(STEPS + 1)
        exponents = self._found.power * np.minimum(added, self._room()[:, None])
        rates = self._records["rate"]
        # Once a layer at a facet is resolved, its error falls much faster than on the way there.
        steep = np.where(self._is_facet, np.minimum(rates, SIGMA ** ((degree + 1) / 2)), rates)
        logarithms = np.log(np.where(added < 0, steep[:, None], rates[:, None])) * exponents
        errors = self._factors * self._by_target(self._errors(degree))
        # A layer cuts each cell at a vertex into tdim + 1, and doubles those at a facet.
        parts = self._tdim - self._plan.base.dimensions[targets.entities]
        cells = np.maximum(self._sums(targets.of_cell, np.ones(len(targets.of_cell))), 1) * parts
        gains = np.exp(logarithms.clip(max=LARGEST_EXPONENT))
        return Steps(errors[:, None] * gains, cells[:, None] * added)

    def _bisections(self, degree: int) -> Steps:
        """The steps of the base cells, for all graded cells but the innermost."""
        plan = self._plan
        parents = plan.graded[1].parents
        steps = np.arange(STEPS + 1)
        halvings = np.minimum(steps, plan.base.most_bisections[parents, None]) / self._tdim
        at_point, _ = plan.graded_cells
        distances = plan.distances
        is_thin = plan.is_thin
        # Bisection towards a point replaces its layers one by one, from the outside.
        delayed = np.maximum(halvings + np.log2(distances)[:, None], 0) / -np.log2(SIGMA)
        halvings = np.where(at_point[parents, None], delayed, halvings)
        # Halving a smooth cell's size divides its error by 2 ** degree.
        rates = np.where(is_thin, THIN_HALVING, 0.5**degree) ** self._found.power
        rates[self._is_across] = 1
        errors = self._errors(degree) * self._outer
        left = np.zeros((len(at_point), STEPS + 1))
        np.add.at(left, parents, errors[:, None] * rates[:, None] ** halvings)
        cells = CLOSURE + np.bincount(parents, is_thin, len(left))
        return Steps(left, cells[:, None] * np.where(at_point[:, None], steps, 2.0**steps - 1))

    def _room(self) -> Ints:
        """How many more layers each target can have."""
        most = self._plan.base.most_layers[self._targets.entities]
        return np.maximum(most - self._targets.layers, 0)

    def _by_target(self, values: Floats) -> Floats:
        """The sums of the errors that each target causes in its innermost cells."""
        return self._sums(self._targets.of_cell, self._inner * values)

    def _by_patch(self, values: Floats) -> Floats:
        """The sums over the graded cells of each target's base cells."""
        return self._sums(self._targets.of_base_cell[self._plan.graded[1].parents], values)

    def _sums(self, places: Ints, values: Floats) -> Floats:
        return np.bincount(places + 1, values, len(self._targets.entities) + 1)[1:]


def _bisected(plan: Plan, halvings: Ints) -> Plan:
    """The plan with as many of these bisections as the prediction holds for."""
    at_point, _ = plan.graded_cells
    tdim = plan.base.width - 1
    return plan.bisected(np.minimum(halvings, tdim * np.where(at_point, HALVINGS_AT_POINT, 1)))
