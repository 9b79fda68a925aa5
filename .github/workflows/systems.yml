# Installs tvmops as a user does on each system, and checks it there. .ci/run has the whole suite, for Linux.
name: systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  bundles:
    name: bundles, built on Linux
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install ".[toolchain]"
      - run: |
          for system in linux macos windows; do
            tvmops compile mul p_norm --dtype float16 --dtype bfloat16 --system "$system" -o "bundles/$system"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: bundles
          path: bundles

  runtime:
    name: a bundle on ${{ matrix.system }}
    needs: bundles
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: linux, runner: ubuntu-latest }
          - { system: macos, runner: macos-latest }
          - { system: windows, runner: windows-latest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: bundles
          path: bundles
      - run: pip install "./runtime-only[cli]"
      - run: python -m pip check
      - run: tvmops verify --bundle bundles/${{ matrix.system }}

  compiler:
    name: compiling on ${{ matrix.runner }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.13"]
    env:
      # Keeps the checkout off the path of the processes that the tests start.
      PYTHONSAFEPATH: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # XGBoost, which tuning uses, needs OpenMP.
      - if: runner.os == 'macOS'
        run: brew install libomp
      - run: pip install ".[tune]" pytest
      - run: pytest --noconftest tests/systems/test_desktop.py
      - run: tvmops verify --dtype float32
