"""A finite element field plus a learnt correction."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from dolfinx_nn._inputs import as_points
from dolfinx_nn._models.model import check_whole
from dolfinx_nn._models.network import Network
from dolfinx_nn._space import Floats, Space
from dolfinx_nn._surrogates.models import as_field
from dolfinx_nn._symbolic.tabulate import images, node_points


class Corrected(nn.Module):
    """``net(x) + envelope(x) * (model(x) - start(x))``, where ``start`` is the untrained model.

    So it equals the field before training, while the model's gradient is not zero. The envelope
    lies in the network's space, and grows with the distance from the Dirichlet DOFs. It vanishes
    on all of the Dirichlet boundary, for each component on its own.

    Args:
        net: The field, converted with its ``bcs``.
        model: Any module from ``(n, gdim)`` points to values of the field's size.

    Attributes:
        net: A frozen copy of the network.
        model: The module to train.
    """

    envelope: Tensor

    def __init__(self, net: Network, model: nn.Module) -> None:
        super().__init__()
        check_whole(net)
        self.model = model
        self.start = copy.deepcopy(model).requires_grad_(False)
        self.net = copy.deepcopy(net).requires_grad_(False)
        fixed = (
            np.zeros(net.space.ndofs, bool) if net.fixed is None else net.fixed.numpy(force=True)
        )
        envelope = torch.from_numpy(_envelope(net.space, fixed))
        self.register_buffer("envelope", envelope.to(net.coefficients.real))
        self._random = any("Dropout" in type(module).__name__ for module in model.modules())

    def forward(self, x: Any) -> Tensor:
        """From ``(..., gdim)`` to ``(..., *value_shape)``."""
        points = as_points(x, self.net.gdim).to(self.envelope.device)
        probe, flat, shape = (
            self.net.at(points),
            points.reshape(-1, self.net.gdim),
            self.net.value_shape,
        )
        if self._random:
            # Both copies must drop the same neurons.
            with torch.random.fork_rng([flat.device] if flat.is_cuda else []):
                start = as_field(self.start, flat, shape)
        else:
            start = as_field(self.start, flat, shape)
        change = (as_field(self.model, flat, shape) - start).reshape(points.shape[:-1] + shape)
        return (
            probe()
            + probe.points.finish(probe.points.field(self.net.basis, self.envelope, 0), shape, 0)
            * change
        )


def _envelope(space: Space, fixed: np.ndarray) -> Floats:
    """DOF values: the distance to the component's nearest fixed DOF, scaled to at most 1."""
    mesh, values = space.mesh, np.ones(space.ndofs)
    for block in space.blocks if fixed.any() else ():
        positions = np.empty((space.ndofs, mesh.gdim))
        x = images(mesh, node_points(mesh.cell, block.element))
        for dofs in block.dofmap.swapaxes(0, 1):
            positions[dofs] = x
            own = np.unique(dofs)
            if fixed[own].any():
                distances = KDTree(positions[own[fixed[own]]]).query(positions[own])[0]
                values[own] = distances / (distances.max() or 1.0)
    return values
