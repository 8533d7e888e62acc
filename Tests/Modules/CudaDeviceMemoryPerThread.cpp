// With `import`, a null stream means what CUDA's header makes of it in this file.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <cuda_runtime_api.h>

import Compute.CudaDeviceMemoryResourceTraits;

int main() { return Mila::Dnn::Compute::StreamRef(cudaStream_t{}).get() == cudaStreamPerThread ? 0 : 1; }
