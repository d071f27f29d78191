# GitHub's own Macs are virtual machines, whose GPU can't run the kernels: there, Apple's compiler compiles them and
# `tallow check` checks the CPU. Set the variable MAC_RUNNER to a real Mac's label, and it checks the GPU.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  metal:
    # A stranger's pull request never reaches a machine of ours.
    runs-on: ${{ github.event_name != 'pull_request' && vars.MAC_RUNNER || 'macos-15' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install Rust
        run: rustup toolchain install 1.100 --profile minimal && rustup override set 1.100
      - name: Compile the kernels with Apple's compiler
        # The command-line tools alone don't have it.
        if: runner.environment == 'github-hosted'
        working-directory: kernels/gpu
        run: |
          xcrun metal -x metal -std=metal3.2 -fno-fast-math -I metal -I . -c all.cpp -o "$RUNNER_TEMP/kernels.air"
          xcrun metallib "$RUNNER_TEMP/kernels.air" -o "$RUNNER_TEMP/kernels.metallib"
      - name: Build
        run: cargo build --locked --release --features metal --bin tallow
      - name: Check the kernels against their references
        run: target/release/tallow check --device ${{ runner.environment == 'self-hosted' && 'metal' || 'auto' }}
        env:
          MTL_DEBUG_LAYER: "1"
