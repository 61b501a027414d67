# Each target installs what it needs into $(VENV). `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
# Passed on, as in: make test PYTEST_ARGS="-k shard", or make bench BENCH_ARGS="--only reads"
PYTEST_ARGS ?=
BENCH_ARGS ?=
REPORT_ARGS ?=
FUZZ_CASES ?= 6000
FUZZ_SEED ?= 0

# CUDA 13 needs driver 580 and compute capability 7.5. Empty where there is no driver.
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F', ' '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12"; exit }')

BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest $(PYTEST_ARGS)
# These need a server or large packages, and have targets of their own.
ORDINARY_TESTS = tests $(addprefix --ignore=tests/,remote frameworks toolchain integrations/cluster integrations/ome)
# `make test` skips the pages whose examples need large packages.
DOCS_TESTS = tests/project/test_docs.py
WEED = .tools/seaweedfs/bin/weed
REPORT = -m benchmarks.gpu_report --pytest-args='$(PYTEST_ARGS)' $(REPORT_ARGS)
# The library is installed here for the sake of its entry points.
REPORT_SITE = build/report-site
OLDEST = .venv-oldest

# The stamps of the library, of its CUDA extra where there is a driver, and of the named extras.
with = $(VENV)/has-library $(addprefix $(VENV)/extra-,$(sort $(CUDA_EXTRA) $(1)))

.PHONY: help demo test test-gpu gpu-report test-remote test-frameworks test-toolchain \
	test-integrations test-install test-oldest fuzz lint docs bench clean compiler
# Installs into one environment must not run side by side.
.NOTPARALLEL:

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: $(call with) ## Write a small volume, read it back, and print the device, route and rate
	@$(BIN)/zarr-gpu demo

test: compiler $(call with,test) ## Run the tests, with the GPU code on an emulator
	$(PYTEST) -n auto --maxprocesses 8 --dist worksteal $(ORDINARY_TESTS)

test-gpu: ## Run the tests on a real GPU, as the first half of gpu-report
	@$(MAKE) --no-print-directory gpu-report REPORT_ARGS="--only tests $(REPORT_ARGS)"

# Where $(PYTHON) has CuPy and nvCOMP, this needs no network and changes none of its packages.
gpu-report: ## Run the tests and the goal rows on a real GPU, and write gpu-report.md and gpu-report.json
	@if $(PYTHON) -c 'from importlib.util import find_spec as f; exit(not (f("cupy") and f("nvidia.libnvcomp")))' 2>/dev/null; \
	then $(PYTHON) -m pip install -q --no-index --no-build-isolation --no-deps --upgrade --target $(REPORT_SITE) . && \
		PYTHONPATH="$(abspath $(REPORT_SITE))$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) $(REPORT); \
	elif [ -n "$(CUDA_EXTRA)" ]; then $(MAKE) $(call with,test bench) && $(BIN)/python $(REPORT); \
	else echo "This needs an NVIDIA GPU, and nvidia-smi finds none. make test needs no GPU." >&2; exit 1; fi

test-remote: compiler $(call with,test-remote) $(WEED) ## Test S3 against a local SeaweedFS, and other stores' packages
	PATH="$(abspath $(dir $(WEED))):$$PATH" $(PYTEST) tests/remote $(DOCS_TESTS)

test-frameworks: compiler $(call with,test-frameworks) ## Test the hand-over to and from PyTorch and JAX
	$(PYTEST) tests/frameworks $(DOCS_TESTS)

test-integrations: compiler $(call with,test-integrations) ## Test on a local dask cluster, and against the OME-Zarr tools
	$(PYTEST) tests/integrations

test-toolchain: $(call with,test-toolchain $(if $(filter cuda12,$(CUDA_EXTRA)),gds-cuda12,gds)) ## Check the GPU code against the real CuPy, nvCOMP, NVRTC and kvikio; needs no GPU
	$(PYTEST) tests/toolchain

test-install: ## Install a built wheel and a git URL, and run the demo from each
	PYTHON="$(PYTHON)" bash .ci/test-install

test-oldest: compiler ## Run the tests with the oldest versions that pyproject.toml allows; needs Python 3.11
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q -e '.[test]' $$($(PYTHON) .ci/oldest.py)
	$(OLDEST)/bin/python -m pytest $(PYTEST_ARGS) -n auto --maxprocesses 8 --dist worksteal $(ORDINARY_TESTS)

fuzz: compiler $(call with,test) ## Fuzz the kernels under AddressSanitizer, then the host's parsers
	$(BIN)/python -m tests.fuzz --cases $(FUZZ_CASES) --seed $(FUZZ_SEED)
	ZARR_GPU_FUZZ_CASES=$(FUZZ_CASES) $(PYTEST) -k fuzz $(ORDINARY_TESTS)

lint: $(call with,test lint) ## Check formatting, types and the direction of imports
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(call with,docs) ## Build the manual into site/; a broken link fails it
	$(BIN)/mkdocs build --strict

bench: $(call with,bench) ## Time this library beside zarr-python, zarrs and tensorstore
	PATH="$(abspath $(dir $(WEED))):$$PATH" $(BIN)/python -m benchmarks $(BENCH_ARGS)

clean: ## Remove the environments, tools and build output
	rm -rf .venv .venv-* .tools build dist site zarr_gpu.egg-info

compiler:
	@command -v g++ >/dev/null || { \
		echo "The tests run the CUDA kernels on an emulator, which needs g++. On Debian or Ubuntu: apt install g++" >&2; \
		exit 1; }

$(VENV)/has-pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "zarr_gpu needs Python 3.11 or newer. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/has-library: pyproject.toml $(VENV)/has-pip
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/extra-%: $(VENV)/has-library
	$(BIN)/python -m pip install -q -e '.[$*]'
	@touch $@

$(WEED):
	@command -v micromamba >/dev/null || { \
		echo "SeaweedFS comes from conda-forge through micromamba, which is not on PATH." >&2; exit 1; }
	micromamba create -q -y -p "$(CURDIR)/.tools/seaweedfs" --override-channels -c conda-forge seaweedfs
