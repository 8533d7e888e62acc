module;
#define MILA_COMPUTE_IN_MODULE
#include <Mila/Compute/Checkpoint/Checkpoint.hpp>
#include <Mila/Compute/Tensor/Tensor.hpp>

export module Compute.Tensor;

export import Compute.TensorAllocator;

export namespace Mila::Dnn::Compute {
using Compute::Advice;
using Compute::advise;
using Compute::AnyResource;
using Compute::AnyShape;
using Compute::AnyTensor;
using Compute::AnyView;
using Compute::BFloat16;
using Compute::bitsOf;
using Compute::Budget;
using Compute::BudgetStatistics;
using Compute::bytesFor;
using Compute::Checkpoint;
using Compute::CheckpointError;
using Compute::copy;
using Compute::DryRunMemoryResource;
using Compute::elementBits;
using Compute::ElementType;
using Compute::elementTypeOf;
using Compute::EncodedNumber;
using Compute::fill;
using Compute::Fp4E2M1;
using Compute::Fp8E4M3;
using Compute::Fp8E5M2;
using Compute::Fp8E8M0;
using Compute::GrowingBuffer;
using Compute::Half;
using Compute::Int4;
using Compute::isConvertible;
using Compute::IsPacked;
using Compute::IsStaticTensor;
using Compute::IsTensor;
using Compute::load;
using Compute::LoadOptions;
using Compute::MakeTarget;
using Compute::MemoryKind;
using Compute::memoryKindOf;
using Compute::MemoryOf;
using Compute::Metadata;
using Compute::onHost;
using Compute::operator<<;
using Compute::prefetch;
using Compute::saveCheckpoint;
using Compute::SaveOptions;
using Compute::Scratch;
using Compute::Shape;
using Compute::Slice;
using Compute::StoredTensor;
using Compute::TensorBuffer;
using Compute::TensorMap;
using Compute::TensorView;
using Compute::toString;
using Compute::toVector;
using Compute::UInt4;
using Compute::UniqueBlock;
using Compute::ViewMap;
using Compute::ViewOwner;
} // namespace Mila::Dnn::Compute

// Naming a specialisation keeps it in the module.
export namespace Mila::Dnn::Compute::Detail {
using BudgetSpecialisation = MemoryResourceTraits<Budget<DryRunMemoryResource>>;
using DryRunRegionSpecialisation = MemoryResourceTraits<Region<DryRunMemoryResource>>;
using DryRunSpecialisation = MemoryResourceTraits<DryRunMemoryResource>;
} // namespace Mila::Dnn::Compute::Detail
