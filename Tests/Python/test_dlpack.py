import ctypes
import os
from pathlib import Path

import numpy as np
import pytest

CPU, DEVICE, PINNED, MANAGED = range(4)
FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"
python = ctypes.pythonapi
python.PyCapsule_New.restype = ctypes.py_object
python.PyCapsule_GetPointer.restype = ctypes.c_void_p


@pytest.fixture(scope="module")
def bridge(torch):
    library = ctypes.PyDLL(str(Path(os.environ["MILA_PROGRAMS"]) / "libdlpack-bridge.so"))
    library.exportTensor.restype = ctypes.c_void_p
    library.liveBytes.restype = ctypes.c_size_t
    return library


class Ours:
    def __init__(self, bridge, memory):
        self.bridge, self.memory = bridge, memory

    def __dlpack_device__(self):
        return (1, 2, 3, 13)[self.memory], 0

    def __dlpack__(self, *, stream=None, **_):
        tensor = self.bridge.exportTensor(ctypes.c_size_t(self.memory), ctypes.c_float(7), ctypes.c_void_p(stream))
        return python.PyCapsule_New(ctypes.c_void_p(tensor), FRESH, None)


def fill_through_the_library(bridge, array, value):
    capsule = ctypes.py_object(array.__dlpack__(max_version=(1, 0), stream=None))
    tensor = python.PyCapsule_GetPointer(capsule, FRESH)
    python.PyCapsule_SetName(capsule, USED)
    bridge.fillTensor(ctypes.c_void_p(tensor), ctypes.c_float(value), None)


@pytest.mark.parametrize(
    ("consumer", "memory"),
    [("torch", CPU), ("torch", DEVICE), ("cupy", DEVICE), ("cupy", MANAGED), ("numpy", PINNED), ("numpy", MANAGED)],
)
def test_a_tensor_goes_out_and_a_strided_part_comes_back(request, bridge, consumer, memory):
    framework = np if consumer == "numpy" else request.getfixturevalue(consumer)
    live = bridge.liveBytes()
    array = framework.from_dlpack(Ours(bridge, memory))
    assert bridge.liveBytes() == live + 48
    fill_through_the_library(bridge, array.T[1:3], 2)
    assert array.tolist() == [[7, 2, 2, 7]] * 3
    del array
    assert bridge.liveBytes() == live
