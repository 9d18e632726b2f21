"""A group of Horovod workers, driven from Python. The magics are thin calls to this."""

import pkgutil
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from hvdnb.client import inspection, owner, post_mortem, registry, scattering, starting
from hvdnb.client.cell import Cell, Ranks
from hvdnb.client.interrupts import on_interrupt
from hvdnb.client.job import Job
from hvdnb.client.kernel_exit import KernelExit
from hvdnb.client.recovery import occasions
from hvdnb.client.recovery.pending import PendingRescue
from hvdnb.client.recovery.store import Store
from hvdnb.client.runner import Runner, Unresponsive, restart_advice
from hvdnb.client.sweep import running
from hvdnb.client.sweep.trial import TrialRecord
from hvdnb.client.view import TextView
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import count_of, name_ranks, parse_count, parse_indices
from hvdnb.errors import CellError, ClusterError, Interrupted, UsageError
from hvdnb.placement.gpus import take_memory_as_needed
from hvdnb.placement.layout import Placement
from hvdnb.placement.topology import Topology
from hvdnb.protocol.requests import Call, PostMortem, Pull, Push, RunCell


class _WorkersFunction:
    """Arrives as the function of this name, whose module the notebook's side does not import."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


class Cluster:
    """Takes the options of `%hvd start`, as in `Cluster(workers=2, idle_timeout="30m")`.

    The workers start at `start()` or on entering a `with` block. Leaving the block stops them,
    unless `keep=True`.
    """

    def __init__(self, **options: Any) -> None:
        self._spec = ClusterSpec.from_options(options)
        owner.clusters.add(self)
        take_memory_as_needed()
        self._runner: Runner | None = None
        # The last workers, whose hosts may still be kept.
        self._ended: registry.Record | None = None
        self._rescue = PendingRescue()
        # The magics replace these with the notebook's.
        self._make_view: Callable[[], TextView] = TextView
        self._notebook_names: Container[str] = ()
        self._notebook_variables: Callable[[ClusterSpec], list[str]] = lambda _: []
        # What is left to do when the running job ends; its value is what `wait` returns.
        self._after_job: Callable[[Job], Any] | None = None

    @classmethod
    def attach(cls, name: str) -> Self:
        """Connects to a running cluster of this user."""
        record = registry.find(name)
        if not record.is_here:
            raise UsageError(f"{name} runs on {record.host}. Attach to it from there.")
        cluster = cls(**vars(record.spec))
        cluster._runner = Runner(starting.connect(record, TextView()))
        owner.note_attach(record)
        return cluster

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        if self._spec.keep:
            self.detach()
        else:
            self.stop()

    def __repr__(self) -> str:
        state = f"{self.name}, {self.size} workers" if self.running else "not running"
        return f"<hvdnb.Cluster {state}>"

    @property
    def running(self) -> bool:
        """Whether the workers have been started, and have not ended."""
        return self._runner is not None and self._runner.connection.record.why_ended() is None

    @property
    def name(self) -> str:
        """As `hvdnb list` shows it, and as `attach` takes it."""
        return self._started().connection.record.name

    @property
    def size(self) -> int:
        """The number of workers."""
        return self._started().connection.size

    def start(self) -> Self:
        """Starts the workers unless they run. The first start in an environment builds Horovod."""
        if not self.running:
            self._prepare()
            self._start()
        return self

    def stop(self) -> None:
        """Ends the workers, gives their hosts back, and deletes what was rescued of them."""
        if record := self._runner.connection.record if self._runner else self._ended:
            with on_interrupt(None):
                record.stop()
                self.detach()
            Store(record.folder).remove()
        self._rescue.discard()

    def detach(self) -> None:
        """Disconnects, and leaves the workers running."""
        if runner := self._runner:
            self._runner = None
            runner.close()

    def restart(self) -> Self:
        """Replaces the workers with new ones, which have no variables. A Slurm or PBS job stays."""
        self._stop_workers()
        return self.start()

    def recover(self) -> Self:
        """After a worker's death: starts new workers, and gives them the rescued variables.

        Prints which came back. Workers that have been started since keep their own variables.
        """
        if not self._has_rescue():
            why = "No worker has died" if self.running else "No variables were rescued"
            raise UsageError(f"{why}, so there is nothing to recover. %hvd restart starts afresh.")
        print(self._restore())
        return self

    def resize(self, n: int) -> Self:
        """Replaces the workers with `n` new ones, which get their variables.

        Scattered data is shared out again. Prints what became of each variable.
        """
        spec = ClusterSpec.from_options(vars(self._spec), {"workers": parse_count(n)})
        if self.running and spec.workers == self.size:
            print(f"{self.name} has {count_of(self.size, 'worker')} already.")
            return self
        starting.prepare(spec, self._make_view(), replaces_workers=self.running)
        if self.running or not self._has_rescue():
            with self._turn():
                occasions.save_for_resize(self._record)
            self._rescue.discard()
        self._give_hosts_back()
        earlier, self._spec = self._spec, spec
        try:
            self._start()
        except BaseException:
            self._spec = earlier
            print("hvdnb: %hvd recover brings the earlier workers back.", file=sys.stderr)
            raise
        print(self._restore())
        return self

    def status(self) -> str:
        """A table of each worker's host, cores, GPU and threads."""
        if self._runner is None:
            return "The workers are not running. Start them with %hvd start."
        job = self._runner.job
        return inspection.status(
            self._runner.connection, is_busy=bool(job and not job.done.is_set())
        )

    def run(
        self,
        code: str | Callable[..., Any],
        /,
        *args: Any,
        ranks: Ranks = None,
        background: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Runs source text, or calls a function, on `ranks` (by default all).

        Returns a list of each rank's result: the function's, or the value of the text's last
        expression (None if that cannot be pickled). With `background=True`, `wait()` returns it.
        """
        if not callable(code) and (args or kwargs or not isinstance(code, str)):
            raise UsageError("run() takes source text alone, or a function with its arguments.")
        with self._turn() as runner:
            chosen, has_audience = self._ranks(ranks), not background
            if callable(code):
                sizes = runner.upload(0, {"call": (code, args, kwargs)})
                runner.submit(Call, chosen, sizes, has_audience=has_audience)
            else:
                fields = {"source": code, "name": "Code", "has_audience": has_audience}
                runner.submit(RunCell, chosen, None, None, keep_value=True, **fields)
            self._after_job = lambda job: [v for each in runner.results(job) for v in each.values()]
            return None if background else self.wait()

    def sweep(
        self,
        function: Callable[..., Any],
        trials: Any,
        per_trial: int = 1,
        *,
        n_trials: int | None = None,
    ) -> list[TrialRecord]:
        """Calls `function(**params)` for each trial, side by side on groups of `per_trial` ranks.

        `trials` is a dict of lists, for all their combinations, or a list of dicts. It may also
        be an Optuna study, with `n_trials`; the function then gets Optuna's trial.

        Returns a record for each trial, in order, with `params`, `result`, `error`, `history`,
        `status` and `seconds`. It does so also after an interrupt or a worker's death.
        """
        return running.sweep_function(self, function, trials, per_trial, n_trials)

    def wait(self) -> Any:
        """Shows the output of the background job until it ends, and returns its results."""
        runner = self._started()
        after_job, self._after_job = self._after_job, None
        if runner.job is None:
            return None
        try:
            job = self._follow()
            return after_job(job) if after_job else None
        finally:
            runner.end_turn()

    def interrupt(self) -> None:
        """Asks the running job to stop. Safe to call from another thread."""
        if job := self._started().job:
            job.interrupt()

    def push(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Defines variables on every rank, from a dict or from keyword arguments."""
        self._push({**(values or {}), **more}, None)

    def pull(self, name: str, rank: int = 0, all: bool = False) -> Any:
        """One rank's variable, or attribute like "a.b"; with `all=True`, a list by rank."""
        values = [values[name] for values in self._pull([name], None if all else rank)]
        return values if all else values[0]

    def scatter(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Splits arrays along axis 0, and gives each rank its part."""
        values = {**(values or {}), **more}
        parts = scattering.split(values, self.size)
        with self._turn() as runner:
            for rank, part in enumerate(parts):
                runner.upload(rank, part)
            runner.submit(Push, range(self.size), is_scatter=True)
            self._follow()
        self._rescue.sent.note(values, is_scattered=True)

    def gather(self, name: str) -> Any:
        """Joins the ranks' parts of an array along axis 0, in the order that `scatter` split."""
        return scattering.join(name, self.pull(name, all=True))

    def where(self) -> str:
        """Every rank's Python stack, equal ones merged. Works while the workers are busy."""
        return inspection.stacks(self._alive().connection)

    def logs(self, rank: int = 0, lines: int | None = None) -> str:
        """The last MiB, or the last `lines`, of a rank's log, under the path of the whole."""
        connection = self._started().connection
        (rank,) = self._ranks(rank)
        return inspection.log(connection, rank, lines)

    @property
    def _record(self) -> registry.Record:
        return self._started().connection.record

    @property
    def _has_job(self) -> bool:
        """One that runs, or has not been waited for."""
        return self._started().job is not None

    @property
    def _placements(self) -> list[Placement]:
        return self._started().connection.placements

    @property
    def _topology(self) -> Topology:
        """Of the first host."""
        topologies = self._started().connection.record.state().topologies
        return topologies[self._placements[0].host]

    def _names_starting_with(self, text: str) -> list[str]:
        return inspection.names_starting_with(self._alive().connection, text)

    def _prepare(self, replaces_workers: bool = False) -> None:
        """All that can refuse a start without touching a running cluster."""
        starting.prepare(self._spec, self._make_view(), replaces_workers)

    def _start(self) -> None:
        if self._spec.dry_run:
            print(starting.describe_start(self._spec))
            return
        self._stop_workers()
        self._runner = Runner(starting.launch(self._spec, self._make_view()))

    def _stop_workers(self) -> None:
        """Hosts that had to be queued for are kept for the next start, or until `stop`."""
        if self._runner:
            self._rescue.take_from(self._record)
            with on_interrupt(None):
                self._ended = self._record
                self._ended.stop_workers()
                self.detach()

    def _give_hosts_back(self) -> None:
        """Unlike `stop`, this keeps what was rescued."""
        self._stop_workers()
        if self._ended:
            self._ended.stop()

    def _has_rescue(self) -> bool:
        if self.running and not self._rescue.exists():
            with suppress(ClusterError):  # A death of a moment ago shows in a job.
                self.run("")
        if self._runner:
            self._rescue.take_from(self._record)
        return self._rescue.exists()

    def _save_before_replacement(self) -> None:
        job = self._started().job
        if self._rescue.exists() and self._names_starting_with(""):
            raise UsageError(
                "The variables of earlier workers are still saved, and saving the current workers' "
                "would overwrite them. "
                "Run %hvd recover first to keep both, or %hvd stop to drop both."
            )
        occasions.save_before_replacement(self._record, is_busy=bool(job and not job.done.is_set()))

    def _restore(self) -> str:
        defined = set(self._names_starting_with("")) if self.running else set()
        self.start()
        with self._turn():
            return self._rescue.restore(self.size, self._call_on_each, defined)

    def _started(self) -> Runner:
        if self._runner is None:
            raise ClusterError(
                "No workers are running. Start them with %hvd start or start(), and then define "
                "their variables again."
            )
        return self._runner

    def _alive(self) -> Runner:
        runner = self._started()
        record = runner.connection.record
        if ending := record.ending():
            raise ending.as_error(notebook_advice=f"\n{restart_advice(record)}")
        return runner

    def _collect_background(self) -> Runner:
        """Shows and delivers what a background job has left, before the next use."""
        runner = self._alive()
        if runner.job and not runner.job.done.is_set():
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
    def _turn(self, updates: bool = True) -> Iterator[Runner]:
        runner = self._collect_background()
        runner.take_turn()
        try:
            if updates:
                runner.bring_up_to_date(self._call_on_ranks, self._notebook_variables(self._spec))
            yield runner
        except KeyboardInterrupt:
            if runner.job:  # It was submitted, but not yet followed.
                runner.job.interrupt()
                self._follow()
            raise
        finally:
            if runner.job is None:
                runner.end_turn()

    def _call_on_ranks(self, name: str, *args: Any) -> list[Any]:
        """Within a turn."""
        return self._call_on_each(name, [args])

    def _call_on_each(self, name: str, arguments: Sequence[tuple]) -> list[Any]:
        """Within a turn. The arguments are one tuple for all ranks, or one for each."""
        runner = self._started()
        for rank, own in enumerate(arguments):
            sizes = runner.upload(rank, {"call": (_WorkersFunction(name), own, {})})
        runner.submit(
            Call, range(self.size), sizes if len(arguments) == 1 else None, is_internal=True
        )
        return [value for each in runner.results(self._follow()) for value in each.values()]

    def _run_pip(self, arguments: list[str]) -> int:
        """Returns the number of environments."""
        with self._turn():
            turns = self._call_on_ranks("hvdnb.worker.packages:run_pip", arguments)
            self._call_on_ranks("hvdnb.worker.packages:find_new_packages")
        return sum(turns)

    def _ranks(self, ranks: Ranks) -> list[int]:
        chosen = range(self.size) if ranks is None else parse_indices(ranks)
        if chosen[-1] >= self.size:
            raise UsageError(f"There is no rank {chosen[-1]}. Choose from 0 to {self.size - 1}.")
        return list(chosen)

    def _run_cell(self, cell: Cell) -> Job:
        chosen, show, outputs = self._ranks(cell.ranks), cell.show, cell.outputs
        if isinstance(show, int) and show not in chosen:
            raise UsageError(f"--show: the cell runs on {name_ranks(chosen)}, not on rank {show}.")
        if cell.inputs:
            self._push(cell.inputs, chosen)
        with self._turn() as runner:
            arguments = {"source": cell.source, "name": cell.name, "timeline": bool(cell.timeline)}
            arguments["has_audience"] = not cell.background
            job = runner.submit(RunCell, chosen, None, cell, keep_value=False, **arguments)
            job.checks_drift, job.timeline = cell.checks_drift, cell.timeline
            if outputs:
                self._after_job = lambda _: cell.deliver(self._pull(outputs, chosen[0])[0])
            try:
                if cell.background:
                    self._make_view().show_background(job)
                else:
                    self.wait()
                return job
            except Interrupted as stopped:
                if not (outputs and self.running):
                    raise
                hint = "Nothing was pulled; %hvd pull fetches what was assigned before the stop."
                raise Interrupted(f"{stopped} {hint}") from None

    def _debug(self, rank: int | None) -> None:
        with self._turn(updates=False) as runner:
            wanted = None if rank is None else self._ranks(rank)[0]
            ranks, first = post_mortem.choose_ranks(runner.connection, wanted)
            runner.submit(PostMortem, ranks, has_audience=True)
            self._follow(debugged_rank=first)

    def _push(self, values: dict[str, Any], ranks: Ranks) -> None:
        with self._turn() as runner:
            runner.submit(Push, self._ranks(ranks), runner.upload(0, values))
            self._follow()
        self._rescue.sent.note(values, is_scattered=False)

    def _pull(self, names: list[str], ranks: Ranks) -> list[dict[str, Any]]:
        with self._turn(updates=False) as runner:  # Nothing may keep a result from the user.
            if self._spec.framework == "torch":
                gather = "hvdnb.backends.pytorch.pulling:gather_shards"
                self._call_on_ranks(gather, names, self._ranks(ranks))
            runner.submit(Pull, self._ranks(ranks), names=names)
            return runner.results(self._follow())

    def _follow(self, debugged_rank: int | None = None) -> Job:
        try:
            return self._started().follow(self._make_view(), self._notebook_names, debugged_rank)
        except KernelExit:
            name = self.name
            self.detach()
            raise Interrupted(
                "The kernel is ending, but the cell goes on, since its workers are kept. "
                f"`%hvd attach {name}` finds it again."
            ) from None
        except Unresponsive as stuck:
            message = f"{stuck} (a raw MPI call or a native loop?), so the workers were restarted."
        raise ClusterError(f"{message}{self._replace_stuck_workers()}")

    def _replace_stuck_workers(self) -> str:
        """Returns what to say of their variables."""
        print("hvdnb: restarting the workers", file=sys.stderr, flush=True)
        if not self._rescue.is_half_restored:
            occasions.save_from_stuck_workers(self._record)
        is_rescued = Store(self._record.folder).exists()
        self.restart()
        return f"\n{self._restore()}" if is_rescued else " Their variables were lost."
