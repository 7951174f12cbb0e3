# Every target first installs what it needs into ./.env. Only Python 3 and make are required.

PYTHON ?= python3
ENV ?= .env
MICROMAMBA ?= $(or $(shell command -v micromamba),.micromamba/bin/micromamba)
RANKS ?= 2 3 4
BENCH ?= points calls building shards
# Seconds after which mpiexec ends a run, so that a deadlock fails the tests.
MPI_TIMEOUT ?= 600

PREFIX := $(abspath $(ENV))
READY := $(ENV)/.ready
# The environment is activated, since DOLFINx and torch.compile look for its compilers.
RUN := "$(MICROMAMBA)" run --prefix "$(PREFIX)"

.PHONY: demo test test-serial test-parallel test-install lint docs bench env
.NOTPARALLEL:

demo: env
	$(RUN) mpiexec -n 2 python demos/demo_lshape.py

test: test-serial test-parallel

test-serial: env
	$(RUN) python -m pytest -q

# `-m mpi4py` ends all ranks when one of them stops at a failure.
test-parallel: env
	for n in $(RANKS); do \
	    MPIEXEC_TIMEOUT=$(MPI_TIMEOUT) OMP_NUM_THREADS=1 $(RUN) mpiexec -n $$n \
	        python -m mpi4py -m pytest -q -x -p no:cacheprovider tests/parallel || exit 1; \
	done

test-install: env
	$(RUN) bash tools/check_install.sh "$$($(PYTHON) -c 'import sys; print(sys.executable)')"

docs: env
	$(RUN) sphinx-build --quiet --fail-on-warning docs build/docs

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache --no-logo

bench: env
	$(RUN) python -m pip install --quiet --requirement benchmarks/requirements.txt
	for part in $(BENCH); do \
	    OMP_NUM_THREADS=1 $(RUN) python benchmarks/bench_$$part.py || exit 1; \
	done

env: $(READY) | $(MICROMAMBA)

$(READY): environment.yml pyproject.toml | $(MICROMAMBA)
	cmp -s environment.yml "$(ENV)/environment.yml" || "$(MICROMAMBA)" create --yes \
	    --prefix "$(PREFIX)" --override-channels --channel conda-forge --file environment.yml
	cp environment.yml "$(ENV)/environment.yml"
	$(RUN) python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch "$@"

.micromamba/bin/micromamba:
	$(PYTHON) tools/get_micromamba.py .micromamba
