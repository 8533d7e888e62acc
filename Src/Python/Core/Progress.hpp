#pragma once

#include "Interpreter.hpp"

#include <Mila/Compute/Platform/ProgressReports.hpp>
#include <Mila/Compute/Platform/ScopeExit.hpp>

namespace Mila::Python {

inline Dnn::Compute::Progress progressOf(PyObject* callback) {
    if (callback == Py_None) {
        return {};
    }
    return Dnn::Compute::Detail::nowAndThen([callback](std::size_t done, std::size_t total) {
        const PyGILState_STATE state = PyGILState_Ensure();
        const Dnn::Compute::Detail::ScopeExit atEnd([state] { PyGILState_Release(state); });
        call(callback, owned(PyLong_FromSize_t(done)), owned(PyLong_FromSize_t(total)));
    });
}

} // namespace Mila::Python
