"""PyTorch and CuPy on one pool."""

import cupy
import torch

import mila_compute

mila_compute.use_in_pytorch()  # Before the first use of CUDA.
mila_compute.use_in_cupy()

tensor = torch.ones(1024, device="cuda")
array = cupy.ones(1024, cupy.float32)
assert mila_compute.statistics().live == tensor.nbytes + array.nbytes
