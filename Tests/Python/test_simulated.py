"""The package's calls on pools, regions and checkpoints, with its compiled part linked to the simulation."""

import _thread
import ctypes
import importlib.util
import os
import sys

import pytest

import mila_compute

MIB = 1 << 20


@pytest.fixture(scope="module")
def core():
    if "MILA_SIMULATED_CORE" not in os.environ:
        pytest.skip("this test needs the simulation: ./dev test-torch runs it")
    spec = importlib.util.spec_from_file_location("mila_compute._core", os.environ["MILA_SIMULATED_CORE"])
    sys.modules[spec.name] = mila_compute._core = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    mila_compute._regions.users.add("test")
    return module


@pytest.fixture
def name(core, request):
    """A region with a block of 3 MiB."""
    name, library, block = request.node.name, ctypes.CDLL(core.__file__), ctypes.c_void_p()
    mila_compute.region(name)
    handle = ctypes.c_void_p(core.region_handle(mila_compute._regions._find(name), 0))
    assert library.mila_allocate(handle, ctypes.c_size_t(3 * MIB), None, ctypes.byref(block)) == 0
    yield name
    assert library.mila_free(handle, block, ctypes.c_size_t(3 * MIB), None) == 0
    mila_compute.trim()
    assert mila_compute.statistics()[::2] == (0, 0)


def test_a_region_sleeps_and_wakes_with_progress(name):
    assert mila_compute.statistics(region=name) == (3 * MIB, 3 * MIB, 4 * MIB, 4 * MIB)
    left = []
    mila_compute.sleep(name, progress=lambda done, total: left.append(total - done))
    assert left[-1] == 0
    assert mila_compute.asleep(name)
    assert mila_compute.statistics()[::2] == (3 * MIB, 0)
    with pytest.raises(ZeroDivisionError):
        mila_compute.wake(name, progress=lambda done, total: 1 / 0)
    assert mila_compute.asleep(name)
    mila_compute.wake(name)
    assert not mila_compute.asleep(name)


def test_ctrl_c_between_two_reports_calls_a_sleep_off(name):
    class Interrupting:
        __del__ = staticmethod(_thread.interrupt_main)  # This runs once the callback has returned.

    with pytest.raises(KeyboardInterrupt):
        mila_compute.sleep(name, progress=lambda done, total: Interrupting())
    assert not mila_compute.asleep(name)


def test_a_limit_and_wrong_arguments_get_clear_errors(name):
    mila_compute.sleep(name, discard=True)
    mila_compute.set_limit(name, 2 * MIB)
    with pytest.raises(MemoryError, match=name):
        mila_compute.wake(name)
    with pytest.raises(OverflowError, match="-1 bytes"):
        mila_compute.set_limit(name, -1)
    with pytest.raises(RuntimeError, match="no CUDA device 9"):
        mila_compute.statistics(9)
    with pytest.raises(ValueError, match="no region 'misspelt'"):
        mila_compute.sleep("misspelt")
    mila_compute.set_limit(name, None)
    mila_compute.wake(name)
    assert mila_compute.statistics(region=name).held == 4 * MIB


def test_the_safetensors_library_reads_what_is_saved_and_so_do_we(core, tmp_path):
    import safetensors

    stored = {'a "b"\\\n{é}': ("F32", [2, 3], os.urandom(24)), "one": ("U8", [], b"7"), "none": ("BF16", [0, 4], b"")}
    memory = {name: ctypes.create_string_buffer(data, len(data)) for name, (_, _, data) in stored.items()}
    sources = [(name, kind, shape, ctypes.addressof(memory[name]), False) for name, (kind, shape, _) in stored.items()]
    core.save_checkpoint(bytes(tmp_path), sources, [("note", '"{}"')], MIB, None, None)
    read = safetensors.deserialize((tmp_path / "model.safetensors").read_bytes())
    assert {name: (each["dtype"], each["shape"], each["data"]) for name, each in read} == stored

    loaded = {name: ctypes.create_string_buffer(len(data)) for name, (_, _, data) in stored.items()}
    core.load_checkpoint(bytes(tmp_path), lambda name, *_: ctypes.addressof(loaded[name]), None, None, (), None, None)
    assert {name: buffer.raw for name, buffer in loaded.items()} == {name: each[2] for name, each in stored.items()}
