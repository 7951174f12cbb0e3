"""True values of a Function, from Basix's tables at cells and points that we choose.

DOLFINx's own point search accepts any cell within an absolute distance, so it is never used.
"""

from typing import NamedTuple

import basix
import numpy as np

from support.meshes import geometry_dofmap


class Sample(NamedTuple):
    """Points with their cells, and the function there, in double precision."""

    x: np.ndarray  # (n, gdim)
    cells: np.ndarray  # (n,), local to the rank
    values: np.ndarray  # (n, *value_shape)
    gradients: np.ndarray  # (n, *value_shape, gdim), tangential on a manifold


def randomise(u, seed=0):
    """Give ``u`` random coefficients in [-1, 1], update the ghosts and return it. Collective."""
    rng = np.random.default_rng([seed, u.function_space.mesh.comm.rank])
    real, imaginary = rng.uniform(-1, 1, (2, u.x.array.size))
    u.x.array[:] = real + 1j * imaginary if np.iscomplexobj(u.x.array) else real
    u.x.scatter_forward()
    return u


def reference_points(cell_name, n, seed=0):
    """Return ``(n, tdim)`` random points well inside the reference cell."""
    vertices = basix.geometry(basix.CellType[cell_name])
    centre = vertices.mean(axis=0)
    rng = np.random.default_rng(seed)
    if len(vertices) == 2 ** len(centre):
        X = rng.random((n, len(centre)))
    else:
        X = rng.dirichlet(np.ones(len(vertices)), n) @ vertices
    return centre + 0.98 * (X - centre)


def sample(u, per_cell=3, seed=0, X=None):
    """Evaluate ``u`` in every owned cell, at ``per_cell`` random reference points or at ``X``.

    The points of a cell are consecutive. ``x`` is rounded, which costs ``eps |x| / h``: use
    ``exact_on_simplices`` in small cells away from the origin.
    """
    msh = u.function_space.mesh
    if X is None:
        X = reference_points(msh.topology.cell_name(), per_cell, seed)
    X = np.asarray(X, dtype=np.float64)
    owned = msh.topology.index_map(msh.topology.dim).size_local
    cells = np.repeat(np.arange(owned, dtype=np.int32), len(X))
    rows = np.tile(np.arange(len(X)), owned)
    nodes = _nodes(msh, cells)
    table = _tabulate(msh.ufl_domain().ufl_coordinate_element(), X)[..., 0][:, rows]
    mapped = np.einsum("dpn,png->dpg", table, nodes - nodes[:, :1])
    inverse = np.linalg.pinv(mapped[1:].transpose(1, 2, 0))
    return Sample(nodes[:, 0] + mapped[0], cells, *_evaluate(u, cells, X, rows, inverse))


def exact_on_simplices(u, x, cells):
    """Return ``(values, gradients)`` at exactly the points ``x`` of these affine simplices."""
    cells = np.asarray(cells)
    vertices = _nodes(u.function_space.mesh, cells).astype(np.longdouble)
    tdim, gdim = u.function_space.mesh.topology.dim, vertices.shape[2]
    jacobian = (vertices[:, 1 : tdim + 1] - vertices[:, :1]).transpose(0, 2, 1)
    offset = np.asarray(x, dtype=np.longdouble)[:, :gdim, None] - vertices[:, 0, :, None]
    inverse = np.linalg.pinv(jacobian.astype(np.float64))
    X = inverse @ offset
    for _ in range(2):  # NumPy has no solver in extended precision, so refine iteratively.
        X += inverse @ (offset - jacobian @ X)
    return _evaluate(u, cells, X[:, :, 0].astype(np.float64), slice(None), inverse)


def _nodes(msh, cells):
    return msh.geometry.x[geometry_dofmap(msh)[cells], : msh.geometry.dim].astype(np.float64)


def _tabulate(ufl_element, X, order=1):
    """Return the basis and its derivatives, ``(derivatives, points, dofs, reference entries)``."""
    e = ufl_element.basix_element
    if e.dtype != np.float64 and e.family != basix.ElementFamily.custom:
        e = basix.create_element(
            e.family, e.cell_type, e.degree, e.lagrange_variant, e.dpc_variant, e.discontinuous
        )
    return e.tabulate(order, np.ascontiguousarray(X, e.dtype))


def _evaluate(u, cells, X, rows, inverse):
    jet = _jet(u, cells, X, rows)
    gradients = np.einsum("dpv,pdg->pvg", jet[1:], inverse)
    shape = (len(cells), *u.ufl_shape)
    return jet[0].reshape(shape), gradients.reshape(*shape, inverse.shape[2])


def _jet(u, cells, X, rows):
    """Return values and reference derivatives at ``X[rows]``, ``(1 + tdim, n, value_size)``."""
    V = u.function_space
    element = V.ufl_element()
    if element.is_mixed:
        parts = [_jet(u.sub(i), cells, X, rows) for i in range(V.num_sub_spaces)]
        return np.concatenate(parts, axis=2)
    table = _tabulate(element, X)[:, rows]
    bs = V.dofmap.bs
    dofs = bs * V.dofmap.list[cells][:, :, None] + np.arange(bs)
    copies = dofs.shape[1] * bs // table.shape[2]
    coefficients = u.x.array[dofs].reshape(len(cells), table.shape[2], copies)
    if V.element.needs_dof_transformations:
        V.mesh.topology.create_entity_permutations()
        turns = V.mesh.topology.get_cell_permutation_info()[cells]
        for own, turn in zip(coefficients, turns):
            basis = np.eye(len(own), dtype=element.dtype)
            element.basix_element.T_apply(basis.reshape(-1), len(own), turn)
            own[:] = basis.T @ own
    jet = np.einsum("dpnr,pnv->dpvr", table, coefficients)
    jet = jet.reshape(*jet.shape[:2], copies * table.shape[3])
    if element.map_type != basix.MapType.identity:
        real, imaginary = (_mapped(V, cells, X, rows, part) for part in (jet.real, jet.imag))
        return real + 1j * imaginary if np.iscomplexobj(jet) else real
    if jet.shape[2] != np.prod(u.ufl_shape):
        return jet[..., {3: [0, 1, 1, 2], 6: [0, 1, 3, 1, 2, 4, 3, 4, 5]}[copies]]
    return jet


def _mapped(V, cells, X, rows, jet):
    """Apply a Piola map to a real jet. An imaginary step along each axis gives its derivatives."""
    tdim, nodes = X.shape[1], _nodes(V.mesh, cells)
    table = _tabulate(V.mesh.ufl_domain().ufl_coordinate_element(), X, 2)[..., 0][:, rows]
    x = np.einsum("dpn,png->pgd", table, nodes - nodes[:, :1])
    axes, name, results = np.eye(tdim, dtype=int), V.ufl_element().map_type.name, []
    for a in range(tdim):
        second = [basix.index(*(axes[a] + other)) for other in axes]
        J, U = x[..., 1 : tdim + 1] + 1e-30j * x[..., second], jet[0] + 1e-30j * jet[1 + a]
        Jt = J.swapaxes(1, 2)
        square = J.shape[1] == tdim
        volume = (np.linalg.det(J) if square else np.linalg.det(Jt @ J) ** 0.5)[:, None, None]
        K = np.linalg.inv(J) if square else np.linalg.solve(Jt @ J, Jt)
        A = K.swapaxes(1, 2) if "ovariant" in name else J / volume
        if name == "L2Piola":
            y = U[..., None] / volume
        elif name.startswith("double"):
            y = A @ U.reshape(-1, tdim, tdim) @ A.swapaxes(1, 2)
        else:
            y = A @ U[..., None]
        results.append(y.reshape(len(cells), V.value_size))
    return np.stack([results[0].real, *(1e30 * y.imag for y in results)])
