"""``adapt`` on several ranks, some without cells at first."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import meshes
from support.adaptive import assert_honest, corner, true_error, walls

COMM = MPI.COMM_WORLD


def solve(msh, degree, facet_tags):
    assert np.isin(walls(msh), facet_tags.find(7)).all()
    return dnn.to_function(corner, fem.functionspace(msh, ("Lagrange", degree)))


def run(comm):
    coarse = meshes.lshape(comm, ghost_mode=mesh.GhostMode.shared_facet)
    return dnn.adapt(solve, coarse, 1e-3, facet_tags=mesh.meshtags(coarse, 1, walls(coarse), 7))


def test_the_ranks_take_the_steps_of_one():
    result = run(COMM)
    assert_honest(result, 1e-3, true_error(result.function, corner))
    np.testing.assert_allclose(result.history, run(MPI.COMM_SELF).history, rtol=1e-6)


def test_a_fit_of_thin_cells_in_the_maximum_norm_is_that_of_one_rank():
    def f(x):
        return (x[:, 0] - 0.5).abs() + (-100 * x[:, 1]).exp() * x[:, 0].cos()

    ours, alone = (
        dnn.approximate(f, mesh.create_unit_square(comm, 2, 2), 1e-2, norm="max")
        for comm in (COMM, MPI.COMM_SELF)
    )
    assert_honest(ours, 1e-2, true_error(ours.function, f, "max"))
    np.testing.assert_allclose(ours.history, alone.history, rtol=1e-3)


def test_one_rank_with_wrong_values_stops_all():
    def wrong(msh, degree):
        u = fem.Function(fem.functionspace(msh, ("Lagrange", degree)))
        u.x.array[:] = np.nan if COMM.rank == COMM.size - 1 else 1
        return u

    with pytest.raises(ValueError, match="not finite"):
        dnn.adapt(wrong, meshes.lshape(COMM, 2), 1e-2)


@pytest.mark.skipif(COMM.size == 1, reason="It needs two ranks.")
def test_a_field_that_differs_between_the_ranks_is_refused():
    with pytest.raises(ValueError, match="differs between the ranks"):
        dnn.approximate(lambda x: x[:, 0] + COMM.rank, meshes.lshape(COMM, 2), 1e-2)
