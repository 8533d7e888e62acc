"""Snapshots, the profiler, statistics and failures, through PyTorch's and CuPy's own calls."""

import json
import os
import pickle
import subprocess
from pathlib import Path

import pytest

import mila_compute
from mila_compute.snapshot import convert

MEBI = 1 << 20


def test_a_snapshot_has_stacks_and_opens_in_the_viewer_and_in_replay(torch, tmp_path):
    def make_weights():
        return torch.ones(25 * MEBI, device="cuda")

    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        weights = make_weights()
        (weights + 1).sum()
        snapshot = torch.cuda.memory._snapshot()
        torch.cuda.memory._dump_snapshot(tmp_path / "a.pickle")
    finally:
        torch.cuda.memory._record_memory_history(None)
    blocks = {block["address"]: block for segment in snapshot["segments"] for block in segment["blocks"]}
    assert blocks[weights.data_ptr()]["frames"][0]["name"] == "make_weights"
    assert sum(segment["total_size"] for segment in snapshot["segments"]) == torch.cuda.memory_reserved()
    assert "total_reserved" in torch.cuda._memory_viz.segsum(snapshot)
    assert "del " in torch.cuda._memory_viz.trace(snapshot)

    (tmp_path / "a.trace").write_text("\n".join(convert(tmp_path / "a.pickle").lines) + "\n")
    replay = [Path(os.environ["MILA_PROGRAMS"], "mila-compute"), "replay", tmp_path / "a.trace", "--dry-run", "--json"]
    assert json.loads(subprocess.check_output(replay))["peak_live_bytes"] == pytest.approx(
        before + 200 * MEBI, abs=MEBI
    )


def test_the_profiler_sees_device_memory(torch):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        kept = torch.empty(MEBI, device="cuda")
    usage = {event.key: event.device_memory_usage for event in profile.key_averages()}
    assert usage["aten::empty"] == kept.nbytes


def test_figures_without_a_meaning_are_left_out_but_break_nothing(torch):
    for figures in (torch.cuda.memory_stats(), torch.accelerator.memory_stats()):
        assert "inactive_split_bytes.all.current" not in figures
        assert figures["inactive_split_bytes.all.current"] == 0
        assert figures["reserved_bytes.all.current"] == mila_compute.statistics().held
        with pytest.raises(KeyError):
            figures["no such figure"]
        assert b"mila_compute" not in pickle.dumps(figures)
    nested = torch.cuda.memory_stats_as_nested_dict()
    assert (list(nested["reserved_bytes"]), "segment" in nested, nested["segment"]["all"]["peak"]) == (
        ["all"],
        False,
        0,
    )


def test_accelerate_knows_our_failure_and_finds_a_batch_that_fits(torch):
    accelerate = pytest.importorskip("accelerate", reason="this test needs accelerate")

    @accelerate.find_executable_batch_size(starting_batch_size=64)
    def train(batch):
        return len(torch.empty(batch, 64 * MEBI, dtype=torch.uint8, device="cuda"))

    torch.cuda.set_per_process_memory_fraction(2048 * MEBI / torch.cuda.mem_get_info()[1])
    try:
        assert 16 <= train() <= 32
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_cupys_pool_tells_what_cupy_uses(torch, cupy):
    mila_compute.use_in_cupy()
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    used, total = pool.used_bytes(), pool.total_bytes()
    tensor, array = torch.empty(64 * MEBI, dtype=torch.uint8, device="cuda"), cupy.empty(100 * MEBI - 1, cupy.uint8)
    assert pool.used_bytes() == used + 100 * MEBI
    assert pool.total_bytes() == pool.used_bytes() + pool.free_bytes() <= mila_compute.statistics().held - tensor.nbytes
    del array, tensor
    assert (pool.used_bytes(), pool.free_bytes() >= 164 * MEBI, pool.n_free_blocks() > 0) == (used, True, True)
    pool.free_all_blocks()
    assert pool.total_bytes() == total
