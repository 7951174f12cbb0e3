"""Use saved files where only pip's packages are installed. ``tools/check_install.sh`` runs this."""

import importlib.util
import sys
from pathlib import Path

import torch

import dolfinx_nn as dnn

assert not any(importlib.util.find_spec(name) for name in ("dolfinx", "basix", "mpi4py"))
fixtures = Path(sys.argv[1])
net = dnn.load(fixtures / "shards-1.safetensors")
x = net.sample(100)[0].requires_grad_()
exact = x[:, 0] ** 3 - 2 * x[:, 0] * x[:, 1]
(slope,) = torch.autograd.grad(exact.sum(), x)
for y in (net(x), dnn.to_sequential(net).field(x)):
    assert (y - exact).abs().max() < 1e-12
    assert (torch.autograd.grad(y.sum(), x)[0] - slope).abs().max() < 1e-10
assert (dnn.load(fixtures / "surrogate-1.safetensors")([2], x) - 2 * exact).abs().max() < 1e-5

points, weights = net.quadrature(6)
optimiser = torch.optim.Adam(net.parameters(), 0.05)
for _ in range(100):
    optimiser.zero_grad()
    (loss := weights @ (net(points) - 1).square()).backward()
    optimiser.step()
assert loss < 1e-3

try:
    dnn.to_torch(None)
except ModuleNotFoundError as error:
    assert "conda-forge fenics-dolfinx" in str(error)
else:
    raise AssertionError("to_torch needs DOLFINx.")
print("Loading, evaluating, differentiating and training work without DOLFINx.")
