PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A change to any of these calls for a new install, which rebuilds the CPU kernels.
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*.h csrc/cpu/*)

.PHONY: demo test lint

demo: $(VENV)/.installed
	$(BIN)/python -m maskrcnn_benchmark demo --output runs/demo

test: lint
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --durations 10

lint: $(VENV)/.installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/python -m pip install --editable .
	touch $@

$(VENV)/.installed-all: $(BUILD_INPUTS) | $(BIN)/pip
	MASKRCNN_REQUIRE_NATIVE=1 $(BIN)/python -m pip install --editable ".[all]"
	touch $@ $(VENV)/.installed
