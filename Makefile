PYTHON ?= python3
VENV ?= .venv
PIP_OPTIONS = --quiet --only-binary :all: --constraint constraints.txt

.PHONY: demo test lint docs bench

demo: $(VENV)/installed
	$(VENV)/bin/byrote demo

# One thread a worker: OpenMP's threads spin while they wait, and starve each other on shared cores.
test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses 2 --dist loadfile

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

docs: $(VENV)/installed
	$(VENV)/bin/mkdocs build --strict

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install $(PIP_OPTIONS) --editable '.[dev,docs]'
	touch $@

# SDMetrics and Copulas are pure Python, but their metadata excludes Python 3.15 and pandas 3. They are installed
# without it, in a separate environment. pdqhash may be compiled from source.
.venv-bench/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install $(PIP_OPTIONS) --editable '.[bench]'
	.venv-bench/bin/pip install $(PIP_OPTIONS) --no-deps --ignore-requires-python copulas sdmetrics
	.venv-bench/bin/pip install --quiet --constraint constraints.txt pdqhash
	touch $@
