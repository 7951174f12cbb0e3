"""Other ways to evaluate a Lagrange field at points, each on one thread.

A peer takes a DOLFINx Function ``u`` that equals a polynomial, and that polynomial. It builds its
mesh and search structure, and returns a function from ``(n, 3)`` points to values. It returns None
for a field that it cannot represent.
"""

import basix
import numpy as np
from cases import meshes
from dolfinx import fem, geometry, plot


def dolfinx(u, _=None):
    msh = u.function_space.mesh
    tree = geometry.bb_tree(msh, msh.topology.dim)

    def evaluate(x):
        cells = geometry.compute_colliding_cells(
            msh, geometry.compute_collisions_points(tree, x), x
        )
        return u.eval(x, cells.array[np.minimum(cells.offsets[:-1], len(cells.array) - 1)])

    return evaluate


def scifem(u, _):
    from scifem import evaluate_function

    return lambda x: evaluate_function(
        u, x[:, : u.function_space.mesh.geometry.dim], broadcast=False
    )


def vtk(u, polynomial):
    from vtkmodules import vtkCommonCore, vtkFiltersCore
    from vtkmodules import vtkCommonDataModel as model
    from vtkmodules.util.numpy_support import numpy_to_vtk, numpy_to_vtkIdTypeArray, vtk_to_numpy

    vtkCommonCore.vtkSMPTools.SetBackend("Sequential")
    msh, degree = u.function_space.mesh, u.function_space.ufl_element().degree
    variant = basix.LagrangeVariant.equispaced
    element = basix.ufl.element("P", msh.basix_cell(), degree, lagrange_variant=variant)
    cells, kinds, nodes = plot.vtk_mesh(fem.functionspace(msh, element))

    def with_points(data, x):
        points = vtkCommonCore.vtkPoints()
        points.SetData(numpy_to_vtk(x, deep=True))
        data.SetPoints(points)
        return data

    grid, array = with_points(model.vtkUnstructuredGrid(), nodes), model.vtkCellArray()
    array.ImportLegacyFormat(numpy_to_vtkIdTypeArray(cells.astype(np.int64), deep=True))
    # VTK's linear and quadratic cells are far faster than its Lagrange cells.
    special = {(69, 1): 5, (71, 1): 10, (69, 2): 22, (71, 2): 24, (70, 2): 28, (72, 2): 29}
    grid.SetCells(special.get((kinds[0], degree), int(kinds[0])), array)
    grid.GetPointData().SetScalars(numpy_to_vtk(polynomial(nodes.T), deep=True))
    locator, strategy = model.vtkStaticCellLocator(), model.vtkCellLocatorStrategy()
    locator.SetDataSet(grid)
    locator.BuildLocator()
    locator.UseExistingSearchStructureOn()
    strategy.SetCellLocator(locator)

    def evaluate(x):
        probe = vtkFiltersCore.vtkProbeFilter()
        probe.SetFindCellStrategy(strategy)
        probe.SetComputeTolerance(False)
        probe.SetTolerance(1e-12)
        probe.SetInputData(with_points(model.vtkPolyData(), x))
        probe.SetSourceData(grid)
        probe.Update()
        return vtk_to_numpy(probe.GetOutput().GetPointData().GetScalars())

    return evaluate


def _simplices(u):
    msh = u.function_space.mesh
    x, cells = meshes.arrays(msh)
    flipped = np.linalg.det(x[cells[:, 1:]] - x[cells[:, :1]]) < 0
    cells[flipped, :2] = cells[flipped, 1::-1]
    return np.ascontiguousarray(x), cells, u.function_space.ufl_element().degree


def ngsolve(u, polynomial):
    import ngsolve as ng
    from netgen import meshing

    ng.SetNumThreads(1)
    x, cells, degree = _simplices(u)
    gdim = x.shape[1]
    raw = meshing.Mesh(dim=gdim)
    raw.AddPoints(x)
    raw.AddElements(dim=gdim, index=raw.AddRegion("all", dim=gdim), data=cells, base=0)
    msh = ng.Mesh(raw)
    field = ng.GridFunction(ng.H1(msh, order=degree))
    field.Set(polynomial([ng.x, ng.y, ng.z]))
    return lambda points: field(msh(*points.T[:gdim].copy()))


def warp(u, polynomial):
    import warp as wp
    from warp import fem as wf

    wp.config.log_level = wp.LOG_WARNING
    x, cells, degree = _simplices(u)
    gdim = x.shape[1]
    if degree > 3:
        return None
    vector, kind = (wp.vec2, wf.Trimesh2D) if gdim == 2 else (wp.vec3, wf.Tetmesh)
    msh = kind(wp.array(cells, dtype=int), wp.array(x, dtype=vector), build_bvh=True)
    space = wf.make_polynomial_space(msh, degree=degree)
    field, domain = space.make_field(), wf.Cells(msh)
    nodes = np.pad(space.node_positions().numpy(), ((0, 0), (0, 3 - gdim)))
    field.dof_values = wp.array(polynomial(nodes.T), dtype=float)

    @wf.integrand
    def probe(
        s: wf.Sample,
        domain: wf.Domain,
        f: wf.Field,
        x: wp.array(dtype=vector),
        y: wp.array(dtype=float),
    ):
        y[s.qp_index] = f(wf.lookup(domain, x[s.qp_index]))

    def evaluate(points):
        values = {"x": wp.array(points[:, :gdim], dtype=vector), "y": wp.empty(len(points), float)}
        wf.interpolate(probe, at=domain, dim=len(points), fields={"f": field}, values=values)
        return values["y"].numpy()

    return evaluate


def numba_celltree(u, polynomial):
    import numba
    from numba_celltree import CellTree2d

    numba.set_num_threads(1)
    x, cells, degree = _simplices(u)
    if x.shape[1] != 2 or degree != 1:
        return None
    tree = CellTree2d(x, cells, -1)
    values = polynomial(u.function_space.mesh.geometry.x.T)[tree.faces]

    def evaluate(points):
        found, weights = tree.compute_barycentric_weights(points[:, :2])
        return np.einsum("pk,pk->p", weights, values[found])

    return evaluate


OTHERS = {
    "scifem": scifem,
    "VTK": vtk,
    "NGSolve": ngsolve,
    "Warp": warp,
    "numba_celltree": numba_celltree,
}
