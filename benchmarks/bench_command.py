"""Whole runs of the command on a million points, and reading result files."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars
from dolfinx import fem, io, mesh
from dolfinx.io import vtkhdf
from mpi4py import MPI
from timing import seconds, table

import dolfinx_nn as dnn

ROWS = 1_000_000


def field(msh, degree):
    u = fem.Function(fem.functionspace(msh, ("Lagrange", degree)), name="u")
    u.interpolate(lambda x: np.sin(3 * x[0]) + x[1] * x[2])
    return u


def command(*arguments):
    run = partial(subprocess.run, [sys.executable, "-m", "dolfinx_nn", *arguments], check=True)
    return seconds(run, budget=4.0, least=2)


def evaluation(folder):
    row = table("Field", "Points and values", "`eval`, s", "More than .npy, s")
    square = mesh.create_unit_square(MPI.COMM_SELF, 173, 173)
    cube = mesh.create_unit_cube(MPI.COMM_SELF, 20, 20, 20)
    for case, u, options in (
        ("2D P3", field(square, 3), []),
        ("3D P2", field(cube, 2), ["--grad"]),
    ):
        dnn.save(net := dnn.to_torch(u), model := folder / "u.safetensors")
        x = np.random.default_rng(0).random((ROWS, net.gdim))
        np.save(folder / "x.npy", x)
        frame = polars.DataFrame(x, list("xyz"[: net.gdim]), orient="row")
        frame.write_csv(folder / "commas.csv")
        frame.with_row_index().write_csv(folder / "sheet.csv", separator=";", decimal_comma=True)
        case = " ".join([case, *(f"`{option}`" for option in options)])
        base = command("eval", model, folder / "x.npy", "-o", folder / "y.npy", *options)
        row(case, ".npy", base, "")
        for kind, name in (("CSV", "commas"), ("CSV with semicolons and decimal commas", "sheet")):
            time = command("eval", model, folder / f"{name}.csv", "-o", folder / "y.csv", *options)
            row(case, kind, time, time - base)


def reading(folder):
    msh = mesh.create_unit_cube(MPI.COMM_SELF, 32, 32, 32)
    linear, cubic = field(msh, 1), field(msh, 3)
    with io.XDMFFile(msh.comm, folder / "u.xdmf", "w") as file:
        file.write_mesh(msh)
        file.write_function(linear)
    vtkhdf.write_mesh(folder / "u.vtkhdf", msh)
    vtkhdf.write_point_data(folder / "u.vtkhdf", msh, msh.geometry.x[:, 0].copy(), 0.0)
    with io.VTKFile(msh.comm, folder / "u.pvd", "w") as file:
        file.write_function(cubic)
    with io.VTXWriter(msh.comm, folder / "u.bp", cubic) as file:
        file.write(0.0)
    row = table("File of 196,608 tetrahedra", "DOFs", "`read_result`, s")
    for kind, suffix in (
        ("XDMF, P1", "xdmf"),
        ("VTKHDF, P1", "vtkhdf"),
        ("VTX, P3", "bp"),
        ("PVD, P3", "pvd"),
    ):
        read = partial(dnn.read_result, folder / f"u.{suffix}")
        row(kind, f"{read().coefficients.numel():,}", seconds(read))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (evaluation, reading):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(Path(scratch))
