PYTHON ?= python3
WORKERS ?= 4
BIN := .venv/bin
C_MODULES := $(shell find nexus_trio transports -name '*.[ch]')

# Many containers set this, and every process would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-rdma test-sanitized lint docs bench

demo: .venv/has-demo
	$(BIN)/nexus-trio run -n 4 --min 3 examples/digits.py --kill $(DEMO_ARGS)

# It leaves out the exhaustive tests and those that need gigabytes or a download. .ci/run adds them.
test: .venv/has-test .venv/mpich/bin/mpiexec
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=worksteal $(PYTEST_ARGS)

# This needs a GPU. To test CuPy too, install its build for your CUDA in .venv.
test-gpu: .venv/has-test
	REQUIRE_GPU=1 $(BIN)/python -m pytest -rs tests/*/gpu tests/transports/cuda_ipc $(PYTEST_ARGS)
	$(BIN)/python benchmarks/gpu.py $(BENCH_ARGS)

# On this host's RDMA device or, without one, on Soft-RoCE in a guest.
test-rdma: .venv/has-test
	$(BIN)/python tests/rdma/run.py $(PYTEST_ARGS)

# Runs the tests of the C modules under the address and undefined-behaviour sanitizers. It removes
# the stamps, so that even after a failure the next target builds the modules without them.
BUILD := $(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -g
TESTS_OF_C := tests/core/schedule tests/core/engine/test_persistent.py tests/core/engine/test_requests.py \
	tests/collectives/test_shared.py tests/core/startup/test_encryption.py tests/transports/shm \
	tests/transports/tcp tests/collectives/test_crossing.py::test_the_executor_gives_what_numpy_does
test-sanitized: .venv/has-test
	rm .venv/has-*
	CFLAGS="$(SANITIZE)" $(BUILD)
	test "$$(grep -l __asan_init nexus_trio/*.so transports/*/*/*.so | wc -l)" = 3
	LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) PYTHONMALLOC=malloc \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(BIN)/python -m pytest --numprocesses=2 --capture=sys $(TESTS_OF_C) $(PYTEST_ARGS)
	$(BUILD)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/has-test
	$(BIN)/python docs/scripts/reference.py

# Intel MPI is built only for x86-64.
bench: .venv/has-bench $(if $(filter x86_64,$(shell uname -m)),.venv/impi/bin/mpiexec)
	@$(BIN)/python benchmarks/compare.py $(BENCH_ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# In a prefix of its own, since Open MPI has an mpiexec too.
.venv/mpich/bin/mpiexec: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-warn-script-location --prefix .venv/mpich mpich

.venv/impi/bin/mpiexec: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-warn-script-location --prefix .venv/impi impi_rt

.venv/has-%: pyproject.toml $(C_MODULES) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
