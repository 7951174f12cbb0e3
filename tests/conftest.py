"""Settings for the whole suite.

Because this file exists, pytest puts its folder on the import path, so that the tests here and
in ``parallel/`` can say ``from support import meshes, oracle``.
"""

import functools
import gc
import importlib.metadata
import json

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
# The libraries hold millions of objects, which the usual threshold has searched far too often.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def seed():
    """A test draws the same numbers, whichever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def options_for_forms(tmp_path_factory):
    """The meshes are small, so optimising a form's code would take longer than running it.

    While another worker compiles the same form, DOLFINx would give up after 10 seconds. For each
    form, setuptools would read all installed packages' entry points several times.
    """
    options = {"cffi_extra_compile_args": ["-O0", "-g0"], "timeout": 200}
    config = tmp_path_factory.mktemp("config")
    (config / "dolfinx").mkdir()
    (config / "dolfinx" / "dolfinx_jit_options.json").write_text(json.dumps(options))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(config))
        entry_points = functools.cache(importlib.metadata.entry_points)
        patch.setattr(importlib.metadata, "entry_points", entry_points)
        yield
