"""What the two flow demos share: a channel with a cylinder in it, and its Taylor-Hood space."""

import basix.ufl
import gmsh
import numpy as np
from dolfinx import fem, mesh
from dolfinx.io.gmsh import model_to_mesh


def channel_mesh(comm, length, width, centre, radius, options, size=None):
    """Quadratic triangles. Gmsh's ``options``, and ``size(x, y)`` if given, set their sizes."""
    gmsh.initialize(interruptible=False)
    for name, value in ({"General.Terminal": 0} | options).items():
        gmsh.option.setNumber(name, value)
    occ = gmsh.model.occ
    channel = occ.addRectangle(0, 0, 0, length, width)
    occ.cut([(2, channel)], [(2, occ.addDisk(*centre, 0, radius, radius))])
    occ.synchronize()
    gmsh.model.addPhysicalGroup(2, [tag for _, tag in gmsh.model.getEntities(2)])
    if size:
        gmsh.model.mesh.setSizeCallback(lambda dim, tag, x, y, z, default: size(x, y))
    gmsh.model.mesh.generate(2)
    gmsh.model.mesh.setOrder(2)
    msh = model_to_mesh(gmsh.model, comm, 0, gdim=2).mesh
    gmsh.finalize()
    return msh


def taylor_hood(msh, length, width):
    """The mixed space, that of the velocity, and walls with a parabolic inflow of mean 1."""
    velocity = basix.ufl.element("Lagrange", "triangle", 2, shape=(2,))
    pressure = basix.ufl.element("Lagrange", "triangle", 1)
    W = fem.functionspace(msh, basix.ufl.mixed_element([velocity, pressure]))
    V = fem.functionspace(msh, velocity)
    inflow = fem.Function(V)
    inflow.interpolate(
        lambda x: np.array([6 * x[1] * (width - x[1]) / width**2 * (x[0] < 1e-9), 0 * x[0]])
    )
    walls = mesh.locate_entities_boundary(
        msh, 1, lambda x: (x[0] < length - 1e-9) | (x[1] * (width - x[1]) < 1e-9)
    )
    dofs = fem.locate_dofs_topological((W.sub(0), V), 1, walls)
    return W, V, fem.dirichletbc(inflow, dofs, W.sub(0))
