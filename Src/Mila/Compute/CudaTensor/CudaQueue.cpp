#include <Mila/Compute/Cuda/HelperStream.hpp>
#include <Mila/Compute/CudaTensor/CudaQueue.hpp>
#include <Mila/Compute/Platform/ProcessObjects.hpp>

#include <map>
#include <mutex>

namespace Mila::Dnn::Compute::Detail {
namespace {

/// For calls without a stream. Work on the legacy stream would end other threads' captures.
class SpareQueues {
public:
    static constexpr const char* processName = "SpareQueues";

    CUstream of(const Context& context) {
        const std::scoped_lock lock(mutex_);
        return streams_.try_emplace(&context, context).first->second.get();
    }

private:
    std::mutex mutex_;
    std::map<const Context*, HelperStream> streams_;
};

CUcontext contextForRaw(const void* cudaMemory) {
    CUcontext current = Context::current();
    return current != nullptr ? current : Context::primary(deviceOf(cudaMemory)).handle;
}

} // namespace

CudaQueue::CudaQueue(const StreamRef& stream, const void* cudaMemory)
    : blocking_(!stream.usable()), known_(blocking_                  ? &Context::primary(deviceOf(cudaMemory))
                                          : stream.link() != nullptr ? &stream.link()->context()
                                                                     : nullptr),
      handle_(blocking_ ? processWide<SpareQueues>().of(*known_) : queueOf(stream)),
      scope_(known_ != nullptr ? known_->forStream(handle_) : contextForRaw(cudaMemory)) {
    if (blocking_) {
        synchronize({}, 0);
    }
}

void CudaQueue::refuseCapture() const {
    if (capturing(handle_)) {
        throw std::logic_error("a graph cannot hold a copy of CPU memory or of a file: use pinned memory");
    }
}

const Context* CudaQueue::context() const {
    try {
        const Context& own = ownContext();
        return own.handle == Context::current() ? &own : nullptr;
    } catch (const std::invalid_argument&) {
        return nullptr;
    }
}

} // namespace Mila::Dnn::Compute::Detail
