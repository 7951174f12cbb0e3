"""The CUDA kernels, in the simulator and through the compiler. Each needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("check", ["simulate", "bare", "ptx"])
def test_kernels(check):
    settings = os.environ | {"NUMBA_ENABLE_CUDASIM": str(int(check != "ptx"))}
    command = [sys.executable, "-m", "support.gpu", check]
    subprocess.run(command, env=settings, cwd=Path(__file__).parent, check=True)
