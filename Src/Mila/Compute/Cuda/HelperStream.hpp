#pragma once

#include <Mila/Compute/Cuda/Context.hpp>

namespace Mila::Dnn::Compute::Detail {

/// A non-blocking stream of the library's own. Its work goes on after it is destroyed.
class HelperStream {
public:
    explicit HelperStream(const Context& context) : context_(&context) {
        check(ContextScope(context)->StreamCreateWithPriority(&handle_, CU_STREAM_NON_BLOCKING, 0), "cuStreamCreate");
    }

    HelperStream(const HelperStream&) = delete;
    HelperStream& operator=(const HelperStream&) = delete;

    ~HelperStream() {
        context_->dispose([handle = handle_] { return driver().StreamDestroy(handle); });
    }

    [[nodiscard]] CUstream get() const noexcept { return handle_; }
    [[nodiscard]] const Context& context() const noexcept { return *context_; }

private:
    const Context* context_;
    CUstream handle_ = nullptr;
};

} // namespace Mila::Dnn::Compute::Detail
