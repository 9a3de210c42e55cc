name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # each Monday, on the newest torch
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash # named, so that a pipe fails if any part does

env:
  DEFAULT_PYTHON: "3.11"
  PIP_NO_CACHE_DIR: "1" # a second copy of the CUDA wheels would take gigabytes

jobs:
  check:
    name: lint, tests and coverage
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.DEFAULT_PYTHON }}
      - run: .ci/run

  environments:
    name: list tox's environments
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ env.DEFAULT_PYTHON }}
      - run: python -m pip install tox
      # The matrix is read from tox.ini. A factor such as py312 gives an environment's Python.
      - id: list
        run: |
          case "$GITHUB_EVENT_NAME" in
            schedule) names=newest ;;
            workflow_dispatch) names="$(tox list -d --no-desc) newest" ;;
            *) names=$(tox list -d --no-desc) ;;
          esac
          matrix=$(jq -cn --arg names "$names" '[
            $names | splits("\\s+")
            | {env: ., python: ((capture("(^|-)py3(?<minor>\\d+)") | "3." + .minor) // $ENV.DEFAULT_PYTHON)}
          ]')
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"

  tox:
    name: ${{ matrix.env }}
    needs: environments
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.environments.outputs.matrix) }}
    steps:
      - name: Make room for torch's CUDA wheels
        if: ${{ !contains(matrix.env, 'cpu') }}
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install tox
      - run: tox run --skip-missing-interpreters false
        env:
          TOXENV: ${{ matrix.env }}
