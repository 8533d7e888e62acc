# CUDA 13 for the main toolchain. nvcc takes GCC 15 at most as its host compiler, so the two live apart.
channels: [conda-forge, nodefaults]
dependencies:
  - gxx_linux-64=15
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-cudart-static
  - cuda-driver-dev
