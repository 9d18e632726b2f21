"""The trials with PyTorch."""

PREPARE = """
import copy, torch, torch.distributed as dist
device = "cuda" if torch.cuda.is_available() else "cpu"
kept = torch.tensor([1.0, 2.0], device=device)
is_last = hvd.rank() == hvd.size() - 1
torch.cuda.get_device_name() if device == "cuda" else None
"""
SUM = """
dist.all_reduce(part := kept * (hvd.rank() + 1))
torch.testing.assert_close(part, kept * sum(range(hvd.size() + 1)))
"""
FIT = """
torch.manual_seed(0)
x, y = torch.randn(9, 8 * hvd.size(), 6).to(device), torch.randn(9, 8 * hvd.size(), 1).to(device)
layers = torch.nn.Linear(6, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)
alone = torch.nn.Sequential(*layers).to(device)
together = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
for model, own in (together, slice(hvd.rank(), None, hvd.size())), (alone, slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for inputs, targets in zip(x[:, own], y[:, own]):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
hvdnb.check_sync(together)
torch.testing.assert_close([*together.parameters()], [*alone.parameters()], atol=1e-4, rtol=0)
"""
RAISE = """
if is_last:
    raise ZeroDivisionError
dist.all_reduce(kept.clone())
"""
LOOP = """
large = torch.zeros(2**22, device=device)
while True:
    dist.all_reduce(large)
"""
OUT_OF_MEMORY = """
if is_last:
    torch.empty(2**48, device=device)
dist.all_reduce(kept.clone())
"""
