"""Random Functions, and their comparison with a model."""

import basix
import basix.ufl
import numpy as np
import torch
from dolfinx import fem

from support import oracle


def lagrange(msh, degree, shape=None, variant="unset", **options):
    """A Lagrange element on the mesh's cells. ``options`` go to ``basix.ufl.element``."""
    return basix.ufl.element(
        "Lagrange",
        msh.basix_cell(),
        degree,
        lagrange_variant=basix.LagrangeVariant[variant],
        shape=shape,
        dtype=msh.geometry.x.dtype,
        **options,
    )


def random(msh, element, shape=None, dtype=None, seed=0, **options):
    """A Function with random coefficients. ``element`` is an element or a Lagrange degree."""
    if isinstance(element, int):
        element = lagrange(msh, element, shape, **options)
    V = fem.functionspace(msh, element)
    return oracle.randomise(fem.Function(V, dtype=dtype or msh.geometry.x.dtype), seed)


def taylor_hood(msh, degree):
    """The mixed element of a velocity and a pressure."""
    velocity = lagrange(msh, degree, (msh.geometry.dim,))
    return basix.ufl.mixed_element([velocity, lagrange(msh, degree - 1)])


def bend(x):
    """Curve a mesh of the unit cube."""
    return x + 0.06 * np.sin(3 * np.roll(x, 1, axis=1) + 1) + 0.05 * x**2


def dome(x):
    """Lift a mesh into one more dimension."""
    return np.column_stack([x, 0.3 * np.sin(2 * x.sum(axis=1))])


def distance(result, expected):
    """The largest difference between a tensor and an array of the same shape."""
    result, expected = (torch.as_tensor(a).numpy(force=True) for a in (result, expected))
    assert result.shape == expected.shape
    return np.abs(result - expected).max(initial=0.0)


def assert_equals(net, u, tolerance=1e-12, per_cell=3):
    """Check values and gradients in every cell that this rank owns."""
    x, _, values, gradients = oracle.sample(u, per_cell)
    assert distance(net(x), values) <= tolerance
    assert distance(net.grad(x), gradients) <= tolerance * max(np.abs(gradients).max(initial=0), 1)
