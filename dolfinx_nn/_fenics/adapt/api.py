"""``adapt`` and ``approximate``: check the arguments, and start the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from numbers import Real
from typing import get_args

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh, MeshTags
from torch import nn
from tqdm import tqdm

from dolfinx_nn._fenics.adapt.field import GivenField
from dolfinx_nn._fenics.adapt.fitting import fit
from dolfinx_nn._fenics.adapt.loop import Loop
from dolfinx_nn._fenics.adapt.meshes import Mesher
from dolfinx_nn._fenics.adapt.norms import Norm
from dolfinx_nn._fenics.adapt.result import Adapted
from dolfinx_nn._fenics.adapt.trials import Solves
from dolfinx_nn._fenics.adapt.truth import Truth
from dolfinx_nn._fenics.compat import cpp_object
from dolfinx_nn._fenics.interpolate.api import Field
from dolfinx_nn._fenics.refine.checks import check_mesh
from dolfinx_nn._fenics.refine.driver import Refinement
from dolfinx_nn._fenics.refine.tags import check_tags
from dolfinx_nn._fenics.spaces import leaves
from dolfinx_nn._models.callables import in_eval_mode
from dolfinx_nn._mpi.collectives import raise_together

MAX_DOFS = 300_000


def adapt(
    solve: Callable[..., fem.Function],
    msh: Mesh,
    tol: float,
    *,
    norm: Norm | Sequence[Norm | None] = "H1",
    cell_tags: MeshTags | None = None,
    facet_tags: MeshTags | None = None,
    max_dofs: int = MAX_DOFS,
    progress: bool = True,
) -> Adapted:
    """Choose the mesh and the degree on which a solver meets a relative tolerance. Collective.

    The error is measured at the end, against a further solve of a higher degree on a finer mesh.

    Args:
        solve: ``solve(msh, degree)`` gives a Function of that degree on that mesh. If tags are
            given here, it also gets their refined form, as ``cell_tags=`` and ``facet_tags=``.
        msh: A coarse mesh of intervals, triangles or tetrahedra, straight or curved. It is left
            unchanged.
        tol: The relative error, in each sub-field of a mixed space.
        norm: ``"H1"``, the L2 norm of the gradient; ``"L2"``; or ``"max"``. With ``"H1"``, fluxes,
            Nédélec fields and sub-fields of lower degree, such as a pressure, are measured in L2.
            A list gives each sub-field its own norm, or None to leave it out.
        cell_tags: Tags of ``msh``, such as materials.
        facet_tags: Tags of ``msh``, such as boundary conditions.
        max_dofs: The most DOFs of the result. The solves that check it have a few times as many.
        progress: Whether to show a progress bar on a terminal.

    Returns:
        The ``.function``, its ``.network``, its ``.error``, and the ``.history`` of the solves.

    Raises:
        ToleranceError: If ``tol`` cannot be met. Its ``.result`` is the best solution.
        ValueError: If the mesh cannot be refined, or ``solve`` gives a Function of another mesh or
            degree, or one that is not finite.
    """
    return _run(solve, msh, tol, norm, cell_tags, facet_tags, max_dofs, progress)


def _run(
    solve: Callable[..., fem.Function],
    msh: Mesh,
    tol: float,
    norm: Norm | Sequence[Norm | None],
    cell_tags: MeshTags | None,
    facet_tags: MeshTags | None,
    max_dofs: int,
    progress: bool,
    truth: Truth | None = None,
) -> Adapted:
    check_mesh(msh)
    comm = msh.comm
    with raise_together(comm):
        if not callable(solve):
            raise TypeError(f"solve must be a function of a mesh and a degree, not {solve!r}.")
        _check_settings(tol, norm, max_dofs)
        check_tags("cell_tags", cell_tags, msh, msh.topology.dim)
        check_tags("facet_tags", facet_tags, msh, msh.topology.dim - 1)
    settings = tol, str(norm), max_dofs, cell_tags is None, facet_tags is None
    if len(set(comm.allgather(settings))) > 1:
        raise ValueError("All ranks must give the same tol, norm and max_dofs, and kinds of tags.")

    def checked_solve(refined: Refinement, degree: int) -> fem.Function:
        tags = {"cell_tags": refined.cell_tags, "facet_tags": refined.facet_tags}
        u = solve(refined.mesh, degree, **{k: own for k, own in tags.items() if own is not None})
        with raise_together(comm):
            _check_solution(u, refined.mesh, degree)
        return u

    mesher = Mesher(msh, cell_tags, facet_tags)
    hidden = None if progress and comm.rank == 0 else True
    with tqdm(desc="adapt", unit=" solves", disable=hidden) as bar:
        solves = Solves(checked_solve, mesher, norm, bar)
        return Loop(solves, float(tol), max_dofs, truth).run()


def approximate(
    f: Field,
    msh: Mesh,
    tol: float,
    *,
    norm: Norm = "H1",
    cell_tags: MeshTags | None = None,
    facet_tags: MeshTags | None = None,
    max_dofs: int = MAX_DOFS,
    progress: bool = True,
) -> Adapted:
    """Fit a formula or a model to a relative tolerance, with few DOFs. Collective.

    ``f`` maps ``(n, gdim)`` tensors to ``(n, *value_shape)`` values. It is a function, a PyTorch
    module or one of this package's models. All else is as for :func:`adapt`.
    """
    check_mesh(msh)
    with in_eval_mode(f) if isinstance(f, nn.Module) else nullcontext():
        given = GivenField(f, msh)

        def solve(msh: Mesh, degree: int, **_: MeshTags) -> fem.Function:
            return fit(given, msh, degree)

        return _run(solve, msh, tol, norm, cell_tags, facet_tags, max_dofs, progress, given.truth)


def _check_settings(tol: float, norm: Norm | Sequence[Norm | None], max_dofs: int) -> None:
    if not isinstance(tol, Real) or not 0 < tol < 1:
        raise ValueError(f"tol is a relative error, between 0 and 1, not {tol!r}.")
    if not isinstance(max_dofs, Real) or not max_dofs >= 1:
        raise ValueError(f"max_dofs must be a positive number, not {max_dofs!r}.")
    named = [own for own in norm if own is not None] if isinstance(norm, list | tuple) else [norm]
    if not named or any(own not in get_args(Norm) for own in named):
        raise ValueError(
            f'norm must be "H1", "L2" or "max", not {norm!r}. For a mixed space, adapt also takes '
            "a list with one for each sub-field."
        )


def _check_solution(u: fem.Function, msh: Mesh, degree: int) -> None:
    if not isinstance(u, fem.Function):
        raise TypeError(f"solve must return one dolfinx.fem.Function, not {type(u).__name__}.")
    if cpp_object(u.function_space.mesh) is not cpp_object(msh):
        raise ValueError(
            "solve returned a Function of another mesh. Build the space on the mesh that it gets."
        )
    elements = [space.ufl_element() for space in leaves(u.function_space)]
    if not any(e.embedded_subdegree <= degree <= e.embedded_superdegree for e in elements):
        found = " and ".join(str(e.embedded_superdegree) for e in elements)
        raise ValueError(
            f"solve was asked for degree {degree}, but returned a Function of degree {found}."
        )
    if not np.isfinite(u.x.array).all():
        raise ValueError(
            f"solve returned values that are not finite, for degree {degree} on "
            f"{msh.topology.index_map(msh.topology.dim).size_global} cells. Did the solver fail?"
        )
