"""The problems for ``adapt``: Mitchell's collection (NISTIR 7668), layers, and two in 3D.

Each solution is written once, for the functions of UFL, of PyTorch or of NGSolve.
"""

from functools import cached_property
from math import pi, sqrt
from types import SimpleNamespace

import numpy as np
import torch
import ufl
from cases import COMM, meshes
from dolfinx import fem, mesh
from dolfinx.fem.petsc import LinearProblem

import dolfinx_nn as dnn

UFL = SimpleNamespace(**vars(ufl), where=lambda s, a, b: ufl.conditional(ufl.gt(s, 0), a, b))
TORCH = SimpleNamespace(**vars(torch) | {"where": lambda s, a, b: torch.where(s > 0, a, b)})


FICHERA_ENERGY = 0.39796885
"""∫ u for -Δu = 1, extrapolated from degrees 5 to 9 on a graded mesh. The last digit is unsure."""


def radius(x, a=0.0, b=0.0):
    return ((x[0] - a) ** 2 + (x[1] - b) ** 2) ** 0.5


def corner(m, x):
    angle = 0.75 * pi + m.atan2(-x[0] - x[1], x[1] - x[0])
    return radius(x) ** (2 / 3) * m.sin(2 * angle / 3)


def peak(alpha, a, b):
    return lambda m, x: m.exp(-alpha * ((x[0] - a) ** 2 + (x[1] - b) ** 2))


def front(alpha, a, b, r):
    return lambda m, x: m.atan(alpha * (radius(x, a, b) - r))


def kellogg(m, x):
    t, rho, sigma = 0.1, pi / 4, -14.92256510455152
    angle = pi + m.atan2(-x[1], -x[0])
    quadrants = [
        np.cos((pi / 2 - sigma) * t) * m.cos((angle - pi / 2 + rho) * t),
        np.cos(rho * t) * m.cos((angle - pi + sigma) * t),
        np.cos(sigma * t) * m.cos((angle - pi - rho) * t),
        np.cos((pi / 2 - rho) * t) * m.cos((angle - 1.5 * pi - sigma) * t),
    ]
    value = quadrants[0]
    for k in 1, 2, 3:
        value = m.where(angle - k * pi / 2, quadrants[k], value)
    return (radius(x) + 1e-150) ** t * value


def multiple(m, x):
    layer = m.exp(-100 * (1 + x[1]))
    others = front(200, 0, -0.75, 0.75)(m, x) + peak(1000, sqrt(5) / 4, -0.25)(m, x)
    return corner(m, x) + layer + others


def convected(eps):
    def exact(m, x):
        walls = (1 - m.exp((x[0] - 1) / eps)) * (1 - m.exp((x[1] - 1) / eps))
        return walls * m.cos(pi * (x[0] + x[1]))

    return exact


def interior_line(alpha, beta):
    def exact(m, x):
        s = x[0] - beta * (x[1] + 1)
        return m.cos(pi * x[1] / 2) + m.where(s, abs(s) ** alpha, 0 * s)

    return exact


def square(n=1, low=0.0):
    return mesh.create_rectangle(COMM, [(low, low), (1, 1)], (n, n))


def exterior(msh):
    msh.topology.create_connectivity(msh.topology.dim - 1, msh.topology.dim)
    return mesh.exterior_facet_indices(msh.topology)


def solved(a, L, bcs, symmetric=True):
    kind = "cholesky" if symmetric else "lu"
    options = {"ksp_type": "preonly", "pc_type": kind, "pc_factor_mat_solver_type": "mumps"}
    return LinearProblem(
        a, L, bcs=bcs, petsc_options_prefix="adapt_", petsc_options=options
    ).solve()


def laplace(w, v):
    return ufl.inner(ufl.grad(w), ufl.grad(v))


class Manufactured:
    """A problem with a known solution, which gives its Dirichlet values and its source.

    A source that is not square integrable defeats quadrature. With ``operator="weak"``, the load is
    the form of the solution instead.
    """

    def __init__(self, coarse, exact, form=laplace, operator=lambda u: -ufl.div(ufl.grad(u))):
        self.coarse, self.exact, self.form, self.operator = coarse, exact, form, operator

    def values(self, x):
        y = self.exact(TORCH, x.T)
        return torch.stack(y, 1) if isinstance(y, list) else y

    def solve(self, msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v, g = ufl.TrialFunction(V), ufl.TestFunction(V), fem.Function(V)
        self.boundary_values(g)
        bc = fem.dirichletbc(g, fem.locate_dofs_topological(V, 1, exterior(msh)))
        exact = self.exact(UFL, ufl.SpatialCoordinate(msh))
        if self.operator is None:
            load = fem.Constant(msh, 0.0) * v
        elif self.operator == "weak":
            load = self.form(exact, v)
        else:
            load = self.operator(exact) * v
        L = load * ufl.dx(degree=2 * degree + 2)
        return solved(self.form(w, v) * ufl.dx, L, [bc], self.form is laplace)

    def boundary_values(self, g):
        g.interpolate(lambda x: self.values(torch.tensor(x[:2].T)).numpy().T)

    def error(self, u):
        """The relative error of the gradient, by a rule that resolves the exact solution."""
        msh = u.function_space.mesh
        walls = [f for f in exterior(msh)] if getattr(self, "singular_wall", False) else None
        at_origin = not np.abs(msh.geometry.x).sum(axis=1).min()
        if walls:
            walls = mesh.locate_entities_boundary(msh, 1, lambda x: x[0] == 0)
            msh = dnn.refine_geometric(msh, layers=7, facets=walls).mesh
        elif at_origin:
            msh = dnn.refine_geometric(msh, (0, 0), 30).mesh
        degree = 2 * u.function_space.element.basix_element.degree + 8
        x, weights = dnn.to_torch(fem.functionspace(msh, ("Lagrange", 1))).quadrature(degree)
        net, sums = dnn.to_torch(u, outside="nearest"), 0
        for points, w in zip(x.split(40_000), weights.split(40_000)):
            y = self.values(points.requires_grad_()).reshape(len(points), -1)
            rows = [torch.autograd.grad(c.sum(), points, retain_graph=True)[0] for c in y.T]
            exact = torch.cat(rows, 1).nan_to_num()
            miss = net.grad(points.detach()).detach().flatten(1) - exact
            sums += w @ torch.stack([miss.square().sum(1), exact.square().sum(1)], 1)
        return sqrt(sums[0] / sums[1])


class Energy:
    """A symmetric problem whose exact energy is known. The error is that in the energy norm."""

    def __init__(self, coarse, system, exact):
        self.coarse, self.system, self.exact = coarse, system, exact

    def solve(self, msh, degree):
        return solved(*self.system(msh, degree))

    def energy(self, u):
        msh = u.function_space.mesh
        _, L, _ = self.system(msh, u.function_space.element.basix_element.degree)
        return fem.assemble_vector(fem.form(L)).array @ u.x.array

    def error(self, u):
        # By Galerkin orthogonality, the missing energy is the squared error.
        return sqrt(abs(self.exact - self.energy(u)) / self.scale())

    def scale(self):
        return self.exact


def reaction(eps):
    """-ε² Δu + u = 1, or -Δu = 1 without ε."""

    def system(msh, degree):
        V = fem.functionspace(msh, ("Lagrange", degree))
        w, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        a = fem.Constant(msh, eps**2) * laplace(w, v) + w * v if eps else laplace(w, v)
        dofs = fem.locate_dofs_topological(V, msh.topology.dim - 1, exterior(msh))
        return a * ufl.dx, v * ufl.dx, [fem.dirichletbc(0.0, dofs, V)]

    return system


def boundary_layer(eps):
    """The error is relative to the energy of the layer alone, 1 - u."""
    from bench_grading import layer_energy

    problem = Energy(lambda: meshes.lshape(COMM), reaction(eps), 3 - layer_energy(eps))
    problem.scale = lambda: layer_energy(eps)
    return problem


def fichera():
    from bench_grading import fichera

    return fichera()


def bracket():
    import gmsh
    from dolfinx.io.gmsh import model_to_mesh

    gmsh.initialize(["", "-v", "0", "-clmin", "1"], interruptible=False)
    occ = gmsh.model.occ
    occ.cut([(3, occ.addBox(0, 0, 0, 3, 1, 3))], [(3, occ.addBox(1, 0, 1, 2, 1, 2))])
    occ.synchronize()
    gmsh.model.addPhysicalGroup(3, [1])
    gmsh.model.mesh.generate(3)
    coarse = model_to_mesh(gmsh.model, COMM, 0).mesh
    gmsh.finalize()
    return coarse


def hooke(w, v):
    """For a shear modulus of 1 and Poisson's ratio 0.3."""
    return ufl.inner(2 * ufl.sym(ufl.grad(w)), ufl.grad(v)) + 1.5 * ufl.div(w) * ufl.div(v)


def hanging(msh, degree):
    V = fem.functionspace(msh, ("Lagrange", degree, (3,)))
    w, v = ufl.TrialFunction(V), ufl.TestFunction(V)
    top = mesh.locate_entities_boundary(msh, 2, lambda x: np.isclose(x[2], 3))
    clamp = fem.dirichletbc(np.zeros(3), fem.locate_dofs_topological(V, 2, top), V)
    return hooke(w, v) * ufl.dx, -v[2] * ufl.dx, [clamp]


class Bracket:
    """Its arm turns, so the energy says little of the gradient. A finer solution is the truth."""

    coarse = staticmethod(bracket)

    def solve(self, msh, degree):
        return solved(*hanging(msh, degree))

    @cached_property
    def reference(self):
        coarse = bracket()
        edges = mesh.locate_entities_boundary(coarse, 1, on_singular_edge)
        coarse.topology.create_connectivity(1, 3)
        middles = mesh.compute_midpoints(coarse, 1, edges)
        msh = dnn.refine_geometric(coarse, layers=4, edges=edges[on_singular_edge(middles.T)]).mesh
        return dnn.to_torch(self.solve(msh, 5))

    @torch.no_grad()
    def error(self, u):
        x, weights = self.reference.quadrature(10)
        exact = self.reference.grad(x)
        miss = dnn.to_torch(u).grad(x) - exact
        return sqrt(weights @ miss.square().sum((1, 2)) / (weights @ exact.square().sum((1, 2))))


def on_singular_edge(x):
    """The bracket's re-entrant edge, and the rim of its clamp."""
    rim = np.isclose(x[2], 3) & np.isclose(x[0] * (1 - x[0]) * x[1] * (1 - x[1]), 0)
    return rim | np.isclose(x[0], 1) & np.isclose(x[2], 1)


def interfaces(w, v):
    x = ufl.SpatialCoordinate(w.ufl_function_space().mesh)
    return UFL.where(x[0] * x[1], 161.4476387975881, 1.0) * laplace(w, v)


def convection(eps):
    return Manufactured(
        lambda: square(2, -1),
        convected(eps),
        lambda w, v: eps * laplace(w, v) + (2 * w.dx(0) + w.dx(1)) * v,
        lambda u: -eps * ufl.div(ufl.grad(u)) + 2 * u.dx(0) + u.dx(1),
    )


def oscillatory(alpha):
    def potential(u):
        x = ufl.SpatialCoordinate(ufl.domain.extract_unique_domain(u))
        return u / (alpha + radius(x)) ** 4

    return Manufactured(
        square,
        lambda m, x: m.sin(1 / (alpha + radius(x))),
        lambda w, v: laplace(w, v) - potential(w) * v,
        lambda u: -ufl.div(ufl.grad(u)) - potential(u),
    )


def lshape():
    return meshes.lshape(COMM)


def boundary_line():
    problem = Manufactured(square, lambda m, x: abs(x[0]) ** 0.6, operator="weak")
    problem.singular_wall = True
    return problem


PROBLEMS = {
    "corner": (Manufactured(lshape, corner, operator=None), 1e-6),
    "peak": (Manufactured(square, peak(1000, 0.5, 0.5)), 1e-6),
    "front": (Manufactured(square, front(20, -0.05, -0.05, 0.7)), 1e-6),
    "kellogg": (Manufactured(lambda: square(2, -1), kellogg, interfaces, None), 1e-2),
    "layer": (boundary_layer(1e-4), 1e-3),
    "fichera": (Energy(fichera, reaction(0), FICHERA_ENERGY), 1e-3),
    "bracket": (Bracket(), 1e-2),
    "analytic": (
        Manufactured(square, lambda m, x: (16 * x[0] * (1 - x[0]) * x[1] * (1 - x[1])) ** 10),
        1e-6,
    ),
    "sharp-peak": (Manufactured(square, peak(1e5, 0.51, 0.117)), 1e-6),
    "convection": (convection(1e-1), 1e-6),
    "thin-convection": (convection(1e-3), 1e-4),
    "boundary-line": (boundary_line(), 1e-1),
    "oscillatory": (oscillatory(1 / (10 * pi)), 1e-4),
    "steep-front": (Manufactured(square, front(1000, -0.05, -0.05, 0.7)), 1e-2),
    "well": (Manufactured(square, front(50, 0.5, 0.5, 0.25)), 1e-6),
    "interior-line": (
        Manufactured(lambda: square(2, -1), interior_line(1.5, 0.6), operator="weak"),
        1e-3,
    ),
    "multiple": (Manufactured(lshape, multiple), 1e-3),
}
