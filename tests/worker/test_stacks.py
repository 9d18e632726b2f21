"""Reading the main thread's stack from another thread, while it runs."""

import gc
import subprocess
import sys

import pytest

from hvdnb.worker import stacks

# Collections come all the time, and let other threads run, as TensorFlow's finalisers
# do. Unguarded, Python 3.11 crashes in the first case and deadlocks in the second.
PROGRAM = """
import gc, random, sys, threading, time
from hvdnb.worker import stacks

def let_others_run(phase, info):
    if threading.current_thread() is watcher and random.random() < 0.05:
        time.sleep(0.0003)

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0.0001)

def calls():
    descend(900)
    time.sleep(0.0001)

def threads():
    thread = threading.Thread(target=descend, args=(3,))
    thread.start()
    thread.join()

def watch():
    for _ in range(500):
        seen.append(stacks.main_frames())
        time.sleep(0.0001)

random.seed(0)
seen, watcher = [], threading.Thread(target=watch)
gc.callbacks.append(let_others_run)
gc.set_threshold(1, 10**6, 10**6)
watcher.start()
while watcher.is_alive():
    globals()[sys.argv[1]]()
print(len(seen), gc.get_threshold()[0])
"""


@pytest.mark.parametrize("work", ["calls", "threads"])
def test_a_collection_neither_crashes_nor_hangs_the_reader(work):
    command = [sys.executable, "-c", PROGRAM, work]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (0, "500 1\n"), ended.stderr


def test_a_cells_own_choice_about_collection_stays():
    try:
        with stacks.no_garbage_collection():
            gc.disable()
        assert not gc.isenabled() and gc.get_threshold()[0] > 0
    finally:
        gc.enable()
