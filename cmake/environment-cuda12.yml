# The second toolchain: Clang with CUDA 12.
channels: [conda-forge, nodefaults]
dependencies:
  - cmake=4.4
  - ninja
  - clangxx=20
  - clang-tools=20
  - compiler-rt=20
  - lld=20
  - gxx_linux-64=14
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-driver-dev
  - fmt=12.2
  - nlohmann_json=3
  - cli11=2
  - gtest=1.18
  - dlpack=1
  - python=3.12
  - pip
  - pytest
