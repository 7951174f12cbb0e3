"""Each cell's affine frame, neighbours and, where it is bent, its exact map."""

from __future__ import annotations

import numpy as np

from dolfinx_nn._jit import vectors as v
from dolfinx_nn._jit.compile import inline, jit
from dolfinx_nn._jit.simd import aligned_zeros
from dolfinx_nn._jit.vectors import EPS, Matrix
from dolfinx_nn._reference.cells import CELLS
from dolfinx_nn._space import Floats, Ints, Mesh
from dolfinx_nn._symbolic.cell_map import determinant
from dolfinx_nn._symbolic.tabulate import modes, tabulate

_CHUNK = 1 << 13


def build_frames(mesh: Mesh, points: Floats) -> tuple[Floats, Floats]:
    """The tables ``frames`` and ``bend`` of an :class:`Index`.

    Raises:
        ValueError: If a cell is degenerate, or has a coordinate that is not finite.
    """
    cell = CELLS[mesh.cell]
    frames = aligned_zeros(mesh.ncells, 2 << mesh.gdim)
    bend = np.zeros(mesh.ncells)
    fit = np.linalg.pinv(np.column_stack([np.ones(len(points)), points]))
    fit = np.ascontiguousarray(fit.T)
    bad = _fill_frames(mesh.x, mesh.nodes, points, cell.axis_vertices, fit, frames, bend)
    if bad >= 0:
        finite = np.isfinite(mesh.x[mesh.nodes[bad]]).all()
        raise _refusal(mesh, bad, "is degenerate" if finite else "has a non-finite coordinate")
    _link(mesh, frames.view(np.int32))
    return frames, bend if bend.any() else np.empty(0)


def build_maps(mesh: Mesh, points: Floats, frames: Floats, bend: Floats) -> tuple[Floats, Floats]:
    """The tables ``maps`` and ``bulge`` of an :class:`Index`.

    Raises:
        ValueError: If a cell folds over itself.
    """
    gdim, degree, cell = mesh.gdim, mesh.element.degree, CELLS[mesh.cell]
    nvertices, tdim = cell.vertices.shape
    maps = np.empty((mesh.ncells, 1 + gdim * len(points)))
    bulge = np.empty((mesh.ncells if len(bend) and degree > 1 else 0, gdim))
    # A cell is the image of its vertices' map, plus the interpolant of its nodes' offsets from it.
    corner_modes = modes(mesh.cell, 1, cell.vertices)
    offsets = np.eye(len(points))
    offsets[:, :nvertices] -= modes(mesh.cell, 1, points) @ np.linalg.inv(corner_modes)
    basis = tabulate(mesh.cell, mesh.element, cell.lattice(min(6 * degree + 1, 2 * degree + 15)))
    lebesgue = 1.2 * np.abs(basis[:, nvertices:]).sum(axis=1).max()
    slopes = [tabulate(mesh.cell, mesh.element, points, axis) for axis in range(tdim)]

    for start in range(0, mesh.ncells, _CHUNK):
        rows = slice(start, start + _CHUNK)
        origins = frames[rows, gdim * gdim : gdim * gdim + gdim]
        # (nodes per cell, gdim, cells): long rows make every step below a fast one.
        x = np.ascontiguousarray(mesh.x.take(mesh.nodes[rows].T, axis=0).transpose(0, 2, 1))
        x -= origins.T
        flat = x.reshape(len(points), -1)
        if len(bulge):
            bulge[rows] = lebesgue * np.abs(offsets @ flat).max(axis=0).reshape(gdim, -1).T
        if len(bend):
            K = frames[rows, : tdim * gdim].T.copy().reshape(tdim, gdim, -1)
            _check_folds(mesh, start, np.einsum("ajc,njc->anc", K, x), slopes)
        maps[rows, 0] = np.ldexp(1.0, -np.frexp(np.abs(x).max(axis=(0, 1)))[1])
        x *= maps[rows, 0]
        modal = (mesh.element.matrix @ flat).reshape(x.shape)
        maps[rows, 1:] = modal.transpose(2, 1, 0).reshape(x.shape[2], -1)
    return maps, bulge


def _check_folds(mesh: Mesh, start: int, framed: Floats, slopes: list[Floats]) -> None:
    """Refuse cells whose Jacobian changes sign at a node, or vanishes at more than one."""
    volumes = determinant([[slope @ coordinate for slope in slopes] for coordinate in framed])
    nvertices = len(CELLS[mesh.cell].vertices)
    corners = framed[:, :nvertices]
    pinched = np.zeros(framed.shape[2], bool)
    for i in range(1, nvertices):
        pinched |= (corners[:, :i] == corners[:, i : i + 1]).all(axis=0).any(axis=0)
    for bad, cause in (
        (pinched, "is degenerate"),
        (volumes.min(axis=0) < -1e-6, "folds over itself"),
    ):
        if bad.any():
            raise _refusal(mesh, start + int(bad.argmax()), cause)


def _refusal(mesh: Mesh, cell: int, cause: str) -> ValueError:
    vertices = mesh.x[mesh.nodes[cell, : len(CELLS[mesh.cell].vertices)]]
    return ValueError(f"Cell {cell} {cause}. Its vertices are {vertices.tolist()}.")


def _link(mesh: Mesh, links: Ints) -> None:
    """Find neighbours by sorting hashes of the facets. A collision only makes a search detour."""
    incidence = CELLS[mesh.cell].incidence
    keys = np.empty(mesh.ncells * len(incidence), np.uint64)
    bits = (8 * mesh.ncells).bit_length()
    _hash_facets(mesh.nodes, incidence, bits, keys)
    keys.sort()
    first = 2 * mesh.gdim * (mesh.gdim + 1)
    links[:, first : first + len(incidence)] = -1
    _pair_facets(keys, bits, links, first)


@jit
def _hash_facets(nodes: Ints, incidence: Ints, bits: int, keys: Ints) -> None:
    nfacets, nvertices = incidence.shape
    for cell in range(len(nodes)):
        for facet in range(nfacets):
            keys[cell * nfacets + facet] = 8 * cell + facet
        for vertex in range(nvertices):
            mixed = np.uint64(nodes[cell, vertex] + 1) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(32))) << np.uint64(bits)
            for facet in range(nfacets):
                keys[cell * nfacets + facet] += mixed * np.uint64(incidence[facet, vertex])


@jit
def _pair_facets(keys: Ints, bits: int, links: Ints, first: int) -> None:
    for i in range(1, len(keys)):
        a, b = np.int64(keys[i - 1]), np.int64(keys[i])
        if (a ^ b) >> bits == 0:
            a, b = a & ((1 << bits) - 1), b & ((1 << bits) - 1)
            links[a >> 3, first + (a & 7)] = b >> 3
            links[b >> 3, first + (b & 7)] = a >> 3


@inline
def vertex_edges(x: Floats, nodes: Ints, axes: Ints) -> Matrix:
    """The edges from a cell's first vertex along the reference axes."""
    gdim, tdim = x.shape[1], len(axes)
    origin = v.load(x[nodes[0]], 0, gdim)
    return (
        v.subtract(v.load(x[nodes[axes[0]]], 0, gdim), origin),
        v.subtract(v.load(x[nodes[axes[1]]], 0, gdim), origin) if tdim > 1 else v.ZERO,
        v.subtract(v.load(x[nodes[axes[2]]], 0, gdim), origin) if tdim > 2 else v.ZERO,
    )


@inline
def _is_flat(edges: Matrix, tdim: int) -> bool:
    """Whether the cell's measure is lost in the rounding of its own computation."""
    a, b, c = edges
    if tdim == 1:
        return not v.largest(a) > 0.0
    p, q, _ = v.absolute(edges)
    noise = (p[1] * q[2] + p[2] * q[1], p[2] * q[0] + p[0] * q[2], p[0] * q[1] + p[1] * q[0])
    if tdim == 2:
        return not v.largest(v.cross(a, b)) > 8.0 * EPS * v.largest(noise)
    return not abs(v.dot(v.cross(a, b), c)) > 8.0 * EPS * v.dot(noise, v.magnitudes(c))


@jit
def _fill_frames(
    x: Floats, nodes: Ints, points: Floats, axes: Ints, fit: Floats, frames: Floats, bend: Floats
) -> int:
    """Return the first cell that is degenerate or not finite, or -1."""
    gdim, tdim, count = x.shape[1], len(axes), len(points)
    for cell in range(len(nodes)):
        own = nodes[cell]
        origin = v.load(x[own[0]], 0, gdim)
        edges = vertex_edges(x, own, axes)
        span = v.combine((1.0, 1.0, 1.0), v.absolute(edges))
        rounding = v.scaled(v.add(v.magnitudes(origin), span), 4.0 * EPS)
        if not rounding[0] + rounding[1] + rounding[2] < np.inf:
            return cell
        straight = True
        for node in range(tdim + 1 if count == tdim + 1 else 1, count):
            offset = v.subtract(v.load(x[own[node]], 0, gdim), origin)
            miss = v.subtract(offset, v.combine(v.load(points[node], 0, tdim), edges))
            for axis in range(3):
                straight &= abs(miss[axis]) <= rounding[axis]
        if not straight:
            shift, edges = v.ZERO, (v.ZERO, v.ZERO, v.ZERO)
            for node in range(1, count):
                offset = v.subtract(v.load(x[own[node]], 0, gdim), origin)
                weights = v.load(fit[node], 1, tdim)
                shift = v.add(shift, v.scaled(offset, fit[node, 0]))
                edges = (
                    v.add(edges[0], v.scaled(offset, weights[0])),
                    v.add(edges[1], v.scaled(offset, weights[1])),
                    v.add(edges[2], v.scaled(offset, weights[2])),
                )
            origin = v.add(origin, shift)
        if _is_flat(edges, tdim):
            return cell
        K = v.dual(edges, tdim)
        for axis in range(gdim):
            v.store(frames[cell], axis * gdim, gdim, K[axis])
        v.store(frames[cell], gdim * gdim, gdim, origin)
        for node in range(0 if straight else count):
            X = v.apply(K, v.subtract(v.load(x[own[node]], 0, gdim), origin))
            for axis in range(tdim):
                bend[cell] = max(bend[cell], abs(X[axis] - points[node, axis]), EPS)
    return -1
