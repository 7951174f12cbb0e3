"""The CUDA kernels, in the simulator, the launcher and the compiler, each in its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = ["simulate", "bare", "pack", "ptx straight find", "ptx curved evaluate scatter"]
CHECKS += [
    pytest.param(f"ptx curved {kernel}", marks=pytest.mark.slow)
    for kernel in ("find", "settle", "project")
]


@pytest.mark.parametrize("check", CHECKS)
def test_kernels(check):
    settings = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(check in ("simulate", "bare")))}
    command = [sys.executable, "-m", "support.gpu", *check.split()]
    subprocess.run(command, env=settings, cwd=Path(__file__).parent, check=True)
