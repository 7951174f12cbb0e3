"""Problems for the differentiable solver, and their derivatives by differences of plain solves."""

from typing import NamedTuple

import basix.ufl
import numpy as np
import torch
import ufl
from dolfinx import fem, mesh
from dolfinx.fem.petsc import NonlinearProblem

import dolfinx_nn as dnn
from support import fields, meshes

DIRECT = {"ksp_type": "preonly", "pc_type": "lu", "pc_factor_mat_solver_type": "mumps"}


class Case(NamedTuple):
    """The arguments of a Solver."""

    F: ufl.Form
    u: fem.Function
    inputs: list
    bcs: list


def function(msh, element, values):
    f = fem.Function(fem.functionspace(msh, element))
    f.interpolate(values)
    return f


def side(V, where, collapsed=None):
    msh = V.mesh
    msh.topology.create_connectivity(msh.topology.dim - 1, msh.topology.dim)
    facets = mesh.locate_entities_boundary(msh, msh.topology.dim - 1, where)
    return fem.locate_dofs_topological(
        (V, collapsed) if collapsed else V, msh.topology.dim - 1, facets
    )


def left(x):
    return x[0] < 1e-9


def square(comm, n=3):
    return meshes.box(comm, "triangle", n, jitter=0.1)


def conduction(msh):
    """Nonlinear and not symmetric. A Function, a Constant and Dirichlet values are its inputs."""
    m = function(msh, ("P", 1), lambda x: 0.3 * x[0] - 0.2 * x[1] ** 2)
    V, c = m.function_space, fem.Constant(msh, np.array([0.7, 1.3]))
    u, v, g = fem.Function(V), ufl.TestFunction(V), fem.Function(V)
    g.interpolate(lambda x: 0.5 + x[1] / 4)
    F = ufl.exp(m) * (1 + u**2) * ufl.inner(ufl.grad(u), ufl.grad(v)) + c[0] * u.dx(1) * v
    F -= c[1] ** 2 * ufl.SpatialCoordinate(msh)[0] * v
    return Case(F * ufl.dx, u, [m, c, g], [fem.dirichletbc(g, side(V, left))])


def heat(msh):
    """One implicit step. The last state and the conductivity are inputs, and the source is not."""
    V = fem.functionspace(msh, ("P", 1))
    u, last, kappa, source = (
        fem.Function(V),
        fem.Function(V),
        fem.Function(V),
        fem.Constant(msh, 1.0),
    )
    w, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    a = (w * v + 0.1 * kappa * ufl.inner(ufl.grad(w), ufl.grad(v))) * ufl.dx
    F = a == (last + source) * v * ufl.dx
    return Case(F, u, [last, kappa], [fem.dirichletbc(0.0, side(V, left), V)]), source


def channel(msh, linear=False):
    """Stokes or Navier-Stokes flow, with the viscosity and the inflow as inputs."""
    w = fem.Function(fem.functionspace(msh, fields.taylor_hood(msh, 2)))
    W, nu = w.function_space, fem.Constant(msh, 0.2)
    (u, p), (v, q) = ufl.split(w), ufl.TestFunctions(W)
    F = nu * ufl.inner(ufl.grad(u), ufl.grad(v)) + int(not linear) * ufl.inner(ufl.grad(u) * u, v)
    F -= p * ufl.div(v) + q * ufl.div(u)
    inflow = fem.Function(W.sub(0).collapse()[0])
    inflow.interpolate(lambda x: np.stack([4 * x[1] * (1 - x[1]), 0 * x[0]]))
    walls = side(W.sub(0), lambda x: left(x) | (np.abs(x[1] - 0.5) > 0.499), inflow.function_space)
    return Case(F * ufl.dx, w, [nu, inflow], [fem.dirichletbc(inflow, walls, W.sub(0))])


def at_quadrature_points(msh):
    """A conductivity in a quadrature space, whose rule also integrates an input source."""
    kappa = fem.Function(fem.functionspace(msh, basix.ufl.quadrature_element("triangle", degree=2)))
    kappa.x.array[:] = 1.5
    f = function(msh, ("P", 1), lambda x: 3 * x[0])
    V, held = f.function_space, fem.Constant(msh, 0.5)
    u, v = fem.Function(V), ufl.TestFunction(V)
    F = (kappa * ufl.inner(ufl.grad(u), ufl.grad(v)) - ufl.exp(f) * v) * ufl.dx
    return Case(F, u, [kappa, f, held], [fem.dirichletbc(held, side(V, left), V)])


def penalty(msh):
    """Discontinuous elements, with the cells' sizes and a Constant on the facets."""
    V, alpha = fem.functionspace(msh, ("DG", 1)), fem.Constant(msh, 4.0)
    u, v, h, n = fem.Function(V), ufl.TestFunction(V), ufl.CellDiameter(msh), ufl.FacetNormal(msh)
    F = (ufl.inner(ufl.grad(u), ufl.grad(v)) - v) * ufl.dx + (u / h - n[0]) * v * ufl.ds
    F += ufl.avg(alpha / h) * ufl.jump(u) * ufl.jump(v) * ufl.dS
    F -= ufl.SpatialCoordinate(msh)[1] * ufl.avg(v) * ufl.dS
    return Case(F, u, [alpha], [])


def curved(msh):
    """Quadratic cells, with tagged regions whose integrals have different rules."""
    msh = meshes.box(msh.comm, "triangle", 2, order=2, warp=fields.bend)
    u, cells = fem.Function(fem.functionspace(msh, ("P", 1))), np.arange(8, dtype=np.int32)
    v, x = ufl.TestFunction(u.function_space), ufl.SpatialCoordinate(msh)
    dx = ufl.dx(subdomain_data=mesh.meshtags(msh, 2, cells, cells % 3))
    F = ufl.inner(ufl.grad(u), ufl.grad(v)) * dx + u * v * dx((0, 1))
    return Case(F - ufl.sin(9 * x[0]) * v * dx(1), u, [], [])


def array(symbol):
    return symbol.value.reshape(-1) if isinstance(symbol, fem.Constant) else symbol.x.array


def values(case, displaced=False):
    """The inputs' present values in serial, and then a displacement's."""
    found = [torch.tensor(array(symbol)) for symbol in case.inputs]
    x = torch.tensor(case.u.function_space.mesh.geometry.x[:, :2])
    return found + [0.03 * torch.sin(3 * x.flip(1)).flatten()] * displaced


def as_function(case, **options):
    """A Solver that takes the displacement, if any, as one more value."""
    solve, count = dnn.Solver(*case, **options), len(case.inputs)
    return lambda *x: solve(*x[:count], displacement=x[count] if x[count:] else None)


class Plain:
    """DOLFINx's own solve in serial, as a function of the same values."""

    def __init__(self, case):
        options = {"snes_rtol": 0, "snes_atol": 0, "snes_stol": 0, "snes_max_it": 12}
        options |= DIRECT | {"snes_linesearch_type": "none"}
        self.case = case
        self.problem = NonlinearProblem(
            case.F, case.u, bcs=case.bcs, petsc_options_prefix="plain_", petsc_options=options
        )

    def __call__(self, *given):
        u, x = self.case.u, self.case.u.function_space.mesh.geometry.x
        arrays = [*map(array, self.case.inputs), x, u.x.array]
        kept = [a.copy() for a in arrays]
        for symbol, value in zip(self.case.inputs, given):
            array(symbol)[:] = value.detach().numpy()
        if len(given) > len(self.case.inputs):
            x[:, :2] += given[-1].detach().numpy().reshape(-1, 2)
        self.problem.solve()
        result = torch.tensor(u.x.array)
        for a, before in zip(arrays, kept):
            a[:] = before
        return result


def differences(f, point, direction, step=0.01):
    """The first and second derivatives along a direction, from a polynomial through nine values."""
    t = np.arange(-4, 5)
    y = np.array([f(*(x + step * k * d for x, d in zip(point, direction))).numpy() for k in t])
    terms = np.polynomial.polynomial.polyfit(t, y - y[4], 8)
    return torch.as_tensor(terms[1] / step), torch.as_tensor(2 * terms[2] / step**2)


def noise(like, seed=0, size=0.1):
    generator = torch.Generator().manual_seed(seed)
    return [size * torch.randn(x.shape, dtype=torch.float64, generator=generator) for x in like]


def dot(a, b):
    return sum((x * y).sum() for x, y in zip(a, b))


def error(result, expected):
    """The largest difference, relative to the largest expected value."""
    assert result.shape == expected.shape
    return float(((result - expected).abs().max() / expected.abs().max()).detach())


def mlp(outputs=1, seed=0, width=6):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, outputs)
    return torch.nn.Sequential(*layers).double()
