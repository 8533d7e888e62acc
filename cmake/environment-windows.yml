# The cross toolchain for Windows. CUDA's files come from cuda-wheels.txt, and Wine and GoogleTest's source from apt.
channels: [conda-forge, nodefaults]
dependencies:
  - cmake=4.4
  - ninja
  - gxx_win-64=15
  - fmt=12.2
  - nlohmann_json=3
  - cli11=2
  - dlpack=1
  - python=3.12
  - pip
