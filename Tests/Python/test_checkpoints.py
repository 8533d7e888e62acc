"""Checkpoints and conversion from Python, against the safetensors library and PyTorch."""

import json
import subprocess
import sys

import pytest

import mila_compute

NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


@pytest.fixture(scope="module")
def library(torch):
    return pytest.importorskip("safetensors.torch", reason="this test needs safetensors")


def raw(torch, tensor):
    return tensor.resolve_neg().contiguous().flatten().view(torch.uint8).cpu()


def same(torch, loaded, wanted):
    assert loaded.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(raw(torch, loaded[name]), raw(torch, tensor)), name


def model(torch, device):
    torch.manual_seed(1)
    tensors = {name: torch.randn(301, 1234).to(getattr(torch, name)) for name in ("float32", "float64", *NARROW)}
    tensors |= {"step": torch.tensor(7), "mask": torch.rand(9) > 0.5, "empty": torch.zeros(3, 0)}
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_safetensors_library_and_ours_read_each_others_files(torch, library, tmp_path, device):
    tensors = model(torch, device)
    library.save_file(tensors, tmp_path / "theirs.safetensors")
    loaded = mila_compute.load_checkpoint(tmp_path, device)
    assert {tensor.device.type for tensor in loaded.values()} == {device}
    same(torch, loaded, tensors)

    tensors["turned"] = torch.nn.Parameter(tensors["float32"].T)
    tensors["negated"] = torch.complex(tensors["float32"], tensors["float32"])[0, 0].conj().imag  # Only by a flag.
    mila_compute.save_checkpoint(tensors, tmp_path / "ours", shard_bytes=2 << 20, metadata={"step": "7"})
    shards = set(json.loads((tmp_path / "ours/model.safetensors.index.json").read_text())["weight_map"].values())
    assert len(shards) > 2
    read = {name: tensor for shard in shards for name, tensor in library.load_file(tmp_path / "ours" / shard).items()}
    same(torch, read, tensors)


def test_a_view_of_a_weight_that_has_since_been_trained_is_saved(torch, tmp_path):
    weight = torch.nn.Parameter(torch.randn(4, 6))
    query, _, _ = weight.chunk(3, dim=1)
    with torch.no_grad():
        turned = weight.T
        weight.add_(1)
    mila_compute.save_checkpoint({"query": query, "turned": turned}, tmp_path)
    same(torch, mila_compute.load_checkpoint(tmp_path, "cpu"), {"query": weight.data[:, :2], "turned": weight.data.T})


def test_some_tensors_are_loaded_sliced_and_converted(torch, tmp_path):
    tensors, reports = model(torch, "cuda"), []
    mila_compute.save_checkpoint(tensors, tmp_path)
    loaded = mila_compute.load_checkpoint(
        tmp_path,
        dtype=torch.bfloat16,
        names=["float32", "step"],
        slices={"float32": (1, 617, 617)},
        progress=lambda done, total: reports.append(total - done),
    )
    same(torch, loaded, {"float32": tensors["float32"][:, 617:].bfloat16(), "step": tensors["step"]})
    assert reports[-1] == 0


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_load_of_several_batches_is_whole_and_in_order(torch, tmp_path, device):
    tensors = {
        f"{index:03}": torch.rand(index * 4001, dtype=(torch.half, torch.float)[index % 2]) for index in range(200)
    }
    mila_compute.save_checkpoint(tensors, tmp_path)
    loaded = mila_compute.load_checkpoint(tmp_path, device)
    same(torch, loaded, tensors)
    assert list(loaded) == list(tensors)
    assert list(mila_compute.load_checkpoint(tmp_path, device, names=["007", "002", "007"])) == ["007", "002"]


def test_bad_input_raises_what_python_would(torch, tmp_path):
    mila_compute.save_checkpoint({"a": torch.ones(4)}, tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        mila_compute.load_checkpoint(tmp_path / "absent")
    with pytest.raises(KeyError, match='no tensor "b"'):
        mila_compute.load_checkpoint(tmp_path, names=["b"])
    with pytest.raises(ValueError, match="does not lie within"):
        mila_compute.load_checkpoint(tmp_path, slices={"a": (0, 3, 2)})
    with pytest.raises(ValueError, match="negative"):
        mila_compute.load_checkpoint(tmp_path, slices={"a": (-1, 0, 2)})
    with pytest.raises(ValueError, match="complex64"):
        mila_compute.save_checkpoint({"a": torch.ones(1, dtype=torch.complex64)}, tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors: it is too short"):
        mila_compute.load_checkpoint(tmp_path)


def test_python_can_exit_while_a_daemon_thread_loads(torch, tmp_path):
    script = """if True:
        import sys, threading, time, torch, mila_compute
        mila_compute.save_checkpoint({str(index): torch.ones(4 << 20) for index in range(12)}, sys.argv[1])
        def progress(done, total):
            if done < total:
                begun.set()
                while True:
                    time.sleep(0)
        begun = threading.Event()
        load = lambda: mila_compute.load_checkpoint(sys.argv[1], "cpu", progress=progress)
        threading.Thread(target=load, daemon=True).start()
        begun.wait()
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, timeout=60)


def test_it_needs_not_our_allocator_and_follows_queued_work(torch, tmp_path):
    script = """if True:
        import sys, torch, mila_compute
        tensor = torch.zeros(1000, device="cuda").add_(0)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(300_000_000)
            tensor.add_(1)
        mila_compute.save_checkpoint({"a": tensor}, sys.argv[1])
        assert mila_compute.load_checkpoint(sys.argv[1])["a"].sum().item() == 1000
        assert torch.cuda.get_allocator_backend() == "native"
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
