"""Cells that the tests of the PyTorch back end share."""

PRELUDE = """
import copy, os, time, numpy as np, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset
r, n, kept = hvd.rank(), hvd.size(), "kept"
x = torch.randn(24, 24, 6, generator=torch.Generator().manual_seed(0)); y = x.sum(2, keepdim=True).sin()

def make():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))

def steps_of(optimizer):
    return int(next(iter(optimizer.state.values()), {"step": 0})["step"])

def train(model, optimizer, until, fault=lambda place: None):
    for step in range(steps_of(optimizer), until):
        own = slice(hvd.rank(), None, hvd.size())
        fault("before")
        loss = nn.functional.mse_loss(model(x[step % 24, own]), y[step % 24, own])
        fault("forward")
        loss.backward()
        fault("backward")
        optimizer.step(None)  # As wrappers call it.
        optimizer.zero_grad()  # Last, so that a gradient which a fault has left would count.

def distance(model, optimizer):
    "From one process after as many steps."
    alone = make(); own = torch.optim.Adam(alone.parameters(), 0.01)
    for step in range(steps_of(optimizer)):
        own.zero_grad(); nn.functional.mse_loss(alone(x[step % 24]), y[step % 24]).backward(); own.step()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return max((p - q).abs().max().item() for p, q in zip(whole, alone.parameters(), strict=True))
"""
ADAM = "\noptimizer = torch.optim.Adam(model.parameters(), 0.01)"
MODELS = {
    "ddp": "net = make(); model = DDP(net, bucket_cap_mb=0.0001)" + ADAM,
    "fsdp": """
from torch.distributed.fsdp import fully_shard
model = net = make()
for layer in model[0], model[2], model[4], model: fully_shard(layer)"""
    + ADAM,
}
# The ranks do not compare the models that they train alone.
DISTANCE = "hvdnb.check_sync(model); steps_of(optimizer), distance(model, optimizer)"


def assert_as_one_process(cluster, steps=None):
    found = cluster.run(DISTANCE)
    assert {taken for taken, _ in found} == {found[0][0] if steps is None else steps}
    assert max(distance for _, distance in found) < 1e-5


def assert_healthy(cluster):
    total = "t = torch.tensor([r + 10.0]); dist.all_reduce(t); kept, t.item()"
    size = cluster.size
    assert cluster.run(total) == [("kept", 10 * size + size * (size - 1) / 2)] * size
