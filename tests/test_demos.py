"""Every demo runs. Each asserts its own results."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

DEMOS = sorted((Path(__file__).parents[1] / "demos").glob("demo_*.py"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a script in this process, which has the libraries and the kernels loaded."""

    def run(script, *arguments):
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(script), *arguments])
        runpy.run_path(str(script), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


@pytest.mark.parametrize("demo", DEMOS, ids=lambda demo: demo.stem)
def test_demo(demo, tmp_path, run):
    if "mpiexec" in demo.read_text("utf-8"):
        command = ["mpiexec", "-n", "2", sys.executable, "-m", "mpi4py", demo, "--quick"]
        settings = os.environ | {"PYTHONPATH": os.pathsep.join([str(demo.parent), *sys.path])}
        subprocess.run(command, env=settings, check=True)
    else:
        run(demo, "--quick")
    assert (tmp_path / "out" / f"{demo.stem.removeprefix('demo_')}.png").stat().st_size > 5000


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_the_cpu(run):
    """Without Inductor, which takes minutes for the search. Other tests compile with it."""
    run(DEMOS[0].parents[1] / "benchmarks" / "bench_gpu.py", "cpu", "1000", "100", "eager")
