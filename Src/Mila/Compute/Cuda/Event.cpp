#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/Event.hpp>

namespace Mila::Dnn::Compute {

using namespace Detail;

Event::Event(int device, bool timed) : context_(&Context::primary(device)) {
    check(ContextScope(*context_)->EventCreate(&handle_, timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
          "cuEventCreate");
}

Event::~Event() {
    if (handle_ != nullptr) {
        context_->dispose([handle = handle_] { return driver().EventDestroy(handle); });
    }
}

void Event::record(const StreamRef& stream) {
    if (!stream.usable()) {
        throw std::invalid_argument("an event needs a stream that exists");
    }
    const Context& context = living(context_, handle_);
    CUstream queue = queueOf(stream);
    check(ContextScope(context.forStream(queue))->EventRecord(handle_, queue), "cuEventRecord");
}

bool Event::ready() const {
    const CUresult result = ContextScope(living(context_, handle_))->EventQuery(handle_);
    check(result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result, "cuEventQuery");
    return result == CUDA_SUCCESS;
}

void Event::synchronize() const {
    check(ContextScope(living(context_, handle_))->EventSynchronize(handle_), "cuEventSynchronize");
}

float Event::millisecondsSince(const Event& start) const {
    float milliseconds = 0;
    living(start.context_, start.handle_);
    check(ContextScope(living(context_, handle_))->EventElapsedTime(&milliseconds, start.handle_, handle_),
          "cuEventElapsedTime");
    return milliseconds;
}

} // namespace Mila::Dnn::Compute
