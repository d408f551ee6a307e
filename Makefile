PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Two test files at a time. OpenMP's threads must then sleep, not spin, while they wait for each other. The tests start
# hundreds of interpreters, which should not each compile the source.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-quick test-gpu lint docs bench comparison package-check

demo: .venv/examples.installed
	$(BIN)/python examples/train_digits.py

test: .venv/dev.installed
	$(MAKE) --jobs=2 test-gpu lint docs
	$(PYTEST) -m "not cuda"

test-quick: .venv/dev.installed
	$(PYTEST) -m "not slow and not cuda"

# With a CPU build of torch, on simulated GPUs. One file at a time, since the tests share their imports and workers.
test-gpu: .venv/dev.installed
	$(BIN)/python -m tests.simcuda env $(PYTEST) --numprocesses 0 -m cuda -rfEs $$(grep -rl --include='test_*.py' mark.cuda tests)

# Builds site/index.html. A broken link or a page outside the navigation is an error.
docs: .venv/dev.installed
	@# mkdocstrings lays out signatures with ruff, which it looks for on the path.
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `make bench ONLY="training softmax"` runs some of them.
bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ONLY)

comparison: .venv/dev.installed
	$(BIN)/python -m benchmarks.comparison

package-check: .venv/dev.installed
	scripts/check_package.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@
