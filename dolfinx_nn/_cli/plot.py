"""A picture of a field."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure

from dolfinx_nn._cli.columns import Field, columns
from dolfinx_nn._models.network import Network

_PIXELS = 700


def draw(model: Field, cut: str, component: int | None) -> Figure:
    """Draw a field in 1D or 2D, or in 3D its slice at ``cut``, such as ``"z=0.5"``."""
    if not isinstance(model, Network):
        raise ValueError(
            "A layered network has no mesh to draw. Plot the network that it came from."
        )
    x, gdim = model.space.mesh.x, model.gdim
    lines = [np.linspace(low, high, _PIXELS) for low, high in zip(x.min(axis=0), x.max(axis=0))]
    shown, title = list(range(gdim)), model.name
    if gdim == 3:
        name, _, value = cut.lower().replace(" ", "").partition("=")
        if name not in ("x", "y", "z"):
            raise ValueError(
                f"--slice takes an axis and perhaps a value, such as z=0.5, not {cut!r}."
            )
        axis = shown.pop("xyz".index(name))
        lines[axis] = np.array([float(value) if value else lines[axis].mean()])
        title += f" at {name} = {lines[axis][0]:.6g}"
    grid = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, gdim)
    values = columns(model, grid, "nan", False)[:, gdim:]
    if component is not None and not 0 <= component < values.shape[1]:
        raise ValueError(f"--component must lie between 0 and {values.shape[1] - 1}.")
    if component is None and values.shape[1] > 1:
        values, title = np.linalg.norm(values, axis=1, keepdims=True), f"magnitude of {title}"
    values = values[:, component or 0]
    if model.domain.tdim < gdim or np.isnan(values).all():
        raise ValueError(
            "The mesh fills no part of the picture: it is a surface, or the slice misses it."
        )
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("xyz"[shown[0]])
    if gdim == 1:
        axes.plot(lines[0], values)
        return figure
    mesh = axes.pcolormesh(
        *(lines[k] for k in shown), values.reshape(_PIXELS, -1).T, rasterized=True
    )
    axes.set(ylabel="xyz"[shown[1]], aspect="equal")
    figure.colorbar(mesh)
    return figure
