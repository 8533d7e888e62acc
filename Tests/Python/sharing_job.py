"""usage: sharing_job.py PARENT CHILD, each `mila` or `stock`. Tensors go both ways through torch.multiprocessing."""

import sys

import torch
import torch.multiprocessing as multiprocessing

A_WHILE = 200_000_000  # GPU cycles.
COUNT = 3_000_000


def choose(allocator):
    if allocator == "mila":
        import mila_compute

        mila_compute.use_in_pytorch()


def filled_late(value):
    tensor = torch.zeros(COUNT, device="cuda")
    torch.cuda._sleep(A_WHILE)
    return tensor.fill_(value)


def child(allocator, inbox, outbox):
    choose(allocator)
    for _ in range(2):
        received = inbox.get()
        outbox.put(received.sum().item())
        received.add_(1)
        torch.cuda.synchronize()
        del received
        outbox.put(filled_late(3)[5:])
    outbox.put(inbox.get().sum().item())
    inbox.get()


def main():
    choose(sys.argv[1])
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    process = context.Process(target=child, args=(sys.argv[2], inbox, outbox), daemon=True)
    process.start()
    for _ in range(2):
        sent = filled_late(1)
        inbox.put(sent)
        assert outbox.get(timeout=100) == COUNT
        assert outbox.get(timeout=30).sum().item() == 3 * (COUNT - 5)
        assert sent.sum().item() == 2 * COUNT
    if sys.argv[1] == "mila":
        with sys.modules["mila_compute"].region("plain", segments=True):
            sent = torch.ones(100, device="cuda"), torch.ones(7, device="cuda")
    inbox.put(sent[1])
    assert outbox.get(timeout=30) == sent[1].sum().item()
    inbox.put(None)
    process.join()
    assert process.exitcode == 0
    del sent
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


if __name__ == "__main__":
    main()
