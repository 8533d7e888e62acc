import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mila_compute

MEBI = 1 << 20
A_WHILE = 400_000_000  # GPU cycles.


@pytest.fixture(autouse=True)
def empty_pool(torch):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def block(torch, mebibytes, value=0):
    return torch.full((mebibytes * MEBI,), value, dtype=torch.uint8, device="cuda")


def test_it_is_refused_after_the_first_use_of_cuda():
    code = "import torch, mila_compute; torch.ones(1, device='cuda'); mila_compute.use_in_pytorch()"
    assert "already used CUDA" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_statistics_and_empty_cache_are_the_pools(torch):
    live, held = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    tensor = block(torch, 100)
    assert torch.cuda.get_allocator_backend() == "mila_compute"
    assert torch.cuda.memory_allocated() == live + 100 * MEBI
    assert torch.cuda.memory_stats()["requested_bytes.all.current"] == mila_compute.statistics().live
    del tensor
    assert torch.cuda.max_memory_allocated() == live + 100 * MEBI
    assert torch.cuda.memory_reserved() > held
    assert "Allocated memory" in torch.cuda.memory_summary()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == held


def test_scenario33_record_stream_keeps_a_tensor_for_its_other_stream(torch):
    side = torch.cuda.Stream()
    result, source = block(torch, 64), block(torch, 64, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(A_WHILE)
        result.copy_(source)
    source.record_stream(side)
    del source
    others = [block(torch, 64, 2) for _ in range(3)]
    torch.cuda.synchronize()
    assert result.max().item() == 1 < others[0][0].item()


def test_scenario33_a_graph_keeps_its_memory_until_it_is_gone(torch):
    source = block(torch, 32, 1)
    held = torch.cuda.memory_reserved()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (source + 1) * 3 + 1
    torch.cuda.empty_cache()
    others = [block(torch, 32, 9) for _ in range(4)]
    source.fill_(2)
    graph.replay()
    assert result.min().item() == result.max().item() == 10
    assert all(other.min().item() == other.max().item() == 9 for other in others)
    del graph, result, others
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= held + 2 * MEBI


def test_scenario33_graphs_that_share_a_pool_share_their_temporaries(torch):
    source = block(torch, 64, 1)
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    pool = torch.cuda.graph_pool_handle()
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(8)], []
    for factor, graph in enumerate(graphs):
        with torch.cuda.graph(graph, pool=pool):
            results.append((source * factor).max())
    assert torch.cuda.memory_reserved() < held + 128 * MEBI
    del graphs[0]
    torch.cuda.empty_cache()
    other = block(torch, 64, 9)
    for graph in graphs:
        graph.replay()
    assert [result.item() for result in results[1:]] == list(range(1, 8))
    assert other.min().item() == other.max().item() == 9
    del graph, graphs, results, other
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= held + 2 * MEBI


def test_scenario33_a_graph_replays_while_another_thread_waits_for_its_stream(torch):
    source, stream, graph = block(torch, 1, 1), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source + 1

    def replay():
        with torch.cuda.stream(stream):
            for _ in range(50_000):
                graph.replay()

    with ThreadPoolExecutor(1) as other:
        replaying = other.submit(replay)
        while not replaying.done():
            stream.synchronize()
        replaying.result()
    stream.synchronize()
    assert result.min().item() == 2


def test_scenario33_graphed_training_matches_eager_training(torch):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)).cuda()
    inputs = torch.randn(16, 64, device="cuda")
    wanted = torch.autograd.grad(model(inputs).sum(), model[0].weight)[0]
    graphed = torch.cuda.make_graphed_callables(model, (torch.randn_like(inputs),))
    torch.cuda.empty_cache()
    graphed(inputs).sum().backward()
    torch.testing.assert_close(model[0].weight.grad, wanted)


def test_scenario33_running_out_raises_pytorchs_error_and_goes_on(torch):
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.01)
        with pytest.raises(torch.OutOfMemoryError, match=r"out of memory.*requested"):
            block(torch, 4096)
        assert torch.cuda.memory_stats()["num_ooms"] == 1
        assert block(torch, 16, 5)[-1].item() == 5
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_cupy_gets_what_pytorch_has_freed(torch, cupy):
    mila_compute.use_in_cupy()
    block(torch, 512)
    torch.cuda.synchronize()
    before = mila_compute.statistics()
    array = cupy.ones(500 * MEBI, cupy.uint8)
    assert mila_compute.statistics().held == before.held
    assert mila_compute.statistics().live == before.live + array.nbytes
    assert array[-1] == 1
    del array
    assert mila_compute.statistics().live == before.live
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(1 << 44, cupy.uint8)


def test_a_cupy_array_outlives_its_stream_and_its_thread(cupy):
    mila_compute.use_in_cupy()
    before = mila_compute.statistics().live

    def make():
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.full(MEBI, 7, cupy.uint8)
            stream.synchronize()
        return array, weakref.ref(stream)

    with ThreadPoolExecutor() as threads:
        array, stream = threads.submit(make).result()
    assert array.min() == 7
    assert cupy.empty(0).size == 0
    del array
    assert stream() is None
    assert mila_compute.statistics().live == before
    with pytest.raises(OverflowError):
        cupy.cuda.alloc(-1)


def test_cupy_arrays_let_a_python_callback_run_while_the_driver_waits_for_it(cupy):
    script = """
import threading, time, cupy, mila_compute
mila_compute.use_in_cupy()
held = cupy.cuda.Stream(non_blocking=True)
with cupy.cuda.Stream(non_blocking=True):
    for warm_calls in (1, 1000):
        assert all(cupy.empty(9).size for _ in range(warm_calls))
        plain = cupy.cuda.runtime.malloc(64 << 20)
        held.launch_host_func(time.sleep, 0.5)
        freeing = threading.Thread(target=cupy.cuda.runtime.free, args=(plain,))
        freeing.start()
        time.sleep(0.1)
        assert freeing.is_alive()
        while freeing.is_alive():
            cupy.empty(9)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_python_exits_while_a_daemon_thread_makes_cupy_arrays(cupy):
    script = (
        "import threading, time, cupy, mila_compute; mila_compute.use_in_cupy(); kept = cupy.empty(9); "
        "threading.Thread(target=lambda: all(cupy.empty(9).size for _ in iter(int, 1)), daemon=True).start(); "
        "time.sleep(0.2)"
    )
    for trace in ("", os.devnull):  # While recording, each call gives up Python's lock.
        environment = os.environ | {"MILA_COMPUTE_TRACE": trace}
        subprocess.run([sys.executable, "-c", script], check=True, timeout=60, env=environment)


def test_a_cupy_graph_keeps_its_memory(cupy):
    mila_compute.use_in_cupy()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        source = cupy.ones(MEBI)
        result = (source + 1) * 3
        stream.begin_capture()
        result = (source + 1) * 3
        graph = stream.end_capture()
        mila_compute.trim()
        other = cupy.zeros(MEBI)
        graph.launch()
        assert (result.min(), other.max()) == (6, 0)


def test_nccl_and_ddp_accept_pooled_and_stitched_memory():
    job = Path(__file__).with_name("distributed_job.py")
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", job]
    assert subprocess.check_output(launch, text=True, timeout=120).count("agrees") == 2
