"""``adapt`` on a line, where jumps within cells and the solver's rounding can both mislead it."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem
from mpi4py import MPI

import dolfinx_nn as dnn

NOWHERE = 0.0, 0.0, 1.0


def solver(conductor, heater, power=0.0):
    """-(k u')' = f x^power, with u'(0) = 0 = u(1). A strip is its two ends, and its value."""

    def solve(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, x = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.SpatialCoordinate(msh)[0]

        def strip(numbers):
            low, high, value = (fem.Constant(msh, float(number)) for number in numbers)
            return ufl.conditional(ufl.And(x > low, x < high), value, 1.0)

        end = fem.locate_dofs_topological(
            V, 0, mesh.locate_entities_boundary(msh, 0, lambda x: x[0] == 1)
        )
        return LinearProblem(
            strip(conductor) * w.dx(0) * v.dx(0) * ufl.dx,
            strip(heater) * x ** fem.Constant(msh, power) * v * ufl.dx(degree=2 * degree),
            bcs=[fem.dirichletbc(0.0, end, V)],
            petsc_options_prefix="line_",
            petsc_options={"ksp_type": "preonly", "pc_type": "lu"},
        ).solve()

    return solve


def true_error(result, conductor, heater, power=0.0):
    """In H1, by Gauss rules between all vertices and jumps."""
    vertices = result.function.function_space.mesh.geometry.x[:, 0]
    ends = np.unique(np.r_[vertices, conductor[:2], heater[:2], 0.5 ** np.arange(60)])
    points, weights = np.polynomial.legendre.leggauss(20)
    x = (ends[:-1, None] + np.diff(ends)[:, None] * (points + 1) / 2).ravel()
    weights = (np.diff(ends)[:, None] * weights).ravel()
    low, high, value = heater
    in_heater = x.clip(low, high) ** (power + 1) - low ** (power + 1)
    flux = (x ** (power + 1) + (value - 1) * in_heater) / (power + 1)
    exact = -flux / np.where((x > conductor[0]) & (x < conductor[1]), conductor[2], 1)
    miss = result.network.grad(x[:, None]).detach().numpy()[:, 0] - exact
    return np.sqrt(weights @ miss**2 / (weights @ exact**2))


def adapted(tol, *problem):
    return dnn.adapt(solver(*problem), mesh.create_unit_interval(MPI.COMM_SELF, 2), tol)


@pytest.mark.parametrize("heater", [(0.39, 0.4, 100), (0.36, 0.4, 100), (0.397, 0.4, 1000)])
def test_a_narrow_heater_within_the_cells(heater):
    result = adapted(1e-3, NOWHERE, heater)
    assert true_error(result, NOWHERE, heater) < min(1e-3, 2 * result.error)


def test_a_heater_within_another_material():
    problem = (0.1668, 0.3673, 0.1), (0.2524, 0.2568, 10)
    result = adapted(1e-2, *problem)
    assert true_error(result, *problem) < min(1e-2, 2 * result.error)


@pytest.mark.parametrize(
    "problem", [((0, 0.5, 100), NOWHERE, 2.5), (NOWHERE, (0, 0.5, 100), 2.5)], ids=["k", "f"]
)
def test_a_tight_tolerance_with_a_jump_on_a_vertex(problem):
    result = adapted(1e-8, *problem)
    assert true_error(result, *problem) < 1e-8


@pytest.mark.parametrize(("power", "tol"), [(-0.9, 1e-2), (-0.7, 1e-6)])
def test_thin_cells_at_a_free_end_do_not_hold_the_solution_at_zero(power, tol):
    with pytest.raises(dnn.ToleranceError) as caught:
        adapted(tol, NOWHERE, NOWHERE, power)
    result = caught.value.result
    assert true_error(result, NOWHERE, NOWHERE, power) < min(0.2, 2 * result.error)
