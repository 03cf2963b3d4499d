PYTHON ?= python3
WORKERS ?= 4
BIN := .venv/bin
C_MODULES := collectives/nexus_collectives/_sums.c transports/nexus_transports/shm/_fast_rings.c

# Many containers set this, and every process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint docs bench

demo: .venv/has-demo
	$(BIN)/nexus-trio run -n 4 --min 3 examples/digits.py --kill $(DEMO_ARGS)

# It leaves out the exhaustive tests and those that need gigabytes or a download. .ci/run adds them.
test: .venv/has-test .venv/mpich/bin/mpiexec
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=worksteal $(PYTEST_ARGS)

# This needs a GPU. To test CuPy too, install its build for your CUDA in .venv.
test-gpu: .venv/has-test
	REQUIRE_GPU=1 $(BIN)/python -m pytest -rs tests/*/gpu tests/transports/cuda_ipc $(PYTEST_ARGS)
	$(BIN)/python benchmarks/gpu.py $(BENCH_ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-test
	$(BIN)/python docs/scripts/reference.py

bench: .venv/has-bench
	$(BIN)/python benchmarks/compare.py $(BENCH_ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# In a prefix of its own, since Open MPI has an mpiexec too.
.venv/mpich/bin/mpiexec: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-warn-script-location --prefix .venv/mpich mpich

.venv/has-%: pyproject.toml $(C_MODULES) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
