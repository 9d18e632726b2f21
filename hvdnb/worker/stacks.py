"""Stacks and tracebacks, cut down to the lines that users wrote."""

import gc
import re
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from hvdnb.errors import HvdnbError, UsageError
from hvdnb.protocol.events import Failed
from hvdnb.system.versions import with_untested_remark
from hvdnb.worker.agreement import Released

MAIN_THREAD = threading.main_thread().ident or 0
# File names that IPython and cloudpickle made up for users' code, and what to call them.
CELL_NAMES = {"<dynamic-code>": "Sent function"}

_GC_LOCK = threading.RLock()
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + "/", "<")
_LIBRARY_MARKS = (
    "/site-packages/",
    "/dist-packages/",
    "/horovod/torch/",
    "/__autograph_generated_file",
)
_RELEASE_WORDS = re.compile("Horovod has been shut down|hvdnb broke off a collective")
_THROUGH_HOROVOD = re.compile("/horovod/|Horovod")
_STYLE_CODES = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_MESSAGE = 20_000
# Patterns of errors that newcomers and Horovod's tutorials run into, and what to do about each.
_HINTS = {
    "argument 'experimental_run_tf_function'": "Keras 3 has no such argument. Remove it.",
    "not recognized: {'lr'": "Keras 3 calls this argument learning_rate=, not lr=.",
    r"(?s)\.variables\(\).*TypeError: 'list'": "In Keras 3, write .variables without parentheses.",
    "(?s)on XLA_.*Horovod": "XLA has no Horovod collectives. Call them outside jit_compile=True.",
    "Mismatched ALLREDUCE tensor shapes": (
        "An allreduce needs the same shape on every rank. Reduce each part to a sum first, or join "
        "the parts with hvd.allgather."
    ),
    "Default process group has not been initialized|KeyError: 'LOCAL_WORLD_SIZE'": (
        "For torch.distributed, start the workers with --framework torch."
    ),
    "has no attribute 'lr'": "Keras 3 calls this attribute learning_rate.",
    "`keras.optimizers.legacy` is not": "Use keras.optimizers, or start with --legacy-keras.",
}


def is_users(filename: str) -> bool:
    is_library = filename.startswith(_LIBRARY_FOLDERS) or any(m in filename for m in _LIBRARY_MARKS)
    return filename in CELL_NAMES or not is_library


def _format(frames: Iterable[traceback.FrameSummary]) -> str:
    lines: list[str] = []
    for frame in frames:
        place = CELL_NAMES.get(frame.filename, frame.filename)
        function = "" if frame.name == "<module>" else f", in {frame.name}"
        source = f"    {frame.line}\n" if frame.line else ""
        if (line := f"  {place}, line {frame.lineno}{function}\n{source}") not in lines[-3:]:
            lines.append(line)  # Recursion would otherwise fill pages.
    return "".join(lines)


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For reading `f_back` or `f_locals` of a frame that runs in another thread.

    Python 3.11 may collect in the middle of those. A finaliser then lets the other thread go on,
    and the reader crashes, or deadlocks in `sys._current_frames` (CPython's issue 106883).
    """
    with _GC_LOCK:
        thresholds = gc.get_threshold()
        gc.set_threshold(0)  # Not gc.disable(), which a cell may be using at the same moment.
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)


def main_frames() -> list[FrameType]:
    """The main thread's frames, the innermost first."""
    with no_garbage_collection():
        return [frame for frame, _ in traceback.walk_stack(sys._current_frames()[MAIN_THREAD])]


def _main_lines() -> traceback.StackSummary:
    """The outermost first."""
    return traceback.StackSummary.extract([(each, each.f_lineno) for each in main_frames()[::-1]])


def main_stack() -> str:
    """The main thread's stack from the user's first line down."""
    frames = _main_lines()
    first = next((i for i, frame in enumerate(frames) if is_users(frame.filename)), -5)
    return _format(frames[first:]).rstrip()


def in_tensorflow() -> bool:
    return "/tensorflow/python/" in main_frames()[0].f_code.co_filename


def waiting_place(activity: str) -> str:
    place = _format(frame for frame in _main_lines() if is_users(frame.filename))
    return (place + (f"  ({activity})" if activity else "")).rstrip()


def main_thread_cpu_ns() -> int:
    return time.clock_gettime_ns(time.pthread_getcpuclockid(MAIN_THREAD))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def summary(error: BaseException) -> str:
    text = _STYLE_CODES.sub("", "".join(traceback.format_exception_only(error))).rstrip()
    # TensorFlow quotes the whole stack at which the failing operation was defined.
    text = re.sub(r'(?m)^  File ".*", line \d+, in .*\n\n', "", text)
    text = re.sub(r"\n*=== Source Location Trace: ===\s*(\S+:\d+\s*)*", "\n", text).rstrip()
    text = text.replace("hvdnb.errors.", "")
    text = re.sub(r'File "([^"]+)"', lambda match: CELL_NAMES.get(match[1], match[0]), text)
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"


def describe_failure(error: BaseException, released: bool, interrupted: bool) -> Failed:
    """`released` says whether the job was already being broken off when this was raised."""
    chain = list(_chain(error))
    reports = []
    for link in reversed(chain):
        frames = traceback.extract_tb(link.__traceback__)
        place = _format(frame for frame in frames if is_users(frame.filename))
        if place or link is error:
            reports.append(place + summary(link))
    report = "\nwhich led to:\n".join(reports)
    report += "".join(f"\n{hint}" for cue, hint in _HINTS.items() if re.search(cue, report))
    # The peer's shutdown can arrive just before this rank learns of the release.
    whole = "".join(traceback.format_exception(error))
    if "/hvdnb/training/" in whole and not isinstance(error, HvdnbError):
        report = with_untested_remark(report)
    follow_on = (
        interrupted
        or any(isinstance(link, Released | KeyboardInterrupt) for link in chain)
        or bool(_RELEASE_WORDS.search(whole))
        or (released and bool(_THROUGH_HOROVOD.search(whole)))
    )
    undefined_name = error.name if type(error) is NameError else None
    is_bare = type(error) is UsageError and reports == [summary(error)]
    return Failed(report, follow_on, undefined_name, is_bare)
