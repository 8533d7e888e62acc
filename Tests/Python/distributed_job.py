"""Two ranks on the pool. Where they share one GPU, NCCL is told that they are two hosts."""

import os

import torch
import torch.distributed as dist

import mila_compute

MEBI = 1 << 20
rank = int(os.environ["RANK"])
mila_compute.use_in_pytorch()
if torch.cuda.device_count() == 1:
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
torch.cuda.set_device(rank % torch.cuda.device_count())
dist.init_process_group("nccl")

walls = [torch.zeros(2 * MEBI, device="cuda") for _ in range(8)][::2]
held = torch.cuda.memory_reserved()
stitched = torch.empty(8 * MEBI, device="cuda")
assert torch.cuda.memory_reserved() == held
for tensor in (stitched, walls[0]):
    dist.all_reduce(tensor.fill_(rank + 1))
    assert tensor.min().item() == tensor.max().item() == 3
    dist.broadcast(tensor.fill_(rank + 5), 1)
    assert tensor.min().item() == tensor.max().item() == 6
assert not any(wall.any() for wall in walls[1:])

torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256).cuda())
optimiser = torch.optim.SGD(model.parameters(), 20)
losses = []
for _ in range(10):
    optimiser.zero_grad()
    losses.append(model(torch.randn(512, 256, device="cuda")).square().mean())
    losses[-1].backward()
    optimiser.step()
weights = [torch.empty_like(model.module.weight) for _ in range(2)]
dist.all_gather(weights, model.module.weight.detach())
assert torch.equal(*weights)
assert losses[-1] < losses[0] / 2
print(f"rank {rank} agrees")
dist.destroy_process_group()
