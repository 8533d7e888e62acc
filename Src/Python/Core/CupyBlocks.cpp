// CuPy's allocator. It runs for every array, and ctypes alone would take longer than CuPy's whole call.
#include "../NamedRegions.hpp"
#include "../Segments.hpp"
#include "Cupy.hpp"

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

#include <map>

namespace Mila::Python {
namespace {

using namespace Dnn::Compute;

/// What CuPy has on one device. Python's lock guards it.
struct Device {
    static Device& current() {
        static auto* const all = new std::map<int, Device>;
        const int ordinal = currentDevice();
        return all->try_emplace(ordinal, ordinal).first->second;
    }

    explicit Device(int ordinal) : resource(ordinal), legacy(Stream::adopt(nullptr, ordinal)) {
        resource.enablePeerAccess(); // CuPy turns it on with CUDA's own call.
    }

    [[nodiscard]] const CudaResource& resourceOfThisThread() const {
        NamedRegions::Named* region = NamedRegions::instance().current();
        return region != nullptr ? region->on(resource.device()) : resource;
    }

    CudaDeviceMemoryResource resource;
    Stream legacy; ///< It is never destroyed or captured, so it can take the fast path.
    std::size_t live = 0; ///< Rounded, as CuPy counts against its limit.
    std::size_t requested = 0;
};

/// The places in the tuple that `bind` is given.
enum Hook : std::uint8_t {
    currentStream,
    handleName,
    deviceName,
    streamType,
    defaultHandle,
    unownedMemory,
    memoryPointer,
    nothing,
    currentLimit,
    collect,
    refuse,
    runtimeError
};

struct Hooks {
    PyObject* operator[](Hook which) const { return PyTuple_GetItem(tuple, which); }
    PyObject* tuple;
};

/// The streams that CuPy has made. Holding one keeps its handle valid, so it can be adopted. Python's lock guards this.
class OwnStreams {
public:
    struct Entry {
        Object object;
        Stream adopted;
        std::size_t arrays = 0;
    };

    static OwnStreams& instance() {
        static auto* const one = new OwnStreams;
        return *one;
    }

    /// Counts an array on the stream. Null for a default or an external one.
    Entry* hold(Hooks hooks, Object stream, CUstream_st* handle) {
        auto known = all_.find(stream.get());
        if (known == all_.end()) {
            if (PyType_IsSubtype(Py_TYPE(stream.get()), reinterpret_cast<PyTypeObject*>(hooks[streamType])) == 0 ||
                checked(PyLong_AsLong(owned(PyObject_GetAttr(stream.get(), hooks[deviceName])).get())) < 0) {
                return nullptr;
            }
            dropUnused();
            const PyObject* key = stream.get();
            Stream adopted = Stream::adopt(handle);
            known = all_.emplace(key, Entry{std::move(stream), std::move(adopted)}).first;
        }
        ++known->second.arrays;
        return &known->second;
    }

    void release(Entry& entry) {
        if (--entry.arrays; unused(entry)) {
            drop(all_.extract(entry.object.get()));
        }
    }

private:
    using Entries = std::map<const PyObject*, Entry>;

    static bool unused(const Entry& entry) { return entry.arrays == 0 && Py_REFCNT(entry.object.get()) == 1; }

    static void drop(Entries::node_type entry) {
        const Unlocked unlocked; // The end of an adoption records an event.
        const Stream ended = std::move(entry.mapped().adopted);
    }

    void dropUnused() {
        const auto next = [this] { return std::ranges::find_if(all_, unused, &Entries::value_type::second); };
        for (auto entry = next(); entry != all_.end(); entry = next()) {
            drop(all_.extract(entry));
        }
    }

    Entries all_;
};

/// CuPy holds it for as long as an array uses the memory.
class ArrayMemory {
public:
    explicit ArrayMemory(Hooks hooks) {
        Object stream = call(hooks[currentStream]);
        void* raw = checked(PyLong_AsVoidPtr(owned(PyObject_GetAttr(stream.get(), hooks[handleName])).get()));
        handle_ = static_cast<CUstream_st*>(raw != nullptr ? raw : PyLong_AsVoidPtr(hooks[defaultHandle]));
        if (handle_ == StreamRef(nullptr)) {
            handle_ = device_->legacy;
        } else if (own_ = OwnStreams::instance().hold(hooks, std::move(stream), handle_.get()); own_ != nullptr) {
            handle_ = own_->adopted;
        }
    }

    ArrayMemory(const ArrayMemory&) = delete;
    ArrayMemory& operator=(const ArrayMemory&) = delete;

    ~ArrayMemory() {
        device_->live -= charged_;
        device_->requested -= bytes_;
        if (own_ == nullptr) { // The handle may be gone by now, or mean another thread's stream.
            resource_->deallocateOnOwnStream(pointer_, unknownSize, handle_);
            return;
        }
        if (!resource_->tryDeallocateAsync(pointer_, unknownSize, handle_)) {
            const Unlocked unlocked;
            resource_->deallocateAsync(pointer_, unknownSize, handle_);
        }
        OwnStreams::instance().release(*own_);
    }

    /// False if the pool has run out, or CuPy would pass its own limit. Zero is none.
    bool allocate(std::size_t bytes, std::size_t limit) {
        const std::size_t rounded = std::max(bytes, Detail::roundUp(bytes, Detail::cudaAlignment));
        if (limit != 0 && rounded > Detail::beyond(limit, device_->live)) {
            return false;
        }
        device_->live += charged_ = rounded;
        try {
            if (pointer_ = resource_->tryAllocateAsync(bytes, handle_); pointer_ == nullptr) {
                const Unlocked unlocked;
                pointer_ = resource_->allocateAsync(bytes, handle_);
            }
            device_->requested += bytes_ = bytes;
        } catch (const OutOfMemory&) {
            device_->live -= std::exchange(charged_, 0);
        }
        return pointer_ != nullptr;
    }

    [[nodiscard]] void* pointer() const noexcept { return pointer_; }
    [[nodiscard]] const Device& device() const noexcept { return *device_; }

private:
    Device* device_ = &Device::current();
    const CudaResource* resource_ = &device_->resourceOfThisThread();
    StreamRef handle_;
    OwnStreams::Entry* own_ = nullptr;
    void* pointer_ = nullptr;
    std::size_t charged_ = 0;
    std::size_t bytes_ = 0;
};

Object allocateFor(Hooks hooks, const Object& size) {
    const std::size_t bytes = checked(PyLong_AsSize_t(size.get()));
    if (bytes == 0) {
        return call(hooks[nothing]);
    }
    const Object limit = call(hooks[currentLimit]);
    const std::size_t most = checked(PyLong_AsSize_t(limit.get()));
    auto fresh = std::make_unique<ArrayMemory>(hooks);
    if (!fresh->allocate(bytes, most) && (call(hooks[collect]), !fresh->allocate(bytes, most))) {
        return call(hooks[refuse], size, owned(PyLong_FromSize_t(fresh->device().live)), limit);
    }
    const ArrayMemory& memory = *fresh;
    const Object owner = capsuleOf(std::move(fresh));
    return call(hooks[memoryPointer],
                call(hooks[unownedMemory], owned(PyLong_FromVoidPtr(memory.pointer())), size, owner,
                     owned(PyLong_FromLong(memory.device().resource.device()))),
                owned(PyLong_FromLong(0)));
}

PyObject* allocate(PyObject* hooks, PyObject* size) noexcept {
    return forPython([=] {
        try {
            return allocateFor({hooks}, owned(PyNumber_Index(size)));
        } catch (const CudaError& error) {
            if (error.code() == 0) {
                throw;
            }
            PyErr_SetObject(Hooks{hooks}[runtimeError], owned(PyLong_FromLong(error.code())).get());
            throw Raised();
        }
    });
}

} // namespace

Object Cupy::bind(PyObject* hooks) {
    static PyMethodDef allocator{"malloc", allocate, METH_O, nullptr};
    return owned(PyCFunction_New(&allocator, hooks));
}

Object Cupy::figures(PyObject* countHoles) {
    const Device& device = Device::current();
    const bool withHoles = countHoles == Py_True;
    const std::size_t holes = unlocked([&] { return withHoles ? holesIn(device.resource.pool()) : 0; });
    const MemoryStatistics now = device.resource.pool().statistics();
    const std::size_t others = Detail::beyond(now.liveBytes, device.requested);
    const std::size_t total = std::max(Detail::beyond(now.heldBytes, others), device.live);
    return owned(Py_BuildValue("nnn", device.live, total, holes));
}

} // namespace Mila::Python
