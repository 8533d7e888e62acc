#pragma once

#include "Interpreter.hpp"

/// What `_checkpoints.py` calls. Each takes the arguments of a Python call, and may throw.
/// A *tensor* is (name, safetensors' name of its type, shape, address, whether it is on a GPU). It is contiguous.
namespace Mila::Python::Checkpoints {

/// (path as bytes, `make`, a type to convert to or None, names or None, a list of (name, (axis, first, count)), a
/// stream or None for the CPU, progress or None). `make(name, type, shape)` returns the address of a new contiguous
/// tensor.
Object load(PyObject* arguments);

/// (path as bytes, tensors, a list of (key, text), the most bytes of a shard, stream or None, progress or None)
Object save(PyObject* arguments);

} // namespace Mila::Python::Checkpoints
