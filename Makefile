# Each target creates the environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
PYTEST_FLAGS ?= -n 2

# pip compiles nothing here, so without cached bytecode each of the tests' many processes would compile JAX again.
unexport PYTHONDONTWRITEBYTECODE

# The other end of the supported range. Python 3.11 gets the oldest jax, so the newest needs a newer Python.
ifeq ($(shell $(PYTHON) -c 'import sys; print(sys.version_info >= (3, 12))'),True)
OTHER_PYTHON ?= $(PYTHON)
OTHER_PINS = jax==0.10.2 flax==0.12.8
else
CANDIDATES = python3.12 python3.13 python3.14 $(wildcard $(shell pyenv root 2>/dev/null)/versions/3.1[2-9]*/bin/python)
OTHER_PYTHON ?= $(shell for python in $(CANDIDATES); do $$python -V >/dev/null 2>&1 && echo $$python && break; done)
endif

TIMM_MODELS = resnet18.a1_in1k resnet50.a1_in1k mobilenetv3_small_100.lamb_in1k mobilenetv3_large_100.ra_in1k \
	efficientnet_b0.ra_in1k

.PHONY: quickstart test test-all test-gpu lint docs

quickstart: .venv/installed
	.venv/bin/cnf-jax train --config=quickstart --workdir=runs/quickstart
	@echo "Run 'source .venv/bin/activate' first, to have the cnf-jax command."

test: lint docs
	.venv/bin/pytest $(PYTEST_FLAGS) -m "not slow"

# Set CNF_JAX_DATA to a directory of data sets to include the tests on real data.
# Tests have no network access, so timm's weights are downloaded first. If that fails, their tests are skipped.
test-all: lint docs .venv-other/installed .venv-cuda/installed
	-for name in $(TIMM_MODELS); do .venv/bin/hf download timm/$$name model.safetensors config.json; done
	.venv/bin/pytest $(PYTEST_FLAGS)
	.venv-other/bin/pytest $(PYTEST_FLAGS) -m "not slow"
	JAX_PLATFORMS=cpu .venv-cuda/bin/pytest $(PYTEST_FLAGS) tests/kernels/test_gpu_step.py

# It uses the environment that PYTHON names, which needs the cuda extra, pytest-xdist and a CUDA build of PyTorch.
# The benchmark runs even if a test fails, and the two timeouts add up to under nine minutes.
GPU_RESULTS ?= runs/gpu
test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-gpu: export TRITON_INTERPRET = 0
test-gpu:
	$(PYTHON) -c 'import jax; jax.devices("cuda")'
	mkdir -p $(GPU_RESULTS)
	timeout 150 $(PYTHON) -m pytest -v -n auto -k "not quickstart and not two_devices and not block_sizes" \
		tests/kernels/test_on_gpu.py tests/kernels/test_parity.py > $(GPU_RESULTS)/tests.log; status=$$?; \
	tail -n 20 $(GPU_RESULTS)/tests.log; \
	$(PYTHON) experiments/benchmark.py --gpu --lowerings=triton --minutes=6.25 --output=$(GPU_RESULTS)/benchmark.json \
		&& exit $$status

lint: .venv/installed-for-tests
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Writes the API reference to build/api/index.html.
docs: .venv/installed-for-tests
	.venv/bin/python docs/build_api_reference.py build/api

.venv/installed: pyproject.toml setup.cfg
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	.venv/bin/pip install --quiet --no-compile --editable ".[test,peer]"
	touch $@

.venv-other/installed: pyproject.toml setup.cfg
	$(if $(OTHER_PYTHON),,$(error The newest jax needs Python 3.12 or newer: set OTHER_PYTHON to one))
	$(OTHER_PYTHON) -m venv .venv-other
	.venv-other/bin/pip install --quiet --no-compile --editable ".[test]" $(OTHER_PINS)
	touch $@

# It needs no GPU, but Python 3.12 or newer, which OTHER_PYTHON always is.
.venv-cuda/installed: .venv-other/installed
	$(OTHER_PYTHON) -m venv .venv-cuda
	.venv-cuda/bin/pip install --quiet --no-compile --editable ".[cuda]" pytest pytest-xdist
	touch $@
