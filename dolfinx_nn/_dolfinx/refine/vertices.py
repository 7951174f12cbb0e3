"""Finding the singular vertices, and the number of layers that their coordinates can hold."""

import numpy as np
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from dolfinx_nn._dolfinx.extract import geometry_dofmap
from dolfinx_nn._dolfinx.refine.subdivision import Patches
from dolfinx_nn._mpi.collectives import allgather_rows, raise_together

# The thinnest cell is at least this many roundings of its coordinates thick.
MARGIN = 16


def read_points(points: ArrayLike, gdim: int) -> NDArray:
    """Return rows ``(n, 4)``: three coordinates, and the precision that they were given in."""
    given = np.asarray(points)
    if given.dtype.kind not in "fiu":
        raise TypeError(f"points must be real coordinates, not {given.dtype} values.")
    x = given
    if x.ndim < 2:
        several = x.size == 0 or (gdim == 1 and not (x.size == 3 and not x[1:].any()))
        x = x.reshape((-1, gdim) if several else (1, -1))
    if x.ndim != 2 or x.shape[1] not in (gdim, 3):
        raise ValueError(f"points must have shape (n, {gdim}), not {given.shape}.")
    if not np.isfinite(x).all():
        raise ValueError("points must be finite.")
    rows = np.zeros((len(x), 4))
    rows[:, : x.shape[1]] = x
    rows[:, 3] = np.finfo(x.dtype).eps if x.dtype.kind == "f" else 0
    return rows


def find_singular(msh: Mesh, rows: NDArray) -> NDArray:
    """Return a mask of the local nodes at the points of all ranks. Collective.

    A point stands for its nearest vertex if the gap is rounding, or is negligible beside the edges
    there. Vertices that coincide, as on the two sides of a slit, are all taken.
    """
    comm, x, cells = msh.comm, msh.geometry.x, geometry_dofmap(msh)
    rows = np.unique(allgather_rows(comm, np.unique(rows, axis=0)), axis=0)
    points, eps = rows[:, :3], float(np.finfo(x.dtype).eps)
    tree = KDTree(x, balanced_tree=False, compact_nodes=False)
    local_gap, nearest = tree.query(points)
    gap = _least(comm, local_gap)
    here = (local_gap == gap) & (nearest < len(x))
    edge = np.full(len(points), np.inf)
    edge[here] = _shortest_edges(x, cells, nearest[here])
    edge = _least(comm, edge)

    rounding = 4 * np.abs(points).max(axis=1)
    tolerance = np.maximum(np.sqrt(eps) * edge, np.maximum(rows[:, 3], eps) * rounding)
    missed = np.flatnonzero(np.isinf(gap) | (gap > np.minimum(tolerance, edge / 4)))
    if missed.size:
        first, gdim = missed[0], msh.geometry.dim
        vertex = allgather_rows(comm, x[nearest[[first]][here[[first]]], :gdim])
        point = points[first] if points[first, gdim:].any() else points[first, :gdim]
        hint = f"the nearest one is {_show(vertex[0])}" if len(vertex) else "it has no cells"
        others = f" Of the other points, {missed.size - 1} miss too." if missed.size > 1 else ""
        raise ValueError(f"The point {_show(point)} is no vertex of the mesh: {hint}.{others}")

    singular = np.zeros(len(x), bool)
    for found in tree.query_ball_point(points, np.minimum(2 * gap + eps * rounding, edge / 2)):
        singular[found] = True
    return singular


def check_precision(msh: Mesh, patches: Patches, layers: int, sigma: float) -> None:
    """Refuse cells that would collapse in rounding, or whose volume would underflow. Collective."""
    info, tdim, gdim = np.finfo(msh.geometry.x.dtype), msh.topology.dim, msh.geometry.dim
    centres = patches.x[patches.singular]
    edges = patches.x[~patches.singular].reshape(-1, tdim, gdim) - centres[:, None]
    widths = np.linalg.svd(edges, compute_uv=False)
    resolution = MARGIN * float(info.eps)
    flat = widths[:, -1] <= resolution * widths[:, 0]
    with raise_together(msh.comm):
        if flat.any():
            raise ValueError(f"A cell at {_show(centres[flat][0])} is flat: it has no volume.")
    first_layer = min(sigma, 1 - sigma) * widths[:, -1]
    with raise_together(msh.comm):
        if (first_layer < resolution * widths[:, 0]).any():
            raise ValueError(
                f"sigma={sigma} is too close to {round(sigma)} for the precision of "
                f"{info.dtype} coordinates: the cells of a layer would be flat."
            )

    # Lengths are found from their squares, and so are volumes on a manifold.
    power = 2 * tdim if gdim > tdim else max(tdim, 2)
    underflow = MARGIN * float(info.tiny) ** (1 / power)
    floor = np.maximum(resolution * np.abs(centres).max(axis=1), underflow)
    limits = np.maximum(1 + np.floor(np.log(floor / first_layer) / np.log(sigma)), 0)
    worst = np.argsort(limits)[:1]
    limit, *centre = min(
        allgather_rows(msh.comm, np.c_[limits[worst], centres[worst]]).tolist(), default=[np.inf]
    )
    if layers > limit:
        raise ValueError(
            f"{layers} layers are more than the precision of {info.dtype} coordinates can hold at "
            f"{_show(np.array(centre))}: with sigma={sigma}, at most {int(limit)} fit. Use fewer "
            "layers or a larger sigma, or move the point towards the origin."
        )


def _shortest_edges(x: NDArray, cells: NDArray, nodes: NDArray) -> NDArray:
    """Return the length of the shortest local edge at each of these nodes."""
    wanted = np.zeros(len(x), bool)
    wanted[nodes] = True
    cell, vertex = np.nonzero(wanted[cells])
    start = cells[cell, vertex]
    lengths = np.linalg.norm(x[cells[cell]].astype(np.float64) - x[start, None], axis=2)
    shortest = np.full(len(x), np.inf)
    np.minimum.at(shortest, start, np.sort(lengths, axis=1)[:, 1])
    return shortest[nodes]


def _least(comm: MPI.Comm, values: NDArray) -> NDArray:
    result = np.empty_like(values)
    comm.Allreduce(values, result, MPI.MIN)
    return result


def _show(point: NDArray) -> str:
    return f"({', '.join(map(str, point))})"
