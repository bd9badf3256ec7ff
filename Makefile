PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST ?= .venv-lowest
# A file stays on one worker, so that what its tests share is built once.
PYTEST_FLAGS ?= -n 2 --dist loadfile --durations 10
PYTEST = OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(1)/bin/python -m pytest $(PYTEST_FLAGS)

# A change to any of these calls for a new install, which rebuilds the CPU kernels.
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*.h csrc/cpu/*)

.PHONY: demo test test-quick test-lowest lint

demo: $(VENV)/.installed
	$(BIN)/python -m maskrcnn_benchmark demo --output runs/demo

test: lint
	$(call PYTEST,$(VENV))

test-quick: $(VENV)/.installed-all
	$(call PYTEST,$(VENV)) -m "not slow"

test-lowest: $(LOWEST)/.installed-lowest
	$(call PYTEST,$(LOWEST))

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

# trackers brings OpenCV's desktop build, which overwrites the headless one and needs libGL.
$(VENV)/.installed-all: $(BUILD_INPUTS) | $(BIN)/pip
	MASKRCNN_REQUIRE_NATIVE=1 $(BIN)/python -m pip install --editable ".[all,track]"
	$(BIN)/python -m pip install --force-reinstall --no-deps opencv-python-headless
	touch $@ $(VENV)/.installed

# Every dependency and extra at its lower bound in pyproject.toml, which pip alone cannot resolve.
$(LOWEST)/.installed-lowest: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install "uv>=0.9"
	echo "opencv-python; sys_platform == 'never'" > $(LOWEST)/overrides.txt
	MASKRCNN_REQUIRE_NATIVE=1 $(LOWEST)/bin/uv pip install --python $(LOWEST) --upgrade \
		--overrides $(LOWEST)/overrides.txt \
		--resolution lowest-direct --requirements pyproject.toml --all-extras --editable .
	touch $@
