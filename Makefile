# Every target but gpu-check sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The torch to install, for example TORCH=torch==2.13.0.
TORCH ?= torch
# Further requirements, for example PINS=triton==3.6.0.
PINS ?=

BIN := $(VENV)/bin
CSRC := $(shell find csrc -type f)
CPP := $(CSRC) $(wildcard bench/*.cpp)
export FASTSB_REQUIRE_KERNELS := 1

.PHONY: demo test bench gpu-check lint format build clean

demo: build
	$(BIN)/fastsb demo

test: build
	OMP_NUM_THREADS=1 $(BIN)/pytest -n logical --maxprocesses 8 --dist worksteal --benchmark-disable

bench: build
	$(BIN)/pytest bench -s --benchmark-quiet --benchmark-json=build/bench.json
	$(BIN)/python -m bench.report build/bench.json docs/performance.md

# Installs and builds nothing, so that it runs offline on the CUDA build of torch that is at hand.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m bench.gpu docs/performance.md

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

build: $(VENV)/.built

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' $(PINS)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.built

$(VENV)/.built: setup.py $(CSRC) | $(VENV)/.installed
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

clean:
	rm -rf build dist fastsb.egg-info fastsb/*.so $(VENV)/.built
