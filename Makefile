# Each target makes the virtual environment that it needs. To use another torch build: make test TORCH=torch
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-gpu bench

demo: $(VENV)/examples.installed
	$(BIN)/python examples/digits.py

test: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-gpu: $(VENV)/dev.installed
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python benchmarks/gpu.py

# Rewrites the CPU tables and the chart of docs/performance.md. Run it on an idle machine.
bench: $(VENV)/bench.installed
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/tables.py

$(VENV)/%.installed: pyproject.toml constraints.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

-include clients/clients.mk
