# Each target makes the virtual environment that it needs.
PYTHON ?= python3
PYTEST = .venv/bin/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# The tests start hundreds of processes, and each would compile the package's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow test-all test-windows smoke-windows lint docs bench bench-detection bench-drop-ins bench-first-call bench-heads bench-mul bench-own-operators bench-scaling bench-search bench-small-calls bench-tuning count-configs gpu-budget kit

run: .venv-run/ready
	.venv-run/bin/tvmops verify --dtype float32
	.venv-run/bin/tvmops bench --dtype float32 --quick --no-torch

test: .venv/ready
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: .venv/ready-frameworks
	$(PYTEST) -m "slow and not exhaustive"

# With the longest tests, and the sweeps over every type, device, knob and instruction set.
test-all: .venv/ready-frameworks
	$(PYTEST) --ignore tests/systems/test_under_wine.py

# These need Wine and micromamba; see docs/systems.md.
test-windows: .venv/ready
	.venv/bin/python -m pytest tests/systems/test_under_wine.py

smoke-windows: .venv/ready
	.venv/bin/python -m pytest tests/systems/test_under_wine.py -k smoke

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: .venv-docs/ready
	.venv-docs/bin/mkdocs build --strict --site-dir "$(CURDIR)/build/site"

bench: .venv/ready
	mkdir -p build
	.venv/bin/tvmops bench --torch --json build/bench.json --plot build/bench.png

bench-drop-ins bench-first-call bench-mul bench-own-operators bench-scaling bench-search bench-small-calls bench-tuning gpu-budget: .venv/ready
	.venv/bin/python tools/$(subst -,_,$@).py

bench-detection bench-heads count-configs: .venv/ready-frameworks
	.venv/bin/python tools/$(subst -,_,$@).py

kit: .venv/ready
	.venv/bin/python tools/kit/pack.py build/tvmops-kit.tar.xz

.venv-run/ready: pyproject.toml
	$(PYTHON) -m venv .venv-run
	.venv-run/bin/python -m pip install --quiet --editable ".[toolchain]"
	touch $@

.venv-docs/ready: pyproject.toml
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --editable ".[docs]"
	touch $@

# torchvision is kept off the path: beside a CPU build of PyTorch, importing it fails, and transformers would import it.
.venv/ready-frameworks: .venv/ready
	.venv/bin/python -m pip install --quiet --editable ".[dev,dev-frameworks]"
	.venv/bin/python -m pip install --quiet --upgrade --no-deps --target .venv/apart torchvision==0.28.0
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --editable ".[dev]"
	touch $@
