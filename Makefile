# Every target works in a fresh clone: it makes .venv with what it needs, and rebuilds changed C.
# To use an environment that is set up already, name its interpreter: make test PYTHON=python

ifdef PYTHON
RUN_ENV :=
RELEASE_ENV :=
DEV_ENV :=
else
PYTHON := $(CURDIR)/.venv/bin/python
RUN_ENV := .venv/run.stamp
RELEASE_ENV := .venv/release.stamp
DEV_ENV := .venv/dev.stamp
export PATH := $(CURDIR)/.venv/bin:$(PATH)
endif

# Arguments for pytest, such as ARGS="-x -k gemm". ARGS=-n0 runs the tests in one process.
ARGS :=
PYTEST := -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal
# A test that hangs fails, with the stack of each thread.
PYTEST += -o faulthandler_timeout=300 -o faulthandler_exit_on_timeout=true
# Each of pytest's workers has one core, where threads of BLAS and PyTorch would only spin.
test test-sanitize test-arm: export OMP_NUM_THREADS := 1
# The tests start hundreds of processes, which would each compile the sources anew.
unexport PYTHONDONTWRITEBYTECODE

# The tests of C code, which also run under the sanitizers and on an emulated Cortex-A76.
C_TESTS := tests/host $(wildcard tests/emulator/test_npu_*.py) tests/driver/test_jobs.py \
	tests/runtime/test_matmul.py
SANITIZED_TESTS := $(C_TESTS) tests/emulator/test_fast_path.py
ARM_TESTS := $(C_TESTS) tests/driver/test_abi.py tests/emulator/test_shim.py
# A daemon would only run the same kernels again. On an emulated NPU, whole matmuls are mostly the
# planner's Python, so without SLOW=1 only those of every type run there, under one driver.
SANITIZED_CASES := not daemon/
ARM_CASES := not daemon/
ifndef SLOW
SANITIZED_CASES += and (not test_matmul.py or cpu or (prime_sizes and not rocket))
ARM_CASES := $(SANITIZED_CASES) and not any_field_value
endif

.PHONY: demo test test-slow lint format test-arm test-sanitize test-wheel test-install dist wheel-arm lib lib-sanitize clean
.NOTPARALLEL:

demo: $(RUN_ENV) lib
	PYTHONPATH=src $(PYTHON) -m pumice generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

test: $(DEV_ENV) lib
	PYTHONPATH=$(CURDIR)/src $(PYTHON) $(PYTEST) $(ARGS)

test-slow: $(DEV_ENV) lib
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest -m slow $(ARGS)

lint: $(DEV_ENV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	PYTHONPATH=src lint-imports

format: $(DEV_ENV)
	$(PYTHON) -m ruff check --select I --fix .
	$(PYTHON) -m ruff format .

# build NAME, PREFIX, CMAKE OPTIONS: builds the library in build/NAME and installs it under PREFIX.
define build
	@test -f build/$(1)/build.ninja || cmake -S . -B build/$(1) -G Ninja -DPUMICE_WERROR=ON $(3) > /dev/null
	@cmake --build build/$(1)
	@cmake --install build/$(1) --prefix $(2) > /dev/null
endef

# stage NAME, CMAKE OPTIONS: a copy of the package with another build of the library.
define stage
	@rm -rf build/$(1)/stage && mkdir -p build/$(1)/stage && cp -rp src/pumice build/$(1)/stage
	@find build/$(1)/stage -name '*.so' -delete
	$(call build,$(1),build/$(1)/stage,$(2))
endef

lib: $(if $(shell command -v cmake > /dev/null && command -v ninja),,$(RUN_ENV))
	$(call build,native,src)

lib-sanitize: $(RUN_ENV)
	$(call stage,sanitize,-DPUMICE_SANITIZE=ON)

test-sanitize: export PYTHONPATH := $(CURDIR)/build/sanitize/stage
# Python keeps its memory to the end, and with its own allocator hides overruns of small objects.
test-sanitize: SANITIZED = ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	PYTHONMALLOC=malloc LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" $(PYTHON)
test-sanitize: $(DEV_ENV) lib-sanitize
	@$(SANITIZED) -c 'from pumice.host.library import library; library.__asan_init'
	$(SANITIZED) $(PYTEST) --capture=sys $(SANITIZED_TESTS) -k "$(SANITIZED_CASES)" $(ARGS)

test-arm: export PYTHONPATH := $(CURDIR)/build/arm/stage
test-arm: $(RUN_ENV) build/arm-root/python
	$(call stage,arm,-DCMAKE_TOOLCHAIN_FILE=$(CURDIR)/.ci/aarch64.cmake)
	build/arm-root/python -c 'from pumice.host.library import INSTRUCTION_SET as s; assert s == "neon", s'
	build/arm-root/python $(PYTEST) $(ARM_TESTS) -k "$(ARM_CASES)" $(ARGS)

dist: $(RELEASE_ENV)
	$(PYTHON) -m build

# auditwheel gives the wheel the tag that its libraries' symbols bear out.
wheel-arm: $(RELEASE_ENV)
	bash .ci/need-arm-tools aarch64-linux-gnu-gcc
	rm -rf build/wheel-arm dist/*manylinux*aarch64.whl
	$(PYTHON) -m build --wheel --outdir build/wheel-arm -C cmake.toolchain-file=$(CURDIR)/.ci/aarch64.cmake \
		-C wheel.tags=py3-none-linux_aarch64
	$(PYTHON) -m auditwheel repair --wheel-dir dist build/wheel-arm/*.whl

test-wheel: $(DEV_ENV) lib dist
	PYTHONPATH=$(CURDIR)/src $(PYTHON) $(PYTEST) -m install tests/install -k 'native_wheel or contents' $(ARGS)

test-install: $(DEV_ENV) lib dist wheel-arm build/arm-root/python
	PYTHONPATH=$(CURDIR)/src $(PYTHON) -m pytest -m install tests/install $(ARGS)

build/arm-root/python: .ci/make-arm-root | $(RUN_ENV)
	bash .ci/make-arm-root build/arm-root $(PYTHON)

# The package is only linked into the environment: `lib` builds its C, with warnings as errors.
# The link's import hook goes, because it would outrank PYTHONPATH and so hide a staged copy.
.venv/run.stamp: pyproject.toml
	test -x .venv/bin/pip || python3 -m venv .venv
	$(PYTHON) -m pip install --quiet 'pip>=25.1'
	$(PYTHON) -m pip install --quiet --group build --editable . -C editable.mode=inplace -C wheel.cmake=false
	sed -i '/^import /d' .venv/lib/python*/site-packages/*pumice*.pth
	@touch $@

.venv/release.stamp .venv/dev.stamp: .venv/%.stamp: .venv/run.stamp
	$(PYTHON) -m pip install --quiet --group $*
	@touch $@

clean:
	rm -rf build dist src/pumice/host/*.so
