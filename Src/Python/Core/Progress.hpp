// Progress that is reported to a callback in Python.
#pragma once

#include "Interpreter.hpp"

#include <Mila/Compute/Platform/ProgressReports.hpp>

#include <algorithm>
#include <array>

namespace Mila::Python {

inline Object reportProgress(PyObject* callback, std::size_t done, std::size_t total) {
    return call(callback, owned(PyLong_FromSize_t(done)), owned(PyLong_FromSize_t(total)));
}

inline Dnn::Compute::Progress progressOf(PyObject* callback) {
    if (callback == Py_None) {
        return {};
    }
    return Dnn::Compute::Detail::nowAndThen([callback](std::size_t done, std::size_t total) {
        const Locked meanwhile;
        reportProgress(callback, done, total);
    });
}

/// For the C interface. `context` is a list that starts with the callback, and gets what that raises.
inline int reportThroughC(std::size_t done, std::size_t total, void* context) {
    auto* const list = static_cast<PyObject*>(context);
    const Locked meanwhile;
    if (Object(forPython([=] { return reportProgress(PyList_GetItem(list, 0), done, total); }))) {
        return 0;
    }
    std::array<PyObject*, 3> raised{};
    auto& [type, value, traceback] = raised;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyException_SetTraceback(value, traceback != nullptr ? traceback : Py_None);
    PyList_Append(list, value);
    std::ranges::for_each(raised, Py_DecRef);
    return 1;
}

} // namespace Mila::Python
