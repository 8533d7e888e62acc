// mila_compute._core: all that needs no PyTorch.
#include "Checkpoints.hpp"
#include "Cupy.hpp"
#include "Regions.hpp"

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

namespace Mila::Python {
namespace {

using namespace Dnn::Compute;

int ordinalOf(PyObject* device) {
    int ordinal = 0;
    return PyArg_Parse(device, "i", &ordinal) != 0 ? ordinal : throw Raised();
}

Object trim(PyObject* device) {
    unlocked([ordinal = ordinalOf(device)] { CudaDeviceMemoryResource(ordinal).trim(); });
    return none();
}

template <Object (*Function)(PyObject*)> constexpr PyMethodDef method(const char* name, int arguments = METH_O) {
    return {name,
            [](PyObject* /*module*/, PyObject* argument) { return forPython([=] { return Function(argument); }); },
            arguments, nullptr};
}

} // namespace
} // namespace Mila::Python

PyMODINIT_FUNC PyInit__core() { // NOLINT(bugprone-reserved-identifier): Python sets the name.
    using namespace Mila::Python;
    static std::array functions{method<trim>("trim"),
                                method<Regions::open>("open_region", METH_VARARGS),
                                method<Regions::enter>("enter_region"),
                                method<Regions::figures>("figures", METH_VARARGS),
                                method<Regions::setLimit>("set_limit", METH_VARARGS),
                                method<Regions::sleep>("sleep", METH_VARARGS),
                                method<Regions::wake>("wake", METH_VARARGS),
                                method<Regions::activeDevices>("active_devices", METH_NOARGS),
                                method<Regions::importBlock>("import_block", METH_VARARGS),
                                method<Checkpoints::open>("open_checkpoint", METH_VARARGS),
                                method<Checkpoints::load>("load_checkpoint", METH_VARARGS),
                                method<Checkpoints::save>("save_checkpoint", METH_VARARGS),
                                method<Cupy::bind>("cupy_allocator", METH_VARARGS),
                                method<Cupy::figures>("cupy_figures"),
                                method<Cupy::allocatePinned>("allocate_pinned"),
                                method<Cupy::pinnedHoles>("pinned_holes", METH_NOARGS),
                                method<Cupy::trimPinned>("trim_pinned", METH_NOARGS),
                                PyMethodDef{}};
    static PyModuleDef definition{
        PyModuleDef_HEAD_INIT, "_core", nullptr, 0, functions.data(), nullptr, nullptr, nullptr, nullptr};
    return PyModuleDef_Init(&definition);
}
