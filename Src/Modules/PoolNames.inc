// What Compute.Pool exports. The back ends' modules export these too, in place of importing it: each holds the same
// declarations already, and an importer would spend nearly half its time merging the two copies.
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
