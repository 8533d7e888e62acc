// Under the simulation, it stands for a driver that other code has loaded and started.
#include <cuda.h>

CUresult cuCtxGetCurrent(CUcontext* /*context*/) { return CUDA_SUCCESS; }
