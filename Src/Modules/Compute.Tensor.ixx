module;
#define MILA_COMPUTE_IN_MODULE
#include <Mila/Compute/Tensor/Tensor.hpp>

export module Compute.Tensor;

export import Compute.TensorAllocator;

export namespace Mila::Dnn::Compute {
using Compute::Advice;
using Compute::advise;
using Compute::BFloat16;
using Compute::Budget;
using Compute::BudgetStatistics;
using Compute::bytesFor;
using Compute::copy;
using Compute::DryRunMemoryResource;
using Compute::elementBits;
using Compute::EncodedNumber;
using Compute::fill;
using Compute::Fp4E2M1;
using Compute::Fp8E4M3;
using Compute::Fp8E5M2;
using Compute::GrowingBuffer;
using Compute::Half;
using Compute::Int4;
using Compute::IsPacked;
using Compute::IsTensor;
using Compute::load;
using Compute::MemoryOf;
using Compute::onHost;
using Compute::prefetch;
using Compute::Scratch;
using Compute::Shape;
using Compute::TensorBuffer;
using Compute::TensorView;
using Compute::UInt4;
using Compute::ViewOwner;
} // namespace Mila::Dnn::Compute

// Naming a specialisation keeps it in the module.
export namespace Mila::Dnn::Compute::Detail {
using BudgetSpecialisation = MemoryResourceTraits<Budget<DryRunMemoryResource>>;
using DryRunRegionSpecialisation = MemoryResourceTraits<Region<DryRunMemoryResource>>;
using DryRunSpecialisation = MemoryResourceTraits<DryRunMemoryResource>;
using PageableSpecialisation = MemoryResourceTraits<Pageable>;
} // namespace Mila::Dnn::Compute::Detail
