// mila_compute._core: all that needs no PyTorch.
#include "Cupy.hpp"

#include <Mila/Compute/Resources/CudaDeviceMemoryResource.hpp>

namespace Mila::Python {
namespace {

using namespace Dnn::Compute;

int ordinalOf(PyObject* device) {
    int ordinal = 0;
    return PyArg_Parse(device, "i", &ordinal) != 0 ? ordinal : throw Raised();
}

Object statistics(PyObject* device) {
    const auto now = unlocked([ordinal = ordinalOf(device)] { return CudaDeviceMemoryResource(ordinal).statistics(); });
    return owned(Py_BuildValue("nnnn", now.liveBytes, now.peakLiveBytes, now.heldBytes, now.peakHeldBytes));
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
    static std::array functions{method<statistics>("statistics"),
                                method<trim>("trim"),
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
