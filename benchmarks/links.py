"""Where a benchmark's workers run: here, or on two hosts of the test bed with a limited link."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """With --test-hosts, runs the script again on the test bed's login host, and exits."""
    parser.add_argument("--test-hosts", action="store_true", help="use tests/testbed; needs root")
    parser.add_argument("--rate", default="1gbit", help="of each test host's link, as tc takes it")
    parser.add_argument("--hosts", help=argparse.SUPPRESS)
    parser.add_argument("--ssh-args", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.hosts or not options.test_hosts:
        return options
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from testbed.hosts import NODES, Hosts

    with tempfile.TemporaryDirectory() as folder, Hosts(folder) as hosts:
        for node, cpu in zip(NODES, sorted(os.sched_getaffinity(0)), strict=False):
            hosts.start_sshd(node, [cpu])
            hosts.limit_rate(node, options.rate)
        words = [f"--hosts={':1,'.join(NODES)}:1", f"--ssh-args={shlex.join(hosts.ssh_args)}"]
        code = subprocess.call(hosts.command("login", sys.executable, *sys.argv, *words))
    sys.exit(code)


def two_workers(options: argparse.Namespace) -> dict[str, Any]:
    if options.hosts:
        return {"hosts": options.hosts, "ssh_args": options.ssh_args}
    return {"workers": 2}


@contextmanager
def confined_to(cores: Iterable[int]) -> Iterator[None]:
    """What starts inside the block has only these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
