// Python's objects, errors and lock, for C++.
#pragma once

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030A0000
#endif
#include <Python.h>

#include <cxxabi.h>
#include <unistd.h>

#include <memory>

namespace Mila::Python {

/// Python has an exception set.
struct Raised {};

struct Release {
    void operator()(PyObject* object) const noexcept { Py_DECREF(object); }
};

using Object = std::unique_ptr<PyObject, Release>;

template <class Number> Number checked(Number converted) {
    return PyErr_Occurred() == nullptr ? converted : throw Raised();
}

inline Object owned(PyObject* result) { return result != nullptr ? Object(result) : throw Raised(); }

/// For an action that takes Python's lock. If Python is exiting, it then ends this thread, which must not unwind.
template <class Action> auto unlessExiting(const Action& action) {
    try {
        return action();
    } catch (const abi::__forced_unwind&) {
        for (;;) {
            pause();
        }
    }
}

template <class... Objects> Object call(PyObject* function, const Objects&... arguments) {
    return owned(unlessExiting([&] { return PyObject_CallFunctionObjArgs(function, arguments.get()..., nullptr); }));
}

template <class... Places> void parse(PyObject* arguments, const char* format, Places*... places) {
    if (PyArg_ParseTuple(arguments, format, places...) == 0) {
        throw Raised();
    }
}

/// Returns the action's result, or null with its exception set in Python.
template <class Action> PyObject* forPython(const Action& action) noexcept {
    try {
        return action().release();
    } catch (const Raised&) {
        return nullptr;
    } catch (const std::exception& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
}

/// Gives the object to Python.
template <class T, class Delete> Object capsuleOf(std::unique_ptr<T, Delete> object) {
    Object capsule = owned(PyCapsule_New(
        object.get(), nullptr, [](PyObject* own) { Delete()(static_cast<T*>(PyCapsule_GetPointer(own, nullptr))); }));
    std::ignore = object.release();
    return capsule;
}

inline Object none() { return Object(Py_NewRef(Py_None)); }

/// Lets other threads run Python. The pool may wait for the device, and the device for a callback in Python.
/// Warm calls do without it: among busy threads, getting the lock back takes many times as long as they do.
class Unlocked {
public:
    Unlocked() = default;
    Unlocked(const Unlocked&) = delete;
    Unlocked& operator=(const Unlocked&) = delete;

    ~Unlocked() {
        unlessExiting([this] { PyEval_RestoreThread(state_); });
    }

private:
    PyThreadState* state_ = PyEval_SaveThread();
};

/// Takes Python's lock, on any thread.
class Locked {
public:
    Locked() = default;
    Locked(const Locked&) = delete;
    Locked& operator=(const Locked&) = delete;
    ~Locked() { PyGILState_Release(state_); }

private:
    PyGILState_STATE state_ = unlessExiting(PyGILState_Ensure);
};

template <class Action> auto unlocked(const Action& action) {
    const Unlocked meanwhile;
    return action();
}

} // namespace Mila::Python
