"""The subcommands that need a model."""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Protocol, TextIO, cast, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from dolfinx_nn._cli.columns import Table, column_names, layers_table, model_table
from dolfinx_nn._cli.model_file import ModelFile
from dolfinx_nn._cli.options import option_for
from dolfinx_nn._cli.points import read_points
from dolfinx_nn._cli.progress import progress
from dolfinx_nn._core.evaluate.outside import Choice
from dolfinx_nn._core.inputs import as_points
from dolfinx_nn._core.space import Floats
from dolfinx_nn._io.atomic import replacing
from dolfinx_nn._io.onnx import export_onnx
from dolfinx_nn._layers.build import to_sequential
from dolfinx_nn._layers.layered import Layered
from dolfinx_nn._models.arguments import Arguments, required
from dolfinx_nn._models.model import Model
from dolfinx_nn._models.network import Network
from dolfinx_nn._reduced.family import Family


@runtime_checkable
class _Extrapolating(Protocol):
    extrapolate: bool


def run_convert(options: Namespace) -> None:
    """Convert a result file or a checkpoint."""
    from dolfinx_nn._cli.convert import convert

    convert(options)


def run_eval(options: Namespace) -> None:
    """Evaluate at the points of a file."""
    with progress(3) as begin:
        begin("loading")
        file = ModelFile(options.network, options.name)
        model = _configured(file.outline(), options)
        begin("reading points")
        x, values = _read_inputs(model, options)
        model = _configured(file.model_for(values.get("t")), options)
        begin("evaluating")
        if isinstance(model, Layered):
            outside: Choice = "raise" if options.outside is None else options.outside
            table = layers_table(model, x, outside, options.grad)
        else:
            table = model_table(model, x, values, options.grad, options.name)
    _write_table(table, options.output)


def run_outputs(options: Namespace) -> None:
    """A surrogate's scalar outputs, with a row for each time."""
    model = ModelFile(options.network, None).whole()
    if not (isinstance(model, Family) and model.reduced_outputs.scalars):
        raise ValueError(
            "Only a surrogate that was built with scalar forms in outputs has any. A model around "
            "it has none, since its field is another."
        )
    model.extrapolate |= options.extrapolate
    columns = [] if model.times is None else [("t", model.times)]
    columns += [(name, y.flatten()) for name, y in model.outputs([options.mu]).items()]
    names, values = zip(*columns)
    _write_table(Table(list(names), torch.stack(values, 1)), options.output)


def run_export(options: Namespace) -> None:
    """Write ONNX."""
    with progress(2) as begin:
        begin("loading")
        model = _configured(ModelFile(options.network, options.name).whole(), options)
        begin("exporting")
        if options.layers and isinstance(model, Model):
            model = to_sequential(cast(Network, model))
        export_onnx(model, options.output, grad=options.grad)


def run_plot(options: Namespace) -> None:
    """Draw a picture."""
    from dolfinx_nn._models.plot import PlotOptions, plot

    file = ModelFile(options.network, options.name)
    model = _configured(file.outline(), options)
    if isinstance(model, Layered):
        raise ValueError("A layered network has no mesh. Plot the network that it came from.")
    arguments = required(model.arguments)
    values = _given_values(arguments, options)
    for name, argument in arguments.items():
        if name not in values and argument.steps is None:
            raise _missing(name)
    model = cast(Model, _configured(file.model_for(values.get("t")), options))
    figure = plot(model, values, PlotOptions(options.component, options.slice), None)
    with replacing(options.output) as draft:
        figure.savefig(draft, format=options.output.suffix[1:] or "png", dpi=150)


def _configured(model: Model | Layered, options: Namespace) -> Model | Layered:
    """The model, with the settings that were given."""
    if options.extrapolate:
        surrogates = [part for part in model.modules() if isinstance(part, _Extrapolating)]
        if not surrogates:
            raise ValueError("Only a surrogate takes --extrapolate.")
        for surrogate in surrogates:
            surrogate.extrapolate = True
    if isinstance(model, Layered) or options.layers:
        if options.tolerance or (options.outside is not None and options.command == "export"):
            raise ValueError("A layered network has no mesh, and so cannot treat points outside.")
        return model
    if options.outside is not None:
        model.outside = options.outside
    if options.tolerance is not None:
        model.tolerance = options.tolerance
    return model


def _given_values(arguments: Arguments, options: Namespace) -> dict[str, Floats]:
    """One value of each of the model's arguments that the command line gives."""
    values = {}
    for name, numbers in options.values.items():
        option = option_for(name)
        if name not in arguments:
            raise ValueError(f"This model does not depend on {name}, so it takes no {option}.")
        shape = arguments[name].shape
        if len(numbers) != math.prod(shape):
            wanted = f"{math.prod(shape)} numbers" if math.prod(shape) > 1 else "one number"
            raise ValueError(f"{option} takes {wanted}, not {len(numbers)}.")
        values[name] = np.reshape(numbers, shape)
    return values


def _read_inputs(model: Model | Layered, options: Namespace) -> tuple[Tensor, dict[str, Floats]]:
    """The points and the model's arguments. Those that broadcast may be columns of the file."""
    arguments = required(model.arguments) if isinstance(model, Model) else {}
    values = _given_values(arguments, options)
    in_file = {name: argument for name, argument in arguments.items() if name not in values}
    columns = []
    for name, argument in in_file.items():
        if not argument.broadcasts:
            raise _missing(name)
        columns += column_names(name, argument.shape)
    table = read_points(options.points, model.gdim, options.decimal, columns=columns)
    for name, argument in reversed(in_file.items()):
        start = table.shape[1] - math.prod(argument.shape)
        values[name] = table[:, start:].reshape(-1, *argument.shape).copy()
        table = table[:, :start]
    return as_points(table, model.gdim).reshape(-1, model.gdim), values


def _missing(name: str) -> ValueError:
    return ValueError(f"This model depends on {name}. Give its value with {option_for(name)}.")


def _write_table(table: Table, path: Path | None) -> None:
    if path is None:
        return _write_csv(table, sys.stdout)
    with replacing(path) as draft:
        if path.suffix.lower() == ".npy":
            with draft.open("wb") as binary:
                np.save(binary, table.rows.numpy())
        else:
            with draft.open("w", encoding="utf-8") as text:
                _write_csv(table, text)


def _write_csv(table: Table, file: TextIO) -> None:
    # Polars takes a tenth of a second to import.
    from dolfinx_nn._cli.csv_files import write_csv

    write_csv(file, table.names, table.rows.numpy())
