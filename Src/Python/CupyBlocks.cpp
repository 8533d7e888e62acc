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

/// The default stream is never destroyed or captured, so it can take the fast path. Python's lock guards this.
StreamRef refOf(CUstream_st* handle, int device) {
    static auto* const adopted = new std::map<int, Stream>;
    if (handle != nullptr) {
        return handle;
    }
    if (!adopted->contains(device)) {
        adopted->emplace(device, Stream::adopt(handle, device));
    }
    return adopted->at(device);
}

/// CuPy holds it for as long as an array uses the memory, and it holds the stream for the free.
struct ArrayMemory {
    ArrayMemory(Object current, CUstream_st* raw) : stream(std::move(current)), handle(refOf(raw, resource.device())) {}
    ArrayMemory(const ArrayMemory&) = delete;
    ArrayMemory& operator=(const ArrayMemory&) = delete;

    ~ArrayMemory() {
        if (!resource.tryDeallocateAsync(pointer, unknownSize, handle)) {
            const Unlocked unlocked;
            resource.deallocateAsync(pointer, unknownSize, handle);
        }
    }

    void allocate(std::size_t bytes) {
        pointer = resource.tryAllocateAsync(bytes, handle);
        if (pointer == nullptr) {
            const Unlocked unlocked;
            pointer = resource.allocateAsync(bytes, handle);
        }
    }

    Object stream;
    CudaDeviceMemoryResource resource;
    StreamRef handle;
    void* pointer = nullptr;
};

/// The places in the tuple that `bind` is given.
enum Hook : std::uint8_t { currentStream, handleName, unownedMemory, memoryPointer, refuse };

Object allocateFor(PyObject* hooks, const Object& size) {
    const auto hook = [hooks](Hook which) { return PyTuple_GetItem(hooks, which); };
    Object stream = call(hook(currentStream));
    void* handle = PyLong_AsVoidPtr(owned(PyObject_GetAttr(stream.get(), hook(handleName))).get());
    const std::size_t bytes = PyLong_AsSize_t(size.get());
    if (PyErr_Occurred() != nullptr) {
        throw Raised();
    }
    auto fresh = std::make_unique<ArrayMemory>(std::move(stream), static_cast<CUstream_st*>(handle));
    try {
        fresh->allocate(bytes);
    } catch (const OutOfMemory& error) {
        return call(hook(refuse), size, owned(PyLong_FromSize_t(error.figures().liveBytes)));
    }
    const Object owner = owned(PyCapsule_New(fresh.get(), nullptr, [](PyObject* capsule) {
        delete static_cast<ArrayMemory*>(PyCapsule_GetPointer(capsule, nullptr));
    }));
    const ArrayMemory& memory = *fresh.release();
    return call(hook(memoryPointer),
                call(hook(unownedMemory), owned(PyLong_FromVoidPtr(memory.pointer)), size, owner,
                     owned(PyLong_FromLong(memory.resource.device()))),
                owned(PyLong_FromLong(0)));
}

PyObject* allocate(PyObject* hooks, PyObject* size) noexcept {
    try {
        return allocateFor(hooks, owned(PyNumber_Index(size))).release();
    } catch (const Raised&) {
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
