"""Shared by tests in several folders."""

import os
import re
import signal
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

import psutil
import pytest
from jupyter_client.manager import KernelManager

# Deadlines are promised for a machine that is not running other tests at the same time.
PATIENCE = 3 if "PYTEST_XDIST_WORKER" in os.environ else 1


class TooSlow(AssertionError):
    """The one failure for which a test marked `timing_bound` runs again."""


def assert_in_time(seconds, promised):
    if seconds >= promised * PATIENCE:
        raise TooSlow(f"{seconds:.1f} s, where {promised} s are promised")


def long(*values):
    """A case that only `make test-long` runs."""
    return pytest.param(*values, marks=pytest.mark.long)


def notes(said):
    """hvdnb's lines, apart from those that a busy machine or `--xla` causes."""
    return re.findall(r"hvdnb: (?!waiting for|training runs without XLA).*", said)


def pretend_tensorflow(folder, version):
    """Writes the metadata of a release that does not exist."""
    (folder / f"tensorflow-{version}.dist-info").mkdir()
    text = f"Metadata-Version: 2.1\nName: tensorflow\nVersion: {version}\n"
    (folder / f"tensorflow-{version}.dist-info/METADATA").write_text(text)


def assert_healthy(cluster):
    """No variable is lost, and no stale tensor joins the next reduction."""
    size = cluster.size
    results = cluster.run("kept, float(hvd.allreduce(t * (r + 10), op=hvd.Sum)[0])")
    assert results == [("kept", 10 * size + size * (size - 1) / 2)] * size


@contextmanager
def interrupt_when(condition):
    """Sends this process a real SIGINT. Yields a list that receives the time of sending."""
    sent, over = [], threading.Event()

    def watch():
        while not over.wait(0.05):
            if condition():
                sent.append(time.monotonic())
                return os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sent
    finally:
        over.set()
        thread.join()


def after(seconds):
    due = time.monotonic() + seconds
    return lambda: time.monotonic() >= due


def eventually(condition, seconds):
    due = after(seconds)
    while not condition() and not due():
        time.sleep(0.05)
    return condition()


def processes_of(folder):
    """Every process of a cluster has its folder as an argument."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "status"])
        if any(str(folder) in word for word in process.info["cmdline"] or ())
        and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def listening(cluster):
    """Triples of process name, address and port."""
    return {
        (process.name(), connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port)
        for process in processes_of(folder_of(cluster))
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }


def folder_of(cluster):
    return cluster._session.runner.connection.record.folder


@dataclass
class Outcome:
    # Pairs of seconds since the request, and message.
    timed: list = field(default_factory=list)
    prompts: list = field(default_factory=list)

    def contents(self, *kinds):
        return [message["content"] for _, message in self.timed if message["msg_type"] in kinds]

    @property
    def text(self):
        return "".join(content["text"] for content in self.contents("stream"))

    @property
    def error(self):
        return "\n".join(
            line for content in self.contents("error") for line in content["traceback"]
        )

    @property
    def displays(self):
        kinds = ("display_data", "update_display_data", "execute_result")
        return [content["data"] for content in self.contents(*kinds)]


class Kernel:
    """A real Jupyter kernel with the extension loaded. `prefix` is a command to run it under."""

    def __init__(self, folder, prefix=(), **variables):
        # Unix sockets also reach a kernel on a host of the test bed.
        self._sockets = tempfile.TemporaryDirectory(prefix="hvdnb-kernel-")
        self.manager = KernelManager(transport="ipc", ip=f"{self._sockets.name}/socket")
        command = [*map(str, prefix), sys.executable, "-m", "ipykernel_launcher"]
        self.manager.kernel_spec.argv = [*command, "-f", "{connection_file}"]
        self.manager.start_kernel(cwd=str(folder), env=os.environ | variables)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.ok("%load_ext hvdnb")

    def run(self, source, interrupt_after=None, on_message=lambda message: None, typed=None):
        """`typed` are the answers to its prompts. Without them nobody answers, as in nbclient."""
        outcome, began, lines = Outcome(), time.monotonic(), iter(typed or ())
        if interrupt_after:
            threading.Timer(interrupt_after, self.manager.interrupt_kernel).start()

        def hear(message):
            outcome.timed.append((time.monotonic() - began, message))
            on_message(message)

        def answer(message):
            outcome.prompts.append(message["content"]["prompt"])
            if (line := next(lines, None)) is None:
                self.manager.interrupt_kernel()
            else:
                self.client.input(line() if callable(line) else line)

        hooks = {"output_hook": hear, "stdin_hook": answer, "allow_stdin": typed is not None}
        self.client.execute_interactive(source, timeout=150, stop_on_error=False, **hooks)
        return outcome

    def ok(self, source, typed=None):
        outcome = self.run(source, typed=typed)
        assert not outcome.error, outcome.error
        return outcome

    def value(self, expression):
        return self.ok(f"print({expression})").text.strip()

    def kill(self):
        os.kill(self.manager.provisioner.pid, signal.SIGKILL)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()
