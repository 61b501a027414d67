# Each target installs what it needs into $(VENV). `make help` lists them.

PYTHON ?= python3
VENV ?= .venv
# Passed on, as in: make test PYTEST_ARGS="-k shard", or make bench BENCH_ARGS="--only reads"
PYTEST_ARGS ?=
BENCH_ARGS ?=
REPORT_ARGS ?=
FUZZ_CASES ?= 6000
FUZZ_SEED ?= 0
FAULT_POINTS ?= 4
FAULT_SEED ?= 0

# CUDA 13 needs driver 580 and compute capability 7.5. Empty where there is no driver.
CUDA_EXTRA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F', ' '/^[0-9]/ { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cuda13" : "cuda12"; exit }')

BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest $(PYTEST_ARGS)
IN_PARALLEL = -n auto --maxprocesses 8 --dist worksteal
# These need a server, large packages or minutes, and have targets of their own.
ORDINARY_TESTS = tests $(addprefix --ignore=tests/,remote frameworks toolchain integrations/cluster integrations/ome simulator/long)
# Pages whose examples need large packages are skipped, except by the targets that install those.
DOCS_TESTS = tests/project/test_docs.py
# These run whole programs, which would take `make test` past five minutes on two cores.
EXAMPLE_TESTS = $(DOCS_TESTS) tests/imaging/test_examples.py tests/project/test_benchmarks.py
WEED = .tools/seaweedfs/bin/weed
AZURITE = .tools/azurite/node_modules/.bin/azurite-blob
REPORT = -m benchmarks.gpu_report --pytest-args='$(PYTEST_ARGS)' $(REPORT_ARGS)
# Where $(PYTHON) lacks the library, it is installed here for the sake of its entry points.
REPORT_SITE = build/report-site
OLDEST = .venv-oldest
KVIKIO = '26.10.*'

# The stamps of the library, of its CUDA extra where there is a driver, and of the named extras.
with = $(VENV)/has-library $(addprefix $(VENV)/extra-,$(sort $(CUDA_EXTRA) $(1)))
# The same for tests. Where there is no driver, they run on the simulator.
SIMULATOR = $(if $(CUDA_EXTRA),,$(VENV)/has-simulator)
for_tests = compiler $(call with,$(1)) $(SIMULATOR)

.PHONY: help demo test test-examples test-gpu gpu-report test-simulator test-remote test-frameworks test-toolchain \
	test-integrations test-install test-oldest test-faults fuzz lint docs bench clean compiler
# Installs into one environment must not run side by side.
.NOTPARALLEL:

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / { printf "make %-16s %s\n", $$1, $$2 }' Makefile

demo: $(call with) ## Write a small volume, read it back, and print the device, route and rate
	@$(BIN)/zarr-gpu demo

test: $(call for_tests,test) ## Run the tests, with the GPU code on a simulated GPU
	$(PYTEST) $(IN_PARALLEL) $(ORDINARY_TESTS) $(addprefix --ignore=,$(EXAMPLE_TESTS))

test-examples: $(call for_tests,test) ## Run the manual's code, the imaging examples and tiny benchmarks
	$(PYTEST) $(IN_PARALLEL) $(EXAMPLE_TESTS)

test-gpu: ## Run the tests on a real GPU, as the first half of gpu-report
	@$(MAKE) --no-print-directory gpu-report REPORT_ARGS="--only tests $(REPORT_ARGS)"

# Where $(PYTHON) has CuPy and nvCOMP, this needs no network and changes none of its packages.
gpu-report: ## Run the tests and the goal rows on a real GPU, and write gpu-report.md and gpu-report.json
	@if $(PYTHON) -c 'from importlib.util import find_spec as f; exit(not (f("cupy") and f("nvidia.libnvcomp")))' 2>/dev/null; \
	then { $(PYTHON) -m pip show -q zarr_gpu 2>/dev/null || \
		$(PYTHON) -m pip install -q --no-index --no-build-isolation --no-deps --upgrade --target $(REPORT_SITE) .; } && \
		PYTHONPATH="$(abspath $(REPORT_SITE))$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) $(REPORT); \
	elif [ -n "$(CUDA_EXTRA)" ]; then $(MAKE) $(call with,test bench) && $(BIN)/python $(REPORT); \
	else echo "This needs an NVIDIA GPU, and nvidia-smi finds none. make test needs no GPU." >&2; exit 1; fi

test-simulator: $(call for_tests,test) ## Run the full-size demo and a tiny gpu-report on a simulated GPU, and put races into our kernels
	$(PYTEST) -n 2 --dist worksteal tests/simulator/long
	$(MAKE) gpu-report PYTHON=$(BIN)/python PYTEST_ARGS='-k test_budget' \
		REPORT_ARGS='--simulate-gpu --size tiny --output build/gpu-report'

test-remote: $(call for_tests,test-remote) $(WEED) $(AZURITE) ## Test S3 and Azure against a local SeaweedFS and Azurite, and other stores' packages
	PATH="$(abspath $(dir $(WEED))):$(abspath $(dir $(AZURITE))):$$PATH" \
		$(PYTEST) tests/remote tests/stores/test_hosts.py $(DOCS_TESTS)

test-frameworks: $(call for_tests,test-frameworks) ## Test the hand-over to and from PyTorch and JAX
	$(PYTEST) tests/frameworks $(DOCS_TESTS)

test-integrations: $(call for_tests,test-integrations) ## Test on a local dask cluster, and against the OME-Zarr tools
	$(PYTEST) tests/integrations tests/codecs/test_zarr_python_codecs.py

test-toolchain: $(call for_tests,test-toolchain) ## Compile every kernel for real GPUs, and check our calls against nvCOMP's headers
	$(PYTEST) tests/toolchain

test-install: ## Install a built wheel and a git URL, and run the demo from each
	PYTHON="$(PYTHON)" bash .ci/test-install

test-oldest: compiler ## Run the tests with the oldest versions that pyproject.toml allows; needs Python 3.11
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install -q -e '.[test]' $$($(PYTHON) .ci/oldest.py)
	$(if $(CUDA_EXTRA),,$(call install_simulator,$(OLDEST)) || true)
	$(OLDEST)/bin/python -m pytest $(PYTEST_ARGS) $(IN_PARALLEL) $(ORDINARY_TESTS)

test-faults: $(call for_tests,test) ## Inject errors, full disks, Ctrl-C and kills into every change, on every kind of store
	ZARR_GPU_FAULT_POINTS=$(FAULT_POINTS) ZARR_GPU_FAULT_SEED=$(FAULT_SEED) \
		$(PYTEST) $(IN_PARALLEL) tests/safety/test_fault_search.py tests/safety/test_ome_faults.py

fuzz: $(call for_tests,test) ## Fuzz the kernels under AddressSanitizer, then the host's parsers
	$(BIN)/python -m tests.fuzz --cases $(FUZZ_CASES) --seed $(FUZZ_SEED)
	ZARR_GPU_FUZZ_CASES=$(FUZZ_CASES) $(PYTEST) -k fuzz $(ORDINARY_TESTS)

lint: $(call with,test lint) ## Check formatting, types, docstrings and the direction of imports
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.project.docstrings

docs: $(call with,docs) ## Build the manual into site/; a broken link fails it
	$(BIN)/python docs/build.py

bench: $(call with,bench) ## Time this library beside zarr-python, zarrs and tensorstore
	PATH="$(abspath $(dir $(WEED))):$$PATH" $(BIN)/python -m benchmarks $(BENCH_ARGS)

clean: ## Remove the environments, tools and build output
	rm -rf .venv .venv-* .cache .tools build dist site zarr_gpu.egg-info

compiler:
	@command -v gcc >/dev/null || { \
		echo "The simulated GPU needs gcc. On Debian or Ubuntu: apt install gcc libc6-dev" >&2; exit 1; }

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

# kvikio comes without its requirements, which are 1 GB of CUDA's libraries that it does not load.
install_simulator = [ "$$(uname -sm)" = "Linux x86_64" ] && \
	$(1)/bin/python -m pip install -q --only-binary :all: -e '.[simulator]' libkvikio-cu13==$(KVIKIO) && \
	$(1)/bin/python -m pip install -q --no-deps kvikio-cu13==$(KVIKIO)

# Where a package has no wheel, the tests go on, and say that only their CPU half ran.
$(VENV)/has-simulator: $(VENV)/has-library
	$(call install_simulator,$(VENV)) && touch $@ || true

$(WEED):
	@command -v micromamba >/dev/null || { \
		echo "SeaweedFS comes from conda-forge through micromamba, which is not on PATH." >&2; exit 1; }
	micromamba create -q -y -p "$(CURDIR)/.tools/seaweedfs" --override-channels -c conda-forge seaweedfs

# Later releases need Node.js 21 or newer, which Debian does not have.
$(AZURITE):
	@command -v npm >/dev/null || { echo "Azurite comes from npm, which is not on PATH." >&2; exit 1; }
	npm install --prefix "$(CURDIR)/.tools/azurite" --no-audit --no-fund --ignore-scripts --loglevel error azurite@3.35.0
