"""Graph trees and MemPools."""

import ctypes
import gc
import subprocess

import pytest

MEBI = 1 << 20

USERS_ALLOCATOR = """
#include <dlfcn.h>
template <class... Arguments> int nccl(const char* name, Arguments... arguments) {
    return ((int (*)(Arguments...))dlsym(dlopen("libnccl.so.2", RTLD_NOW), name))(arguments...);
}
extern "C" {
long held = 0;
void* take(long bytes) { void* start = 0; return nccl("ncclMemAlloc", &start, bytes) ? 0 : (held += bytes, start); }
void give(void* start, long bytes) { held -= bytes; nccl("ncclMemFree", start); }
}
"""


def test_a_graph_tree_that_branches_after_a_replay_keeps_its_live_tensors(torch):
    def compiled(function):
        return torch.compile(function, mode="reduce-overhead", dynamic=False)

    trunk, branches = (lambda x: (x.sin() + 1, x.cos())), (lambda x: x * 2 + x.sum(0), lambda x: x.exp() - x.mean(0))
    fast_trunk, fast_branches = compiled(trunk), [compiled(branch) for branch in branches]
    for turn in (0, 0, 0, 0, 1, 1, 1, 0, 1):
        torch.compiler.cudagraph_mark_step_begin()
        source = torch.rand(2048, 2048, device="cuda")
        first, kept = fast_trunk(source)
        result = fast_branches[turn](first)
        torch.cuda.empty_cache()
        torch.testing.assert_close((kept, result), (source.cos(), branches[turn](trunk(source)[0])))
    assert torch._inductor.cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0
    del first, kept, result
    torch.compiler.reset()


def test_a_mem_pool_keeps_its_memory_apart_and_gives_it_back(torch):
    gc.collect()
    torch.cuda.empty_cache()
    held, pool = torch.cuda.memory_reserved(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        address = torch.ones(16 * MEBI, device="cuda").data_ptr()
    torch.cuda.empty_cache()
    assert torch.ones(16 * MEBI, device="cuda").data_ptr() != address
    assert sum(segment["total_size"] for segment in pool.snapshot()) == 64 * MEBI
    del pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == held


@pytest.fixture
def nccl(torch):
    distributed, device = torch.distributed, torch.device("cuda", 0)
    distributed.init_process_group("nccl", rank=0, world_size=1, store=distributed.HashStore(), device_id=device)
    yield distributed.group.WORLD._get_backend(device)
    distributed.destroy_process_group()


def test_a_mem_pool_takes_its_segments_from_nccl_which_registers_them(torch, nccl, tmp_path):
    (tmp_path / "own.cpp").write_text(USERS_ALLOCATOR)
    subprocess.run(["c++", "-shared", "-fPIC", "own.cpp", "-o", "own.so"], cwd=tmp_path, check=True)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(str(tmp_path / "own.so"), "take", "give")
    held = ctypes.c_long.in_dll(ctypes.CDLL(tmp_path / "own.so"), "held")
    pool, allocated = torch.cuda.MemPool(allocator.allocator()), torch.cuda.memory_allocated()
    with torch.cuda.use_mem_pool(pool):
        ones = torch.ones(8 * MEBI, device="cuda")
    assert held.value == 32 * MEBI == torch.cuda.memory_allocated() - allocated
    assert [segment["address"] for segment in pool.snapshot()] == [ones.data_ptr()]
    nccl.register_mem_pool(pool)
    torch.distributed.all_reduce(ones)
    assert ones.sum() == 8 * MEBI
    nccl.deregister_mem_pool(pool)
    del ones, pool
    assert held.value == 0
