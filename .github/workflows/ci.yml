name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    # It has g++, and an nvcc that matches the PyTorch that .ci/run installs.
    container: nvidia/cuda:13.0.2-devel-ubuntu24.04
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install --yes git make python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
        env:
          # The toolkit and PyTorch leave little room on the runner's disk.
          PIP_NO_CACHE_DIR: "1"
