module;
#define MILA_COMPUTE_IN_MODULE
#include <Mila/Compute/Pool/Recording.hpp>
#include <Mila/Compute/Resources/Region.hpp>

export module Compute.Pool;

export import Compute.MemoryResourceTraits;
export import Compute.StandardOperators;

export namespace Mila::Dnn::Compute {
using Compute::Address;
using Compute::Backing;
using Compute::Contents;
using Compute::HostCopy;
using Compute::HostResource;
using Compute::HostTimeline;
using Compute::ImmediateResource;
using Compute::MemoryStatistics;
using Compute::OutOfMemory;
using Compute::OutOfMemoryHandler;
using Compute::PageSource;
using Compute::Pool;
using Compute::PooledResource;
using Compute::poolSettings;
using Compute::Progress;
using Compute::recordStep;
using Compute::Region;
using Compute::Reuse;
using Compute::startRecording;
using Compute::stopRecording;
using Compute::StreamRef;
using Compute::Timeline;
using Compute::unknownSize;
} // namespace Mila::Dnn::Compute
