# Every target but the GPU's sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The torch to install, for example TORCH=torch==2.13.0.
TORCH ?= torch
# Further requirements, for example PINS=triton==3.6.0.
PINS ?=
# gpu-check runs this stage: jobs (the default), parity or tiles. Its results go in GPU_RESULTS.
STAGES ?=
GPU_RESULTS ?= build/gpu
# bench reruns only what this pytest -k expression selects, and keeps the other RECORDS.
K ?=
RECORDS ?= build/bench

SANITIZED := build/sanitize
BIN := $(VENV)/bin
CSRC := $(shell find csrc -type f)
CPP := $(CSRC) $(wildcard tests/*/*.cpp)
export FASTSB_REQUIRE_KERNELS := 1

.PHONY: demo test test-full test-arm windows-check sanitize stress release-check bench gpu-check gpu-report docs lint format build clean

demo: build
	$(BIN)/fastsb demo

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 8 --dist worksteal --benchmark-disable

test: $(VENV)/.dev build
	$(PYTEST) -m 'not full'

test-full: $(VENV)/.dev $(VENV)/vision build
	$(PYTEST)

# The kernels' tests against a cross-compiled, emulated extension. ARM_CXX chooses the compiler.
test-arm: $(VENV)/.dev
	PYTHON='$(BIN)/python' tests/platforms/arm.sh $(PYTEST_FLAGS)

# WINDOWS_PYTHON is the folder of a Python for Windows.
windows-check: $(VENV)/.installed
	$(BIN)/python -m tests.platforms.windows '$(WINDOWS_PYTHON)'

# A second build of the package. Python is not instrumented, so the runtime has to be preloaded, and
# the C++ library after it so that it can intercept exceptions.
sanitize: $(VENV)/.dev
	CXXFLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' \
		$(BIN)/python setup.py --quiet build --build-lib $(SANITIZED) --build-temp $(SANITIZED)-objects
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -o pythonpath='$(SANITIZED) .' --capture=sys \
		-m 'not triton' tests/functional tests/training/test_optimizer.py $(PYTEST_FLAGS)

stress: $(VENV)/.dev build
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.hardening.fuzz 5000
	$(BIN)/python -m tests.hardening.endurance 300 100000

release-check:
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' tests/release.sh

# Each file has a process of its own, and each benchmark writes its record as it ends, so a failure
# loses nothing else. pytest exits with 5 if K selects nothing in a file.
BENCH := $(BIN)/pytest -q -s --benchmark-quiet --benchmark-min-rounds=3 --benchmark-max-time=0.4

bench: $(VENV)/.bench build
	$(if $(K),,rm -rf $(RECORDS))
	failed=0; \
	for file in bench/test_*.py; do \
		$(BENCH) --records=$(RECORDS) -k '$(K)' $$file || [ $$? = 5 ] || failed=1; \
	done; \
	$(BIN)/python -m bench.report $(RECORDS) docs/results/speed.md && exit $$failed

# Installs and builds nothing, so that it runs offline on the CUDA build of torch that is at hand.
GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))

gpu-check:
	$(GPU_PYTHON) -m bench.gpu --out '$(GPU_RESULTS)' $(STAGES)

gpu-report:
	$(GPU_PYTHON) -m bench.gpu.report '$(GPU_RESULTS)' docs/results/speed.md

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# A second make, which sees that a new install has built the kernels already.
build: $(VENV)/.installed
	@$(MAKE) --silent --no-print-directory $(VENV)/.built

# What running fastsb needs, and the three packages that rebuild its kernels.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' $(PINS)
	$(BIN)/pip install --quiet --editable '.[build]'
	touch $@ $(VENV)/.built

# Through the installed package's metadata, so that the kernels are not built again.
$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/pip install --quiet 'fastsb[dev]' $(PINS)
	touch $@

# torchvision gets a folder of its own. Beside a CPU build of torch it fails to import, and
# transformers would then fail too.
$(VENV)/vision: | $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --target $@ torchvision

$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install --quiet 'fastsb[bench]' $(PINS)
	touch $@

$(VENV)/.built: setup.py $(CSRC) | $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

clean:
	rm -rf build dist fastsb.egg-info fastsb/*.so $(VENV)/.built
