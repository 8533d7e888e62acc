// mila_compute._core: what needs no PyTorch, and is not in the C interface. The same file exports that.
#include "Checkpoints.hpp"
#include "Cupy.hpp"
#include "Regions.hpp"

#include <array>

namespace Mila::Python {
namespace {

template <Object (*Function)(PyObject*)> constexpr PyMethodDef method(const char* name, int arguments = METH_O) {
    return {name,
            [](PyObject* /*module*/, PyObject* argument) { return forPython([=] { return Function(argument); }); },
            arguments, nullptr};
}

} // namespace
} // namespace Mila::Python

PyMODINIT_FUNC PyInit__core() { // NOLINT(bugprone-reserved-identifier): Python sets the name.
    using namespace Mila::Python;
    static std::array functions{method<Regions::open>("open_region", METH_VARARGS),
                                method<Regions::enter>("enter_region"),
                                method<Regions::handle>("region_handle", METH_VARARGS),
                                method<Regions::progressFunction>("progress_function", METH_NOARGS),
                                method<Regions::activeDevices>("active_devices", METH_NOARGS),
                                method<Regions::importBlock>("import_block", METH_VARARGS),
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
