"""``verify`` passes what is right, and fails what is wrong."""

import numpy as np
import pytest
from dolfinx import fem
from mpi4py import MPI

import dolfinx_nn as dnn
from support import fields, meshes


@pytest.fixture(scope="module")
def msh():
    return dnn.refine_geometric(meshes.lshape(MPI.COMM_SELF), (0, 0), 10).mesh


def test_report(msh):
    u = fields.random(msh, 4)
    report = dnn.verify(dnn.to_torch(u), u)
    assert report.ok
    assert report.max_error < 1e-13
    assert report.nodes.count == len(u.x.array)
    assert "DOF coordinates" in str(report)


@pytest.mark.parametrize("change", [1e-10, np.nan])
def test_one_wrong_coefficient_is_found(msh, change):
    u = fields.random(msh, 3)
    net = dnn.to_torch(u)
    net.coefficients.data[77] += change
    report = dnn.verify(net, u)
    assert not report.ok
    if change > 0:
        assert report.max_error == pytest.approx(change, rel=1e-3)
        where = u.function_space.tabulate_dof_coordinates()[77, :2]
        assert report.worst_point == pytest.approx(where)


def test_a_wrong_variant_is_found(msh):
    u, other = fields.random(msh, 3), fields.random(msh, 3, variant="equispaced")
    assert np.array_equal(u.x.array, other.x.array)
    assert not dnn.verify(dnn.to_torch(other), u).ok
    assert not dnn.verify(dnn.to_torch(other), u.function_space).ok


def test_agreement_at_the_nodes_is_not_enough(msh):
    u = fields.random(msh, 1)
    other = fem.Function(fem.functionspace(msh, ("Lagrange", 2)))
    other.interpolate(u)
    x = other.function_space.tabulate_dof_coordinates()
    distances = np.abs(x[:, None] - msh.geometry.x).max(axis=2).min(axis=1)
    other.x.array[distances > 1e-13] += 1
    report = dnn.verify(dnn.to_torch(other), u)
    assert report.nodes.ok
    assert not report.interior.ok


def test_a_space_has_the_identity_at_its_nodes(msh):
    V = fem.functionspace(msh, ("Lagrange", 5, (2,)))
    assert dnn.verify(dnn.to_torch(V), V).ok


def test_tolerance_follows_the_dtype(msh):
    u = fields.random(msh, 2)
    report = dnn.verify(dnn.to_torch(u).float(), u)
    assert report.ok
    assert 1e-9 < report.max_error < 1e-6


def test_another_domain_fails(msh):
    u, other = (fields.random(m, 1) for m in (msh, meshes.box(MPI.COMM_SELF, "triangle", 2)))
    assert not dnn.verify(dnn.to_torch(other), u).ok
    with pytest.raises(ValueError, match="value shape"):
        dnn.verify(dnn.to_torch(fields.random(msh, 1, (2,))), u)
