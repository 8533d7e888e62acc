// With `import`, a null stream means what CUDA's header makes of it in this file.
#include <cuda_runtime_api.h>

import Compute.CudaDeviceMemoryResourceTraits;

int main() {
    const Mila::Dnn::Compute::StreamRef null(cudaStream_t{});
    return null.get() == cudaStreamLegacy && !null.eitherDefault() ? 0 : 1;
}
