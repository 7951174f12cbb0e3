"""Look inside the layers: one piece of a hat function, the hat itself, and a polynomial."""

import numpy as np
from common import lshape, paint, panels, save
from dolfinx import fem
from mpi4py import MPI

import dolfinx_nn as dnn

V = fem.functionspace(lshape(MPI.COMM_SELF), ("Lagrange", 4))
net = dnn.to_torch(V)
layers = dnn.to_sequential(net, basis=True)
print(layers)

# A slice of the layers is an ordinary Sequential. Pick the neuron that is largest at a point.
stages = {
    "third ReLU layer: a piece": (layers[:6], (-0.1, 0.05)),
    "last ReLU layer: a hat": (layers[: 2 * layers.nrelu], (0.0, 0.0)),
    "output: a basis function": (layers, (-0.5, 0.5)),
}
figure, axes = panels(3)
for own, (title, (stage, point)) in zip(axes, stages.items()):
    neuron = stage(net.coefficients.new_tensor(point)).argmax()
    paint(own, net, title, lambda x, stage=stage, neuron=neuron: stage(x)[:, neuron])
    own.triplot(*net.space.mesh.x.T, net.space.mesh.nodes, color="white", linewidth=0.5)
x = V.tabulate_dof_coordinates()
assert np.allclose(layers(x).detach(), np.eye(len(x)), atol=1e-11)
save(figure, "construction")
