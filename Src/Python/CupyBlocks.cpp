// CuPy's allocator. It runs for every array, and ctypes alone would take longer than CuPy's whole call.
#include <pyconfig.h>
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

#include <cxxabi.h>
#include <unistd.h>

#include <map>

using namespace Mila::Dnn::Compute;

namespace {

/// Python has an exception set.
struct Raised {};

using Object = std::unique_ptr<PyObject, decltype([](PyObject* object) { Py_DECREF(object); })>;

Object owned(PyObject* result) { return result != nullptr ? Object(result) : throw Raised(); }

template <class... Objects> Object call(PyObject* function, const Objects&... arguments) {
    return owned(PyObject_CallFunctionObjArgs(function, arguments.get()..., nullptr));
}

/// Lets other threads run Python. The pool may wait for the device, and the device for a callback in Python.
/// Warm calls do without it: among busy threads, getting the lock back takes many times as long as they do.
class Unlocked {
public:
    Unlocked() = default;
    Unlocked(const Unlocked&) = delete;
    Unlocked& operator=(const Unlocked&) = delete;

    ~Unlocked() {
        try {
            PyEval_RestoreThread(state_);
        } catch (const abi::__forced_unwind&) { // Python is exiting and ends this thread, which must not unwind.
            for (;;) {
                pause();
            }
        }
    }

private:
    PyThreadState* state_ = PyEval_SaveThread();
};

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

    CudaDeviceMemoryResource resource;
    Stream legacy; ///< It is never destroyed or captured, so it can take the fast path.
    std::size_t live = 0; ///< Rounded, as CuPy counts against its limit.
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

template <class Number> Number checked(Number converted) {
    return PyErr_Occurred() == nullptr ? converted : throw Raised();
}

/// CuPy holds it for as long as an array uses the memory.
class ArrayMemory {
public:
    explicit ArrayMemory(Hooks hooks) {
        Object stream = call(hooks[currentStream]);
        void* raw = checked(PyLong_AsVoidPtr(owned(PyObject_GetAttr(stream.get(), hooks[handleName])).get()));
        auto* handle = static_cast<CUstream_st*>(raw != nullptr ? raw : PyLong_AsVoidPtr(hooks[defaultHandle]));
        handle_ = StreamRef(handle) == StreamRef(nullptr) ? StreamRef(device_->legacy) : handle;
        if (handle_.link() == nullptr &&
            PyType_IsSubtype(Py_TYPE(stream.get()), reinterpret_cast<PyTypeObject*>(hooks[streamType])) != 0 &&
            checked(PyLong_AsLong(owned(PyObject_GetAttr(stream.get(), hooks[deviceName])).get())) >= 0) {
            owner_ = std::move(stream);
        }
    }

    ArrayMemory(const ArrayMemory&) = delete;
    ArrayMemory& operator=(const ArrayMemory&) = delete;

    ~ArrayMemory() {
        device_->live -= charged_;
        if (!owner_) {
            device_->resource.deallocateOnOwnStream(pointer_, unknownSize, handle_);
        } else if (!device_->resource.tryDeallocateAsync(pointer_, unknownSize, handle_)) {
            const Unlocked unlocked;
            device_->resource.deallocateAsync(pointer_, unknownSize, handle_);
        }
    }

    /// False if the pool has run out, or CuPy would pass its own limit. Zero is none.
    bool allocate(std::size_t bytes, std::size_t limit) {
        const std::size_t rounded = std::max(bytes, Detail::roundUp(bytes, Detail::cudaAlignment));
        if (limit != 0 && rounded > limit - std::min(limit, device_->live)) {
            return false;
        }
        device_->live += charged_ = rounded;
        try {
            if (pointer_ = device_->resource.tryAllocateAsync(bytes, handle_); pointer_ == nullptr) {
                const Unlocked unlocked;
                pointer_ = device_->resource.allocateAsync(bytes, handle_);
            }
        } catch (const OutOfMemory&) {
            device_->live -= std::exchange(charged_, 0);
        }
        return pointer_ != nullptr;
    }

    [[nodiscard]] void* pointer() const noexcept { return pointer_; }
    [[nodiscard]] const Device& device() const noexcept { return *device_; }

private:
    Device* device_ = &Device::current();
    StreamRef handle_;
    Object owner_; ///< Of the handle, if that is CuPy's. Any other may be gone at the free, or mean another thread's
                   ///< stream.
    void* pointer_ = nullptr;
    std::size_t charged_ = 0;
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
    const Object owner = owned(PyCapsule_New(fresh.get(), nullptr, [](PyObject* capsule) {
        delete static_cast<ArrayMemory*>(PyCapsule_GetPointer(capsule, nullptr));
    }));
    const ArrayMemory& memory = *fresh.release();
    return call(hooks[memoryPointer],
                call(hooks[unownedMemory], owned(PyLong_FromVoidPtr(memory.pointer())), size, owner,
                     owned(PyLong_FromLong(memory.device().resource.device()))),
                owned(PyLong_FromLong(0)));
}

PyObject* allocate(PyObject* hooks, PyObject* size) noexcept {
    try {
        return allocateFor({hooks}, owned(PyNumber_Index(size))).release();
    } catch (const Raised&) {
        return nullptr;
    } catch (const CudaError& error) {
        const Object code(PyLong_FromLong(error.code()));
        error.code() != 0 && code ? PyErr_SetObject(Hooks{hooks}[runtimeError], code.get())
                                  : PyErr_SetString(PyExc_RuntimeError, error.what());
        return nullptr;
    } catch (const std::exception& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
}

PyObject* bind(PyObject* /*module*/, PyObject* hooks) noexcept {
    static PyMethodDef allocator{"allocate", allocate, METH_O, nullptr};
    return PyCFunction_New(&allocator, hooks);
}

} // namespace

PyMODINIT_FUNC PyInit__cupy_blocks() { // NOLINT(bugprone-reserved-identifier): Python sets the name.
    static std::array<PyMethodDef, 2> functions{{{"bind", bind, METH_VARARGS, nullptr}, {}}};
    static PyModuleDef definition{
        PyModuleDef_HEAD_INIT, "_cupy_blocks", nullptr, 0, functions.data(), nullptr, nullptr, nullptr, nullptr};
    return PyModuleDef_Init(&definition);
}
