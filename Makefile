# Every target first installs what it needs into ./.env. Only Python 3 and make are required.

PYTHON ?= python3
ENV ?= .env
MICROMAMBA ?= $(or $(shell command -v micromamba),.micromamba/bin/micromamba)
RANKS ?= 3
BENCH ?= $(filter-out gpu,$(patsubst benchmarks/bench_%.py,%,$(wildcard benchmarks/bench_*.py)))
# Processes that share the serial tests.
WORKERS ?= 2
# Seconds after which mpiexec ends a run, so that a deadlock fails the tests.
MPI_TIMEOUT ?= 600

PREFIX := $(abspath $(ENV))
# The environment is activated, since DOLFINx and torch.compile look for its compilers.
RUN := "$(MICROMAMBA)" run --prefix "$(PREFIX)"
# Processes of the tests share the cores. So each has one thread, and MPICH's waiting ranks sleep.
SHARING := OMP_NUM_THREADS=1 MPIR_CVAR_CH4_PROGRESS_THROTTLE=1 \
    MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT=200
FROM_CONDA_FORGE := --yes --prefix "$(PREFIX)" --override-channels --channel conda-forge

.PHONY: demo test test-serial test-parallel test-slow test-install lint docs bench env env-dev
.NOTPARALLEL:

demo: env
	$(RUN) mpiexec -n 2 python demos/demo_lshape.py

test: test-serial test-parallel

test-serial: env-dev
	$(SHARING) $(RUN) python -m pytest -q --numprocesses $(WORKERS) --dist worksteal -m "not slow"

test-slow: env-dev
	$(SHARING) $(RUN) python -m pytest -q --numprocesses $(WORKERS) -m slow
	$(MAKE) test-parallel RANKS=2

# `-m mpi4py` ends all ranks when one of them stops at a failure.
test-parallel: env-dev
	for n in $(RANKS); do \
	    $(SHARING) MPIEXEC_TIMEOUT=$(MPI_TIMEOUT) $(RUN) mpiexec -n $$n \
	        python -m mpi4py -m pytest -q -x -p no:cacheprovider tests/parallel || exit 1; \
	done

test-install: env-dev
	$(SHARING) $(RUN) bash tools/check_install.sh "$(abspath $(MICROMAMBA))" \
	    "$$($(PYTHON) -c 'import sys; print(sys.executable)')"

docs: env-dev
	$(RUN) sphinx-build --quiet --fail-on-warning docs build/docs

lint: env-dev
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports --no-cache --no-logo
	$(RUN) python tools/check_import_circles.py

bench: env-dev
	$(RUN) python -m pip install --quiet --requirement benchmarks/requirements.txt
	for part in $(BENCH); do \
	    OMP_NUM_THREADS=1 $(RUN) python benchmarks/bench_$$part.py || exit 1; \
	done

env: $(ENV)/.ready | $(MICROMAMBA)

env-dev: $(ENV)/.ready-dev | $(MICROMAMBA)

# Some of PyPI's wheels, such as onnxruntime's, load the system's C++ library, which is too old for
# DOLFINx. The first one loaded stays, so the .pth file has Python load the environment's at start.
$(ENV)/.ready: environment.yml pyproject.toml setup.py | $(MICROMAMBA)
	cmp -s environment.yml "$(ENV)/environment.yml" || \
	    "$(MICROMAMBA)" create $(FROM_CONDA_FORGE) --file environment.yml
	cp environment.yml "$(ENV)/"
	cp tools/libstdcxx.pth "$(ENV)"/lib/python3.12/site-packages/
	$(RUN) python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch "$@"

$(ENV)/.ready-dev: environment-dev.yml $(ENV)/.ready | $(MICROMAMBA)
	cmp -s environment-dev.yml "$(ENV)/environment-dev.yml" || \
	    "$(MICROMAMBA)" install $(FROM_CONDA_FORGE) --file environment-dev.yml
	cp environment-dev.yml "$(ENV)/"
	touch "$@"

.micromamba/bin/micromamba:
	$(PYTHON) tools/get_micromamba.py .micromamba
