#pragma once

#include "Interpreter.hpp"

/// What `_cupy.py` makes CuPy's pools of. Each takes the arguments of a Python call, and may throw.
namespace Mila::Python::Cupy {

/// Returns the allocator. `hooks` is a tuple of what it needs of CuPy's.
Object bind(PyObject* hooks);

/// For the current device: the bytes that CuPy uses, those with the pool's free ones, and the number of holes if asked.
Object figures(PyObject* countHoles);

/// Returns an address and its owner, or None if the host has no room.
Object allocatePinned(PyObject* size);
Object pinnedHoles(PyObject* nothing);
Object trimPinned(PyObject* nothing);

} // namespace Mila::Python::Cupy
