name: Test

on:
  push:
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    # Changes are tested against the pins. The weekly run drops them, to find rot early.
    name: ${{ (github.event_name == 'push' || github.event_name == 'pull_request') && 'Pinned' || 'Newest' }} dependencies ${{ matrix.without && 'without JAX' }}
    strategy:
      fail-fast: false
      matrix:
        # The jax extra holds torch back. Without it, the newest torch meets ditlab's private calls.
        without: ${{ fromJSON((github.event_name == 'push' || github.event_name == 'pull_request') && '[""]' || '["", "jax"]') }}
    env:
      DITLAB_WITHOUT: ${{ matrix.without }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Make room for torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: models-1
      - name: Drop the pins
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
        run: truncate --size 0 constraints.txt
      - run: make setup
      - name: List the versions
        run: .venv/bin/python -m pip freeze
      - run: make test
      - run: make test-minis
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
      - run: make docs test-docs
        if: matrix.without != 'jax'
