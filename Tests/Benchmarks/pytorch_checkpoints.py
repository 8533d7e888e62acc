"""Times one way of loading or saving a checkpoint from Python, or PyTorch's converting copies."""

import argparse
import functools
import itertools
import json
import os
import random
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from checkpoint_runs import LOADING, SAVING
from disk import evict
from processes import await_turn
from pytorch_jobs import DEVICE, GIB, Job, seconds_of
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mila_compute

Tensors = dict[str, torch.Tensor]
SHARD_BYTES = 4 * GIB
TYPES = {"fp8E4M3": "float8_e4m3fn", "fp8E5M2": "float8_e5m2"}
CONVERSIONS = (
    "float32 to float16",
    "float32 to bfloat16",
    "float16 to float32",
    "bfloat16 to float16",
    "bfloat16 to fp8E4M3",
    "fp8E5M2 to bfloat16",
)


def weights(gibibytes: int, count: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Random bits, in tensors from a half to one and a half times the mean size."""
    sizes = random.Random(count)
    torch.manual_seed(count)
    for index in range(count):
        rows = int(gibibytes * GIB / count * sizes.uniform(0.5, 1.5)) // 2048
        bits = torch.randint(-(1 << 15), 1 << 15, (rows, 1024), dtype=torch.int16, device=DEVICE)
        yield f"layers.{index}.weight", bits.view(torch.bfloat16)


def shards(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.safetensors")))


def with_safetensors(backend: str) -> Callable[[Path], Tensors]:
    options = {"backend": backend} if backend else {}
    return lambda folder: {
        name: t for shard in shards(folder) for name, t in load_file(shard, DEVICE, **options).items()
    }


def with_fastsafetensors(cold: bool) -> Callable[[Path], Tensors]:
    from fastsafetensors import SafeTensorsFileLoader

    os.environ["FASTSAFETENSORS_ODIRECT"] = "1" if cold else "0"

    def load(folder: Path) -> Tensors:
        loader = SafeTensorsFileLoader(None, "cuda:0", nogds=True, max_threads=16, bbuf_size_kb=64 << 10)
        loader.add_filenames({0: shards(folder)})
        owners.append(buffer := loader.copy_files_to_device(max_copy_block_size=64 << 20))  # Or a thread takes a file.
        return {name: buffer.get_tensor(name) for name in loader.get_keys()}

    owners: list[object] = []
    return load


def with_instanttensor(backend: str | None) -> Callable[[Path], Tensors]:
    import instanttensor

    chosen = backend and instanttensor.Backend[backend]

    def load(folder: Path) -> Tensors:
        with instanttensor.safe_open(shards(folder), framework="pt", device=0, backend=chosen) as opened:
            return dict(opened.tensors())

    return load


def with_our_allocator() -> Callable[[Path], Tensors]:
    mila_compute.use_in_pytorch()
    return mila_compute.load_checkpoint


# Each is told whether the files are cold. The other loaders read past the page cache unless they are told not to.
LOADERS: dict[str, Callable[[bool], Callable[[Path], Tensors]]] = {
    "Mila Python": lambda _: mila_compute.load_checkpoint,
    "Mila Python, our allocator": lambda _: with_our_allocator(),
    "safetensors": lambda _: with_safetensors(""),
    "safetensors pread": lambda _: with_safetensors("pread"),
    "fastsafetensors": with_fastsafetensors,
    "InstantTensor": lambda cold: with_instanttensor(None if cold else "URING_BUFFERED"),
    "InstantTensor mmap": lambda _: with_instanttensor("MMAP"),
}


def on_threads(way: str, threads: int, count: int) -> Callable[[Path], Tensors]:
    """Each thread opens the checkpoint, and loads its share of the tensors."""

    def load_share(folder: Path, thread: int) -> Tensors:
        names = {f"layers.{index}.weight" for index in range(thread, count, threads)}
        if way != "safetensors":
            return mila_compute.load_checkpoint(folder, names=names)
        files = [safe_open(shard, "pt", DEVICE) for shard in shards(folder)]
        return {name: file.get_tensor(name) for file in files for name in names.intersection(file.keys())}

    def load(folder: Path) -> Tensors:
        with ThreadPoolExecutor(threads) as pool:
            shares = pool.map(load_share, [folder] * threads, range(threads))
            return {name: tensor for share in shares for name, tensor in share.items()}

    return load


def time_loading(job: Job, folder: Path, model: tuple[int, int], threads: int) -> None:
    cold = job.name.endswith("cold")
    load = LOADERS[job.allocator](cold) if threads == 1 else on_threads(job.allocator, threads, model[1])
    loaded = Tensors()
    torch.ones(1, device=DEVICE).item()
    await_turn()
    if cold:
        evict(folder)
    seconds = seconds_of(lambda: loaded.update(load(folder)))
    assert all(
        torch.equal(loaded[name].view(torch.int16), tensor.view(torch.int16)) for name, tensor in weights(*model)
    )
    job.report(LOADING, sum(tensor.nbytes for tensor in loaded.values()) / 1e9 / seconds)


def save_with_safetensors(tensors: Tensors, folder: Path) -> None:
    folder.mkdir(parents=True)
    count = max(round(sum(tensor.nbytes for tensor in tensors.values()) / SHARD_BYTES), 1)
    for shard in range(count):
        save_file(dict(itertools.islice(tensors.items(), shard, None, count)), folder / f"{shard}.safetensors")


def time_saving(job: Job, folder: Path, model: tuple[int, int], threads: int) -> None:
    """Each thread saves its share in a folder of its own.

    safetensors does not wait for the disk, so it is timed both without that and with it.
    """
    ours = job.allocator != "safetensors"
    save = functools.partial(mila_compute.save_checkpoint, shard_bytes=SHARD_BYTES) if ours else save_with_safetensors
    tensors = list(weights(*model))
    gigabytes = sum(tensor.nbytes for _, tensor in tensors) / 1e9
    shares = [dict(tensors[thread::threads]) for thread in range(threads)]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(threads) as pool:
        seconds = seconds_of(lambda: list(pool.map(save, shares, (folder / str(n) for n in range(threads)))))
    job.report(SAVING, gigabytes / seconds)
    if not ours:
        Job(job.name, "safetensors, to the disk").report(SAVING, gigabytes / (seconds + seconds_of(os.sync)))


def time_conversions() -> None:
    for device, count, pair in itertools.product(("cpu", DEVICE), (4 << 10, 1 << 20, 256 << 20), CONVERSIONS):
        source, target = (getattr(torch, TYPES.get(name, name)) for name in pair.split(" to "))
        before = torch.randn(min(count, 1 << 20), device=device).repeat(max(count >> 20, 1)).to(source)
        after = torch.empty_like(before, dtype=target)
        calls = min(max(((256 if device == "cpu" else 4096) << 20) // count, 1), 2000)
        times = [seconds_of(lambda: [after.copy_(before) for _ in range(calls)]) for _ in range(6)]  # noqa: B023
        table = f"converting on the {'host' if device == 'cpu' else 'device'}, us"
        print(json.dumps([table, f"{count} {pair}", "PyTorch", 1e6 * statistics.median(times[1:]) / calls]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("load", "save", "conversions"))
    parser.add_argument("--way", help=f"one of {list(LOADERS)}")
    parser.add_argument("--row", help="the name under which to report; one that ends in 'cold' empties the cache first")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--model", nargs=2, type=int, help="its GiB and its tensors")
    parser.add_argument("--threads", type=int, default=1, help="how many share the work")
    arguments = parser.parse_args()
    if arguments.action == "conversions":
        time_conversions()
    elif arguments.action == "load":
        time_loading(Job(arguments.row, arguments.way), arguments.folder, arguments.model, arguments.threads)
    else:
        time_saving(Job(arguments.row, arguments.way), arguments.folder, arguments.model, arguments.threads)
    os._exit(0)


if __name__ == "__main__":
    main()
