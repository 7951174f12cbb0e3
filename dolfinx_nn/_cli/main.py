"""The arguments of the command. PyTorch is imported only once they are accepted."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_OUTSIDE = ("raise", "nan", "nearest")
_VARIANTS = ["equispaced", "bernstein", "legendre"] + [
    f"{a}_{b}" for a in ("gll", "gl", "chebyshev") for b in ("warped", "isaac", "centroid")
]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dolfinx-nn", description="Finite element fields as networks.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *paths: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        for path in paths:
            own.add_argument(path, type=Path)
        return own

    add = command(
        "convert", "an io4dolfinx checkpoint to a verified network", "checkpoint", "output"
    ).add_argument
    add("--degree", type=int, required=True, help="of the Lagrange element")
    add("--shape", type=int, nargs="+", default=[], help="of a vector or tensor value")
    add("--symmetric", action="store_true", help="a symmetric tensor")
    add("--discontinuous", action="store_true")
    add("--variant", choices=_VARIANTS, default="gll_warped", metavar="NAME", help="Basix's")
    add("--name", help="of the Function, if the checkpoint has several")
    add("--time", type=float, help="if the checkpoint has several")
    add("--outside", choices=_OUTSIDE, default="raise", help="what points outside the mesh get")
    add("--shards", action="store_true", help="write one part for each rank, without a gather")

    command("info", "what a file holds", "network")

    add = command(
        "eval", "values at the points of a .npy or CSV file", "network", "points"
    ).add_argument
    add("-o", "--output", type=Path, help="a .npy or CSV file; by default, CSV is printed")
    add("--grad", action="store_true", help="gradients too")
    add("--outside", choices=_OUTSIDE, help="by default, as the network was saved")
    add("--decimal", choices=[".", ","], help="the decimal mark, where the CSV leaves it open")

    command("export", "the layered network as ONNX", "network", "output")

    add = command(
        "plot", "a picture of a field, or of a slice of it", "network", "output"
    ).add_argument
    add("--slice", default="z", metavar="AXIS[=VALUE]", help="in 3D; by default, the middle of z")
    add("--component", type=int, help="a column of eval's values; by default, their magnitude")
    return parser


def _protect_inputs(arguments: dict[str, Any]) -> None:
    output = arguments.get("output")
    inputs = [arguments[name] for name in ("checkpoint", "network", "points") if name in arguments]
    if output and output.exists() and any(map(output.samefile, inputs)):
        raise ValueError(f"The output would overwrite {output}, which is an input.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        _protect_inputs(vars(arguments))
        from dolfinx_nn._cli import commands

        getattr(commands, f"run_{arguments.command}")(arguments)
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        if not isinstance(error, BrokenPipeError):
            print(f"dolfinx-nn: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
