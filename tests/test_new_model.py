"""A model with new arguments is one class and one row in the table of stored kinds."""

import io
from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from dolfinx import fem
from mpi4py import MPI

import dolfinx_nn as dnn
from dolfinx_nn._cli.main import main
from dolfinx_nn._io import kinds
from dolfinx_nn._models.arguments import Argument
from dolfinx_nn._models.wrapper import MeshPointWrapper, Wrapper
from support import fields, meshes, problems
from support.fields import distance


class Loaded(Wrapper):
    """A series times each of two loads, and their sum times a wave."""

    named_outputs = {"pair": (2,), "wave": ()}

    def __init__(self, series):
        super().__init__(series, "series")
        self.gain = torch.nn.Parameter(torch.tensor(1.0, dtype=torch.float64))

    @property
    def arguments(self):
        load = Argument((2,), [1.0, 1.0], before_points=True, ranges=np.array([[0, 0], [9, 9]]))
        return {"load": load, **self.series.arguments, "phase": Argument(broadcasts=True)}

    def evaluate(self, points, order, load, t, phase):
        u = self.gain * self.series.evaluate(points, order, t)
        derivative_axes = [1] * order
        pair = load.reshape(-1, 1, 2, *derivative_axes) * u[:, None]
        return {"pair": pair, "wave": pair.sum(2) * phase.cos().reshape(-1, *derivative_axes)}


X = torch.from_numpy(np.random.default_rng(0).uniform(0.05, 0.95, (4, 2)))
T = torch.linspace(0.1, 1.9, 4, dtype=torch.float64)
LOAD = torch.tensor([[1.0, 2.0], [0.5, 4.0], [3.0, 3.0]], dtype=torch.float64)
GAIN = 1.5


def wave(x, t, phase):
    return GAIN * LOAD.sum(1, keepdim=True) * t * x[:, 0] * x[:, 1] * np.cos(phase)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "loaded", kinds.wrapping(Loaded))
    V = fem.functionspace(meshes.box(MPI.COMM_SELF, "triangle", 2), ("P", 2))
    steps = [fem.Function(V), fem.Function(V)]
    steps[1].interpolate(lambda x: 2 * x[0] * x[1])
    loaded = Loaded(dnn.to_torch(steps, times=[0, 2]))
    loaded.gain.data.fill_(GAIN)
    return loaded


def test_calls(model):
    expected = wave(X, T, 0.3)
    for y in (
        model(LOAD, X, T, 0.3),
        model(phase=0.3, t=T, x=X, load=LOAD),
        model.at(X)(LOAD, T, phase=0.3),
        model.moved(lambda x: x)(LOAD, 2 * X, T, 0.3),
    ):
        assert distance(y["wave"], expected) < 1e-13 and y["pair"].shape == (3, 4, 2)
    y = model(LOAD, X, T, np.array([[0.0], [0.3]]))["wave"]
    assert distance(y, torch.stack([wave(X, T, 0.0), expected], 1)) < 1e-13
    slopes = model.grad(LOAD, X, T, 0.3)["wave"]
    assert distance(slopes, expected[..., None] / X) < 1e-12
    for error, message, call in [
        (TypeError, r"\(load, x, t, phase\), and phase is missing", lambda: model(LOAD, X, T)),
        (TypeError, "x is missing", lambda: model(LOAD)),
        (TypeError, "takes no mu", lambda: model(LOAD, X, T, 0.3, mu=1.0)),
        (TypeError, "got more", lambda: model(LOAD, X, T, 0.3, 1.0)),
        (ValueError, r"load must have shape \(m, 2\)", lambda: model(LOAD[0], X, T, 0.3)),
        (ValueError, "phase.*do not broadcast", lambda: model(LOAD, X, T, [0.1, 0.2])),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_time_beyond_the_steps_gets_the_fill_value(model):
    t = torch.tensor([-1.0, 1.0, 2.0, 2.5], dtype=torch.float64)
    beyond = torch.tensor([True, False, False, True])
    moved = model.moved(lambda x: 0 * x)
    for own, fill in ((moved, 7.0), (model, -1.0)):
        own.outside = fill
        expected = torch.where(beyond, fill, wave(X, t, 0.3))
        assert distance(own(LOAD, X, t, 0.3)["wave"], expected) < 1e-13
        assert (own(LOAD, X, 2.5, 0.3)["pair"] == fill).all()
        assert not own.grad(LOAD, X, t, 0.3)["wave"][:, beyond].any()


def test_files_and_onnx(model, tmp_path):
    expected = wave(X, T, 0.3)
    for saved, x in ((model, X), (model.moved(lambda x: x), 2 * X)):
        dnn.save(saved, tmp_path / "m")
        assert distance(dnn.load(tmp_path / "m")(LOAD, x, T, 0.3)["wave"], expected) < 1e-13
    assert main(["export", str(tmp_path / "m"), str(tmp_path / "m.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    inputs = {"load": LOAD.numpy(), "x": 2 * X.numpy(), "t": T.numpy(), "phase": np.full(4, 0.3)}
    assert [given.name for given in session.get_inputs()] == list(inputs)
    assert distance(session.run(["wave"], inputs)[0][..., 0], expected) < 1e-13


def test_the_command_and_pictures(model, tmp_path, capsys):
    path, points = str(tmp_path / "m"), str(tmp_path / "x.csv")
    dnn.save(model, path)
    assert main(["info", path]) == 0
    described = capsys.readouterr().out
    for words in ("load from [0, 0] to [9, 9]", "t from 0.0 to 2.0", "phase, given by --set phase"):
        assert words in described
    with pytest.raises(SystemExit):
        main(["eval", "--set", "phase", "1", path, points])
    assert "Name them before --set" in capsys.readouterr().err
    np.savetxt(points, np.c_[0.3 + 0 * T, X, T], delimiter=",", header="phase,x,y,t")
    load = ["--set", "load", "1", "2"]
    for options, phase in (([], 0.3), (["--set", "phase", "-1"], -1.0)):
        assert main(["eval", path, points, *load, *options]) == 0
        table = np.genfromtxt(io.StringIO(capsys.readouterr().out), delimiter=",", names=True)
        assert table.dtype.names == ("x", "y", "t", "phase", "pair_0", "pair_1", "wave")
        assert distance(table["wave"].copy(), wave(X, T, phase)[0]) < 1e-13
    assert main(["plot", path, str(tmp_path / "m.png"), *load]) == 1
    assert "--set phase" in capsys.readouterr().err

    axes = model.plot(load=[1, 2], phase=0.0).axes[1]
    assert axes.get_title() == "wave, load = (1, 2), t = 2, phase = 0"
    assert axes.collections[0].get_array().max() == pytest.approx(GAIN * 3 * 2)


class Oscillating(Wrapper):
    """The example of the page on the architecture."""

    added_arguments = {"phase": Argument(broadcasts=True)}

    def __init__(self, inner, omega=1.0):
        super().__init__(inner)
        self.register_buffer("omega", torch.tensor(omega, dtype=torch.float64))

    def evaluate(self, points, order, phase, **others):
        y = self.inner.evaluate(points, order, **others)
        axes = len(self.value_shape) + order
        return y * torch.cos(self.omega * phase).reshape(-1, *[1] * axes)


class Scaled(Wrapper):
    """The page's example of an argument that adds a leading axis."""

    added_arguments = {"ab": Argument((2,), [1.0, 1.0])}

    def evaluate(self, points, order, ab):
        y = self.inner.evaluate(points, order)
        a, b = ab.T.reshape(2, -1, *[1] * y.ndim)
        return a * y + b if order == 0 else a * y


class Twice(Wrapper):
    def __init__(self, inner, factor=2.0):
        super().__init__(inner)
        self.factor = factor

    def evaluate(self, points, order, **values):
        return self.factor * self.inner.evaluate(points, order, **values)


@pytest.fixture
def u(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "oscillating", kinds.wrapping(Oscillating))
    monkeypatch.setitem(kinds.KINDS, "twice", kinds.wrapping(Twice))
    u = fem.Function(fem.functionspace(meshes.box(MPI.COMM_SELF, "triangle", 2), ("P", 2)))
    u.interpolate(lambda x: x[0] * x[1])
    return u


def test_a_file_holds_any_inner_model_and_loses_nothing(u, tmp_path, monkeypatch):
    net, path = dnn.to_torch(u), tmp_path / "m"
    expected = 2 * X.prod(1) * np.cos(2.5 * 0.3)
    for model in (
        Oscillating(dnn.to_torch(2 * u), 2.5),
        Twice(Oscillating(net, 2.5)),
        Oscillating(Twice(net), 2.5),
    ):
        assert len([*model.parameters()]) == 1
        dnn.save(model, path)
        assert distance(dnn.load(path)(X, 0.3), expected) < 1e-13
    with pytest.raises(ValueError, match="'factor' would be lost"):
        dnn.save(Twice(net, 3.0), path)
    monkeypatch.delitem(kinds.KINDS, "twice")
    with pytest.raises(ValueError, match="kind 'twice'.*upgrade"):
        dnn.load(path)
    with pytest.raises(TypeError, match="frozen"):
        Twice(net.moved(lambda x: x))


def test_a_file_gives_the_same_class_and_buffers_or_is_refused(u, tmp_path, monkeypatch):
    class Negated(Twice):
        def evaluate(self, points, order):
            return -super().evaluate(points, order)

    path = tmp_path / "model"
    model = Negated(dnn.to_torch(u, metadata={"units": "m"}))
    model.metadata = {"units": "N"}
    with pytest.raises(TypeError, match="without the evaluate of Negated"):
        dnn.save(model, path)
    monkeypatch.setitem(kinds.KINDS, "negated", kinds.wrapping(Negated))
    dnn.save(model, path)
    loaded = dnn.load(path)
    assert abs(loaded([0.5, 0.25]) + 0.25) < 1e-14
    assert (loaded.metadata, loaded.inner.metadata) == ({"units": "N"}, {"units": "m"})
    model.register_buffer("offset", torch.tensor(0.75), persistent=False)
    with pytest.raises(ValueError, match="'offset' would change"):
        dnn.save(model, path)


def test_a_wrapper_can_be_corrected(u, tmp_path, capsys):
    wall = problems.dirichlet(u.function_space, 0.0, lambda x: x[0] < 1e-9)
    wrapper = Oscillating(dnn.to_torch(u, bcs=[wall]), 2.5)
    model = dnn.Corrected(wrapper, torch.nn.Linear(3, 1, dtype=torch.float64))
    model.model.weight.data[0, 2] += 1.0
    x = np.array([[0.0, 0.3], [1.0, 0.5]])
    assert distance(model(x, 0.3) - wrapper(x, 0.3), np.array([0.0, 0.3])) < 1e-13
    for saved in (model, Twice(model)):
        dnn.save(saved, tmp_path / "m")
        loaded = dnn.load(tmp_path / "m", model=torch.nn.Linear(3, 1, dtype=torch.float64))
        assert distance(loaded(x, 0.3), saved(x, 0.3)) < 1e-13
        assert main(["info", str(tmp_path / "m")]) == 0
        assert "with a Linear" in capsys.readouterr().out


@pytest.mark.parametrize(
    "setting",
    [
        lambda k: SimpleNamespace(factors={k}),
        lambda k: partial(torch.mul, k),
        lambda k: lambda y: k * y,
        lambda k: torch.nn.Sequential(torch.nn.Softplus(k)),
    ],
)
def test_a_setting_within_any_object_is_not_lost(u, setting, tmp_path, monkeypatch):
    class Configured(Twice):
        def __init__(self, inner, k=1.0):
            super().__init__(inner)
            self.setting = setting(k)

    monkeypatch.setitem(kinds.KINDS, "configured", kinds.wrapping(Configured))
    net = dnn.to_torch(u)
    dnn.save(Configured(net).eval(), tmp_path / "m")
    assert not dnn.load(tmp_path / "m").training
    with pytest.raises(ValueError, match="'setting' would be lost"):
        dnn.save(Configured(net, 3.0), tmp_path / "m")


def test_verify_takes_a_row_and_the_precision_of_the_field(u):
    model = Scaled(dnn.to_torch(u).float())
    v = u.copy()
    v.x.array[:] = 3 * u.x.array + 0.5
    for ab in ([3.0, 0.5], [[3.0, 0.5]]):
        assert dnn.verify(model, v, ab=ab).ok
    assert distance(dnn.to_function(model, u.function_space, ab=[3, 0.5]).x.array, v.x.array) < 1e-6
    assert not dnn.verify(model, v, ab=[3.001, 0.5]).ok


def test_a_wrapper_that_reads_coordinates(u):
    class Weighted(MeshPointWrapper):
        def evaluate(self, points, order):
            return self.inner.evaluate(points, order) * self.mesh_points(points)[:, 0]

    net = dnn.to_torch(u, outside="nearest")
    expected = net([[1.0, 0.5], [0.5, 0.5]]) * torch.tensor([1.0, 0.5])
    assert distance(Weighted(net)([[2.0, 0.5], [0.5, 0.5]]), expected) < 1e-14
    assert distance(Weighted(net).moved(lambda x: x)([[2.0, 1.0], [1.0, 1.0]]), expected) < 1e-14
    for model in Weighted(net), Wrapper(Weighted(net)):
        with pytest.raises(TypeError, match="cannot be frozen"):
            model.moved(lambda x: x).frozen()


def test_mistakes_in_a_new_model_are_named(u):
    class Outer(Wrapper):
        def evaluate(self, points, order):
            return self.inner.evaluate(points, order) * points.x[:, :1]

    class OnlyValues(Wrapper):
        def evaluate(self, points, order):
            return self.inner.evaluate(points, 0)

    net = dnn.to_torch(u)
    for error, message, call in [
        (ValueError, r"shape \(4,\).*not \(4, 4\)", lambda: Outer(net)(X)),
        (ValueError, r"shape \(4, 2\)", lambda: OnlyValues(net).moved(lambda x: x).grad(X)),
        (ValueError, "adds the argument phase", lambda: Oscillating(Oscillating(net))),
        (TypeError, r"Pass model\[name\]", lambda: Twice(dnn.to_torch({"u": u}))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert Scaled(dnn.to_torch([u, u]))(X, LOAD).shape == (3, 2, 4)


def test_an_argument_cannot_take_the_name_of_an_option():
    class Ordered(Wrapper):
        added_arguments = {"order": Argument(broadcasts=True)}

    with pytest.raises(ValueError, match="cannot be called 'order'"):
        Ordered(dnn.to_torch(fields.random(meshes.box(MPI.COMM_SELF, "interval", 2), 1)))


def test_a_grid_takes_rows_beside_one_time(model):
    values, _ = model.grid((3, 3), load=LOAD, t=0.5, phase=0.3)
    assert distance(values["wave"][:, 1, 1:2], wave(torch.full((1, 2), 0.5), 0.5, 0.3)) < 1e-13
