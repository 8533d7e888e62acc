"""Under the plug-ins, programs mean what they meant. Most of these need a process of their own."""

import os
import subprocess
import sys

import pytest

MEBI = 1 << 20
TORCH = "import torch, mila_compute; mila_compute.use_in_pytorch()\n"
CUPY = "import cupy, mila_compute; mila_compute.use_in_cupy()\n"

pytestmark = pytest.mark.usefixtures("cupy")


def run(script, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def passes(script, **variables):
    result = run(script, **variables)
    assert result.returncode == 0, result.stderr


def test_a_tensor_is_freed_on_its_own_stream_whichever_is_current(torch):
    side = torch.cuda.Stream()
    torch.cuda.empty_cache()
    addresses = set()
    for _ in range(5):
        with torch.cuda.stream(side):
            weights = torch.empty(64 * MEBI, dtype=torch.uint8, device="cuda")
        torch.cuda._sleep(50_000_000)
        addresses.add(weights.data_ptr())
        del weights
    assert len(addresses) == 1


def chain(torch, order):
    """Whether a second stream gets a tensor's memory while the first is still busy with it, and what the first read."""
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (first, second):
        with torch.cuda.stream(stream):
            torch.ones(8, device="cuda").sum()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(first):
        ones = torch.ones(16 * MEBI, device="cuda")
        address = ones.data_ptr()
        torch.cuda._sleep(400_000_000)
        total = ones.sum()
        del ones
    order(first, second)
    with torch.cuda.stream(second):
        zeros = torch.zeros(16 * MEBI, device="cuda")
    busy = not first.query()
    torch.cuda.synchronize()
    assert busy
    return zeros.data_ptr() == address, total.item()


def test_a_stream_gets_the_busy_memory_of_one_that_it_waits_for(torch):
    assert chain(torch, lambda first, second: second.wait_stream(first)) == (True, 16 * MEBI)
    assert chain(torch, lambda first, second: None) == (False, 16 * MEBI)


def test_an_event_that_other_code_records_again_does_no_harm(torch):
    import cupy

    def order(first, second):
        event = first.record_event()
        cupy.cuda.runtime.eventRecord(event.cuda_event, second.cuda_stream)
        second.wait_event(event)

    assert chain(torch, order)[1] == 16 * MEBI


def test_a_tensor_that_goes_during_a_capture_does_not_stay_with_the_graph(torch):
    small, graph = torch.ones(8, device="cuda") + 1, torch.cuda.CUDAGraph()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    large = torch.empty(512 * MEBI, dtype=torch.uint8, device="cuda")
    with torch.cuda.graph(graph):
        small + 1
        del large
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held + 64 * MEBI


def test_the_memory_of_a_failed_capture_goes_back():
    passes(
        TORCH
        + """
import contextlib
(torch.ones(8, device="cuda") + 1).sum().item()
with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
    torch.ones(1 << 28, device="cuda").sum().item()
torch.cuda.set_stream(torch.cuda.default_stream())
torch.empty(1 << 30, device="cuda")
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() < 64 << 20, torch.cuda.memory_reserved()
"""
    )


def test_pytorchs_configured_limit_is_kept():
    script = TORCH + "torch.empty(1 << 30, device='cuda')"
    assert "OutOfMemoryError" in run(script, PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.01").stderr


def test_another_backend_is_refused_at_once():
    assert "another allocator" in run(TORCH, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync").stderr


def test_a_setting_that_pytorch_does_not_know_is_refused_at_once():
    assert "no_such" in run(TORCH, PYTORCH_CUDA_ALLOC_CONF="no_such:1").stderr


def test_the_variable_reaches_torchrun_and_spawned_workers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os, site; site.addsitedir(os.environ['MILA_PROGRAMS'])")
    (tmp_path / "job.py").write_text("""
import multiprocessing, torch
def report():
    print(torch.ones(1, device="cuda").item(), torch.cuda.get_allocator_backend(), end=";", flush=True)
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=report)
    worker.start(), report(), worker.join()
""")
    launch = f"['--master-addr=127.0.0.1', '--master-port=29517', '--nproc-per-node=2', '{tmp_path}/job.py']"
    script = f"import torch.distributed.run as run; run.main({launch})"
    result = run(script, MILA_COMPUTE_ENABLE="1", PYTHONPATH=str(tmp_path))
    assert result.stdout.count("mila_compute") == 4, result.stderr


def test_cupy_needs_no_pytorch():
    script = "import sys; sys.modules['torch'] = None\n" + CUPY + "kept = cupy.ones(128)\n"
    passes(script + "mila_compute.trim(); assert mila_compute.statistics().live == kept.nbytes")


def test_caching_can_be_turned_off():
    script = TORCH + "assert torch.ones(9, device='cuda').sum() == 9 and mila_compute.statistics().peak_held == 0"
    passes(script, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def test_a_tensor_of_another_process_can_be_received():
    receiver = TORCH + "import pickle, sys; assert pickle.load(sys.stdin.buffer).sum().item() == 8"
    passes(f"""
import subprocess, sys, torch, torch.multiprocessing
from multiprocessing.reduction import ForkingPickler
tensor = torch.ones(8, device="cuda")
subprocess.run([sys.executable, "-c", {receiver!r}], input=bytes(ForkingPickler.dumps(tensor)), check=True)
""")


def test_work_under_a_green_context_is_waited_for():
    passes(
        TORCH
        + """
torch.ones(1, device="cuda").sum().item()
green = torch.cuda.green_contexts.GreenContext.create(32, 0)
with torch.cuda.stream(green.Stream()):
    assert torch.ones(8, device="cuda").sum().item() == 8
green.set_context()
target, source = (torch.full((1 << 26,), value, device="cuda") for value in (0, 1))
target.min().item()
torch.cuda._sleep(500_000_000)
target.copy_(source)
del source
torch.cuda.empty_cache()
assert target.min().item() == 1
"""
    )


def test_a_pinned_tensor_is_waited_for_before_the_library_has_used_cuda():
    passes("""
import ctypes, os, torch
bridge = ctypes.PyDLL(os.path.join(os.environ["MILA_PROGRAMS"], "libdlpack-bridge.so"))
pinned, ones = torch.zeros(3, 4, pin_memory=True), torch.ones(3, 4, device="cuda")
torch.cuda._sleep(500_000_000)
pinned.copy_(ones, non_blocking=True)
capsule = ctypes.py_object(pinned.__dlpack__(max_version=(1, 0)))
ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p
tensor, used = ctypes.pythonapi.PyCapsule_GetPointer(capsule, b"dltensor_versioned"), b"used_dltensor_versioned"
ctypes.pythonapi.PyCapsule_SetName(capsule, used)
bridge.fillTensor(ctypes.c_void_p(tensor), ctypes.c_float(2), None)
torch.cuda.synchronize()
assert pinned.min() == 2
""")


def test_cupys_limits_are_kept():
    script = """
kept = cupy.empty(60 << 20, cupy.uint8)
try:
    cupy.empty(60 << 20, cupy.uint8)
except cupy.cuda.memory.OutOfMemoryError as error:
    print(error)
del kept
cupy.empty(90 << 20, cupy.uint8)
"""
    by_call = run(CUPY + "cupy.get_default_memory_pool().set_limit(100 << 20)" + script)
    for result in (by_call, run(CUPY + script, CUPY_GPU_MEMORY_LIMIT=str(100 * MEBI))):
        assert (result.returncode, "limit set to: 104,857,600" in result.stdout) == (0, True), result.stderr


def test_cupy_collects_garbage_before_it_runs_out():
    passes(
        CUPY
        + """
import gc; gc.disable()
for _ in range(5):
    cycle = [cupy.empty(cupy.cuda.Device().mem_info[1] // 3, cupy.uint8)]
    cycle.append(cycle)
    del cycle
"""
    )


def test_choosing_cupys_allocator_does_not_start_cuda():
    passes(
        CUPY
        + """
import os
if os.fork() == 0:
    os._exit(cupy.empty(9).size - 9)
assert os.wait()[1] == 0
"""
    )


def test_a_cupy_array_outlives_an_external_stream():
    script = """
handle = cupy.cuda.runtime.streamCreate()
with cupy.cuda.ExternalStream(handle, 0):
    array = cupy.empty(1000)
cupy.cuda.runtime.streamDestroy(handle)
del array
assert cupy.cuda.alloc(0).ptr == 0
"""
    passes(CUPY + script, MALLOC_PERTURB_="165")


def test_a_cupy_stream_for_each_request_leaves_nothing_behind():
    passes(
        CUPY
        + """
import weakref
streams = weakref.WeakSet()
for _ in range(30):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        streams.add(stream)
        for _ in range(1000):
            cupy.empty(64 << 20, cupy.uint8)
assert len(streams) <= 2 and mila_compute.statistics().peak_held <= 256 << 20
"""
    )


def test_a_cupy_array_of_a_per_thread_stream_stays_that_threads():
    script = """
import threading, time
with cupy.cuda.Stream.null:
    arrays = [cupy.empty(1 << 20)]
    address = arrays[0].data.ptr
    cupy.cuda.Stream.ptds.launch_host_func(time.sleep, 0.5)
other = threading.Thread(target=lambda: (arrays.clear(), arrays.append(cupy.empty(1 << 20))))
other.start()
other.join()
assert arrays[0].data.ptr != address
cupy.cuda.Stream.ptds.synchronize()
"""
    passes(CUPY + script, CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1")
