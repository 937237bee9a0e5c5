# All targets share .venv, so torch is installed once. Each adds the extra that it needs.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

.PHONY: demo test test-all lint docs fuzz bench survey layers install-check gpu-check

demo: .venv/demo.installed
	$(BIN)/python examples/digits.py

test: .venv/test.installed
	$(PYTEST) --dist loadfile -m "not slow" $(ARGS)

test-all: .venv/test.installed
	$(PYTEST) --dist loadfile $(ARGS)

lint: .venv/lint.installed .venv/plot.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/docs.installed .venv/lint.installed
	$(BIN)/mkdocs build

fuzz: .venv/test.installed
	$(PYTEST) tests/fuzz --hypothesis-profile long --timeout 0 $(ARGS)

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks.speed $(ARGS)

survey: .venv/test.installed
	$(BIN)/python -m benchmarks.survey $(ARGS)

layers: .venv/test.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.layers $(ARGS)

# The demo, outside the checkout and with no compiler, from a wheel and from the git repository.
install-check: .venv/demo.installed
	bash .ci/install-check

# Runs from source with the machine's own Python and packages, and installs nothing.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@
