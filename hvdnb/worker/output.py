"""Collects what a worker prints and displays: all of it for the log, a bounded part for the
notebook, sent at most ten times a second."""

import codecs
import io
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdnb.config.batch_mode import is_batch_job
from hvdnb.config.values import format_size
from hvdnb.protocol.events import Event, Output

# Per rank and cell.
TEXT_LIMIT = 1024**2
DISPLAY_LIMIT = 64 * 1024**2
# The log then moves to NAME.1, so at most twice this is on disk.
LOG_LIMIT = 512 * 1024**2
_SEND_SECONDS = 0.1
_LONGEST_UNFINISHED = 500
_NATIVE_NOISE = re.compile(
    r"[IW]\d{4} [\d:.]+ +\d+ \S+\] |[-\d]+ [\d:.]+: [IW] |\[[-\d]+ [\d:.]+: W .*stall_inspector"
    r"|WARNING: All log messages before absl|To enable the following instructions"
    r"|.*(failed call to cuInit|Unable to register cu(FFT|DNN|BLAS) factory)"
    r"|=== Source Location Trace: ==="
)
_NOISE_CONTINUES = re.compile(r"|\S+\.(cc|h):\d+|\s+\[\[.*")


def _overwritten(line: str) -> str:
    """What a terminal shows of a line with carriage returns and backspaces."""
    line = line.rstrip("\r").rpartition("\r")[2]
    if "\b" not in line:
        return line
    shown: list[str] = []
    for character in line:
        if character != "\b":
            shown.append(character)
        elif shown:
            shown.pop()
    return "".join(shown)


class _Spool:
    """Takes the output of native code and child processes. A pipe would block a writer that holds
    the GIL, and lose the last words of a crash."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115 (open as long as the process)
        os.dup2(self._file.fileno(), descriptor)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._position = 0

    def read(self) -> str:
        data = os.pread(self._file.fileno(), 1024**2, self._position)
        self._position += len(data)
        if not data and self._position > 16 * 1024**2:
            self._file.truncate(0)
            self._position = 0
        return self._decoder.decode(data)


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, descriptor: int, write: Callable[[str, str], None]) -> None:
        self.name = name
        self._descriptor = descriptor
        self._write = write
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if os.getpid() == self._pid:
            self._write(self.name, text)
        else:  # A forked child has no thread that sends.
            os.write(self._descriptor, text.encode(errors="replace"))
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor


class OutputPump:
    """Takes all that a worker prints, to its log and to the notebook."""

    def __init__(self, log_path: Path) -> None:
        self._log_path = log_path
        self._log = self._open_log()
        self._lock = threading.RLock()
        self._publish: Callable[[Event], None] | None = None
        self._items: list[list[str]] = []
        self._unfinished: dict[str, str] = {}
        self._last_unfinished = ""
        self._after_noise = False
        self._room = {"text": 0, "display": 0}
        self._spools = {
            name: _Spool(descriptor, log_path.with_suffix(f".{name}"))
            for descriptor, name in ((1, "stdout"), (2, "stderr"))
        }
        sys.stdout = _Stream("stdout", 1, self._write)
        sys.stderr = _Stream("stderr", 2, self._write)
        threading.Thread(target=self._pump, name="hvdnb-output", daemon=True).start()

    def open(self, publish: Callable[[Event], None]) -> None:
        """Starts forwarding. Whatever was written since the last job stays in the log."""
        with self._lock:
            self._read_spools()
            self._unfinished.clear()
            self._room = {"text": TEXT_LIMIT, "display": DISPLAY_LIMIT}
            if is_batch_job():  # Its output is its only record.
                self._room["text"] = sys.maxsize
            self._publish = publish

    def close(self) -> None:
        with self._lock:
            self._read_spools()
            for source, line in self._unfinished.items():
                if line:
                    self._add_line(source, line)
            self._unfinished.clear()
            self.send()
            self._publish = None

    def display(self, kind: str, content: dict[str, Any]) -> None:
        text = json.dumps(content)
        with self._lock:
            self.log(content.get("data", {}).get("text/plain", ""))
            if self._publish and self._fits("display", len(text), DISPLAY_LIMIT):
                self._items.append([kind, text])

    def log(self, line: str) -> None:
        if line:
            self._append_to_log(line + "\n")

    def send(self) -> None:
        with self._lock:
            with suppress(OSError):
                self._log.flush()
            lines = (_overwritten(line) for line in self._unfinished.values())
            unfinished = max(lines, key=len, default="")[-_LONGEST_UNFINISHED:]
            if self._publish and (self._items or unfinished != self._last_unfinished):
                items, self._items, self._last_unfinished = self._items, [], unfinished
                self._publish(Output(items, unfinished))

    def _pump(self) -> None:
        while True:
            time.sleep(_SEND_SECONDS if self._publish else 5 * _SEND_SECONDS)
            with self._lock:
                self._read_spools()
                self.send()

    def _read_spools(self) -> None:
        for name, spool in self._spools.items():
            for _ in range(256):  # Bounded, since a child may write as fast as this reads.
                if not (text := spool.read()):
                    break
                self._write(f"native {name}", text)

    def _write(self, source: str, text: str) -> None:
        with self._lock:
            self._append_to_log(text)
            if not self._publish or self._room["text"] < 0:
                return
            *lines, rest = (self._unfinished.get(source, "") + text[: 2 * TEXT_LIMIT]).split("\n")
            for line in lines:
                self._add_line(source, line)
            # Overwritten text is dropped, so a progress bar never uses up the limit.
            rest = rest[max(0, rest.rfind("\r", 0, -1)) :]
            if len(rest) > TEXT_LIMIT // 16:
                self._add_line(source, rest)
                rest = ""
            self._unfinished[source] = rest

    def _add_line(self, source: str, line: str) -> None:
        if self._room["text"] < 0 or (source == "native stderr" and self._is_noise(line)):
            return
        # Lone surrogates, as in undecodable file names, cannot be sent as JSON.
        line = _overwritten(line).encode(errors="replace").decode()
        self._items.append([source.removeprefix("native "), line[: self._room["text"]]])
        self._fits("text", len(line) + 16, TEXT_LIMIT)

    def _is_noise(self, line: str) -> bool:
        continues = self._after_noise and _NOISE_CONTINUES.fullmatch(line)
        self._after_noise = bool(continues or _NATIVE_NOISE.match(line))
        return self._after_noise

    def _fits(self, kind: str, size: int, limit: int) -> bool:
        had_room = self._room[kind] >= 0
        self._room[kind] -= size
        if had_room and self._room[kind] < 0:
            rest = "The rest is in %hvd logs." if kind == "text" else "Save figures to files."
            notice = f"[{kind} output is cut at {format_size(limit)} per rank and cell. {rest}]"
            self._items.append(["stderr", notice])
        return self._room[kind] >= 0

    def _open_log(self) -> io.TextIOWrapper:
        self._logged = 0
        # By line, so that the last words before a crash are there.
        return open(
            self._log_path, "a", buffering=1, encoding="utf-8", errors="replace", newline=""
        )

    def _append_to_log(self, text: str) -> None:
        with self._lock, suppress(OSError):  # A full disk must not fail the user's print().
            self._logged += len(text)
            self._log.write(text)
            if self._logged > LOG_LIMIT:
                self._log_path.replace(f"{self._log_path}.1")
                full, self._log = self._log, self._open_log()
                full.close()
