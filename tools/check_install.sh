#!/usr/bin/env bash
# Install the package as users do, and use it outside the checkout. `make test-install` runs this
# in the conda environment, with a plain Python 3.11 or later as the argument.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'chmod -R u+w "$scratch"; rm -rf "$scratch"' EXIT
cd "$scratch"

echo "From a git URL, beside DOLFINx: the main job."
python -m pip install --quiet --no-deps --no-build-isolation --target site "git+file://$checkout"
cp -r "$checkout/demos" .
PYTHONPATH="$scratch/site" python -c 'import dolfinx_nn as d; assert "/site/" in d.__file__'
PYTHONPATH="$scratch/site" mpiexec -n 2 python -m mpi4py demos/demo_lshape.py --quick

echo "From a wheel, with pip's PyTorch alone, where nothing can be written."
python -m pip wheel --quiet --no-deps --no-build-isolation "git+file://$checkout"
"$1" -m venv plain
plain/bin/pip install --quiet torch==2.13.0 ./*.whl
# A file in the place of each cache folder stops root too.
for folder in plain/lib/python*/site-packages/dolfinx_nn/{,*/}; do
    rm -rf "${folder}__pycache__" && touch "${folder}__pycache__"
done
chmod -R a-w plain
alone=(env -i HOME=/dev/null)
"${alone[@]}" plain/bin/python "$checkout/tests/support/without_fenics.py" "$checkout/tests/fixtures"
"${alone[@]}" plain/bin/dolfinx-nn info "$checkout/tests/fixtures/layered-1.safetensors"
