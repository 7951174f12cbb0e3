"""A network as a header and arrays, and back. Nothing reaches a kernel unchecked."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from dolfinx_nn._evaluate.prepared import Prepared
from dolfinx_nn._files import parts
from dolfinx_nn._files.container import Arrays, checked
from dolfinx_nn._models.network import Network
from dolfinx_nn._reference.cells import CELLS, check_degree
from dolfinx_nn._search.locate import build_index
from dolfinx_nn._search.tables import Hints
from dolfinx_nn._space import MAX_ENTRIES, Block, Element, Mesh, Space

# Raise this when the meaning of the search tables changes. Those of older files are then rebuilt.
_SEARCH = 1


def describe(net: Network) -> dict[str, Any]:
    """The header."""
    space, c = net.space, net.coefficients
    return {
        "kind": "network",
        "name": net.name,
        "outside": net.outside,
        "cell": space.mesh.cell,
        "eps": space.mesh.eps,
        "degrees": [element.degree for element in _elements(space)],
        "continuous": [element.continuous for element in _elements(space)],
        "value_shape": space.value_shape,
        "components": space.components,
        "batch": tuple(c.shape[:-1]),
        "fixed": net.fixed is not None,
    }


def _elements(space: Space) -> list[Element]:
    return [space.mesh.element, *(block.element for block in space.blocks)]


def elements(space: Space) -> Arrays:
    """The arrays that all parts share."""
    return {f"element.{i}": element.matrix for i, element in enumerate(_elements(space))}


def to_rows(space: Space, c: np.ndarray, fixed: np.ndarray | None) -> Arrays:
    """The arrays that have a row for each cell, node or DOF."""
    by_dof = np.ascontiguousarray(c.reshape(math.prod(c.shape[:-1]), c.shape[-1]).T)
    arrays = {"x": space.mesh.x, "nodes": space.mesh.nodes}
    arrays["coefficients"] = by_dof[..., None].view(by_dof.real.dtype)
    arrays |= {f"dofmap.{i}": block.dofmap for i, block in enumerate(space.blocks, 1)}
    return arrays if fixed is None else arrays | {"fixed": fixed}


def pack(net: Network) -> tuple[dict[str, Any], Arrays]:
    """All of a whole network."""
    c, index = net.effective(), net.prepared.index
    c = c.float() if c.element_size() < 4 else c
    fixed = None if net.fixed is None else net.fixed.numpy(force=True)
    arrays = elements(net.space) | to_rows(net.space, c.numpy(force=True), fixed)
    arrays |= {f"search.{name}": getattr(index, name) for name in Hints._fields}
    return describe(net) | {"search": _SEARCH}, arrays


def from_rows(
    source: parts.Source, cells: Sequence[int], nodes: Sequence[int], dofs: Sequence[int]
) -> tuple[Space, np.ndarray, np.ndarray | None]:
    """Ranges of the cells, nodes and DOFs, in global numbers: a space, coefficients and a mask."""
    header, (_, nnodes, ndofs) = source.header, source.totals
    cell, found = CELLS[header["cell"]], []
    for i, (degree, continuous) in enumerate(
        zip(header["degrees"], header["continuous"], strict=True)
    ):
        check_degree(header["cell"], operator.index(degree), geometry=i == 0)
        matrix = checked(source.main.rows(f"element.{i}"), "float64", (cell.nmodes(degree),) * 2)
        found.append(Element(degree, matrix, bool(continuous)))

    def indices(name: str, shape: tuple[int | None, ...], bound: int) -> np.ndarray:
        return checked(source.rows(name, parts.CELLS, *cells), "int32 int64", (None, *shape), bound)

    x = checked(source.rows("x", parts.NODES, *nodes), "float64", (None, None))
    mesh = Mesh(
        header["cell"],
        x,
        indices("nodes", (len(found[0].matrix),), nnodes),
        found[0],
        float(header["eps"]),
    )
    blocks = tuple(
        Block(element, indices(f"dofmap.{i}", (None, len(element.matrix)), ndofs))
        for i, element in enumerate(found[1:], 1)
    )
    shape, components, batch = (
        sizes(header[key]) for key in ("value_shape", "components", "batch")
    )
    c = checked(
        source.rows("coefficients", parts.DOFS, *dofs),
        "float32 float64",
        (None, math.prod(batch), None),
    )
    stored = range(sum(block.dofmap.shape[1] for block in blocks))
    if not (
        cell.tdim <= mesh.gdim <= 3
        and 0.0 < mesh.eps < 1e-6
        and all(block.dofmap.shape[1] for block in blocks)
        and 0 < len(stored) <= len(components) == math.prod(shape)
        and set(components) == set(stored)
        and c.shape[2] in (1, 2)
    ):
        raise ValueError("its header does not fit its arrays")
    c = c.view(np.result_type(c, 1j)) if c.shape[2] == 2 else c
    fixed = None
    if header["fixed"]:
        fixed = checked(source.rows("fixed", parts.DOFS, *dofs), "bool", (None,)).view(np.uint8) > 0
    c = np.ascontiguousarray(c[..., 0].T).reshape(*batch, len(c))
    return Space(mesh, blocks, ndofs, shape, components), c, fixed


def sizes(numbers: Sequence[int]) -> tuple[int, ...]:
    """A header's list of counts."""
    if not all(isinstance(n, int) and 0 <= n <= MAX_ENTRIES for n in numbers):
        raise ValueError(f"{numbers} are no counts")
    return tuple(numbers)


def unpack(source: parts.Source) -> Network:
    """The whole network."""
    if max(source.totals) > MAX_ENTRIES:
        raise MemoryError("The network is too large for one process. Use load(path, comm=comm).")
    space, c, fixed = from_rows(source, *((0, total) for total in source.totals))
    nodes, *dofmaps = (
        table.astype(np.int32, copy=False)
        for table in (space.mesh.nodes, *(block.dofmap for block in space.blocks))
    )
    space, hints, header = (
        space.rebuilt(space.mesh.x, nodes, dofmaps, space.ndofs),
        None,
        source.header,
    )
    if header.get("search") == _SEARCH:
        hints = Hints(
            checked(source.main.rows("search.order"), "int32", (None,)),
            checked(source.main.rows("search.grids"), "float64", (None, 10)),
            checked(source.main.rows("search.seeds"), "int32", (None,)),
        )
    prepared = Prepared(space, built=build_index(space.mesh, hints))
    return Network(prepared, c, name=str(header["name"]), outside=header["outside"], fixed=fixed)
