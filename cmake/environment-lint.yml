# The linters, and what they need to read the code. From version 22, clang-tidy skips system headers.
channels: [conda-forge, nodefaults]
dependencies:
  - cmake=4.4
  - ninja
  - clangxx=22
  - clang-tools=22
  - gxx_linux-64=15
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-driver-dev
  - libcurand-dev # Clang's CUDA headers include it.
  - fmt=12.2
  - nlohmann_json=3
  - cli11=2
  - gtest=1.18
  - dlpack=1
  - python=3.12
  - pip
  - ruff
  - mypy
  - actionlint
