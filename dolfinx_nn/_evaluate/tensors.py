"""Evaluation by tensor arithmetic, which is right under every transform and on every device.

Shapes are those of :mod:`dolfinx_nn._evaluate.fused`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from dolfinx_nn._evaluate.prepared import Prepared
from dolfinx_nn._evaluate.search import Site
from dolfinx_nn._search.tables import INSIDE
from dolfinx_nn._symbolic.interpreter import Program, interpret
from dolfinx_nn._symbolic.programs import field_program


class Frame:
    """Located points as differentiable functions of ``x``.

    Attributes:
        cells: ``(n,)`` int64, with 0 for a point that has none.
        lost: ``(n,)`` which points have none.
        poison: ``(n,)`` NaN for those and 0 for the others, as is each of its derivatives.
        inputs: The inputs of a field program, each ``(n,)``.
    """

    def __init__(self, prepared: Prepared, site: Site, order: int, x: Tensor) -> None:
        cells, X, states = (torch.as_tensor(array, device=x.device) for array in site.found)
        self.prepared, self.order = prepared, order
        self.lost, self.cells = cells < 0, cells.clamp(min=0).long()
        shift = x - x.detach()
        self.poison = shift.sum(1).exp() * torch.where(self.lost, math.nan, 0.0)
        gdim, tdim = prepared.shape.gdim, prepared.tdim
        frames = self.rows(prepared.frames)
        origin = frames[:, gdim * gdim : gdim * gdim + gdim]
        lost = self.lost[:, None]
        start, target = torch.where(lost, 0.25, X), torch.where(lost, 0.0, x - origin)
        extra: list[Tensor]
        if prepared.newton is None:
            K = frames[:, : tdim * gdim]
            shift = torch.where(lost, 0.0, shift)
            X, extra = start + (K.reshape(-1, tdim, gdim) * shift[:, None]).sum(2), []
        else:
            X, K, extra = self._follow(prepared.newton, start, target, [])
        if site.projected:
            assert prepared.projected_newton is not None
            far = (states != INSIDE) & ~self.lost
            projector = prepared.projectors[torch.where(far, states, 0).long()].flatten(1)
            moved = self._follow(prepared.projected_newton, start, target, projector.unbind(1))
            X, K = torch.where(far[:, None], moved[0], X), torch.where(far[:, None], moved[1], K)
        geometry = [] if order == 0 else (extra if order > 1 and extra else K.unbind(1))
        self.inputs = [*X.unbind(1), *geometry]

    def rows(self, table: Tensor) -> Tensor:
        """Each point's row of a table of cells."""
        if table.shape[0] == 0:
            table = table.new_zeros((1, *table.shape[1:]))
        return table[self.cells]

    def program(self, block: int, transposed: bool) -> Program:
        """The field program that takes :attr:`inputs`."""
        if self.order < 2 and not transposed:
            return self.prepared.programs[block][self.order]
        shape = self.prepared.shape
        shape = shape if self.order > 1 else shape._replace(degree=1, affine=True)
        return field_program(shape, self.prepared.plans[block].degree, self.order, transposed)

    def _follow(
        self, newton: Program, X: Tensor, target: Tensor, projector: Any
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Give the solution ``X`` its derivatives, by Newton steps that leave its value alone.

        Each step doubles the number of orders that are right.

        Returns:
            ``X``, its derivative ``(n, tdim * gdim)``, and the inputs that describe a bent cell.
        """
        shape, tdim = self.prepared.shape, self.prepared.tdim
        maps = self.rows(self.prepared.maps)
        given = [*(target * maps[:, :1]).unbind(1), *maps.unbind(1), *projector]
        depth = 0
        if not torch.compiler.is_compiling():
            depth = torch._C._functorch.get_dynamic_layer_stack_depth()
        for _ in range(1 if shape.affine else max(3, (depth + self.order).bit_length())):
            step = torch.stack(interpret(newton, [*X.unbind(1), *given])[:tdim], 1)
            X = X + (step - step.detach())
        if self.order == 0:
            return X, X[:, :1], []
        results = interpret(newton, [*X.unbind(1), *given])
        K = torch.stack(results[-tdim * shape.gdim :], 1) * maps[:, :1]
        offset = results[tdim : tdim + shape.gdim] if tdim < shape.gdim else []
        return X, K, [*maps.unbind(1), *offset]


def derivatives(prepared: Prepared, site: Site, order: int, x: Tensor, c: Tensor) -> Tensor:
    """The field's partial derivatives of one order."""
    frame = Frame(prepared, site, order, x)
    inputs = [column[:, None] for column in frame.inputs]
    if c.shape[1] == 0:
        c = torch.nn.functional.pad(c, (0, 0, 0, 1))
    blocks = []
    for i in range(len(prepared.plans)):
        values = c.transpose(1, 2)[:, :, frame.rows(getattr(prepared, f"dofmap{i}")).long()]
        modal = (values.double() @ getattr(prepared, f"matrix{i}").T).unbind(4)
        results = interpret(frame.program(i, False), [*inputs, *modal])
        # A derivative that vanishes identically still depends on the coefficients, for autograd.
        blocks.append(torch.stack([result + 0.0 * modal[0] for result in results], 4))
    stored = torch.cat(blocks, 3).unbind(3)
    y = torch.stack([stored[component] for component in prepared.space.components], 3)
    return torch.where(frame.lost[:, None, None], 0.0, y) + frame.poison[:, None, None]


def basis(frame: Frame, block: int, weights: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Weighted sums of the partial derivatives of one block's basis functions.

    Args:
        frame: The points.
        block: The block.
        weights: One ``(..., n)`` for each partial derivative.

    Returns:
        The sums ``(..., n, DOFs per cell)``, and the DOFs ``(n, components, DOFs per cell)``.
    """
    results = interpret(frame.program(block, True), [*frame.inputs, *weights])
    modal = torch.stack([result + 0.0 * weights[0] for result in results], -1)
    dofs = frame.rows(getattr(frame.prepared, f"dofmap{block}")).long()
    return modal @ getattr(frame.prepared, f"matrix{block}"), dofs


def transposed(prepared: Prepared, site: Site, order: int, x: Tensor, weights: Tensor) -> Tensor:
    """The transpose of :func:`derivatives` as a map of the coefficients."""
    frame = Frame(prepared, site, order, x)
    batch, parts = weights.shape[:2]
    weights = torch.where(frame.lost[:, None, None], 0.0, weights).permute(3, 4, 0, 1, 2)
    total = x.new_zeros((batch, parts, max(prepared.space.ndofs, 1)))
    for i, plan in enumerate(prepared.plans):
        for entry, component in plan.targets.tolist():
            sums, dofs = basis(frame, i, list(weights[entry].unbind(0)))
            sums = sums.reshape(batch, parts, dofs[:, 0].numel())
            total = total.index_add(2, dofs[:, component].reshape(-1), sums)
    return total.narrow(2, 0, prepared.space.ndofs).transpose(1, 2)
