#include "Regions.hpp"

#include "../NamedRegions.hpp"
#include "Progress.hpp"

#include <C/Handles.hpp>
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

struct CloseUnlocked {
    void operator()(const Import* import) const {
        const Unlocked meanwhile;
        delete import;
    }
};

} // namespace

Object Regions::open(PyObject* arguments) {
    const char* name = nullptr;
    int segments = 0;
    parse(arguments, "sp", &name, &segments);
    return wrap(&NamedRegions::instance().open(name, segments != 0 ? Backing::segments : Backing::pages));
}

Object Regions::enter(PyObject* region) { return wrap(NamedRegions::instance().enter(unwrap(region))); }

Object Regions::handle(PyObject* arguments) {
    PyObject* region = nullptr;
    int device = 0;
    parse(arguments, "Oi", &region, &device);
    return owned(PyLong_FromVoidPtr(
        unlocked([named = unwrap(region), device] { return new mila_resource{named->regionOn(device)}; })));
}

Object Regions::progressFunction(PyObject* /*nothing*/) {
    return owned(PyLong_FromVoidPtr(reinterpret_cast<void*>(reportThroughC)));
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
        return std::unique_ptr<Import, CloseUnlocked>(
            new Import(token, Access::readWrite, static_cast<CUstream_st*>(Detail::toPointer(stream))));
    });
    const Object address =
        owned(PyLong_FromVoidPtr(!opened->blocks().empty() ? opened->blocks().front().data : nullptr));
    const Object owner = capsuleOf(std::move(opened));
    return owned(PyTuple_Pack(2, address.get(), owner.get()));
}

} // namespace Mila::Python
