#pragma once

#include "Interpreter.hpp"

/// What `_regions.py` and `_sharing.py` call. Each takes the arguments of a Python call, and may throw.
/// A *region* is what `open` returns, or None for the whole pool.
namespace Mila::Python::Regions {

/// (name, whether it is made of segments)
Object open(PyObject* arguments);

/// Sends this thread's allocations to a region, and returns the one that they went to.
Object enter(PyObject* region);

/// (region, device): the address of a new `mila_resource` for it.
Object handle(PyObject* arguments);

/// The address of a `mila_progress`. Its context is a list: it calls the first item, and appends what that raises.
Object progressFunction(PyObject* nothing);

/// The ordinals of the devices that have a context. It does not start CUDA.
Object activeDevices(PyObject* nothing);

/// (token of one block, stream): its address, and its owner.
Object importBlock(PyObject* arguments);

} // namespace Mila::Python::Regions
