#include "Regions.hpp"

#include "../NamedRegions.hpp"
#include "Progress.hpp"

#include <Mila/Compute/Cuda/Context.hpp>
#include <Mila/Compute/Sharing/Sharing.hpp>

namespace Mila::Python {
namespace {

using namespace Dnn::Compute;

constexpr const char* regionCapsule = "mila_compute.region";

Object wrap(NamedRegions::Named* region) {
    return region != nullptr ? owned(PyCapsule_New(region, regionCapsule, nullptr)) : none();
}

NamedRegions::Named* unwrap(PyObject* region) {
    return region != Py_None ? static_cast<NamedRegions::Named*>(checked(PyCapsule_GetPointer(region, regionCapsule)))
                             : nullptr;
}

/// Returns `action(resource)`, which runs without Python's lock.
template <class Action> auto onResource(PyObject* region, int device, const Action& action) {
    NamedRegions::Named* named = unwrap(region);
    try {
        const Unlocked meanwhile;
        return named != nullptr ? action(named->on(device)) : action(CudaDeviceMemoryResource(device));
    } catch (const OutOfMemory& error) {
        PyErr_SetString(PyExc_MemoryError, error.what());
        throw Raised();
    }
}

template <class Action> Object withProgress(PyObject* arguments, const Action& action) {
    PyObject* region = nullptr;
    PyObject* progress = nullptr;
    int device = 0;
    int choice = 0;
    parse(arguments, "OipO", &region, &device, &choice, &progress);
    onResource(region, device,
               [&](const CudaResource& resource) { action(resource, choice != 0, progressOf(progress)); });
    return none();
}

} // namespace

Object Regions::open(PyObject* arguments) {
    const char* name = nullptr;
    int segments = 0;
    parse(arguments, "sp", &name, &segments);
    return wrap(&NamedRegions::instance().open(name, segments != 0 ? Backing::segments : Backing::pages));
}

Object Regions::enter(PyObject* region) { return wrap(NamedRegions::instance().enter(unwrap(region))); }

Object Regions::figures(PyObject* arguments) {
    PyObject* region = nullptr;
    int device = 0;
    parse(arguments, "Oi", &region, &device);
    const auto [now, asleep] = onResource(region, device, [](const CudaResource& resource) {
        return std::pair(resource.statistics(), resource.asleep());
    });
    return owned(Py_BuildValue("nnnnO", now.liveBytes, now.peakLiveBytes, now.heldBytes, now.peakHeldBytes,
                               asleep ? Py_True : Py_False));
}

Object Regions::setLimit(PyObject* arguments) {
    PyObject* region = nullptr;
    PyObject* bytes = nullptr;
    int device = 0;
    parse(arguments, "OiO", &region, &device, &bytes);
    const auto limit = bytes != Py_None ? std::optional(checked(PyLong_AsSize_t(bytes))) : std::nullopt;
    onResource(region, device, [limit](const CudaResource& resource) { resource.setLimit(limit); });
    return none();
}

Object Regions::sleep(PyObject* arguments) {
    return withProgress(arguments, [](const CudaResource& resource, bool discard, const Progress& progress) {
        resource.sleep(discard ? Contents::discard : Contents::save, progress);
    });
}

Object Regions::wake(PyObject* arguments) {
    return withProgress(arguments, [](const CudaResource& resource, bool keep, const Progress& progress) {
        resource.wake(keep ? HostCopy::keep : HostCopy::release, progress);
    });
}

Object Regions::activeDevices(PyObject* /*nothing*/) {
    Object ordinals = owned(PyList_New(0));
    for (int device = 0; Detail::driverIsInUse() && device < Detail::driver().deviceCount; ++device) {
        if (Detail::Context::active(device)) {
            checked(PyList_Append(ordinals.get(), owned(PyLong_FromLong(device)).get()));
        }
    }
    return ordinals;
}

Object Regions::importBlock(PyObject* arguments) {
    const char* token = nullptr;
    unsigned long long stream = 0;
    parse(arguments, "sK", &token, &stream);
    auto opened = unlocked([=] {
        return std::make_unique<Import>(token, Access::readWrite, static_cast<CUstream_st*>(Detail::toPointer(stream)));
    });
    const Object address =
        owned(PyLong_FromVoidPtr(!opened->blocks().empty() ? opened->blocks().front().data : nullptr));
    const Object owner = owned(PyCapsule_New(opened.get(), nullptr, [](PyObject* capsule) {
        const auto* closing = static_cast<Import*>(PyCapsule_GetPointer(capsule, nullptr));
        const Unlocked meanwhile;
        delete closing;
    }));
    std::ignore = opened.release();
    return owned(PyTuple_Pack(2, address.get(), owner.get()));
}

} // namespace Mila::Python
