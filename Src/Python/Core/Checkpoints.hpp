#pragma once

#include "Interpreter.hpp"

/// What `_checkpoints.py` calls. Each takes the arguments of a Python call, and may throw.
/// A *tensor* is (name, safetensors' name of its type, shape, address, whether it is on a GPU). It is contiguous.
namespace Mila::Python::Checkpoints {

/// (path as bytes): the open checkpoint, and a list of (name, type, shape).
Object open(PyObject* arguments);

/// (checkpoint, tensors, a dict of (axis, first, count) by name, stream or None, progress or None)
Object load(PyObject* arguments);

/// (path as bytes, tensors, a list of (key, text), the most bytes of a shard, stream or None, progress or None)
Object save(PyObject* arguments);

} // namespace Mila::Python::Checkpoints
