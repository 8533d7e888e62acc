// PyTorch's hooks tell of a record only after it, when another thread may have freed more, and do not tell of records
// by other code. So each of its events gets a twin of ours, which is recorded and awaited with it. What the pools learn
// from the twin is true whatever became of the event.
#include "Events.hpp"

#include "Versions.hpp"

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Cuda/Event.hpp>

#include <c10/core/SymInt.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/GPUTrace.h>

#include <unordered_map>

namespace Mila::Python {
namespace {

using c10::DeviceType;
using c10::TensorImpl;

thread_local constinit bool justWaited = false;

class Twins {
public:
    void record(std::uintptr_t event, CUstream stream) {
        auto twin = take(event);
        if (!Detail::capturing(stream)) {
            twin = twin ? twin : std::make_shared<Event>(Detail::Context::of(stream).device);
            twin->record(stream);
            const std::scoped_lock lock(mutex_);
            twins_[event] = std::move(twin);
        }
    }

    void wait(std::uintptr_t event, CUstream stream) {
        std::unique_lock lock(mutex_);
        const auto known = twins_.find(event);
        const auto twin = known != twins_.end() ? known->second : nullptr;
        lock.unlock();
        if (twin && !Detail::capturing(stream)) {
            Detail::waitForEvent(stream, Detail::Context::of(stream), *twin);
        }
    }

    std::shared_ptr<Event> take(std::uintptr_t event) {
        const std::scoped_lock lock(mutex_);
        auto entry = twins_.extract(event);
        return entry ? std::move(entry.mapped()) : nullptr;
    }

private:
    std::mutex mutex_;
    std::unordered_map<std::uintptr_t, std::shared_ptr<Event>> twins_;
};

/// PyTorch keeps its hooks in the table of an interpreter. Of this one it calls only those.
class Hooks : public c10::impl::PyInterpreterVTable {
public:
    void trace_gpu_event_record(DeviceType type, std::uintptr_t event, std::uintptr_t stream) const override {
        attempt(type, [&] { twins_.record(event, handleOf(stream)); });
    }

    void trace_gpu_event_wait(DeviceType type, std::uintptr_t event, std::uintptr_t stream) const override {
        attempt(type, [&] { twins_.wait(event, handleOf(stream)); });
    }

    void trace_gpu_event_deletion(DeviceType type, std::uintptr_t event) const override {
        attempt(type, [&] { twins_.take(event); });
    }

    // A fence before the wait tells what was freed so far from what the stream frees next, when it is busy again.
    void trace_gpu_stream_synchronization(DeviceType type, std::uintptr_t stream) const override {
        attempt(type, [&] { Detail::recordFence(handleOf(stream)); });
        justWaited = true;
    }

    void trace_gpu_device_synchronization(DeviceType) const override { justWaited = true; }

    [[nodiscard]] std::string name() const override { return "mila_compute"; }
    void trace_gpu_event_creation(DeviceType, std::uintptr_t) const override {}
    void trace_gpu_event_synchronization(DeviceType, std::uintptr_t) const override {}
    void trace_gpu_memory_allocation(DeviceType, std::uintptr_t) const override {}
    void trace_gpu_memory_deallocation(DeviceType, std::uintptr_t) const override {}
    void trace_gpu_stream_creation(DeviceType, std::uintptr_t) const override {}

protected:
    [[noreturn]] static void noInterpreter() {
        throw std::logic_error("MilaCompute's hooks were called as an interpreter");
    }

private:
    static CUstream handleOf(std::uintptr_t stream) {
        return stream != 0 ? static_cast<CUstream>(Detail::toPointer(stream)) : CU_STREAM_LEGACY;
    }

    template <class Action> static void attempt(DeviceType type, const Action& action) noexcept {
        try {
            if (type == c10::kCUDA && !Detail::forked()) {
                action();
            }
        } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): the pools then know less, which is safe.
        }
    }

#define MILA_COMPUTE_NEVER_CALLED(...) \
    __VA_ARGS__ const override { noInterpreter(); }
    MILA_COMPUTE_NEVER_CALLED(void incref(PyObject*))
    MILA_COMPUTE_NEVER_CALLED(void decref(PyObject*))
    MILA_COMPUTE_NEVER_CALLED(bool try_incref(const c10::impl::PyObjectSlot&))
    MILA_COMPUTE_NEVER_CALLED(std::size_t refcnt(PyObject*))
    MILA_COMPUTE_NEVER_CALLED(c10::intrusive_ptr<TensorImpl> detach(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(void dispatch(const c10::OperatorHandle&, torch::jit::Stack*))
    MILA_COMPUTE_NEVER_CALLED(void reportErrorCallback(PyObject*, c10::DispatchKey))
    MILA_COMPUTE_NEVER_CALLED(void python_op_registration_trampoline(const c10::OperatorHandle&, c10::DispatchKey,
                                                                     c10::DispatchKeySet, torch::jit::Stack*, bool,
                                                                     bool))
    MILA_COMPUTE_NEVER_CALLED(void throw_abstract_impl_not_imported_error(std::string, const char*, const char*))
    MILA_COMPUTE_NEVER_CALLED(void python_dispatcher(const c10::OperatorHandle&, c10::DispatchKeySet,
                                                     torch::jit::Stack*))
    MILA_COMPUTE_NEVER_CALLED(bool is_contiguous(const TensorImpl*, at::MemoryFormat))
    MILA_COMPUTE_NEVER_CALLED(c10::SymBool sym_is_contiguous(const TensorImpl*, at::MemoryFormat))
    MILA_COMPUTE_NEVER_CALLED(bool is_strides_like(const TensorImpl*, at::MemoryFormat))
    MILA_COMPUTE_NEVER_CALLED(bool is_non_overlapping_and_dense(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::Device device(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(std::int64_t dim(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::IntArrayRef strides(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::IntArrayRef sizes(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::SymIntArrayRef sym_sizes(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::Layout layout(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(std::int64_t numel(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::SymInt sym_numel(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::SymIntArrayRef sym_strides(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(c10::SymInt sym_storage_offset(const TensorImpl*))
    MILA_COMPUTE_NEVER_CALLED(void reset_backward_hooks(const TensorImpl*))
#undef MILA_COMPUTE_NEVER_CALLED

    mutable Twins twins_;
};

} // namespace

bool hasJustWaited() noexcept { return std::exchange(justWaited, false); }

// `set_trace` works once in a process, and is left to those tools.
void followTorchEvents() noexcept {
    using c10::impl::GPUTrace;
    static const c10::impl::PyInterpreter hooks(
        new (std::nothrow) ThisVersion::EventHooks<Hooks>); // Events are destroyed as the process ends.
    if (const c10::impl::PyInterpreter* none = nullptr; !GPUTrace::haveState && hooks.vtable_ != nullptr &&
                                                        GPUTrace::gpuTraceState.compare_exchange_strong(none, &hooks)) {
        GPUTrace::haveState = true;
    }
}

} // namespace Mila::Python
