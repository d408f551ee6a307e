PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench package-check

demo: .venv/examples.installed
	$(BIN)/python examples/train_digits.py

test: lint
	$(BIN)/pytest

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# `make bench ONLY="training softmax"` runs some of them.
bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ONLY)

package-check: .venv/dev.installed
	scripts/check_package.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[$*]"
	touch $@
