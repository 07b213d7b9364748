PYTHON ?= python3
VENV ?= .venv
INSTALLED := $(VENV)/.installed
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: install lint test test-quick test-all demo bench model sweep gpu-check

install: $(INSTALLED)

# torch goes first, because DeepSpeed's build looks for it.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt torch
	$(VENV)/bin/pip install -q -c constraints.txt -e ".[dev]"
	touch $@

lint: $(INSTALLED)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

test: $(INSTALLED)
	$(VENV)/bin/pytest -q -m "not extended and not sweep"

test-quick: $(INSTALLED)
	$(VENV)/bin/pytest -q -m "not slow and not extended and not sweep"

test-all: $(INSTALLED)
	$(VENV)/bin/pytest -q

demo: $(INSTALLED)
	$(VENV)/bin/python examples/demo.py

bench: $(INSTALLED)
	$(VENV)/bin/python benchmarks/bench.py $(ARGS)

model: $(INSTALLED)
	$(VENV)/bin/python benchmarks/modelled.py

sweep: $(INSTALLED)
	$(VENV)/bin/python tools/sweep.py
	$(VENV)/bin/pytest -q -m sweep

gpu-check: $(INSTALLED)
	$(VENV)/bin/pytest -q tests/test_gpu.py
	$(VENV)/bin/python benchmarks/bench.py --gpu-check
