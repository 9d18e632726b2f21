"""`hvdnb tfrecords`"""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hvdnb.config.arguments import argument_type
from hvdnb.config.values import count_of, format_size, parse_count
from hvdnb.tools.tfrecords import manifest
from hvdnb.tools.tfrecords.conversion import Summary, convert, plan_conversion
from hvdnb.tools.tfrecords.pool import default_jobs

_SKIPPED_SHOWN = 20
_count = argument_type(parse_count)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", type=_path, help="class folders, splits of them, or flat images")
    add("destination", metavar="DST", type=_path, help="a new or empty folder")
    add("--labels", metavar="FILE", type=_path, help="labels of the images in a flat folder")
    add("--classes", metavar="FILE", type=_path, help="class names in label order, one per line")
    add("--encoding", metavar="NAME", type=_encoding, help="of those two files, such as shift_jis")
    add("--shards", metavar="N", type=_count, help="files per split (default: 16 or more, by size)")
    add("--jobs", metavar="N", type=_count, help="processes (default: one per core, up to 16)")
    add("--seed", metavar="N", type=int, default=0, help="of the shuffle (default: 0)")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        message = f"{name!r} is not an encoding. Give one like utf-8, cp1251, gbk or shift_jis"
        raise argparse.ArgumentTypeError(message) from None
    return name


def run(arguments: argparse.Namespace) -> int:
    plan = plan_conversion(
        arguments.source,
        arguments.destination,
        _note,
        arguments.labels,
        arguments.classes,
        arguments.encoding,
    )
    with _interrupted_once(), _progress(plan.images) as advance:
        summaries = convert(
            plan,
            shards=arguments.shards,
            jobs=arguments.jobs or default_jobs(),
            seed=arguments.seed,
            advance=advance,
        )
    for summary in summaries:
        _report(summary)
    class_file = summaries[0].folder / manifest.CLASSES
    _say(f"Classes: {len(plan.classes):,}, labelled from 0 in the order of {class_file}")
    return 0


def _note(text: str) -> None:
    print(f"hvdnb: {text}", file=sys.stderr)


def _say(text: str) -> None:
    # A file name that the terminal cannot show must not fail a finished conversion.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def _interrupted_once() -> Iterator[None]:
    """Makes a scheduler's SIGTERM clean up as Ctrl-C does, undisturbed by a second signal."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    # What is ignored, as under nohup, stays so.
    numbers_used = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]

    def interrupt(*_: object) -> None:
        for number in numbers_used:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {number: signal.signal(number, interrupt) for number in numbers_used}
    try:
        yield
    except KeyboardInterrupt:
        _note("Interrupted. Unfinished shards were removed.")
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line for every tenth in a log."""
    console = Console(stderr=True)
    has_bar = console.is_interactive
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console)
    task = progress.add_task("Converting", total=total)
    done = 0

    def advance() -> None:
        nonlocal done
        done += 1
        if has_bar:
            progress.update(task, completed=done)
        elif done * 10 // total > (done - 1) * 10 // total:
            print(f"Converting: {done:,} of {total:,} images", file=sys.stderr)

    with progress if has_bar else nullcontext():
        yield advance


def _report(summary: Summary) -> None:
    _say(
        f"{summary.folder}: {summary.records:,} images in "
        f"{count_of(summary.shards, 'shard')}, {format_size(summary.size)}; "
        f"{summary.reencoded:,} re-encoded as RGB JPEG, {len(summary.skipped):,} skipped"
    )
    for skipped in summary.skipped[:_SKIPPED_SHOWN]:
        _say(f"  skipped {skipped}")
    if len(summary.skipped) > _SKIPPED_SHOWN:
        _say(f"  The full list is in {summary.folder / manifest.SKIPPED}")
