# Runs on a runner of your own that has an NVIDIA GPU, micromamba, and the Python packages that Docs/Testing.md lists.
name: GPU
on: workflow_dispatch
jobs:
  gpu:
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ./dev bundle
      - run: build/bundle/run test
      - run: build/bundle/run stress
      - run: build/bundle/run python
      - run: build/bundle/run bench
