"""Converting copies give the bits that PyTorch gives on the same device."""

import ctypes
import os

import pytest

TYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
WORDS = {1: "int8", 2: "int16", 4: "int32"}


def sources(torch, dtype, device):
    """Every value. On the CPU, one float in 61."""
    bits, step = 8 * dtype.itemsize, 61 if (dtype, device) == (torch.float32, "cpu") else 1
    for start in range(0, 1 << bits, 1 << 28):
        codes = torch.arange(start, min(start + (1 << 28), 1 << bits), step, device=device)
        yield codes[: len(codes) // 64 * 64].to(getattr(torch, WORDS[dtype.itemsize])).view(dtype)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("source", TYPES)
def test_every_value_converts_as_in_pytorch(torch, source, device):
    bridge = ctypes.CDLL(os.path.join(os.environ["MILA_PROGRAMS"], "libdlpack-bridge.so"))
    convert = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(("convertTensor", bridge))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # Older releases of PyTorch give NaN where the newest gives the largest value.
    saturates = torch.tensor(500.0).to(torch.float8_e4m3fn).float().item() == 448
    for values in sources(torch, getattr(torch, source), device):
        for target in (getattr(torch, name) for name in TYPES if name != source):
            ours, theirs = torch.empty_like(values, dtype=target), values.to(target)
            if target == torch.float8_e4m3fn and not saturates:
                wide = values.float()
                theirs = torch.where(
                    wide.abs() > 448, wide.clamp(-448, 448).to(target).view(torch.int8), theirs.view(torch.int8)
                )
            capsules = [torch.utils.dlpack.to_dlpack(each) for each in (values, ours)]
            convert(*(pointer(each, b"dltensor") for each in capsules))
            word = getattr(torch, WORDS[target.itemsize])
            wrong = (ours.view(word) != theirs.view(word)).nonzero().flatten()[:3]
            codes = [
                each[wrong].tolist()
                for each in (values.view(getattr(torch, WORDS[values.itemsize])), ours.view(word), theirs.view(word))
            ]
            assert len(wrong) == 0, (target, [[hex(code & 0xFFFFFFFF) for code in each] for each in codes])
