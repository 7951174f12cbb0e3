"""The loss from the residual of a weak form."""

import numpy as np
import pytest
import torch
import ufl
from dolfinx import fem
from mpi4py import MPI

import dolfinx_nn as dnn
from support import solves
from support.solves import error

COMM = MPI.COMM_WORLD


class Poisson:
    """A problem on a square of any size, with an ``inner`` of three terms."""

    def __init__(self, length=1.0):
        msh = solves.square(COMM)
        V = fem.functionspace(msh, ("P", 1))
        self.bcs = [fem.dirichletbc(1.0, solves.side(V, solves.left), V)]
        msh.geometry.x[:] *= length
        self.u, w, v = fem.Function(V), ufl.TrialFunction(V), ufl.TestFunction(V)
        self.weights = k = fem.Constant(msh, np.zeros(3))
        energy = ufl.inner(ufl.grad(w), ufl.grad(v))
        self.inner = (k[0] * energy + k[1] * w * v + k[2] * w.dx(0) * v) * ufl.dx
        self.F = self.inner == v * ufl.dx

    def loss(self, weights, held=True):
        self.weights.value = weights
        return dnn.residual_loss(self.F, self.u, self.bcs * held, inner=self.inner)

    def solution(self):
        return dnn.Solver(self.F, self.u, [], self.bcs)()

    def energy(self, c):
        e = fem.Function(self.u.function_space)
        index_map = e.function_space.dofmap.index_map
        e.x.array[:] = c[np.append(np.arange(*index_map.local_range), index_map.ghosts)]
        form = ufl.action(ufl.action(self.inner, e), e)
        return COMM.allreduce(fem.assemble_scalar(fem.form(form)))


def test_the_loss_of_a_linear_problem_is_its_error():
    problem, e = Poisson(), torch.sin(torch.arange(16.0)).double()
    loss, exact = problem.loss([1, 2, 0]), problem.solution()
    assert loss(exact) < 1e-25
    assert loss(exact + e).item() == pytest.approx(problem.energy(e), rel=1e-12)
    loss, exact = problem.loss([1, 0, 0]), problem.solution()
    e *= exact != 1
    assert loss(exact + e).item() == pytest.approx(problem.energy(e), rel=1e-12)
    assert not problem.u.x.array.any()


@pytest.mark.parametrize(
    ("length", "weights"), [(1, [1, 0, 0]), (1e-3, [1e9, 0, 0]), (1, [1, -1, 0])]
)
def test_a_constant_miss_of_the_dirichlet_value_costs(length, weights):
    problem = Poisson(length)
    loss, c = problem.loss(weights), (problem.solution() + 100).requires_grad_()
    # The lowest eigenvalue of the Laplacian is pi² / 4 over the area.
    assert 1 < loss(c) / (weights[0] * 100**2) < 3
    assert torch.autograd.gradcheck(lambda e: loss(c + e) / weights[0] / 1e4, 0 * c, fast_mode=True)


@pytest.mark.parametrize(
    ("weights", "held", "cause"),
    [
        ([1, -100, 0], True, "not positive definite"),
        ([-1, 0, 0], True, "not positive definite"),
        ([1, 0, 0], False, "not positive definite"),
        ([0.05, 0, 1], True, "not symmetric"),
    ],
)
def test_a_form_that_is_no_inner_product_is_refused(weights, held, cause):
    with pytest.raises(ValueError, match=cause):
        Poisson().loss(weights, held)


def test_networks_and_shards_get_the_serial_gradient():
    case = solves.conduction(solves.square(COMM))
    loss, m = dnn.residual_loss(case.F, case.u, case.bcs), case.inputs[0]
    net, shard = dnn.to_torch(m), dnn.to_torch(m, gather=False)
    (expected,) = torch.autograd.grad(loss(net.coefficients), net.coefficients)
    for model in (net, lambda x: net(x)):
        assert error(torch.autograd.grad(loss(model), net.coefficients)[0], expected) < 1e-11
    loss(shard).backward()
    assert error(torch.cat(COMM.allgather(shard.coefficients.grad)), expected) < 1e-11
