"""Takes all ranks through the steps of a script together."""

import argparse
import builtins
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout, suppress
from typing import Any, NoReturn

import hvdnb
from hvdnb import serialization
from hvdnb.batch import main_module
from hvdnb.batch.resources import RANK_OPTIONS
from hvdnb.batch.standalone.group import Group
from hvdnb.batch.standalone.launchers import announced_size
from hvdnb.batch.standalone.plain_cells import Finish, Packed, PlainCells, display, pack
from hvdnb.batch.steps import ScriptStep
from hvdnb.client.diagnosis import diagnose, drift_warnings
from hvdnb.client.job_report import JobReport
from hvdnb.config.arguments import start_options
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import parse_indices
from hvdnb.coordinator.plan import HASH_SEED, hash_seed
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.jupyter.parsers import pulled_names, variable_names
from hvdnb.serialization import variables
from hvdnb.serialization.import_path import ImportPath
from hvdnb.system.logs import log, log_to_stderr
from hvdnb.worker.pushed_code import PushedCode

_HASHES_DIFFER = (
    "Python's sets have a different order on each rank. Give them all the same number in "
    f"{HASH_SEED}, and start Python without -E, -I or -R."
)


class _Ended(Exception):
    """Raised on all ranks alike, with the reason and the exit status."""


def run_as_rank(steps: Sequence[ScriptStep], path: str) -> NoReturn:
    line = start_options(next(step for step in steps if step.command == "start").arguments)
    spec = ClusterSpec.from_options({name: line.get(name) for name in RANK_OPTIONS})
    spec.check_environment()
    _restart_with_hash_seed(hash_seed(spec))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    environment = dict(os.environ)
    os.environ.update(spec.environment)
    status = 1
    try:
        log_to_stderr("rank")
        group = _join(spec)
        log.info("joined as rank %d of %d", group.rank, group.size)
        if group.rank == 0 and (asked := line.get("workers", "")) not in ("", str(group.size)):
            note = f"the notebook had {asked} workers, and this job has {group.size}."
            print(f"hvdnb: {note}", file=sys.stderr)
        if len(set(group.collect(hash("hvdnb")))) > 1 and group.rank == 0:
            print(f"hvdnb: {_HASHES_DIFFER}", file=sys.stderr)
        status = _Job(group, path, environment).run(steps)
    except HvdnbError as error:
        print(f"hvdnb: {error}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        # An ordinary exit would wait for peers, in MPI and in TensorFlow.
        os._exit(status)


def _restart_with_hash_seed(seed: str) -> None:
    """Python reads it only as it starts. The launcher sees the same process, not yet in MPI."""
    if os.environ.get(HASH_SEED) != seed:
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {HASH_SEED: seed}
        )


def _join(spec: ClusterSpec) -> Group:
    if announced_size() is None:
        from hvdnb.batch.standalone.over_strategy import StrategyGroup

        return StrategyGroup(spec)
    from hvdnb.batch.standalone.over_mpi import MpiGroup

    return MpiGroup(spec)


class _Job:
    def __init__(self, group: Group, path: str, environment: dict[str, str]) -> None:
        self._group, self._path = group, path
        self._everyone = list(range(group.size))
        self._plain = PlainCells(path, environment) if group.rank == 0 else None
        self._namespace = main_module.new_main(__file__=path)
        self._pushed = PushedCode(self._namespace)
        self._folder = ""
        self._import_path = ImportPath()
        self._is_started = False

    def run(self, steps: Sequence[ScriptStep]) -> int:
        status = 0
        for step in steps:
            try:
                self._take(step)
            except _Ended as ended:
                reason, status = ended.args
                if reason and self._group.rank == 0:
                    print(f"hvdnb: cell {step.cell}: {reason}", file=sys.stderr, flush=True)
                break
        if self._plain:
            self._plain.close()
        self._namespace.clear()  # Closes the files that cells left open.
        self._group.leave()
        return status

    def _take(self, step: ScriptStep) -> None:
        if step.command == "plain":
            self._ask("run", step.code, step.first_line)
            return
        arguments = step.arguments
        if step.command == "start":
            self._start()
            return
        self._follow_plain_cells()
        if step.command == "workers":
            self._run_cell(step, arguments)
            return
        read_names = pulled_names if step.command in ("pull", "gather") else variable_names
        names = read_names(arguments.names)
        if step.command == "push":
            self._define(self._ask("pack", names), self._everyone)
        elif step.command == "scatter":
            self._ask("split", names, self._group.size)
            for rank in self._everyone:
                self._define(self._ask("next_part"), [rank])
        elif step.command == "gather":
            self._pull(names, self._everyone, "joined")
        elif arguments.all:
            self._pull(names, self._everyone, "list")
        else:
            self._pull(names, self._ranks(str(arguments.rank)), "one")

    def _start(self) -> None:
        if not self._is_started:
            names = self._group.load(self._ask("changed_variables")) | {"hvdnb": hvdnb}
            vars(builtins).update(names, display=display)
            self._namespace.update(names)
            self._is_started = True

    def _follow_plain_cells(self) -> None:
        folder, import_path = self._ask("surroundings")
        if folder != self._folder:
            self._folder = folder
            with suppress(OSError):
                os.chdir(folder)
        self._import_path.follow(import_path)

    def _run_cell(self, step: ScriptStep, arguments: argparse.Namespace) -> None:
        ranks = self._ranks(arguments.ranks)
        if inputs := variable_names(arguments.input):
            self._define(self._ask("pack", inputs), ranks)

        def work() -> None:
            with ExitStack() as stack:
                if arguments.show not in ("merged", "all", self._group.rank):
                    stack.enter_context(redirect_stdout(stack.enter_context(open(os.devnull, "w"))))
                main_module.run_cell(step.code, self._path, step.first_line, self._namespace)
            self._pushed.report_differences()

        self._on(ranks, work, checks_drift=not arguments.no_drift_check)
        if arguments.local:
            self._ask("run", step.code, step.first_line, False)
        if outputs := pulled_names(arguments.output):
            self._pull(outputs, ranks[:1], "one")

    def _ranks(self, text: str | None) -> list[int]:
        try:
            ranks = self._everyone if text is None else list(parse_indices(text))
        except UsageError as error:
            raise _Ended(str(error), 1) from None
        if ranks[-1] >= self._group.size:
            raise _Ended(f"There is no rank {ranks[-1]}. Start more than {self._group.size}.", 1)
        return ranks

    def _define(self, packed: Packed, ranks: list[int]) -> None:
        self._on(ranks, lambda: self._pushed.define(serialization.unpack(packed)))

    def _pull(self, names: list[str], ranks: list[int], manner: str) -> None:
        own: Packed = []

        def work() -> None:
            remedy = "Define it in an earlier cell."
            own.extend(pack(variables.pick(self._namespace, names, "on the workers", remedy)))

        self._on(ranks, work)
        for rank in ranks:
            self._ask("receive", self._group.share(own, rank) if rank else own)
        self._ask("bind", manner)

    def _ask(self, operation: str, *arguments: Any) -> Any:
        """Rank 0 asks the plain cells' process, and all ranks get the answer."""
        answer = ending = None
        try:
            answer = self._plain.ask(operation, *arguments) if self._plain else None
        except Finish:
            ending = ("", 0)
        except HvdnbError as error:
            ending = (str(error), 1)
        answer, ending = self._group.share((answer, ending))
        if ending:
            raise _Ended(*ending)
        return answer

    def _on(self, ranks: list[int], work: Callable[[], None], checks_drift: bool = False) -> None:
        group = self._group
        own = group.run(work if group.rank in ranks else lambda: None)
        job = JobReport(ranks)
        for rank, events in enumerate(group.collect(own)):
            for event in events:
                job.add(rank, event)
        error = diagnose(job)
        if isinstance(error, KeyboardInterrupt):
            reason = (
                "stopped by a signal. A fit with checkpoint= resumes when the job is run again."
            )
            raise _Ended(reason, 128 + signal.SIGTERM)
        if isinstance(error, HvdnbError):
            raise _Ended(error.cause, 1)
        for warning in drift_warnings(job) if checks_drift and group.rank == 0 else ():
            print(warning, file=sys.stderr)
