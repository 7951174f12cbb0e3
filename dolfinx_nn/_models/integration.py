"""Integrate a function that may be rough, to a known error.

Gauss rules are biased where a function jumps within cells, and so is their error estimate. Random
points have no bias, and their spread gives the error. So the method is stratified sampling, in
which the strata with the largest variances are halved. The result comes from new points, since
choosing by the old ones has biased them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.geometry.strata import Strata
from dolfinx_nn._core.pytorch import untracked_array
from dolfinx_nn._core.space import Floats, Mask

Integrand = Callable[[int, Tensor, Tensor], Tensor]
"""From a mesh's number and ``(n, gdim)`` points with their weights to ``(*batch, n)`` terms."""
Scales = Callable[[Tensor], Tensor]
"""From integrals to the sizes with which their errors are compared."""

_DEVIATION = 0.004
"""The relative standard deviation of an integral. Five of these change its root by 1%."""
_MOST_DEVIATIONS = 4.0
"""Two estimates agree if they differ by at most so many standard deviations."""
_RESERVE = 0.5
"""Halving aims at this part of the allowed variance, since it underestimates that."""
_LARGEST_SHARE = 1e-3
"""No stratum may hold more of the integral, since its few points may miss a singularity's bulk."""
_NEIGHBOURHOOD = 2.0
"""A stratum is beside another if their centres are less than so many of its sizes apart."""
_SAME_SIZE = 0.9
"""Equal strata of a simplex differ a little in size. One halving leaves less than this share."""
_GAUSS_AGREEMENT = 1e-3
"""Two Gauss rules must agree to this. At a strong singularity, they err ten times as much."""
_POINTS_PER_STRATUM = 4
_FEWEST_STRATA = 1 << 13
"""On a coarse mesh, fewer could miss a narrow feature altogether."""
_MOST_ADDED_STRATA = 1 << 22
_MOST_VISITS = 1 << 25
"""The added strata, summed over all rounds of halving. This ends a hopeless search in seconds."""
_MOST_GAUSS_POINTS = 1 << 22
"""On a larger mesh, four random points in each cell are far cheaper, and accurate enough."""
_SHORTEST = 1e-14
"""As a share of its cell. A shorter stratum's points would be rounded onto each other."""
_POINTS_PER_CALL = 1 << 16


class UnsettledError(RuntimeError):
    """The estimates of an integral do not converge."""


class _Sample(NamedTuple):
    """What the points of some strata show.

    Attributes:
        sums: ``(*batch, nstrata)``: each stratum's part of the integrals.
        variances: Those of the sums.
        places: ``(gdim + 1, nstrata)``: about its centre, and then the side of a cube of its size.
    """

    sums: Tensor
    variances: Tensor
    places: Tensor


def integral(
    f: Integrand, meshes: Sequence[Domain], ranks: Domain, degree: int, scales: Scales = torch.abs
) -> Tensor:
    """``(*batch,)``: the sum of a function's integrals over some meshes. Collective.

    Args:
        f: The function.
        meshes: One or more. On a single one, a Gauss rule is tried first.
        ranks: The mesh whose ranks share the work.
        degree: That of the function, if it is a polynomial in each cell.
        scales: For a function that changes its sign, whose integral may vanish.

    Raises:
        UnsettledError: If the estimates do not settle.
    """
    sampler = _Sampler(f, meshes, ranks)
    may_use_gauss = len(meshes) == 1 and meshes[0] is ranks
    while (samples := sampler.refined(scales)) is not None:
        previous, previous_variance = sampler.totals(samples)
        # Halving can lose a thin feature that it has hit, so only new points can confirm a result.
        value, variance = sampler.totals(sampler.draw())
        if not (variance > (_DEVIATION * scales(value)) ** 2).any():
            if may_use_gauss:
                by_rules = _by_gauss_rules(partial(f, 0), meshes[0], ranks, degree, scales)
                if by_rules is not None and _agree(by_rules, value, variance, scales(by_rules)):
                    return by_rules
            if _agree(value, previous, variance + previous_variance, scales(value)):
                return value
        may_use_gauss = False
        sampler.halve_all()
    raise UnsettledError(
        "The integral does not settle to 1%. It may be infinite or almost so, as the H1 norm is "
        "at a point load. Or it comes from a very thin layer, as between two close interfaces. "
        "Give one model a mesh with cells of that thickness."
    )


def _agree(a: Tensor, b: Tensor, variance: Tensor, scales: Tensor) -> bool:
    """Whether no estimates contradict each other. NaN contradicts nothing, so it is returned."""
    rounding = _GAUSS_AGREEMENT**2 * scales
    return not ((a - b).abs() > _MOST_DEVIATIONS * variance.sqrt() + rounding).any()


def _in_any_integral(flags: Tensor) -> Mask:
    """``(nstrata,)`` from ``(*batch, nstrata)``."""
    return untracked_array(flags[None].flatten(0, -2).any(0))


def _by_gauss_rules(
    f: Callable[[Tensor, Tensor], Tensor], mesh: Domain, ranks: Domain, degree: int, scales: Scales
) -> Tensor | None:
    """The integrals by the better of two rules, if those agree cell by cell."""
    if mesh.total_cells * (degree // 2 + 3) ** mesh.tdim > _MOST_GAUSS_POINTS:
        return None

    def by_cell(rule_degree: int) -> Tensor:
        x, weights, _ = mesh.region(None, None, False).quadrature(rule_degree)
        cells = mesh.mesh.ncells
        count = int(ranks.agree("integrating", len(x) // max(cells, 1))[0])
        x = x.reshape(cells, count, x.shape[1])
        weights = weights.reshape(cells, count)
        parts = _slices(cells, count, ranks)
        return torch.cat([_terms(f, x[rows], weights[rows]).sum(-1) for rows in parts], -1)

    with torch.no_grad():
        coarse = by_cell(degree + 2)
    fine = by_cell(degree + 4)
    value = ranks.total(fine.sum(-1))
    change = ranks.total((fine.detach() - coarse).abs().sum(-1))
    return None if (change > _GAUSS_AGREEMENT * scales(value)).any() else value


def _slices(n: int, count: int, ranks: Domain) -> list[slice]:
    """Split ``n`` rows of ``count`` points, into equally many parts on all ranks. Collective."""
    step = max(_POINTS_PER_CALL // count, 1)
    (longest,) = ranks.agree("integrating", max(n, 1))
    return [slice(start, start + step) for start in range(0, int(longest), step)]


def _terms(f: Callable[[Tensor, Tensor], Tensor], x: Floats, weights: Floats) -> Tensor:
    """``(*batch, n, count)`` for ``(n, count, gdim)`` points."""
    terms = f(torch.from_numpy(x).flatten(0, 1), torch.from_numpy(weights).flatten())
    return terms.unflatten(-1, weights.shape)


class _Sampler:
    """This rank's strata of each mesh. Equal calls draw equal points. All is collective."""

    def __init__(self, f: Integrand, meshes: Sequence[Domain], ranks: Domain) -> None:
        self._f = f
        self._meshes = meshes
        self._ranks = ranks
        rank, size = ranks.rank_and_size
        self._strata = []
        for mesh in meshes:
            cells = np.arange(mesh.mesh.ncells)
            self._strata.append(Strata.whole(cells if mesh.comm else cells[rank::size], mesh.tdim))
        # These seeds do not depend on the order of the meshes.
        self._generators = [np.random.default_rng([mesh.total_cells, rank]) for mesh in meshes]
        for _ in range(math.ceil(math.log2(_FEWEST_STRATA / self.count()))):
            self.halve_all()
        self._first_count = self.count()
        self._visits = 0

    def count(self) -> int:
        """The number of strata on all ranks."""
        own = sum(len(strata.cells) for strata in self._strata)
        return int(self._ranks.total(torch.tensor(own)))

    def halve_all(self) -> None:
        """Double the number of strata."""
        self._strata = [s.halved(mesh.mesh.cell) for s, mesh in zip(self._strata, self._meshes)]

    def draw(self) -> list[_Sample]:
        """For each mesh, a sample of all strata."""
        return [self._draw(number, strata) for number, strata in enumerate(self._strata)]

    def totals(self, samples: list[_Sample]) -> tuple[Tensor, Tensor]:
        """The integrals and their variances."""
        sums = torch.stack([sample.sums.sum(-1) for sample in samples]).sum(0)
        variances = torch.stack([sample.variances.sum(-1) for sample in samples]).sum(0)
        return self._ranks.total(sums), self._ranks.total(variances)

    @torch.no_grad()
    def refined(self, scales: Scales) -> list[_Sample] | None:
        """Halve strata until a sample is accurate, and give that. None if that takes too many."""
        samples = self.draw()
        while True:
            count = self.count()
            added = count - self._first_count
            self._visits += added
            if added > _MOST_ADDED_STRATA or self._visits > _MOST_VISITS:
                return None
            value, variance = self.totals(samples)
            is_noisy = variance > _RESERVE * (_DEVIATION * scales(value)) ** 2
            largest_variance = torch.where(is_noisy, variance / count, math.inf)[..., None]
            largest_sum = _LARGEST_SHARE * scales(value)[..., None]
            heavy = [_in_any_integral(sample.sums.abs() > largest_sum) for sample in samples]
            marks = self._with_neighbours(heavy, samples)
            for marked, sample in zip(marks, samples):
                marked |= _in_any_integral(sample.variances > largest_variance)
            lengths = [
                strata.select(marked).lengths(mesh.mesh.cell).max(axis=0)
                for strata, marked, mesh in zip(self._strata, marks, self._meshes)
            ]
            own = np.concatenate(lengths)
            nshort = int((own < _SHORTEST).sum())
            any_marked, too_short = self._ranks.agree("halving", len(own), nshort)
            if too_short or not any_marked:
                return None if too_short else samples
            samples = [self._halve(k, marks[k], sample) for k, sample in enumerate(samples)]

    def _with_neighbours(self, marks: list[Mask], samples: list[_Sample]) -> list[Mask]:
        """Also mark the larger strata beside these, whose points may have missed the same peak."""
        from scipy.spatial import KDTree

        places = [untracked_array(sample.places).T for sample in samples]
        peaks = self._ranks.allgather(
            np.vstack([own[marked] for own, marked in zip(places, marks)])
        )
        if not len(peaks):
            return marks
        tree = KDTree(peaks[:, :-1])
        extended = []
        for own, marked in zip(places, marks):
            sizes = own[:, -1]
            reach = _NEIGHBOURHOOD * sizes
            gaps, nearest = tree.query(own[:, :-1], distance_upper_bound=reach.max(initial=0))
            is_beside = gaps < reach
            is_beside[is_beside] = sizes[is_beside] > peaks[nearest[is_beside], -1] * _SAME_SIZE
            extended.append(marked | is_beside)
        return extended

    def _halve(self, number: int, marked: Mask, sample: _Sample) -> _Sample:
        """Halve some strata of one mesh, and replace their part of its sample."""
        strata = self._strata[number]
        halves = strata.select(marked).halved(self._meshes[number].mesh.cell)
        self._strata[number] = strata.select(~marked).joined(halves)
        pairs = zip(sample, self._draw(number, halves))
        return _Sample._make(torch.cat([old[..., ~marked], new], -1) for old, new in pairs)

    def _draw(self, number: int, strata: Strata) -> _Sample:
        region = self._meshes[number].region(None, None, False)
        count = _POINTS_PER_STRATUM
        sums = []
        variances = []
        places = []
        for rows in _slices(len(strata.cells), count, self._ranks):
            x, weights = strata.select(rows).draw(region, count, self._generators[number])
            terms = _terms(partial(self._f, number), x, weights)
            sums.append(terms.sum(-1))
            deviations = (terms - sums[-1][..., None] / count).detach()
            variances.append(deviations.square().sum(-1) * (count / (count - 1)))
            sizes = weights.sum(axis=1) ** (1 / strata.low.shape[1])
            places.append(torch.from_numpy(np.vstack([np.einsum("npg->gn", x) / count, sizes])))
        return _Sample._make(torch.cat(parts, -1) for parts in (sums, variances, places))
