channels: [conda-forge, nodefaults]
dependencies:
  - cmake=4.4
  - ninja
  - gxx_linux-64=15
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-driver-dev
  - fmt=12.1
  - nlohmann_json=3
  - cli11=2
  - gtest
  - dlpack=1
  - mimalloc=3
  - python=3.12
  - pip
  - pytest
