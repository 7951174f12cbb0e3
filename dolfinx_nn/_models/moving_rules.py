"""The derivatives of a moved body's quadrature rules and random points in its nodes.

If the nodes move on by a field ``d``, a point goes to ``x + d(x)``. Let ``F = I + grad d``, let
``P`` project onto the tangents of the cell or facet, and let ``T = F P``. With the metric
``G = T^T T + I - P``, the point's weight grows by the factor ``sqrt(det G)``. A facet's normal
``n`` turns to ``(I - T G^-1 T^T) F n``. All hold exactly, and so give derivatives of any order.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.evaluate.outside import Outside
from dolfinx_nn._core.pytorch import is_eager


def following_nodes(
    domain: Domain, nodes: Tensor, x: Tensor, weights: Tensor, normals: Tensor | None = None
) -> tuple[Tensor, ...]:
    """A rule of a body, as a function of a tensor that equals its nodes. Collective.

    A rule on facets must bring its normals.
    """
    if is_eager() and not nodes.requires_grad:
        return (x, weights) if normals is None else (x, weights, normals)
    return _displaced(domain, nodes - nodes.detach(), x, weights, normals)


def carried(before: Domain, after: Domain, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """A rule within cells, from one state of a body to another. Collective."""
    if after is not before:
        x, weights = _displaced(before, x.new_tensor(after.mesh.x - before.mesh.x), x, weights)
    return x, weights


def _displaced(
    domain: Domain, shifts: Tensor, x: Tensor, weights: Tensor, normals: Tensor | None = None
) -> tuple[Tensor, ...]:
    points = domain.locate(x, Outside("nearest"), x.device)
    identity = torch.eye(x.shape[1], dtype=torch.float64, device=x.device)
    # Each point lies in the mesh, whatever rounding says.
    points = points.on_mesh(points.x)
    change = shifts.flatten()
    F = identity + points.field(domain.node_basis, change, 1)
    P = domain.projectors(points)
    if normals is not None:
        n = normals.double()[:, :, None]
        P = P - n * n.mT
    T = F @ P
    G = T.mT @ T + identity - P
    growth = torch.linalg.det(G).sqrt()
    x = x + points.field(domain.node_basis, change, 0).to(x.dtype)
    # Rounding must not change the weights of a body at rest.
    at_rest = torch.linalg.det(P.mT @ P + identity - P).sqrt()
    weights = weights * (growth / at_rest).to(x.dtype)
    if normals is None:
        return x, weights
    outward = F @ n
    outward = (outward - T @ torch.linalg.inv(G) @ (T.mT @ outward))[:, :, 0]
    return x, weights, (outward / outward.square().sum(1, keepdim=True).sqrt()).to(x.dtype)
