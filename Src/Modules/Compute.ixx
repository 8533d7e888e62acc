export module Compute;

export import Compute.CudaDeviceProps;
export import Compute.Tensor;
