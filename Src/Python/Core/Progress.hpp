#pragma once

#include "Interpreter.hpp"

#include <Mila/Compute/Platform/ScopeExit.hpp>
#include <Mila/Compute/Pool/Progress.hpp>

#include <chrono>

namespace Mila::Python {

/// Python's lock may take milliseconds to get, so the callback is told only now and then, and of the end.
inline Dnn::Compute::Progress progressOf(PyObject* callback) {
    using Clock = std::chrono::steady_clock;
    if (callback == Py_None) {
        return {};
    }
    return [callback, due = Clock::now()](std::size_t done, std::size_t total) mutable {
        if (done == total || Clock::now() >= due) {
            const PyGILState_STATE state = PyGILState_Ensure();
            const Dnn::Compute::Detail::ScopeExit atEnd([state] { PyGILState_Release(state); });
            call(callback, owned(PyLong_FromSize_t(done)), owned(PyLong_FromSize_t(total)));
            due = Clock::now() + std::chrono::milliseconds(50);
        }
    };
}

} // namespace Mila::Python
