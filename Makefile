PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: setup sidebar torch demo lab lint docs test test-all test-long test-xla test-gpu test-release differential soak bench

# `hvdnb setup` returns at once when Horovod still fits the installed TensorFlow.
setup: $(VENV)/installed
	$(BIN)/hvdnb setup

$(VENV)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hvdnb needs Python 3.11 or newer: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@echo 'Installing TensorFlow and the other packages. This takes about two minutes.'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python notebooks/run.py notebooks/01_quickstart.ipynb

# Builds only what has changed, and links it into the environment.
sidebar: $(VENV)/installed
	$(BIN)/python extension/bundle.py

lab: setup
	@$(BIN)/python extension/bundle.py || echo "JupyterLab opens without the sidebar."
	PATH="$(abspath $(BIN)):$$PATH" jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) notebooks

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python extension/bundle.py --packages-only
	npm --prefix extension run --silent lint

docs: $(VENV)/installed
	rm -rf build/manual && mkdir -p build/manual
	cp -r --parents *.md LICENSE docs containers notebooks/README.md notebooks/*.ipynb \
		hvdnb/toolchain/horovod/*patches.py hvdnb/toolchain/mpi/guard.c build/manual
	$(BIN)/mkdocs build

test: setup
	$(BIN)/pytest -n 2 -m 'not slow and not system and not long'

torch: $(VENV)/installed
	$(BIN)/python -m pip install --quiet '$(TORCH)' accelerate lightning-fabric

test-all: setup sidebar torch
	tests/testbed/install.sh
	$(BIN)/pytest -n 2 -m 'not long'

test-long: setup torch
	$(BIN)/python -m pip install --quiet transformers
	tests/testbed/install.sh
	$(BIN)/pytest -n 2 -m long --ignore tests/release

test-xla: setup
	$(BIN)/pytest --xla -m 'not long' tests/training

test-gpu: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --editable '.[gpu]'
	$(BIN)/hvdnb setup --gpu
	$(BIN)/pytest --gpu tests/gpu
	@# The two frameworks need different releases of CUDA's libraries.
	$(PYTHON) -m venv $(VENV)/torch
	$(VENV)/torch/bin/python -m pip install --quiet --editable '.[dev,torch]'
	$(VENV)/torch/bin/pytest --gpu tests/pytorch

test-release: setup
	$(BIN)/pytest -rP tests/release

differential: setup
	$(BIN)/python tests/differential/judge.py 500

soak: setup torch
	$(BIN)/python tests/soak.py
	$(BIN)/python tests/soak_deaths.py
	PYTHONPATH=tests $(BIN)/python tests/pytorch/soak_torch.py

bench: setup torch
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/pipelines.py
	$(BIN)/python benchmarks/batch_sizes.py --avx2
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/overheads.py
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/settings.py
	$(BIN)/python benchmarks/pytorch.py
	$(BIN)/python benchmarks/sweeps.py
