"""What each subcommand does."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from dolfinx_nn._cli.columns import column_names, columns, load_field
from dolfinx_nn._cli.points import read_points
from dolfinx_nn._files.api import load
from dolfinx_nn._files.atomic import replacing
from dolfinx_nn._files.container import File, reading
from dolfinx_nn._files.onnx import export_onnx
from dolfinx_nn._optional import needs, needs_dolfinx

_ROWS_PER_WRITE = 1 << 14


@contextmanager
def _progress(steps: int, hidden: bool | None = None) -> Iterator[Callable[[str], None]]:
    """Give what announces each step. By default, the bar shows on a terminal only."""
    layout = "{desc} {bar} {n}/{total} [{elapsed}]"
    with tqdm(total=steps, disable=hidden, leave=False, bar_format=layout) as bar:

        def begin(step: str) -> None:
            bar.update()
            bar.set_description(step)

        yield begin


def run_convert(arguments: Namespace) -> None:
    """Convert a checkpoint."""
    with needs_dolfinx("convert"):
        from dolfinx_nn._dolfinx.results import checkpoint
    first = checkpoint.is_first_rank()
    # Under mpiexec, no rank sees the terminal.
    with _progress(4, not first) as begin:
        report = checkpoint.convert(arguments, begin)
    if first:
        print(f"{report}\nsaved {arguments.output}")


def run_info(arguments: Namespace) -> None:
    """Describe a file."""
    with reading(arguments.network):
        file = File(arguments.network)
        header = file.header
        parts = f", in {len(header['parts'])} shards" if header["kind"] == "shards" else ""
        branch = header.get("branch")
    if branch:
        file.verify(keep=False)
    model = (
        f"Surrogate {header['name']!r}, with a {branch} as branch" if branch else load(file.path)
    )
    print(f"format version {file.version}{parts}\n{model}")
    if hasattr(model, "space") and model.space.mesh.ncells:
        x = model.space.mesh.x
        print(f"nodes from {x.min(axis=0).tolist()} to {x.max(axis=0).tolist()}")


def run_eval(arguments: Namespace) -> None:
    """Evaluate at the points of a file."""
    with _progress(3) as begin:
        begin("loading")
        model, output = load_field(arguments.network), arguments.output
        begin("reading points")
        x = read_points(arguments.points, model.gdim, arguments.decimal)
        begin("evaluating")
        table = columns(model, x, arguments.outside, arguments.grad)
    with ExitStack() as stack:
        draft: Path | None = output and stack.enter_context(replacing(output))
        if draft and output.suffix.lower() == ".npy":
            np.save(stack.enter_context(draft.open("wb")), table)
            return
        file: Any = stack.enter_context(draft.open("w")) if draft else sys.stdout
        file.write(",".join(column_names(model, arguments.grad)) + "\n")
        line = ",".join(["%r"] * table.shape[1]) + "\n"
        for start in tqdm(range(0, len(table), _ROWS_PER_WRITE), "writing", disable=None, delay=1):
            rows = table[start : start + _ROWS_PER_WRITE]
            file.write(line * len(rows) % tuple(rows.ravel().tolist()))


def run_export(arguments: Namespace) -> None:
    """Write ONNX."""
    with _progress(2) as begin:
        begin("loading")
        model = load_field(arguments.network)
        begin("exporting")
        export_onnx(model, arguments.output)


def run_plot(arguments: Namespace) -> None:
    """Draw a picture."""
    with needs("matplotlib"):
        from dolfinx_nn._cli.plot import draw
    figure = draw(load_field(arguments.network), arguments.slice, arguments.component)
    with replacing(arguments.output) as draft:
        figure.savefig(draft, format=arguments.output.suffix[1:] or "png", dpi=150)
