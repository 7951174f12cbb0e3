"""The manual's page on MPI runs on several ranks."""

import re
from pathlib import Path


def test_snippets(shared_path, monkeypatch):
    monkeypatch.chdir(shared_path)
    page, scope = (Path(__file__).parents[2] / "docs" / "mpi.md").read_text("utf-8"), {}
    for code in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S):
        exec(code, scope)
    assert scope["tao"].getConvergedReason() > 0
