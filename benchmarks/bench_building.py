"""What it costs to make, check, store and start a network. One thread."""

import sys
import tempfile
import tracemalloc
from pathlib import Path

import cases
import numpy as np
import scipy.sparse
import torch
from cases import COMM, fields, meshes
from dolfinx import geometry, mesh
from timing import seconds, table

import dolfinx_nn as dnn


def once(work):
    return seconds(work, 0, 1)


def peak(work):
    """The most memory that a call holds at one time, in MB."""
    tracemalloc.start()
    work()
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return most / 1e6


def stages(name, msh, degree, path):
    u = fields.random(msh, degree)
    net = dnn.to_torch(u)
    x, _ = net.sample(10**6)
    calls = [
        lambda: geometry.bb_tree(msh, msh.topology.dim),
        lambda: dnn.to_torch(u),
        lambda: dnn.verify(net, u),
        lambda: dnn.save(net, path),
        lambda: dnn.load(path)(x[:1000]),
    ]
    costs = 1e3 * seconds(lambda: net(x)), peak(calls[1])
    return name, f"{net.space.mesh.ncells:,}", *costs, *(1e3 * once(call) for call in calls)


def scaling(path):
    row = table(
        *("Case", "Cells", "`net(x)`, ns per point", "`to_torch`, peak MB", "`bb_tree`, ms"),
        *("`to_torch`, ms", "`verify`, ms", "`save`, ms", "`load` and a call, ms"),
    )
    for n in (4, 41, 129, 408, 913):
        row(*stages("2D P2", meshes.lshape(COMM, n, 0.15), 2, path))
    for n in (6, 13, 29, 49):
        row(*stages("3D P1", meshes.fichera(COMM, n, 0.15), 1, path))


def thin():
    row = table(
        "Mesh", "Cells", "`bb_tree`, ms", "`to_torch`, ms", "Ratio", "With a first point outside"
    )
    for name, msh in [
        ("surface", cases.CASES["surface P2"][0]()),
        ("sphere", cases.sphere(100)),
        ("slanted slab", cases.CASES["thin slab P1"][0]()),
    ]:
        u = fields.random(msh, 1)
        theirs = seconds(lambda m=msh: geometry.bb_tree(m, m.topology.dim))
        ours = seconds(lambda u=u: dnn.to_torch(u))
        both = seconds(lambda u=u: dnn.to_torch(u).locate([9.0, 0.0, 0.0]))
        count = f"{msh.topology.index_map(msh.topology.dim).size_local:,}"
        row(name, count, 1e3 * theirs, 1e3 * ours, ours / theirs, both / theirs)


def refinement():
    row = table(
        "Coarse cells", "`refine_geometric`, 10 layers, ms", "`dolfinx.mesh.refine` once, ms"
    )
    for msh in (meshes.lshape(COMM, 4), meshes.lshape(COMM, 129), meshes.fichera(COMM, 13)):
        msh.topology.create_entities(1)
        edges = mesh.locate_entities(msh, 1, lambda x, m=msh: np.abs(x).max(axis=0) < 0.26)
        ours = once(lambda m=msh: dnn.refine_geometric(m, np.zeros(3), 10))
        count = f"{msh.topology.index_map(msh.topology.dim).size_local:,} in {msh.topology.dim}D"
        row(count, 1e3 * ours, 1e3 * once(lambda m=msh, e=edges: mesh.refine(m, e)))


def with_scipy(layers):
    weights = [layer.weight.detach() for layer in layers.linear]
    matrices = [scipy.sparse.csr_array((w.values(), tuple(w.indices())), w.shape) for w in weights]

    def forward(x):
        y = x.T
        for i, (matrix, layer) in enumerate(zip(matrices, layers.linear)):
            y = matrix @ y
            y += layer.bias.detach().numpy()[:, None]
            if i + 1 < len(matrices):
                np.maximum(y, 0, out=y)
                if i >= layers.nrelu:
                    y *= y
        return y

    return lambda x: np.hstack([forward(x[k : k + 32]) for k in range(0, len(x), 32)])


def layered():
    row = table(
        "Case", "DOFs", "Non-zeros per DOF", "`to_sequential`, ms", "1,000 points, ms", "SciPy, ms"
    )
    spaces = [(meshes.lshape, 2, 4), (meshes.lshape, 91, 2), (meshes.lshape, 23, 8)]
    for make, n, degree in [*spaces, (meshes.fichera, 12, 2), (meshes.fichera, 4, 6)]:
        net = dnn.to_torch(fields.random(make(COMM, n, 0.15), degree))
        layers, x = dnn.to_sequential(net), net.sample(1000)[0]
        theirs = with_scipy(layers)
        assert np.allclose(theirs(x[:8].numpy()), net(x[:8]).detach(), atol=1e-10)
        calls = (
            lambda n=net: dnn.to_sequential(n),
            lambda f=layers, x=x: f(x),
            lambda f=theirs, x=x: f(x.numpy()),
        )
        ndofs = len(net.coefficients)
        row(
            f"{net.gdim}D P{degree}",
            f"{ndofs:,}",
            layers.size / ndofs,
            *(1e3 * once(c) for c in calls),
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "u.safetensors")
        parts = {"scaling": lambda: scaling(file), "thin": thin}
        parts |= {"refinement": refinement, "layered": layered}
        for part in sys.argv[1:] or parts:
            parts[part]()
