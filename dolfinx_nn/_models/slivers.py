"""Tell the slivers between two meshes of one curved body from a part that one of them lacks."""

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from dolfinx_nn._core.evaluate.domain import Domain
from dolfinx_nn._core.evaluate.outside import NAN
from dolfinx_nn._core.pytorch import untracked_array
from dolfinx_nn._core.space import Floats, Mask

MOST_UNCOVERED = 0.1
"""Two meshes of one curved body differ by less: an octagon lacks a tenth of its disc."""
WIDEST_GAP = 0.25
"""As a share of the longest cell: a chord of a quarter circle misses the arc by less."""
CURVE_ANGLES = 0.01, 80
"""In degrees. Facets that turn by less lie in one flat wall, and by more meet at a corner."""
NEARBY = 1.5
"""The facets within so many of the longest cells show whether a wall is curved."""


def beyond_slivers(mesh: Domain, x: Tensor, ranks: Domain, device: torch.device) -> Tensor:
    """Which points outside a mesh are far from it, or beside a flat wall. Collective."""
    nodes = mesh.mesh.x[mesh.mesh.nodes]
    own = np.linalg.norm(np.ptp(nodes, axis=1), axis=1).max(initial=0.0)
    longest, has_points = ranks.agree("a distance", own, len(x) > 0)
    is_far = mesh.locate(x, NAN._replace(tolerance=WIDEST_GAP * longest), device).lost.to(x.device)
    if not has_points or mesh.tdim < x.shape[1]:
        return is_far
    is_flat = _beside_flat_wall(mesh, untracked_array(x), NEARBY * longest)
    return is_far | torch.from_numpy(is_flat).to(x.device)


def _beside_flat_wall(mesh: Domain, x: Floats, radius: float) -> Mask:
    """Whether no facet within this radius turns gently from the nearest one. Collective."""
    on_wall, _, made = mesh.region(None, None, True).quadrature(degree=2)
    assert made is not None
    normals = mesh.allgather(mesh.normals(made))
    tree = KDTree(mesh.allgather(on_wall))
    most, least = np.cos(np.radians(CURVE_ANGLES))
    is_flat = np.zeros(len(x), bool)
    for k, point in enumerate(x):
        cosines = normals[tree.query_ball_point(point, radius)] @ normals[tree.query(point)[1]]
        is_flat[k] = not ((least < cosines) & (cosines < most)).any()
    return is_flat
