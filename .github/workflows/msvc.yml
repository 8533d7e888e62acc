# Builds with Microsoft's compiler, and runs the tests on the simulation. CMake fetches the libraries.
name: MSVC
on: [workflow_dispatch]
jobs:
  msvc:
    runs-on: windows-latest
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - name: Get CMake, and CUDA's headers and runtime
        run: |
          python -m pip install 'cmake>=4.4'
          python -m pip install --no-deps --target wheels --requirement cmake/cuda-wheels.txt
          echo "CUDA Version 13.0.0" >wheels/nvidia/cu13/version.txt
      - run: cmake -S . -B build -A x64 -DCUDAToolkit_ROOT="$(cygpath -m "$PWD")/wheels/nvidia/cu13"
      - run: cmake --build build --config Release --parallel
      - run: ctest --test-dir build --build-config Release --output-on-failure --parallel 4
