"""The soak for PyTorch: `PYTHONPATH=tests python tests/pytorch/soak_torch.py [CELLS [RANKS]]`."""

import faulthandler
import random
import sys
from collections import Counter

from soak import HANG_SECONDS, run_cell
from torch_programs import MODELS, PRELUDE, assert_healthy

import hvdnb

SETUP = f"""{PRELUDE}
import psutil
{MODELS["fsdp"]}
pairs = {{"fsdp": (model, optimizer)}}
{MODELS["ddp"]}
pairs["ddp"] = model, optimizer
outer, t = dist.new_group([0, n - 1]), torch.zeros(3)
def go(kind, steps, fault=lambda place: None):
    train(*pairs[kind], steps_of(pairs[kind][1]) + steps, fault)
go("ddp", 2); go("fsdp", 2)"""
OPERATIONS = [
    "dist.all_reduce(t)",
    "dist.broadcast(t, 0)",
    "dist.all_gather_object([None] * n, r)",
    "dist.barrier(); r in (0, n - 1) and dist.all_reduce(t, group=outer)",
    "dist.send(t, r + 1) if r % 2 == 0 else dist.recv(t, r - 1)",
]
STEPS = "hvdnb.check_sync(pairs['ddp'][0]); tuple(steps_of(each) for _, each in pairs.values())"
HELD = "psutil.Process().num_threads(), psutil.Process().num_fds()"


def draw(dice, size):
    """A kind of fault, its cell, and words that the error must hold."""
    rank, step, kind = dice.randrange(size), dice.randrange(12), dice.choice(list(MODELS))
    operation, place = dice.choice(OPERATIONS), dice.choice(["before", "forward", "backward"])
    raising = f"for i in range(12):\n    1 / ((r, i) != ({rank}, {step}))\n    {operation}"
    fault = f"go({kind!r}, 3, lambda place: 1 / ((r, place) != ({rank}, {place!r})))"
    cells = [
        (5, "raise", raising, f"rank {rank} failed"),
        (5, "raise in a step", fault, f"rank {rank} failed"),
        (3, "interrupt", f"while True: {operation}", "keep their variables"),
        (4, "interrupt in a step", f"go({kind!r}, 10**9)", "keep their variables"),
        (1, "uneven steps", f"go({kind!r}, 2 + (r == {rank}))", "out of step"),
        (2, "clean", f"go({kind!r}, 3)", None),
    ]
    return dice.choices(cells, [cell[0] for cell in cells])[0][1:]


def soak(cluster, cells, seed=0):
    """Returns the longest wait for the prompt, by the kind of fault."""
    dice, longest = random.Random(seed), Counter()
    cluster.run(SETUP)
    # A worker's thread opens a socket when it first sends an event: of output, or of a stall.
    run_cell(cluster, "print(r); time.sleep(0.3); r or dist.barrier()", None)
    held = cluster.run(HELD)
    for number in range(cells):
        kind, source, words = draw(dice, cluster.size)
        delay = dice.uniform(0.05, 0.4) if "interrupt" in kind else None
        message, seconds = run_cell(cluster, source, delay)
        context = f"cell {number} (seed {seed}, {cluster.size} ranks):\n{source}\ngave: {message}"
        assert message is None if words is None else words in (message or ""), context
        assert (message or "").count(" failed:") <= 1 and seconds < HANG_SECONDS, context
        assert_healthy(cluster)
        assert len(set(cluster.run(STEPS))) == 1, context
        longest[kind] = max(longest[kind], seconds)
    assert (now := cluster.run(HELD)) == held, (held, now)
    return longest


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 500
    for workers in list(map(int, sys.argv[2:])) or (2, 4):
        faulthandler.dump_traceback_later(5 * count + HANG_SECONDS, exit=True)
        with hvdnb.Cluster(workers=workers, framework="torch") as started:
            waits = soak(started, count)
        print(f"{workers} ranks: {count} cells passed, with no more threads or descriptors")
        for name, seconds in sorted(waits.items()):
            print(f"  {name:<20} prompt back within {seconds:.2f} s", flush=True)
