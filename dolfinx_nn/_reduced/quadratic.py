"""A term that is quadratic in the states, such as convection, projected exactly onto the modes.

Each state is a row ``W[j] = [1, lifts, modes]`` of weights, the present one last. The term is

    sum(T[r](left[s] @ W, right[s, r] @ W) for all s and r),

where each ``T[r]`` is a tensor of three axes, and ``right`` depends on the parameters. A time
scheme applies the same few tensors to several states, so one product with them serves all.

Source: Ştefănescu, Sandu and Navon, "Comparison of POD reduced order strategies for the nonlinear
2D shallow water equations" (2014), who call this tensorial POD.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dolfinx_nn._core.space import Floats
from dolfinx_nn._models.tables import Float64Module
from dolfinx_nn._reduced.sampled import ParameterFunctions


class Products(NamedTuple):
    """The tensors with their left sides applied, for ``m`` parameters.

    Attributes:
        states: ``(m, nstates, k)``: the entries of ``W`` that the tensors read.
        matrices: ``(m, nproducts * ntensors, k, l)``.
        right: ``(m, nproducts * ntensors, nstates)``.
    """

    states: Tensor
    matrices: Tensor
    right: Tensor


class QuadraticTerm(Float64Module):
    """The term, for the modes and tests that it involves. Those of a pressure are left out.

    Args:
        factors: Functions of the parameters.
        tensors: ``(k, ntensors, k, l)``.
        left: ``(nproducts, nstates)``. A row is the present state alone, or has none of it.
        right: ``(nfactors, nproducts, ntensors, nstates)``: per unit of each factor.
        trials: 1 for the ``k`` entries of a state that the tensors read, and otherwise 0.
        tests: The same for the ``l`` tests that they write.
    """

    def __init__(
        self,
        factors: ParameterFunctions,
        tensors: Floats,
        left: Floats,
        right: Floats,
        trials: Floats,
        tests: Floats,
    ) -> None:
        super().__init__(tensors=tensors, left=left, right=right, trials=trials, tests=tests)
        self.factors = factors
        self._places = Float64Module(
            read=np.flatnonzero(trials), rows=_places(trials), columns=_places(tests)
        )

    def projected(self, trial: Floats, test: Floats) -> QuadraticTerm:
        """The term for sums of a state's entries, and of the tests."""
        trial = trial[:, self.arrays["trials"] > 0]
        test = test[:, self.arrays["tests"] > 0]
        trials = trial.any(axis=1)
        tests = test.any(axis=1)
        tensors = np.tensordot(trial[trials], self.arrays["tensors"], 1)
        tensors = trial[trials] @ np.tensordot(tensors, test[tests].T, 1)
        changed = {"tensors": tensors, "trials": trials, "tests": tests}
        return QuadraticTerm(self.factors, **(self.arrays | changed))

    def products(self, mu: Tensor, geometry: Tensor, weights: Tensor) -> Products:
        """Apply the tensors to the weights of all states in a row, without the constant 1."""
        tables = self.on(mu.device)
        k, ntensors, _, ntests = tables["tensors"].shape
        nproducts, nstates = tables["left"].shape
        count = nproducts * ntensors
        W = nn.functional.pad(weights.unflatten(1, (nstates, -1)), (1, 0), value=1.0)
        W = W.index_select(2, self._places.on(mu.device)["read"].long())
        matrices = (tables["left"] @ W) @ tables["tensors"].flatten(1)
        right = self.factors.values(mu, geometry) @ tables["right"].flatten(1)
        return Products(W, matrices.reshape(-1, count, k, ntests), right.unflatten(1, (count, -1)))

    def value(self, products: Products) -> Tensor:
        """``(m, ntests)``: the term."""
        W, matrices, right = products
        term = (right @ W).flatten(1)[:, None] @ matrices.flatten(1, 2)
        return _spread(term[:, 0], 1, self._places.on(W.device)["columns"])

    def add_jacobian(self, products: Products, jacobian: Tensor) -> Tensor:
        """Add the term's derivatives in the last weights to a ``(m, size, ntests)`` Jacobian."""
        W, matrices, right = products
        size = jacobian.shape[1]
        places = self._places.on(W.device)
        # The product with the present state counts twice, since that is on both of its sides.
        twice = 1 + self.on(W.device)["left"][:, -1:]
        slopes = right[:, :, -1].unflatten(1, (len(twice), -1)) * twice
        matrices = _spread(matrices, 3, places["columns"])
        if not self.arrays["trials"][-size:].all():
            matrices = _spread(matrices, 2, places["rows"])
        for slope, matrix in zip(slopes.flatten(1).unbind(1), matrices[:, :, -size:].unbind(1)):
            jacobian = torch.addcmul(jacobian, slope[:, None, None], matrix)
        return jacobian


def _places(involved: Floats) -> Floats:
    """For each entry, its position among the involved ones, or else the position after them."""
    return np.where(involved, np.cumsum(involved) - 1, np.sum(involved))


def _spread(values: Tensor, axis: int, places: Tensor) -> Tensor:
    """Put zeros between the involved entries."""
    if values.shape[axis] == len(places):
        return values
    zeros = torch.zeros_like(values.narrow(axis, 0, 1))
    return torch.cat([values, zeros], axis).index_select(axis, places.long())
