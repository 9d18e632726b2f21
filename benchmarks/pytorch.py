"""DDP on hvdnb's workers, beside `torchrun` with gloo and beside ranks that do not communicate."""

import argparse
import os
import subprocess
import sys
import time
from statistics import median

from kernel import ratio

import hvdnb
from hvdnb.config.values import format_table
from hvdnb.system.ports import free_port

MODELS = "wide-conv", "deep-conv", "dense"
# The same text runs under both. `speed` gives the samples a second of all ranks.
PROGRAM = """
import time, torch, torch.distributed as dist
from hvdnb.tools.bench import torch_models
from hvdnb.tools.bench.workload import Workload
dist.init_process_group("gloo")

def speed(name, wraps, seconds=2.0):
    model = torch_models.build(workload := Workload(name))
    model = torch.nn.parallel.DistributedDataParallel(model) if wraps else model
    step = torch_models.training_step(model, *torch_models.random_batch(workload, 64))
    def time_of(steps):
        dist.barrier(); began = time.perf_counter()
        for _ in range(steps): step()
        dist.all_reduce(taken := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
        return taken.item()
    time_of(5)
    steps = int(seconds * 10 / time_of(10)) + 1
    return steps * 64 * dist.get_world_size() / time_of(steps)
"""


def under_torchrun() -> list[float]:
    program = f"{PROGRAM}\nspeeds = [speed(name, True) for name in {MODELS}]\n"
    program += "if dist.get_rank() == 0: print(*speeds)\ndist.destroy_process_group()"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port('127.0.0.1', None)}"]
    done = subprocess.run(
        [*command, sys.executable, "-c", program],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        check=True,
    )
    return [float(word) for word in done.stdout.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, began = parser.parse_args().repeats, time.perf_counter()
    theirs, ours, alone = [], [], []
    with hvdnb.Cluster(workers=2, gpus="none", framework="torch", no_drift_check=True) as cluster:
        print(f"The start took {time.perf_counter() - began:.1f} s.", flush=True)
        cluster.run(PROGRAM)
        for _ in range(repeats):
            theirs.append(under_torchrun())
            pairs = cluster.run(f"[(speed(name, True), speed(name, False)) for name in {MODELS}]")
            ours.append([wrapped for wrapped, _ in pairs[0]])
            alone.append([plain for _, plain in pairs[0]])
    table = [("samples/s", "hvdnb", "against torchrun", "against no communication")]
    for column, name in enumerate(MODELS):
        own, gloo, limit = ([row[column] for row in rows] for rows in (ours, theirs, alone))
        table.append((name, f"{median(own):,.0f}", ratio(own, gloo), ratio(own, limit)))
    print(format_table(table))


if __name__ == "__main__":
    main()
