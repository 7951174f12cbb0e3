"""A loss from the residual of a weak form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import ufl
from dolfinx import fem, la
from torch import Tensor

from dolfinx_nn._dolfinx.extract import extract
from dolfinx_nn._dolfinx.inner import Gram, inner_product
from dolfinx_nn._dolfinx.interpolate import Interpolation
from dolfinx_nn._mpi.collectives import allgather_rows, any_rank, raise_together
from dolfinx_nn._mpi.exchange import replicated
from dolfinx_nn._mpi.shard import Shard
from dolfinx_nn._surrogates.models import Model


def residual_loss(
    F: ufl.Form,
    u: fem.Function,
    bcs: Sequence[fem.DirichletBC] = (),
    *,
    inner: ufl.Form | None = None,
) -> ResidualLoss:
    """Make a loss that is zero at the solution of ``F(u; v) = 0``. Collective, as is its use.

    ``loss(model)`` is the squared dual norm of the residual of the model's interpolant, plus the
    squared norm of the smallest function with the interpolant's error on the Dirichlet DOFs. It is
    comparable to the squared H1 error on any mesh.

    Args:
        F: The residual, linear in its test function. It may be nonlinear in ``u``.
        u: The unknown in ``F``. Its values are left as they are.
        bcs: The Dirichlet conditions.
        inner: The bilinear form of the norm. By default, that of H1.

    Returns:
        A function of a network, a shard, any model, or a tensor of all coefficients. Its value is
        the same on all ranks, and it can be differentiated once.
    """
    return ResidualLoss(F, u, list(bcs), inner)


class ResidualLoss:
    """The result of :func:`residual_loss`."""

    def __init__(
        self, F: ufl.Form, u: fem.Function, bcs: list[Any], inner: ufl.Form | None
    ) -> None:
        V = u.function_space
        self._u, self._bcs, self._comm = u, bcs, V.mesh.comm
        with raise_together(self._comm):
            fixed = extract(V, bcs).fixed
            tests = F.arguments()
            if len(tests) != 1 or tests[0].ufl_function_space() != V or u not in F.coefficients():
                raise ValueError(
                    "F must depend on the Function u, and on one test function of its space."
                )
            if np.iscomplexobj(u.x.array):
                raise ValueError("Complex residuals are not supported.")
            inner = inner_product(V, "H1") if inner is None else inner
        self._interpolation = Interpolation(V)
        self._owned = self._interpolation.part.dofs.owned
        self._fixed = np.zeros(self._owned, bool) if fixed is None else fixed
        self._full, self._free = Gram(inner), Gram(inner, bcs)
        self._riesz = fem.Function(V)
        slope = ufl.derivative(ufl.replace(F, {tests[0]: self._riesz}), u, tests[0])
        self._residual, self._slope = fem.form(F), fem.form(slope)

    def __call__(self, model: Model | Tensor) -> Tensor:
        """The loss of a model."""
        return _Loss.apply(self._interpolate(model), self)

    def _interpolate(self, model: Model | Tensor) -> Tensor:
        comm, interpolation = self._comm, self._interpolation
        if isinstance(model, Tensor):
            dofs = interpolation.part.dofs
            if model.shape != (dofs.total,):
                raise ValueError(
                    f"Coefficients must have shape ({dofs.total},), not {tuple(model.shape)}."
                )
            return replicated(comm, model.cpu())[dofs.first : dofs.first + dofs.owned]
        if (c := interpolation.copied(model)) is not None:
            return c
        x = interpolation.points(model)
        if isinstance(model, Shard):
            return interpolation.from_values(interpolation.values(model, x))
        # Each rank evaluates its copy of the model everywhere, and so gets the whole gradient.
        first = comm.scan(len(x)) - len(x)
        y = interpolation.values(model, torch.from_numpy(allgather_rows(comm, x)))
        return interpolation.from_values(replicated(comm, y)[first : first + len(x)])

    def evaluate(self, c: np.ndarray, differentiate: bool) -> tuple[float, np.ndarray]:
        """The loss of these owned DOFs, and its gradient if that is asked for."""
        u, fixed, kept = self._u, self._fixed, self._u.x.array.copy()
        try:
            u.x.array[: self._owned] = c
            u.x.scatter_forward()
            residual = np.where(fixed, 0.0, self._assemble(self._residual))
            self._riesz.x.array[: self._owned] = riesz = self._free.solve(residual)
            self._riesz.x.scatter_forward()
            value, gradient = (
                residual @ riesz,
                self._assemble(self._slope) if differentiate else 0.0 * c,
            )
        finally:
            u.x.array[:] = kept
        for bc in self._bcs:
            bc.set(kept)
        error = np.where(fixed, c - kept[: self._owned], 0.0)
        if any_rank(self._comm, error.any()):
            error -= self._free.solve(np.where(fixed, 0.0, self._full.times(error)))
            reaction = np.where(fixed, self._full.times(error), 0.0)
            value, gradient = value + error @ reaction, gradient + reaction
        return self._comm.allreduce(value), 2.0 * gradient

    def _assemble(self, form: fem.Form) -> np.ndarray:
        vector = fem.assemble_vector(form)
        vector.scatter_reverse(la.InsertMode.add)
        return vector.array[: self._owned]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, c: Tensor, loss: ResidualLoss) -> Tensor:
        value, ctx.gradient = loss.evaluate(c.numpy(force=True), ctx.needs_input_grad[0])
        return torch.tensor(value, dtype=torch.float64)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("The residual loss has first derivatives only.")
        return weight * torch.from_numpy(ctx.gradient), None
