"""Problems in time, with their trajectories and outputs by a plain DOLFINx loop."""

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh

from support import meshes, problems
from support.parametric import Case


class TimeCase(Case):
    """``start`` puts the initial states into ``previous``, if ``initial`` gives them."""

    def __init__(self, *arguments, start=lambda: None, **options):
        super().__init__(*arguments, **options)
        self.start = start

    def trajectory(self, mu):
        """The local DOFs of all steps, and the scalar outputs of all but the initial one."""
        previous, clock = self.options["previous"], self.options.get("time")
        forms = self.options.get("outputs", {})
        forms = {name: fem.form(f) for name, f in forms.items() if isinstance(f, ufl.Form)}
        arrays = [self.mesh.geometry.x, self.u.x.array, *(f.x.array for f in previous)]
        kept = [array.copy() for array in arrays]
        ends = np.cumsum([c.value.size for c in self.parameters])
        for c, values in zip(self.parameters, np.split(mu, ends)):
            c.value = values.reshape(c.value.shape)
        self.start()
        states, outputs = [previous[0].x.array.copy()], {name: [] for name in forms}
        self.u.x.array[:] = states[0]
        for t in self.options["times"][1:]:
            if clock is not None:
                clock.value = t
            self.prepare()
            self._problem.solve()
            assert self._problem.solver.getConvergedReason() > 0
            states.append(self.u.x.array.copy())
            for name, form in forms.items():
                outputs[name].append(self.mesh.comm.allreduce(fem.assemble_scalar(form)))
            for older, newer in zip(previous[::-1], [self.u, *previous[:-1]][::-1]):
                older.x.array[:] = newer.x.array
        for array, values in zip(arrays, kept):
            array[:] = values
        return np.array(states), outputs

    def errors(self, s, parameters):
        """Those of the worst field. Those of the outputs are left in ``output_errors``."""
        errors, self.output_errors = [], {}
        x = self.other.x
        first, last = (x.block_size * end for end in x.index_map.local_range)
        for mu in parameters:
            states, outputs = self.trajectory(mu)
            misses = []
            for state, predicted in zip(states, s.coefficients(mu[None])[0].numpy()):
                x.array[: last - first] = predicted[first:last]
                x.scatter_forward()
                misses.append(self._norms(x.array - state))
            sizes = np.linalg.norm([self._norms(state) for state in states[1:]], axis=0)
            errors.append(max(np.linalg.norm(misses, axis=0) / sizes))
            for name, values in s.outputs(mu[None]).items():
                miss = np.linalg.norm(values[0, 1:].numpy() - outputs[name])
                error = miss / np.linalg.norm(outputs[name])
                self.output_errors[name] = max(self.output_errors.get(name, 0), error)
        return np.array(errors)


def heat(comm, n=5):
    """BDF2. The source and a wall follow the time, and the initial state a parameter."""
    msh = meshes.box(comm, "triangle", n)
    V = fem.functionspace(msh, ("Lagrange", 2))
    u, old, older, wall = (fem.Function(V) for _ in range(4))
    v, (x, y) = ufl.TestFunction(V), ufl.SpatialCoordinate(msh)
    kappa, width, t = (fem.Constant(msh, 1.0) for _ in range(3))
    rate = (1.5 * u - 2 * old + 0.5 * older) / 0.02
    flux = (0.1 + kappa * y) * ufl.grad(u)
    F = ((rate - ufl.sin(20 * t * x)) * v + ufl.inner(flux, ufl.grad(v))) * ufl.dx(degree=4)
    left = mesh.locate_entities_boundary(msh, 1, lambda p: p[0] < 1e-9)
    ds = ufl.ds(subdomain_data=mesh.meshtags(msh, 1, left, 1))
    outputs = {"loss": flux[0] * ds(1), "energy": (u - t) ** 2 * ufl.dx, "flux": flux, "rate": rate}

    def start():
        for age, state in enumerate([old, older]):
            state.interpolate(lambda p, age=age: np.exp(-p[0] / width.value) - 0.02 * age)

    return TimeCase(
        *(F, u, {kappa: (0.1, 2), width: (0.5, 1)}),
        [fem.dirichletbc(wall, fem.locate_dofs_topological(V, 1, left))],
        prepare=lambda: wall.interpolate(lambda p: np.cos(9 * t.value) * p[1]),
        start=start,
        dirichlet={wall: ufl.cos(9 * t) * y},
        initial=ufl.exp(-x / width) + t,
        **{"previous": [old, older], "times": 0.02 * np.arange(13), "time": t, "outputs": outputs},
    )


def burgers(comm, n=32, low=0.02, nsteps=10, reaction=False):
    """Crank and Nicolson's scheme. Its convection is quadratic, and the ``reaction`` is not."""
    msh = mesh.create_unit_interval(comm, n)
    V = fem.functionspace(msh, ("Lagrange", 1))
    u, old, v, nu = fem.Function(V), fem.Function(V), ufl.TestFunction(V), fem.Constant(msh, 0.1)
    old.interpolate(lambda x: np.sin(np.pi * x[0]) ** 3)
    mean = (u + old) / 2
    F = ((u - old) / 0.02 + (u * u.dx(0) + old * old.dx(0)) / 2) * v + nu * mean.dx(0) * v.dx(0)
    F += ufl.exp(mean) * v if reaction else 0
    options = {"previous": [old], "times": 0.02 * np.arange(nsteps + 1)}
    outputs = {"peak": u**8 * ufl.dx}
    bcs = [problems.dirichlet(V)]
    return TimeCase(F * ufl.dx, u, {nu: (low, 0.1)}, bcs, outputs=outputs, **options)


def flow(comm):
    """Navier-Stokes flow with a rising inflow, from a state that is not free of divergence."""
    msh = meshes.box(comm, "triangle", 4)
    velocity = basix.ufl.element("Lagrange", "triangle", 2, shape=(2,))
    pressure = basix.ufl.element("Lagrange", "triangle", 1)
    W = fem.functionspace(msh, basix.ufl.mixed_element([velocity, pressure]))
    w, old = fem.Function(W), fem.Function(W)
    density, t = fem.Constant(msh, 1.0), fem.Constant(msh, 0.0)
    (u, p), (v, q), before = ufl.split(w), ufl.TestFunctions(W), ufl.split(old)[0]
    old.sub(0).interpolate(lambda x: x[:2] * (1 - x[:2]))
    F = ufl.inner((u - before) / 0.1 + ufl.grad(u) * u, v) - p / density * ufl.div(v)
    F += 0.1 / density * ufl.inner(ufl.grad(u), ufl.grad(v)) + q * ufl.div(u)

    def held(value, component, where):
        facets = mesh.locate_entities_boundary(msh, 1, where)
        part = W.sub(0).sub(component)
        return fem.dirichletbc(value, fem.locate_dofs_topological(part, 1, facets), part)

    def inlet(x):
        return x[0] < 1e-9

    bcs = [held(t, 0, inlet), held(0.3, 1, inlet)]
    bcs += [held(0.0, k, lambda x: x[1] < 1e-9) for k in range(2)]
    options = {"previous": [old], "times": 0.1 * np.arange(6), "time": t}
    return TimeCase(F * ufl.dx, w, {density: (1, 3)}, bcs, **options)


def string(comm, n=40, nsteps=60):
    """A wave as two fields, by the midpoint rule. Only the displacement is held."""
    msh = mesh.create_unit_interval(comm, n)
    element = basix.ufl.element("Lagrange", "interval", 1)
    W = fem.functionspace(msh, basix.ufl.mixed_element([element, element]))
    w, old, c = fem.Function(W), fem.Function(W), fem.Constant(msh, 1.0)
    (x,), (test, other) = ufl.SpatialCoordinate(msh), ufl.TestFunctions(W)
    mean, rate = (w + old) / 2, (w - old) / 0.02
    F = rate[1] * test + (1 + c * x) * mean[0].dx(0) * test.dx(0) + (rate[0] - mean[1]) * other
    return TimeCase(
        *(F * ufl.dx, w, {c: (0.5, 2)}, [problems.dirichlet(W.sub(0))]),
        start=lambda: old.sub(0).interpolate(lambda p: np.sin(np.pi * p[0]) ** 4),
        initial=ufl.as_vector([ufl.sin(ufl.pi * x) ** 4, 0]),
        **{"previous": [old], "times": 0.02 * np.arange(nsteps + 1)},
    )
