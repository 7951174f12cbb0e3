"""PyTorch functions inside forms give the values and gradients of a serial run on all ranks."""

import pytest
import torch
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

import dolfinx_nn as dnn
from support import laws
from support.solves import error

COMM = MPI.COMM_WORLD


def objective_and_gradient(comm, n, gather):
    msh = mesh.create_unit_square(comm, n, n, ghost_mode=mesh.GhostMode.shared_facet)
    case = laws.Heat(msh, in_torch=True, gather=gather)
    objective = dnn.Functional(case.u**2 * ufl.dx, [case.u], gather=gather)
    p = laws.tensor(0.4, 0.7, 0.3, 0.2)
    result = objective(case.solve(p))
    results = torch.cat([result.detach()[None], *torch.autograd.grad(result, p)])
    return results if gather else comm.allreduce(results)


# With two cells, some ranks have no points.
@pytest.mark.parametrize(("n", "gather"), [(4, False), (1, True), (1, False)])
def test_the_ranks_agree_with_a_serial_run(n, gather):
    found = objective_and_gradient(COMM, n, gather)
    expected = COMM.bcast(None if COMM.rank else objective_and_gradient(MPI.COMM_SELF, n, True))
    assert error(found, expected) < 1e-10


@pytest.mark.skipif(COMM.size == 1, reason="On one rank, both rules are the same.")
def test_a_law_s_parameters_refuse_mixed_gradient_rules():
    u = fem.Function(fem.functionspace(mesh.create_unit_square(COMM, 4, 4), ("P", 1)))
    p = laws.tensor(0.5)
    k = dnn.to_ufl(lambda z: 1 + p * z**2, u)
    v, dx = ufl.TestFunction(u.function_space), ufl.dx(degree=2)
    solve = dnn.Solver((k * u - 1) * v * dx, u, [], gather=False)
    with pytest.raises(ValueError, match="same gather"):
        dnn.Functional(k * dx, [u])(solve()).backward()


def test_a_fault_at_one_corner_raises_on_all_ranks():
    msh = mesh.create_unit_square(COMM, 4, 4)
    u = fem.Function(fem.functionspace(msh, ("P", 1)))
    u.interpolate(lambda x: x[0] + x[1] - 0.2)
    J = dnn.Functional(dnn.to_ufl(torch.log, u) * ufl.dx(degree=2), [], gather=False)
    with pytest.raises(ValueError, match="NaN or infinite"):
        J()


@pytest.mark.parametrize("gather", [True, False])
def test_a_derivative_that_is_nan_at_one_corner_raises_on_all_ranks(gather):
    u = fem.Function(fem.functionspace(mesh.create_unit_square(COMM, 4, 4), ("P", 1)))
    energy = dnn.to_ufl(lambda g: (g * g).sum(1) ** 0.75, ufl.grad(u))
    J = dnn.Functional(energy * ufl.dx(degree=2), [u], gather=gather)
    slope = laws.tensor(1.0)
    with pytest.raises(ValueError, match="derivative of <lambda> is NaN"):
        J(lambda x: slope * (x.sum(1) - 0.6).relu()).backward()


@pytest.mark.skipif(COMM.size == 1, reason="It needs ranks that differ.")
def test_a_function_that_differs_among_the_ranks_is_refused():
    u = fem.Function(fem.functionspace(mesh.create_unit_square(COMM, 4, 4), ("P", 1)))
    J = dnn.Functional(dnn.to_ufl(lambda z: z + 1e-6 * COMM.rank, u) * ufl.dx(degree=2), [])
    with pytest.raises(ValueError, match="differs among the ranks"):
        J()


def test_a_branch_that_only_some_ranks_take():
    def gradient(comm):
        msh = mesh.create_unit_interval(comm, 12)
        u, p = fem.Function(fem.functionspace(msh, ("P", 1))), laws.tensor(0.5)
        v = ufl.TestFunction(u.function_space)

        def law(z, x):
            beyond = x > 0.9
            return 1 + beyond * p * z if beyond.any() else torch.ones_like(z)

        k = dnn.to_ufl(law, u, ufl.SpatialCoordinate(msh)[0])
        dnn.Solver((k * u - 1) * v * ufl.dx(degree=2), u, [], gather=False)().sum().backward()
        dnn.sum_gradients([p], comm)
        return p.grad

    expected = COMM.bcast(None if COMM.rank else gradient(MPI.COMM_SELF))
    assert error(gradient(COMM), expected) < 1e-10
