"""Runs one feature of PyTorch or Hugging Face under one allocator, and reports its results, time and memory."""

import argparse
import ctypes
import gc
import math
import os
import random
import tempfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from processes import await_turn
from pytorch_jobs import DEVICE, GIB, Job, empty_cache, layer, noise, seconds_of
from torch import nn

MIB = 1 << 20
Round = Callable[[], torch.Tensor]  # The same work each time. It returns what must agree between allocators.


def training(forward: Callable[[torch.Tensor], torch.Tensor], model: nn.Module, shapes: list[tuple[int, ...]]) -> Round:
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step(shape: tuple[int, ...]) -> torch.Tensor:
        loss = forward(noise(*shape)).float().square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return lambda: torch.stack([step(shape) for shape in shapes])


def compiled(mode: str) -> Round:
    """Without attention, whose many shapes of product would take minutes to tune."""
    model = nn.Sequential(*(layer(1024).get_submodule("feed") for _ in range(4)))
    return training(torch.compile(model, mode=mode), model, [(16, 512, 1024)] * 8)


def offloading() -> Round:
    """Keep the activations in pinned memory between the passes."""
    model = nn.Sequential(*(layer(1024) for _ in range(4)))

    def forward(batch: torch.Tensor) -> torch.Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return torch.as_tensor(model(batch))

    return training(forward, model, [(8, length, 1024) for length in (300, 170, 410)])


def fsdp2_alone() -> Round:
    """One real rank, since the results of the fake process group are undefined."""
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("nccl", rank=0, world_size=1, store=torch.distributed.HashStore())
    model = nn.Sequential(*(fully_shard(layer(2048)) for _ in range(4)))
    return training(fully_shard(model), model, [(8, length, 2048) for length in (512, 300, 400)])


def small_llama() -> nn.Module:
    import transformers as hf

    config = hf.LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=2, num_attention_heads=16)
    with torch.device(DEVICE):
        model: nn.Module = hf.LlamaForCausalLM(config).to(torch.bfloat16)
    return model


def static_cache() -> Round:
    """Generate as Hugging Face does with a static cache: compiled, and with CUDA graphs."""
    generate, prompts = small_llama().eval().generate, torch.randint(32000, (16, 200), device=DEVICE)
    return partial(generate, prompts, min_new_tokens=64, max_new_tokens=64, cache_implementation="static")


def trainer(steps: int) -> Round:
    """Hugging Face's Trainer, whose loader pins batches of random lengths. It empties the cache as it starts."""
    import transformers as hf

    lengths, model = random.Random(0), small_llama()
    batches = [torch.randint(32000, (16, lengths.randint(128, 512))) for _ in range(steps)]
    settings = hf.TrainingArguments(
        tempfile.mkdtemp(), per_device_train_batch_size=1, num_train_epochs=1, save_strategy="no", disable_tqdm=True
    )
    job = hf.Trainer(model, settings, lambda one: {"input_ids": one[0], "labels": one[0]}, batches)
    job.remove_callback(hf.PrinterCallback)
    return lambda: torch.tensor(job.train().training_loss)


def graphs() -> Round:
    """Capture a model for 28 sizes of batch in one pool, as servers do, and replay the largest."""
    model = nn.Sequential(*(layer(2048) for _ in range(4)), nn.Linear(2048, 32000, device=DEVICE).bfloat16())
    sizes, inputs, stream = [*range(200, 0, -8), 4, 2, 1], noise(200, 32, 2048), torch.cuda.Stream()
    outputs = torch.zeros(200, 32, dtype=torch.long, device=DEVICE)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.no_grad():
        for size in sizes:
            model(inputs[:size]).argmax(-1)
    made: list[torch.cuda.CUDAGraph] = []

    @torch.no_grad()
    def capture_all() -> torch.Tensor:
        made.clear()
        pool = torch.cuda.graph_pool_handle()
        for size in sizes:
            made.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(made[-1], pool=pool, stream=stream):
                outputs[:size] = model(inputs[:size]).argmax(-1)
        made[0].replay()
        return outputs

    return capture_all


def graph_bytes() -> int:
    """Return the most that CUDA has reserved for graphs' own allocations, which PyTorch's figures leave out."""
    most_reserved, value = 3, ctypes.c_uint64()  # CU_GRAPH_MEM_ATTR_RESERVED_MEM_HIGH
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetGraphMemAttribute(0, most_reserved, ctypes.byref(value)) == 0
    return value.value


def measure(job: Job, work: Round, rounds: int) -> None:
    results = [work().clone() for _ in range(min(rounds, 3))]  # Graph trees warm up, record, and then replay.
    empty_cache()
    await_turn()
    torch.cuda.reset_peak_memory_stats()
    seconds = [seconds_of(lambda: results.append(work().clone())) for _ in range(rounds)]
    job.report("PyTorch results, checksum", zlib.crc32(torch.stack(results).cpu().numpy().tobytes()))
    job.report("PyTorch round, ms", 1e3 * min(seconds))
    job.report("PyTorch reserved, MiB", (torch.cuda.max_memory_reserved() + graph_bytes()) / MIB)


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def pin(job: Job, total: int, least: int, most: int) -> None:
    """Pin tensors with as many sizes in each doubling, and see what the process then holds."""
    shapes, sizes = random.Random(1), list[int]()
    while sum(sizes) < total:
        sizes.append(int(2 ** shapes.uniform(math.log2(least), math.log2(most))))
    torch.empty(1, pin_memory=True).to(DEVICE)
    await_turn()
    before, tensors = resident_bytes(), list[torch.Tensor]()
    seconds = seconds_of(
        lambda: tensors.extend(torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes)
    )
    held = max(resident_bytes() - before, torch.cuda.host_memory_stats()["allocated_bytes.current"])
    job.report("PyTorch pinning, ms", 1e3 * seconds)
    job.report("PyTorch pinned over asked", held / sum(sizes))
    target = torch.empty(most, dtype=torch.uint8, device=DEVICE)
    seconds = seconds_of(lambda: [target[: len(each)].copy_(each, non_blocking=True) for each in tensors])
    job.report("PyTorch pinned to device, GB/s", sum(sizes) / seconds / 1e9)


FEATURES: dict[str, Callable[[], Round]] = {
    **{f"compile {mode}": partial(compiled, mode) for mode in ("default", "reduce-overhead", "max-autotune")},
    **{f"trainer, {steps} steps": partial(trainer, steps) for steps in (12, 96)},
    **{make.__name__: make for make in (static_cache, fsdp2_alone, offloading, graphs)},
}
PINNINGS = {
    "20 GiB in large tensors": (20 * GIB, MIB, 256 * MIB),
    "2 GiB in small tensors": (2 * GIB, MIB // 64, 4 * MIB),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocator", help="Mila, or the name under which to report PyTorch's")
    parser.add_argument("feature", choices=FEATURES | PINNINGS)
    arguments = parser.parse_args()
    if arguments.allocator == "Mila":
        import mila_compute

        mila_compute.use_in_pytorch()
    job = Job(arguments.feature, arguments.allocator)
    torch.manual_seed(0)
    for fused in ("flash", "mem_efficient", "cudnn"):  # Their gradients differ from run to run.
        getattr(torch.backends.cuda, f"enable_{fused}_sdp")(False)
    if job.name in PINNINGS:
        pin(job, *PINNINGS[job.name])
    else:
        work = FEATURES[job.name]()
        gc.freeze()  # Or a collection at each capture would walk all of PyTorch.
        measure(job, work, 2 if job.name == "trainer, 96 steps" else 5)
    os._exit(0)  # Python and PyTorch would take a second to wind down, while the next process waits.


if __name__ == "__main__":
    main()
