# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: run test lint bench bench-tuning kit

run: .venv-run/ready
	.venv-run/bin/tvmops verify --dtype float32
	.venv-run/bin/tvmops bench --dtype float32 --quick --no-torch

test: .venv/ready
	.venv/bin/python -m pytest --numprocesses auto --maxprocesses 4

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/ready
	mkdir -p build
	.venv/bin/tvmops bench --torch --json build/bench.json --plot build/bench.png

bench-tuning: .venv/ready
	.venv/bin/python tools/bench_tuning.py

kit: .venv/ready
	.venv/bin/python tools/kit/pack.py build/tvmops-kit.tar.xz

.venv-run/ready: pyproject.toml
	$(PYTHON) -m venv .venv-run
	.venv-run/bin/python -m pip install --quiet --editable ".[toolchain]"
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
