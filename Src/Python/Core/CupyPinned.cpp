// CuPy's pinned memory. CuPy itself keeps a block until the copies that it has queued on it have ended.
#include "../PinnedBlocks.hpp"
#include "../Segments.hpp"
#include "Cupy.hpp"

namespace Mila::Python {
namespace {

const PinnedBlocks* started = nullptr; ///< Python's lock guards it. Arrays outlive static objects.

} // namespace

Object Cupy::allocatePinned(PyObject* size) {
    const std::size_t bytes = checked(PyLong_AsSize_t(owned(PyNumber_Index(size)).get()));
    started = started != nullptr ? started : new PinnedBlocks(Dnn::Compute::currentDevice());
    void* pointer = started->tryAllocate(bytes);
    try {
        pointer = pointer != nullptr ? pointer : unlocked([=] { return started->allocate(bytes); });
    } catch (const Dnn::Compute::OutOfMemory&) {
        return none();
    }
    const Object owner(PyCapsule_New(
        pointer, nullptr, [](PyObject* capsule) { started->deallocate(PyCapsule_GetPointer(capsule, nullptr)); }));
    if (!owner) {
        started->deallocate(pointer);
        throw Raised();
    }
    return owned(Py_BuildValue("NO", PyLong_FromVoidPtr(pointer), owner.get()));
}

Object Cupy::pinnedHoles(PyObject* /*nothing*/) {
    return owned(
        PyLong_FromSize_t(started != nullptr ? unlocked([] { return holesIn(started->resource().pool()); }) : 0));
}

Object Cupy::trimPinned(PyObject* /*nothing*/) {
    if (started != nullptr) {
        unlocked([] { started->resource().trim(); });
    }
    return none();
}

} // namespace Mila::Python
