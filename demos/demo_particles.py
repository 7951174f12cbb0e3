"""Particles in the vortex street behind a cylinder: a time series as the right side of an ODE.

The flow is Schäfer and Turek's benchmark 2D-2, at a Reynolds number of 100.
"""

import numpy as np
import torch
import ufl
from channel import channel_mesh, taylor_hood
from common import DIRECT, QUICK, save
from dolfinx import fem
from dolfinx.fem.petsc import LinearProblem
from matplotlib.figure import Figure
from mpi4py import MPI
from torchdiffeq import odeint

import dolfinx_nn as dnn

SIZE, DT, END = (0.1, 0.02, 0.8) if QUICK else (0.06, 0.005, 5.0)
START = END - (0.4 if QUICK else 1.6)


# A channel of 2.2 by 0.41 with a hole of diameter 0.1, in quadratic triangles.
def size(x, y):
    return SIZE * min(np.hypot(x - 0.2, 2 * (y - 0.2)) + 0.15, 0.8)


options = {"Mesh.MeshSizeExtendFromBoundary": 0}
msh = channel_mesh(MPI.COMM_SELF, 2.2, 0.41, (0.2, 0.2), 0.05, options, size)
W, V, bc = taylor_hood(msh, 2.2, 0.41)

# BDF2, with one Newton step from the extrapolated velocity.
w, w_before = fem.Function(W), fem.Function(W)
(u, p), (v, q) = ufl.TrialFunctions(W), ufl.TestFunctions(W)
now, before = ufl.split(w)[0], ufl.split(w_before)[0]
ahead = 2 * now - before
convection = ufl.grad(u) * ahead + ufl.grad(ahead) * (u - ahead)
inertia = (1.5 * u - 2 * now + 0.5 * before) / DT + convection
F = ufl.inner(inertia, v) + 1e-3 * ufl.inner(ufl.grad(u), ufl.grad(v))
F = (F - p * ufl.div(v) - q * ufl.div(u)) * ufl.dx(degree=5)
problem = LinearProblem(
    *ufl.system(F), bcs=[bc], petsc_options_prefix="flow_", petsc_options=DIRECT
)

flow = None
for step in range(1, round(END / DT) + 1):
    solution = problem.solve()
    w_before.x.array[:] = w.x.array
    w.x.array[:] = solution.x.array
    if step * DT > START - 1e-9:
        # The series copies each step, so the solver goes on with the same Function.
        if flow is None:
            flow = dnn.to_torch([w.sub(0)], times=[step * DT], outside="nearest")
        else:
            flow.append(w.sub(0), step * DT)
flow.requires_grad_(False)
assert dnn.verify(flow[-1], w.sub(0)).ok
print(flow)
t0, t1 = flow.times[0], flow.times[-1]

# One point at many times gives the frequency at which vortices pass.
t = torch.linspace(t0, t1, 2000, dtype=torch.float64)
sideways = flow([0.4, 0.2], t=t)[:, 1]
upward = t[1:][(sideways[:-1] < 0) & (sideways[1:] >= 0)]
if not QUICK:
    strouhal = 0.1 / upward.diff().mean()
    print(f"Strouhal number {strouhal:.3f} (the benchmark's is about 0.30)")
    assert 0.295 < strouhal < 0.305


# Each particle has its own clock: s runs from 0 at its release to 1 at the last step.
def trace(x, release, s=(0.0, 1.0)):
    def rate(s, x):
        return flow(x, t=release + s * (t1 - release)) * (t1 - release)[:, None]

    options = {"step_size": 0.01 if QUICK else 0.002}
    return odeint(rate, x, x.new_tensor(s), method="rk4", options=options)[-1]


heights = torch.linspace(0.16, 0.24, 8, dtype=torch.float64)
height, release = torch.cartesian_prod(heights, t[:: 100 if QUICK else 3]).T
source = torch.column_stack([torch.full_like(height, 0.1), height])
smoke = trace(source, release)
miss = (trace(smoke, release, (1.0, 0.0)) - source).norm(dim=1).median()
print(f"{len(smoke)} particles, traced forth and back, miss their start by {miss:.1e} (median)")
assert miss < 1e-4


# Autograd gives the derivative of a particle's end in its starting point and time.
def end(start):
    return trace(start[:, :2], start[:, 2])


start = torch.tensor([[0.1, 0.3, t1 - 0.30123]], dtype=torch.float64)
slopes = torch.autograd.functional.jacobian(end, start)[0, :, 0]
steps = 1e-8 * torch.eye(3, dtype=torch.float64)
difference = (slopes - (end(start + steps) - end(start - steps)).T / 2e-8).abs().max()
print(f"the derivatives of a path differ from finite differences by {difference:.1e}")
assert difference < 1e-5

figure = Figure(figsize=(10, 4.2), layout="constrained")
top, bottom = figure.subplots(2)
lines = np.linspace(0, 2.2, 880), np.linspace(0, 0.41, 164)
vorticity = dnn.to_torch(ufl.curl(now), outside="nan").requires_grad_(False)
grid = np.stack(np.meshgrid(*lines), axis=-1)
top.pcolormesh(*lines, vorticity(grid), cmap="RdBu_r", vmin=-30, vmax=30)
bottom.scatter(*smoke.T, c=height, s=1, cmap="coolwarm")
bottom.fill(*(0.2 + 0.05 * f(np.linspace(0, 2 * np.pi)) for f in (np.cos, np.sin)), "grey")
for axes, title in ((top, "vorticity"), (bottom, "particles released upstream")):
    axes.set(title=f"{title}, t = {END:g}", aspect="equal", xlim=(0, 2.2), ylim=(0, 0.41))
save(figure, "particles")
