"""Read points from a .npy file, or from CSV as people and spreadsheets save it."""

from __future__ import annotations

import csv
import math
import re
from pathlib import Path

import numpy as np

from dolfinx_nn._space import Floats

Row = tuple[int, list[str]]
# "x", "X [m]", "x_coord", "coord x", and ParaView's "Points:0".
_AXIS = re.compile(
    r"[#\s]*(?:(?:coord\w*?[ _-]?)?([xyz])(?:[ _-]?coord\w*)?|points[:_ ]([012]))"
    r"\s*(?:[(\[].*[)\]])?\s*",
    re.IGNORECASE,
)
# A number, or what stands where one is missing.
_VALUE = re.compile(r"\s*(?:[-+−]?[.,]?\d|(?:[-+]?inf|nan|n/?a|#[A-Z/0]+[!?]?)\s*$)", re.IGNORECASE)
_SUMMARY = re.compile(r"\s*(?:(?:grand )?total|sum|mean|average):?\s*", re.IGNORECASE)
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def read_points(path: Path, gdim: int, decimal: str | None = None) -> np.ndarray:
    """``(n, gdim)`` points, or ``(n, 3)`` if the file has further coordinates.

    Raises:
        ValueError: If the file holds anything else, or leaves open what it means.
    """
    try:
        if path.suffix.lower() == ".npy":
            points = np.array(np.lib.format.open_memmap(path, "r"))
            return points[:, None] if points.ndim == 1 == gdim else points
        return _parse(path.read_text("utf-8-sig", "replace").split("\n"), gdim, decimal)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _parse(lines: list[str], gdim: int, decimal: str | None) -> Floats:
    if any("\0" in line for line in lines[:3]):
        raise ValueError("this is not UTF-8 text. Save it as 'CSV UTF-8', or as .npy.")
    delimiter = _delimiter(lines, gdim, decimal)
    if delimiter == " ":
        lines = [line.strip().removeprefix("# ") for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    start, width, chosen = _layout(rows, gdim)
    rows = rows[start:]
    for number, cells in rows:
        if len(cells) <= max(chosen) or (len(cells) > width and "".join(cells[width:]).strip()):
            raise ValueError(f"line {number} has {len(cells)} columns, and not {width}: {cells}.")
    for number, cells in rows[-3:]:
        if any(map(_SUMMARY.fullmatch, cells)):
            raise ValueError(
                f"line {number} looks like a summary, and no point: {cells}. Remove it."
            )
    texts = [cells[k] for _, cells in rows for k in chosen]
    joined = "\0".join(texts).replace("−", "-")
    decimal = decimal or _decimal(joined, delimiter)
    joined = joined.replace("," if decimal == "." else ".", "?").replace(decimal, ".")
    values = np.array([_number(text) for text in joined.split("\0")] if texts else [])
    if not np.isfinite(values).all():
        k = int(np.isfinite(values).argmin())
        raise ValueError(
            f"line {rows[k // len(chosen)][0]}: {texts[k]!r} is not a finite number with "
            f"{decimal!r} as decimal mark."
        )
    return values.reshape(-1, len(chosen))


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _delimiter(lines: list[str], gdim: int, decimal: str | None) -> str:
    """The first candidate that splits most of the last rows. A title says nothing about it."""
    sample = [line.strip(" ") for line in lines[-1000:] if line.strip(" \t,;")][-25:]
    if gdim == 1 and (decimal == "," or any(_AXIS.fullmatch(line) for line in lines[:20])):
        return "\t" if any("\t" in line for line in sample) else ";"
    spaced = decimal == "," or not any(
        re.search(r"\S,\s|\s,|\.\d*,|,\S*,", line) for line in sample
    )
    for delimiter in ";\t| ," if spaced else ";\t|, ":
        split = [len(cells) > 1 for cells in csv.reader(sample, delimiter=delimiter)]
        if 2 * sum(split) > len(split) or (split and split[-1] and len(split) < 5):
            return delimiter
    return ","


def _layout(rows: list[Row], gdim: int) -> tuple[int, int, list[int]]:
    """The first row of numbers, the number of columns, and those of the coordinates."""
    for position, (number, cells) in enumerate(rows[:50]):
        matches = [(k, match) for k, cell in enumerate(cells) if (match := _AXIS.fullmatch(cell))]
        axes = ["xyz".index(m[1].lower()) if m[1] else int(m[2]) for _, m in matches]
        if set(axes) >= set(range(gdim)):
            if len(set(axes)) < len(axes):
                raise ValueError(f"line {number} names a coordinate twice: {cells}.")
            places = dict(zip(axes, (k for k, _ in matches)))
            return (
                position + 1,
                len(cells),
                [places[a] for a in range(3 if len(axes) == 3 else gdim)],
            )
    names = ", ".join("xyz"[:gdim])
    for position, (number, cells) in enumerate(rows):
        filled = [cell for cell in cells if cell.strip()]
        if _VALUE.match(filled[0]):
            if len(filled) not in (gdim, 3):
                raise ValueError(
                    f"line {number} has {len(filled)} columns, and no header above it says which "
                    f"are {names}. For decimal commas, pass --decimal ,"
                )
            chosen = [k for k, cell in enumerate(cells) if cell.strip()]
            return position, chosen[-1] + 1, chosen
        if len(filled) > 1 and not filled[0].startswith("#"):
            raise ValueError(f"line {number} is no point, and no header with {names}: {cells}.")
    raise ValueError("there are no points in it.")


def _decimal(joined: str, delimiter: str) -> str:
    """The decimal mark of these cells. With both marks, the commas are refused later."""
    mark = "," if "," in joined and "." not in joined else "."
    usual = delimiter == ";" if mark == "," else delimiter != ";"
    if mark in joined and not usual:
        marked = [text.strip() for text in joined.split("\0") if mark in text]
        if all(_MAY_BE_THOUSANDS.fullmatch(text) for text in marked):
            raise ValueError(
                f"in {marked[0]!r}, the {mark!r} may mark decimals or thousands. Pass --decimal "
                f"{mark} for the first, or save the numbers without separators."
            )
    return mark
