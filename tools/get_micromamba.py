"""Install micromamba into a folder, with nothing at hand but Python 3.

Usage: ``python3 tools/get_micromamba.py FOLDER``, which gives ``FOLDER/bin/micromamba``.
"""

import asyncio
import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path


def pip() -> str:
    """Return the path of a pip that this Python can run: its own, or the one it was built with."""
    spec = importlib.util.find_spec("pip")
    if spec and spec.origin:
        return str(Path(spec.origin).parent)
    spec = importlib.util.find_spec("ensurepip")
    if spec and spec.origin:
        for wheel in Path(spec.origin).parent.glob("_bundled/pip-*.whl"):
            return str(wheel / "pip")
    sys.exit("This Python has no pip. Install it (on Debian, python3-pip), or install micromamba.")


async def install(prefix: Path) -> None:
    """Install conda-forge's micromamba with py-rattler."""
    import rattler

    records = await rattler.solve(
        ["conda-forge"], ["micromamba>=2"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--quiet", "--only-binary", ":all:", "--target", scratch]
        subprocess.run([sys.executable, pip(), "install", *options, "py-rattler<1"], check=True)
        sys.path.insert(0, scratch)
        asyncio.run(install(Path(sys.argv[1]).resolve()))
