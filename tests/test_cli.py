"""The ``dolfinx-nn`` command."""

import io
import os
import subprocess
import sys
from pathlib import Path

import io4dolfinx
import matplotlib.image
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI

import dolfinx_nn as dnn
from dolfinx_nn._cli.main import main
from dolfinx_nn._cli.points import read_points
from support import fields, meshes, oracle
from support.fields import distance

COMM = MPI.COMM_SELF
FIXTURES = Path(__file__).parent / "fixtures"
NETWORK = FIXTURES / "network-1.safetensors"


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize(("suffix", "backend"), [(".bp", "adios2"), (".h5", "h5py")])
def test_convert(suffix, backend, tmp_path, capsys):
    u = fields.random(meshes.box(COMM, "triangle", 3, shuffle=True), 3, (2,))
    checkpoint, output = tmp_path / f"u{suffix}", tmp_path / "u.safetensors"
    io4dolfinx.write_mesh(checkpoint, u.function_space.mesh, backend=backend)
    for time in (0.0, 0.1):
        io4dolfinx.write_function(
            checkpoint, oracle.randomise(u, int(10 * time)), time, backend=backend
        )
    command = "convert", checkpoint, output, "--degree", 3
    assert run(*command, "--shape", 2) == 1
    assert "--time" in capsys.readouterr().err
    assert run(*command, "--time", 0.1) == 1
    assert "--shape" in capsys.readouterr().err
    assert run(*command, "--time", 0.1, "--shape", 2) == 0
    fields.assert_equals(dnn.load(output), u)
    if backend == "adios2":
        command = "mpiexec", "-n", 2, sys.executable, "-m", "dolfinx_nn", *command, "--shards"
        subprocess.run([*map(str, command), "--time=0.1", "--shape=2"], check=True, timeout=200)
        fields.assert_equals(dnn.load(output), u)
        assert run("info", output) == 0
        assert "2 shards" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["network", "layered"])
def test_eval(kind, tmp_path, capsys):
    network, x = FIXTURES / f"{kind}-1.safetensors", np.random.default_rng(0).random((5, 2))
    a, b = x.T
    expected = np.column_stack([a, b, a**3 - 2 * a * b, 3 * a**2 - 2 * b, -2 * a])
    np.save(tmp_path / "x.npy", x)
    assert run("eval", network, tmp_path / "x.npy", "--grad", "-o", tmp_path / "y.npy") == 0
    assert distance(np.load(tmp_path / "y.npy"), expected) < 1e-12
    np.savetxt(tmp_path / "x.csv", [*x, [2, 2]], delimiter=",")
    assert run("eval", network, tmp_path / "x.csv") == 1
    assert "1 of 6 points" in capsys.readouterr().err
    assert run("eval", network, tmp_path / "x.csv", "--grad", "--outside", "nan") == 0
    header, _, text = capsys.readouterr().out.partition("\n")
    table = np.loadtxt(io.StringIO(text), delimiter=",")
    assert header == "x,y,u,du_dx,du_dy"
    assert distance(table[:5], expected) < 1e-12
    assert np.isnan(table[5, 2:]).all()
    assert run("eval", network, tmp_path / "x.npy", "-o", tmp_path / "x.npy") == 1


def test_columns_of_a_complex_vector(tmp_path, capsys):
    u = fields.random(meshes.box(COMM, "triangle", 1), 1, (2,), np.complex128)
    x, _, values, gradients = oracle.sample(u)
    dnn.save(dnn.to_torch([u]), tmp_path / "u")
    np.save(tmp_path / "x.npy", x)
    assert run("eval", tmp_path / "u", tmp_path / "x.npy", "--grad") == 0
    table = np.genfromtxt(io.StringIO(capsys.readouterr().out), delimiter=",", names=True)
    assert distance(table["u_0_1_im"], values[:, 1].imag) < 1e-14
    assert distance(table["du_0_1_re_dy"], gradients[:, 1, 1].real) < 1e-14


@pytest.mark.parametrize(
    "text",
    [
        "0.5,0.25\n1,0.125\n",
        "x,y\n0.5,0.25\n1,0.125",
        "\ufeffY,X\r\n0.25,0.5\r\n\r\n0.125,1\r\n,\r\n",
        "Sensors, March 2026\n\nid;X [m];y (m);note\nA;0,5;0,25;ok\nB;1;0,125;\n",
        "Sensors\n0,5;0,25\n1;0,125\n",
        'x,y\n"0,5","0,25"\n"1","0,125"\n',
        "sep=;\nx;y;\n0.5;0.25;\n1;0.125;\n",
        "x\ty\n5e-1\t0.25\n1\t0.125\n",
        "# x y\n 0.5   0.25\n 1.0   0.125\n",
        "0.5, 0.25\n1, 0.125\n",
        "0,5 0,25\n1 0,125\n",
        '"T","Points:0","Points:1"\n9,0.5,0.25\n9,1,0.125\n',
        "name,x,y\nfar left,0.5,0.25\nfar right,1,0.125\n",
    ],
)
def test_csv_as_people_save_it(text, tmp_path):
    (tmp_path / "x.csv").write_bytes(text.encode())
    assert read_points(tmp_path / "x.csv", 2).tolist() == [[0.5, 0.25], [1, 0.125]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no points"),
        ("lon,lat\n1,2\n", "line 1 .* no header with x, y"),
        ("x,y\n0,5,0,25\n", "line 2 has 4 columns"),
        ("x,y\n1,2\n3\n", "line 3 has 1 columns"),
        ("x,y\n1,2\n3,\n", "line 3: '' is not a finite number"),
        ("x;y\n1.234,5;2\n", "line 2: '1.234,5'"),
        ("x;y\n1.234;2\n", "decimals or thousands"),
        ('x,y\n"1,234",2\n', "decimals or thousands"),
        ("#DIV/0!,2\n1,2\n", "line 1: '#DIV/0!'"),
        ("id,x,y\n1,1,2\nTotal,1,2\n", "line 3 looks like a summary"),
        ("x,y,X\n1,2,3\n", "twice"),
        ("1,2,3,4\n", "no header above it"),
        ("x,y\n1,2\n".encode("utf-16").decode("latin-1"), "UTF-8"),
    ],
)
def test_ambiguous_csv_is_refused(text, cause, tmp_path):
    (tmp_path / "x.csv").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=cause):
        read_points(tmp_path / "x.csv", 2)


@settings(max_examples=int(os.environ.get("DOLFINX_NN_CASES", 200)))
@given(
    st.text('xyzX012.,;-e \t\r\n"#\0é', max_size=40),
    st.integers(1, 3),
    st.sampled_from(["csv", "npy"]),
)
def test_any_text_gives_finite_points_or_a_message(tmp_path_factory, text, gdim, suffix):
    path = tmp_path_factory.getbasetemp() / f"fuzzed.{suffix}"
    path.write_bytes(text.encode())
    try:
        points = read_points(path, gdim)
    except ValueError as error:
        assert path.name in str(error)
    else:
        assert points.shape[1] in (gdim, 3) and np.isfinite(points).all()


def test_export_and_info(tmp_path, capsys):
    assert run("export", NETWORK, tmp_path / "u.onnx") == 0
    (y,) = onnxruntime.InferenceSession(tmp_path / "u.onnx").run(None, {"x": [[0.5, 0.25]]})
    assert y.item() == pytest.approx(-0.125, abs=1e-13)
    for kind, words in (("network", "P3 on"), ("layered", "ReLU2"), ("surrogate", "rank=1")):
        assert run("info", FIXTURES / f"{kind}-1.safetensors") == 0
        assert words in capsys.readouterr().out
    assert run("info", tmp_path / "u.onnx") == 1
    assert "not a dolfinx_nn file" in capsys.readouterr().err


@pytest.mark.parametrize("cell", meshes.SIMPLICES)
def test_plot(cell, tmp_path):
    u = fields.random(meshes.box(COMM, cell, 2), 2, (2,))
    u.name = r"$\bad{$"
    dnn.save(dnn.to_torch(u), tmp_path / "u")
    assert run("plot", tmp_path / "u", tmp_path / "u.png", "--slice", "y=0.3") == 0
    assert matplotlib.image.imread(tmp_path / "u.png").std() > 0.05
    assert run("plot", tmp_path / "u", tmp_path / "u.png", "--component", 2) == 1
