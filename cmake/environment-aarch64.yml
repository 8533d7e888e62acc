# The cross toolchain for Arm. CUDA's files come from cuda-wheels.txt, and GoogleTest's source from apt.
channels: [conda-forge, nodefaults]
dependencies:
  - cmake=4.4
  - ninja
  - gxx_linux-aarch64=15
  - qemu-execve-aarch64=10 # Before version 8, QEMU keeps records for every page that is reserved, and runs out of memory.
  - fmt=12.2
  - nlohmann_json=3
  - cli11=2
  - dlpack=1
  - python=3.12
  - pip
