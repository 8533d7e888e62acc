import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mila_compute

MEBI = 1 << 20


@pytest.fixture
def name(torch, request):
    yield request.node.name
    mila_compute.wake()
    gc.collect()
    torch.cuda.empty_cache()


def live(name):
    return mila_compute.statistics(region=name).live


def test_a_region_takes_what_this_thread_makes_inside_it(torch, cupy, name):
    mila_compute.use_in_cupy()
    with mila_compute.region(name):
        inside = [torch.empty(MEBI, dtype=torch.uint8, device="cuda"), cupy.empty(2 * MEBI, cupy.uint8)]
        inside.append(torch.empty(0, dtype=torch.uint8, device="cuda").resize_(4 * MEBI))
        with mila_compute.region(None):
            outside = [torch.empty(MEBI, device="cuda")]
        with ThreadPoolExecutor() as threads:
            outside.append(threads.submit(torch.empty, MEBI, device="cuda").result())
    outside.append(torch.empty(MEBI, device="cuda"))
    assert live(name) == 7 * MEBI
    del inside
    assert live(name) == 0


def test_tensors_and_arrays_come_back_from_sleep(torch, cupy, name):
    mila_compute.use_in_cupy()
    with mila_compute.region(name):
        tensor, array = torch.arange(40 * MEBI, device="cuda"), cupy.arange(MEBI)
    reserved, seen = torch.cuda.memory_reserved(), []
    mila_compute.sleep(name, progress=lambda done, total: seen.append(total - done))
    assert seen[-1] == 0
    assert mila_compute.asleep(name)
    assert torch.cuda.memory_reserved() <= reserved - 328 * MEBI
    with mila_compute.region(name), pytest.raises(RuntimeError, match="asleep"):
        torch.empty(1, device="cuda")
    with mila_compute.region(name), pytest.raises(RuntimeError, match="asleep"):
        cupy.empty(1)
    with pytest.raises(ZeroDivisionError):
        mila_compute.wake(name, progress=lambda done, total: 1 / 0)
    mila_compute.wake(name)
    assert torch.equal(tensor, torch.arange(40 * MEBI, device="cuda"))
    assert (array == cupy.arange(MEBI)).all()


def test_a_limit_and_wrong_names_get_clear_errors(torch, name):
    with mila_compute.region(name):
        mila_compute.set_limit(name, 8 * MEBI)
        with pytest.raises(torch.OutOfMemoryError, match=name):
            torch.empty(4 * MEBI, device="cuda")
        kept = torch.ones(MEBI, device="cuda")
    mila_compute.sleep(name)
    mila_compute.set_limit(name, MEBI)
    with pytest.raises(MemoryError, match=name):
        mila_compute.wake(name)
    mila_compute.set_limit(name, None)
    mila_compute.wake(name)
    assert kept.all()
    with pytest.raises(ValueError, match="no region 'misspelt'"):
        mila_compute.sleep("misspelt")


def test_one_models_graph_runs_while_the_other_sleeps(torch):
    code = """
import torch, mila_compute
mila_compute.use_in_pytorch()
models = {}
for name in "ab":
    with mila_compute.region(name), torch.no_grad():
        layer, given = torch.nn.Linear(1024, 1024, device="cuda"), torch.randn(64, 1024, device="cuda")
        wanted, graph = (layer(given) @ layer.weight).cpu(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = layer(given) @ layer.weight + 0 * torch.rand_like(given)
    models[name] = layer, given, graph, result, wanted
    mila_compute.sleep(name)
for name in "bab":
    mila_compute.wake(name)
    layer, given, graph, result, wanted = models[name]
    result.zero_()
    mila_compute.sleep()
    assert torch.cuda.memory_reserved() == 0
    mila_compute.wake()
    graph.replay()
    assert torch.allclose(result.cpu(), wanted, atol=1e-3)
    assert torch.allclose((layer(given) @ layer.weight).cpu(), wanted, atol=1e-3)
    mila_compute.sleep(name)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_scenario32_tensors_go_both_ways_between_processes_with_either_allocator(torch):
    job, pairs = Path(__file__).with_name("sharing_job.py"), [("mila", "mila"), ("mila", "stock"), ("stock", "mila")]
    runs = [subprocess.Popen([sys.executable, job, *pair]) for pair in pairs]
    assert [run.wait() for run in runs] == [0, 0, 0]
