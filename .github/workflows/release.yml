name: Test and release

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ci/test

  release:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      # Each job builds for every Python, so that it compiles its kernels once.
      matrix:
        cuda: [12, 13]
        platform: [x86_64, aarch64]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - if: matrix.platform == 'aarch64'
        run: sudo apt-get update && sudo apt-get install --yes qemu-user
      - run: ci/release --cuda ${{ matrix.cuda }} --platform ${{ matrix.platform }}
      - uses: actions/upload-artifact@v4
        with:
          name: release-cu${{ matrix.cuda }}-${{ matrix.platform }}
          path: dist/
          if-no-files-found: error
