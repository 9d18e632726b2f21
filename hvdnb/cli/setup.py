"""`hvdnb setup`: builds, installs and proves Horovod for this environment."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from hvdnb.errors import UsageError
from hvdnb.toolchain import find_mpi, set_up
from hvdnb.toolchain.environment import installed_horovod
from hvdnb.toolchain.store import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    variant = parser.add_mutually_exclusive_group()
    variant.add_argument(
        "--gpu",
        action="store_const",
        const=True,
        help="build the NCCL variant (the default where a CUDA toolkit and NCCL are found)",
    )
    variant.add_argument(
        "--cpu", dest="gpu", action="store_const", const=False, help="build without NCCL"
    )
    parser.add_argument(
        "--source", metavar="FILE", help="Horovod's source release, instead of a download"
    )
    parser.add_argument(
        "--mpiexec", metavar="PATH", help="the launcher of the MPI to use, instead of the wheel's"
    )
    parser.add_argument(
        "--force", action="store_true", help="compile anew and replace the installed Horovod"
    )
    parser.add_argument(
        "--framework",
        choices=("tensorflow", "torch"),
        help="torch builds horovod.torch, which only --strategy horovod needs",
    )


def run(args: argparse.Namespace) -> int:
    console = Console()
    with _progress_bars(console) if console.is_terminal else _plain_lines() as report:
        if args.framework == "torch":
            return _set_up_for_torch(args, report)
        mpi = set_up(
            mpiexec=args.mpiexec, gpu=args.gpu, source=args.source, force=args.force, report=report
        )
    horovod = installed_horovod()
    assert horovod is not None
    origin = "used as it is" if horovod.is_provided else f"built for {horovod.build['for']}"
    print(f"Horovod is ready: {horovod.folder} ({origin})")
    print(f"MPI: {mpi.mpiexec} ({mpi.flavour} {mpi.version})")
    return 0


def _set_up_for_torch(args: argparse.Namespace, report: Report) -> int:
    from hvdnb.toolchain.torch_binding import ensure_torch_binding

    if args.gpu:
        raise UsageError("horovod.torch is built for CPUs only. DDP on GPUs needs no setup.")
    mpi = find_mpi(args.mpiexec)
    folder = ensure_torch_binding(mpi, report, source=args.source, force=args.force)
    print(f"horovod.torch is ready: {folder}")
    return 0


@contextmanager
def _plain_lines() -> Iterator[Report]:
    last_line = None

    def report(stage: str, fraction: float | None) -> None:
        nonlocal last_line
        line = stage if fraction is None else f"{stage}: {int(fraction * 5) * 20}%"
        if line != last_line:
            print(line, flush=True)
            last_line = line

    yield report


@contextmanager
def _progress_bars(console: Console) -> Iterator[Report]:
    """One row per stage."""
    stage_column = TextColumn("{task.description}", markup=False)
    columns = (stage_column, BarColumn(bar_width=20), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, refresh_per_second=4) as progress:

        def finish_stage() -> None:
            if progress.tasks:
                progress.update(progress.tasks[-1].id, total=1, completed=1)

        def report(stage: str, fraction: float | None) -> None:
            if not progress.tasks or progress.tasks[-1].description != stage:
                finish_stage()
                progress.add_task(stage, total=None)
            if fraction is not None:
                # The last file starts at 100%, and the clock should run until it is done.
                progress.update(progress.tasks[-1].id, total=1, completed=min(fraction, 0.99))

        yield report
        finish_stage()
