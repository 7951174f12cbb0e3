"""Boundary conditions and solved problems."""

import errno

import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem


def dirichlet(V, value=0.0, where=lambda x: np.full(x.shape[1], True)):
    """A constant value on part of the boundary, for a space or a scalar sub-space."""
    dim = V.mesh.topology.dim - 1
    facets = mesh.locate_entities_boundary(V.mesh, dim, where)
    V.mesh.topology.create_connectivity(dim, dim + 1)
    return fem.dirichletbc(np.array(value), fem.locate_dofs_topological(V, dim, facets), V)


def diffusion(V, bcs):
    """A function that solves -div((mu[0] + mu[1] x) grad u) = 1."""
    mu, x = fem.Constant(V.mesh, np.ones(2)), ufl.SpatialCoordinate(V.mesh)
    u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    a = (mu[0] + mu[1] * x[0]) * ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx
    options = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"}
    problem = LinearProblem(a, v * ufl.dx, bcs=bcs, petsc_options_prefix="t", petsc_options=options)

    def solve(parameters):
        mu.value = parameters
        return problem.solve().copy()

    return solve


def squared_h1(u):
    """The squared H1 norm of an expression. Collective."""
    form = fem.form((ufl.inner(u, u) + ufl.inner(ufl.grad(u), ufl.grad(u))) * ufl.dx)
    return form.mesh.comm.allreduce(fem.assemble_scalar(form))


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")
