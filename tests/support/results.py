"""Write Functions in each of DOLFINx's formats."""

import io4dolfinx
import numpy as np
from dolfinx import io
from dolfinx.io import vtkhdf

from support import meshes, oracle


def write(path, functions, times=(0.0,), update=lambda time: None, **options):
    """Write the Functions at each time, after calling ``update``. The name gives the format."""
    msh = functions[0].function_space.mesh

    def steps():
        for time in times:
            update(time)
            yield time

    if path.stem == "checkpoint":
        backend = "adios2" if path.suffix == ".bp" else "h5py"
        io4dolfinx.write_mesh(path, msh, backend=backend)
        for time in steps():
            for u in functions:
                io4dolfinx.write_function(path, u, time, backend=backend)
    elif path.suffix == ".xdmf":
        with io.XDMFFile(msh.comm, path, "w", **options) as file:
            file.write_mesh(msh)
            for time in steps():
                for u in functions:
                    file.write_function(u, time)
    elif path.suffix == ".pvd":
        with io.VTKFile(msh.comm, path, "w") as file:
            for time in steps():
                for u in functions:
                    file.write_function(u, time)
    elif path.suffix == ".bp":
        with io.VTXWriter(msh.comm, path, functions, **options) as file:
            for time in steps():
                file.write(time)
    else:
        vtkhdf.write_mesh(str(path), msh)
        for time in steps():
            _write_vtkhdf(str(path), *functions, time)
    msh.comm.barrier()
    return path


def _write_vtkhdf(path, u, time):
    """That format takes arrays in the order of the mesh's nodes or cells."""
    V, msh = u.function_space, u.function_space.mesh
    values = u.x.array.reshape(-1, V.dofmap.bs)[V.dofmap.list]
    if V.dofmap.list.shape[1] == 1:
        owned = msh.topology.index_map(msh.topology.dim).size_local
        vtkhdf.write_cell_data(path, msh, values[:owned].ravel(), time)
    else:
        at_nodes = np.empty((len(msh.geometry.x), V.dofmap.bs), u.dtype)
        at_nodes[meshes.geometry_dofmap(msh)] = values
        owned = msh.geometry.index_map().size_local
        vtkhdf.write_point_data(path, msh, at_nodes[:owned].ravel(), time)


def set_step(functions, time):
    """Give the Functions the random values that belong to this time."""
    for k, u in enumerate(functions):
        oracle.randomise(u, round(1000 * time) + k)
