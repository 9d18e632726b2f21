"""Runs cells, calls and transfers on a cluster's present workers, one after another."""

import pkgutil
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hvdnb.client import inspection, post_mortem, scattering
from hvdnb.client.cell import Cell, Ranks
from hvdnb.client.job import Job
from hvdnb.client.kernel_exit import KernelExit
from hvdnb.client.recovery.sent_values import SentValues
from hvdnb.client.runner import Runner, Unresponsive, restart_advice
from hvdnb.client.view import TextView
from hvdnb.config.values import name_ranks, parse_indices
from hvdnb.errors import CellError, ClusterError, Interrupted, UsageError
from hvdnb.protocol.requests import Call, PostMortem, Pull, Push, RunCell


class _WorkersFunction:
    """Arrives as the function of this name, whose module the notebook's side does not import."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


class Session:
    """Lasts as long as its `Cluster`, which gives it a new `runner` at each start."""

    def __init__(
        self, replace_stuck_workers: Callable[[], str], sent: Callable[[], SentValues]
    ) -> None:
        """`replace_stuck_workers` returns what to say of their variables."""
        self._replace_stuck_workers, self._sent = replace_stuck_workers, sent
        self.runner: Runner | None = None
        # The magics replace these with the notebook's.
        self.make_view: Callable[[], TextView] = TextView
        self.notebook_names: Container[str] = ()
        self.notebook_variables: Callable[[], list[str]] = list
        # What is left to do when the running job ends; its value is what `wait` returns.
        self.after_job: Callable[[Job], Any] | None = None

    @property
    def is_running(self) -> bool:
        return self.runner is not None and self.runner.connection.record.why_ended() is None

    @property
    def is_busy(self) -> bool:
        job = self.started().job
        return bool(job and not job.done.is_set())

    @property
    def size(self) -> int:
        return self.started().connection.size

    def started(self) -> Runner:
        if self.runner is None:
            raise ClusterError(
                "No workers are running. Start them with %hvd start or start(), and then define "
                "their variables again."
            )
        return self.runner

    def alive(self) -> Runner:
        runner = self.started()
        record = runner.connection.record
        if ending := record.ending():
            raise ending.as_error(notebook_advice=f"\n{restart_advice(record)}")
        return runner

    def detach(self) -> None:
        if runner := self.runner:
            self.runner = None
            runner.close()

    def ranks(self, ranks: Ranks) -> list[int]:
        chosen = range(self.size) if ranks is None else parse_indices(ranks)
        if chosen[-1] >= self.size:
            raise UsageError(f"There is no rank {chosen[-1]}. Choose from 0 to {self.size - 1}.")
        return list(chosen)

    def names_starting_with(self, text: str) -> list[str]:
        return inspection.names_starting_with(self.alive().connection, text)

    def run(
        self,
        code: str | Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        ranks: Ranks,
        background: bool,
    ) -> Any:
        with self.turn() as runner:
            chosen, has_audience = self.ranks(ranks), not background
            if callable(code):
                sizes = runner.upload(0, {"call": (code, args, kwargs)})
                runner.submit(Call, chosen, sizes, has_audience=has_audience)
            else:
                fields = {"source": code, "name": "Code", "has_audience": has_audience}
                runner.submit(RunCell, chosen, None, None, keep_value=True, **fields)
            self.after_job = lambda job: [v for each in runner.results(job) for v in each.values()]
            return None if background else self.wait()

    def run_cell(self, cell: Cell) -> Job:
        chosen, show, outputs = self.ranks(cell.ranks), cell.show, cell.outputs
        if isinstance(show, int) and show not in chosen:
            raise UsageError(f"--show: the cell runs on {name_ranks(chosen)}, not on rank {show}.")
        if cell.inputs:
            self.push(cell.inputs, chosen)
        with self.turn() as runner:
            arguments = {"source": cell.source, "name": cell.name, "timeline": bool(cell.timeline)}
            arguments["has_audience"] = not cell.background
            job = runner.submit(RunCell, chosen, None, cell, keep_value=False, **arguments)
            job.checks_drift, job.timeline = cell.checks_drift, cell.timeline
            if outputs:
                self.after_job = lambda _: cell.deliver(self.pull(outputs, chosen[0])[0])
            try:
                if cell.background:
                    self.make_view().show_background(job)
                else:
                    self.wait()
                return job
            except Interrupted as stopped:
                if not (outputs and self.is_running):
                    raise
                hint = "Nothing was pulled; %hvd pull fetches what was assigned before the stop."
                raise Interrupted(f"{stopped} {hint}") from None

    def debug(self, rank: int | None) -> None:
        with self.turn(updates=False) as runner:
            wanted = None if rank is None else self.ranks(rank)[0]
            ranks, first = post_mortem.choose_ranks(runner.connection, wanted)
            runner.submit(PostMortem, ranks, has_audience=True)
            self.follow(debugged_rank=first)

    def run_pip(self, arguments: list[str]) -> int:
        """Returns the number of environments."""
        with self.turn():
            turns = self.call_on_ranks("hvdnb.worker.packages:run_pip", arguments)
            self.call_on_ranks("hvdnb.worker.packages:find_new_packages")
        return sum(turns)

    def push(self, values: dict[str, Any], ranks: Ranks) -> None:
        with self.turn() as runner:
            runner.submit(Push, self.ranks(ranks), runner.upload(0, values))
            self.follow()
        self._sent().note(values, is_scattered=False)

    def scatter(self, values: dict[str, Any]) -> None:
        parts = scattering.split(values, self.size)
        with self.turn() as runner:
            for rank, part in enumerate(parts):
                runner.upload(rank, part)
            runner.submit(Push, range(self.size), is_scatter=True)
            self.follow()
        self._sent().note(values, is_scattered=True)

    def pull(self, names: list[str], ranks: Ranks) -> list[dict[str, Any]]:
        with self.turn(updates=False) as runner:  # Nothing may keep a result from the user.
            if runner.connection.record.spec.framework == "torch":
                gather = "hvdnb.backends.pytorch.pulling:gather_shards"
                self.call_on_ranks(gather, names, self.ranks(ranks))
            runner.submit(Pull, self.ranks(ranks), names=names)
            return runner.results(self.follow())

    def wait(self) -> Any:
        runner = self.started()
        after_job, self.after_job = self.after_job, None
        if runner.job is None:
            return None
        try:
            job = self.follow()
            return after_job(job) if after_job else None
        finally:
            runner.end_turn()

    def collect_background(self) -> Runner:
        """Shows and delivers what a background job has left, before the next use."""
        runner = self.alive()
        if self.is_busy:
            raise UsageError("A background cell is running. Use %hvd wait or %hvd interrupt.")
        try:
            self.wait()  # A background job's output and error must not get lost.
        except Interrupted as stopped:  # Asked for, so no reason to refuse the next job.
            print(f"hvdnb: the background cell: {stopped}", file=sys.stderr, flush=True)
        except CellError as error:
            remark = "That was the background cell. This one has not run; run it again."
            raise CellError(f"{error.cause}\n{remark}", error.ranks) from None
        return runner

    @contextmanager
    def turn(self, updates: bool = True) -> Iterator[Runner]:
        """Keeps other notebooks off the workers. `updates` first sends files and `%env`."""
        runner = self.collect_background()
        runner.take_turn()
        try:
            if updates:
                runner.bring_up_to_date(self.call_on_ranks, self.notebook_variables())
            yield runner
        except KeyboardInterrupt:
            if runner.job:  # It was submitted, but not yet followed.
                runner.job.interrupt()
                self.follow()
            raise
        finally:
            if runner.job is None:
                runner.end_turn()

    def call_on_ranks(self, name: str, *args: Any) -> list[Any]:
        """Within a turn."""
        return self.call_on_each(name, [args])

    def call_on_each(self, name: str, arguments: Sequence[tuple]) -> list[Any]:
        """Within a turn. The arguments are one tuple for all ranks, or one for each."""
        runner = self.started()
        for rank, own in enumerate(arguments):
            sizes = runner.upload(rank, {"call": (_WorkersFunction(name), own, {})})
        runner.submit(
            Call, range(self.size), sizes if len(arguments) == 1 else None, is_internal=True
        )
        return [value for each in runner.results(self.follow()) for value in each.values()]

    def follow(self, debugged_rank: int | None = None) -> Job:
        """Shows the submitted job until it ends."""
        runner = self.started()
        try:
            return runner.follow(self.make_view(), self.notebook_names, debugged_rank)
        except KernelExit:
            name = runner.connection.record.name
            self.detach()
            raise Interrupted(
                "The kernel is ending, but the cell goes on, since its workers are kept. "
                f"`%hvd attach {name}` finds it again."
            ) from None
        except Unresponsive as stuck:
            message = f"{stuck} (a raw MPI call or a native loop?), so the workers were restarted."
        raise ClusterError(f"{message}{self._replace_stuck_workers()}")
