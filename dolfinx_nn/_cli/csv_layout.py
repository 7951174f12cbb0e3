"""Find the delimiter, the header and the columns of CSV as people and spreadsheets save it."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

_UNIT = r"\s*(?:[(\[](?P<unit>.*)[)\]])?\s*"
# "x", "X [m]", "x_coord", "coord x", and ParaView's "Points:0".
_AXIS = re.compile(
    r"[#\s]*(?:(?:coord\w*?[ _-]?)?([xyz])(?:[ _-]?coord\w*)?|points[:_ ]([012]))" + _UNIT,
    re.IGNORECASE,
)
_TIME = re.compile(r"[#\s]*(?:t|(?i:time))" + _UNIT)
# A number, or what stands where one is missing.
_VALUE = re.compile(r"\s*(?:[-+−]?[.,]?\d|(?:[-+]?inf|nan|n/?a|#[A-Z/0]+[!?]?)\s*$)", re.IGNORECASE)


class Row(NamedTuple):
    """The cells of a row, and the number of its last line."""

    number: int
    cells: list[str]


class Layout(NamedTuple):
    """Where the numbers are.

    Attributes:
        skipped: How many lines come before them.
        width: The number of columns.
        chosen: The columns to read, in order.
    """

    skipped: int
    width: int
    chosen: list[int]


def rows(lines: list[str], delimiter: str, skipped: int = 0) -> Iterator[Row]:
    """The rows that are not empty."""
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=True)
    return (Row(skipped + reader.line_num, cells) for cells in reader if "".join(cells).strip())


def find_delimiter(lines: list[str], ncolumns: int, decimal: str | None) -> str:
    """The first candidate that splits most of the last rows. A title says nothing about it."""
    sample = [line.strip(" ") for line in lines[-1000:] if line.strip(" \t,;")][-25:]
    if ncolumns == 1 and (decimal == "," or any(_AXIS.fullmatch(line) for line in lines[:20])):
        return "\t" if any("\t" in line for line in sample) else ";"
    spaced = decimal == "," or not any(
        re.search(r"\S,\s|\s,|\.\d*,|,\S*,", line) for line in sample
    )
    for delimiter in ";\t| ," if spaced else ";\t|, ":
        split = [len(cells) > 1 for cells in csv.reader(sample, delimiter=delimiter)]
        if 2 * sum(split) > len(split) or (split and split[-1] and len(split) < 5):
            return delimiter
    return ","


def find_layout(lines: list[str], delimiter: str, gdim: int, timed: bool) -> Layout:
    """The columns of the coordinates, and then that of the time if it is wanted."""
    for row in islice(rows(lines, delimiter), 50):
        if chosen := _coordinates(row, gdim):
            return Layout(row.number, len(row.cells), chosen + ([_time(row)] if timed else []))
    names, skipped = ", ".join("xyz"[:gdim]), 0
    if timed:
        raise ValueError(f"a time series needs --time, or a header with {names} and t.")
    for number, cells in rows(lines, delimiter):
        filled = [cell for cell in cells if cell.strip()]
        if _VALUE.match(filled[0]):
            if len(filled) not in (gdim, 3):
                raise ValueError(
                    f"line {number} has {len(filled)} columns, and no header above it says which "
                    f"are {names}. For decimal commas, pass --decimal ,"
                )
            chosen = [k for k, cell in enumerate(cells) if cell.strip()]
            return Layout(skipped, chosen[-1] + 1, chosen)
        if len(filled) > 1 and not filled[0].startswith("#"):
            raise ValueError(f"line {number} is no point, and no header with {names}: {cells}.")
        skipped = number
    raise ValueError("there are no points in it.")


def _coordinates(row: Row, gdim: int) -> list[int]:
    """The columns of the coordinates, if this row is a header."""
    matches = {k: match for k, cell in enumerate(row.cells) if (match := _AXIS.fullmatch(cell))}
    axes = ["xyz".index(m[1].lower()) if m[1] else int(m[2]) for m in matches.values()]
    if not set(axes) >= set(range(gdim)):
        return []
    if len(set(axes)) < len(axes):
        raise ValueError(f"line {row.number} names a coordinate twice: {row.cells}.")
    places = dict(zip(axes, matches))
    chosen = [places[axis] for axis in range(3 if len(axes) == 3 else gdim)]
    units = {(matches[k]["unit"] or "").strip().lower() for k in chosen} - {""}
    if len(units) > 1:
        raise ValueError(
            f"line {row.number} gives the coordinates in different units, {sorted(units)}. Convert "
            "them all to that of the mesh."
        )
    return chosen


def _time(row: Row) -> int:
    """The column of the time. A capital T is more often a temperature, so it does not count."""
    found = [k for k, cell in enumerate(row.cells) if _TIME.fullmatch(cell)]
    if len(found) != 1:
        raise ValueError(
            f"a time series needs --time, or one column named t or time. Line {row.number} has "
            f"{row.cells}."
        )
    return found[0]
