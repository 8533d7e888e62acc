"""Runs real models under the allocator that the argument names, with deterministic settings."""

import contextlib
import gc
import json
import os
import statistics
import sys
import time
import zlib
from collections.abc import Callable

import torch
import torchvision
import transformers as hf

Step = Callable[[int, int], torch.Tensor]  # From a batch size and a step's number to its result.
CAP = 12 << 30
STEPS = 8


def llama() -> torch.nn.Module:
    config = hf.LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=12, num_attention_heads=16)
    model: torch.nn.Module = hf.LlamaForCausalLM(config)
    return model


def trainer(model: torch.nn.Module, loss: Callable[[int, int], torch.Tensor]) -> Step:
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(batch: int, number: int) -> torch.Tensor:
        optimiser.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            value = loss(batch, number)
        torch.autograd.backward(value)
        optimiser.step()
        return value.detach()

    return step


def finetuning() -> Step:
    model = llama()

    def loss(batch: int, number: int) -> torch.Tensor:
        ids = torch.randint(32000, (batch, (384, 128, 512, 200)[number % 4]))
        return torch.as_tensor(model(input_ids=ids, labels=ids).loss)

    return trainer(model, loss)


def convolutions() -> Step:
    model = torchvision.models.resnet50()

    def loss(batch: int, number: int) -> torch.Tensor:
        side = (192, 160, 224, 176)[number % 4]
        return torch.as_tensor(model(torch.randn(batch, 3, side, side))).float().square().mean()

    return trainer(model, loss)


def generation() -> Step:
    model = llama().to(torch.bfloat16).eval()

    @torch.no_grad()
    def step(batch: int, number: int) -> torch.Tensor:
        ids, cache, made = torch.randint(32000, (batch, (300, 100, 700, 450)[number % 4])), None, []
        for _ in range(6):
            out = model(input_ids=ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            ids, cache = out.logits.argmax(-1), out.past_key_values
            made.append(ids)
        return torch.cat(made)

    return step


def largest_batch(step: Step, fits: int) -> int:
    """Bisect under the cap, with the two largest shapes."""
    too_large = 8 * fits
    torch.cuda.set_per_process_memory_fraction(CAP / torch.cuda.get_device_properties(0).total_memory)
    fits = 0
    while too_large - fits > 1:
        batch, before = (fits + too_large) // 2, fits
        gc.collect()
        torch.cuda.empty_cache()
        with contextlib.suppress(torch.OutOfMemoryError):
            for number in (0, 2):
                step(batch, number)
            fits = batch
        too_large = too_large if fits != before else batch
    torch.cuda.set_per_process_memory_fraction(1.0)
    return fits


def measure(name: str, step: Step, batch: int) -> None:
    seconds, checksum = [], 0
    for number in range(3 * STEPS):
        start = time.perf_counter()
        checksum = zlib.crc32(step(batch, number).cpu().numpy().tobytes(), checksum)
        seconds.append(time.perf_counter() - start)
    rounds = [statistics.mean(seconds[at : at + 4]) for at in range(4, len(seconds), 4)]
    for table, value in {
        "PyTorch results, checksum": checksum,
        "PyTorch step, ms": 1e3 * statistics.median(rounds),
        "PyTorch reserved over allocated": torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated(),
        "PyTorch largest batch in 12 GiB": largest_batch(step, batch),
    }.items():
        print(json.dumps([table, name, sys.argv[1], value]), flush=True)


def main() -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if sys.argv[1] == "Mila":
        import mila_compute

        mila_compute.use_in_pytorch()
    torch.use_deterministic_algorithms(True)
    torch.set_default_device("cuda")
    for build, batch in ((finetuning, 16), (generation, 64), (convolutions, 128)):
        torch.manual_seed(0)
        measure(build.__name__, build(), batch)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    main()
