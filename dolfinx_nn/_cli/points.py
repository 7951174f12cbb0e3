"""Read points from a .npy file, or from CSV."""

from __future__ import annotations

import csv
from pathlib import Path

import numpy as np


def read_points(
    path: Path, gdim: int, decimal: str | None = None, timed: bool = False
) -> np.ndarray:
    """``(n, gdim)`` points, or ``(n, 3)`` if the file has further coordinates.

    If ``timed``, each point's time follows in one more column.

    Raises:
        ValueError: If the file holds anything else, or leaves open what it means.
    """
    try:
        if path.suffix.lower() == ".npy":
            return _read_npy(path, gdim, timed)
        # Polars takes a tenth of a second to import.
        from dolfinx_nn._cli.csv_files import read_csv

        return read_csv(path, gdim, decimal, timed)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _read_npy(path: Path, gdim: int, timed: bool) -> np.ndarray:
    points = np.array(np.lib.format.open_memmap(path, "r"))
    if not timed:
        return points[:, None] if points.ndim == 1 == gdim else points
    if points.ndim < 2 or points.shape[-1] not in (gdim + 1, 4):
        raise ValueError("a time series needs --time, or the time after each point's coordinates.")
    if points.shape[-1] == 3 and not points[..., -1].any():
        raise ValueError("its third column is zero, and may be z or the time. Pass --time.")
    return points.reshape(-1, points.shape[-1])
