"""The public face of a group of workers, and their lifetime. `Session` runs their jobs."""

import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from hvdnb.client import inspection, owner, registry, scattering, starting
from hvdnb.client.cell import Ranks
from hvdnb.client.interrupts import on_interrupt
from hvdnb.client.recovery import occasions
from hvdnb.client.recovery.pending import PendingRescue
from hvdnb.client.recovery.store import Store
from hvdnb.client.runner import Runner
from hvdnb.client.session import Session
from hvdnb.client.sweep import running
from hvdnb.client.sweep.trial import TrialRecord
from hvdnb.client.view import TextView
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import count_of, parse_count
from hvdnb.errors import ClusterError, UsageError
from hvdnb.placement.gpus import take_memory_as_needed
from hvdnb.placement.layout import Placement
from hvdnb.placement.topology import Topology


class Cluster:
    """Takes the options of `%hvd start`, as in `Cluster(workers=2, idle_timeout="30m")`.

    The workers start at `start()` or on entering a `with` block. Leaving the block stops them,
    unless `keep=True`.
    """

    _session_class = Session

    def __init__(self, **options: Any) -> None:
        self._spec = ClusterSpec.from_options(options)
        owner.clusters.add(self)
        take_memory_as_needed()
        # The last workers, whose hosts may still be kept.
        self._ended: registry.Record | None = None
        self._rescue = PendingRescue()
        # Weak, so that a cluster that nobody holds leaves `owner.clusters` at once.
        me = weakref.proxy(self)
        self._session = self._session_class(
            lambda: me._replace_stuck_workers(), lambda: me._rescue.sent
        )

    @classmethod
    def attach(cls, name: str) -> Self:
        """Connects to a running cluster of this user."""
        record = registry.find(name)
        if not record.is_here:
            raise UsageError(f"{name} runs on {record.host}. Attach to it from there.")
        cluster = cls(**vars(record.spec))
        cluster._session.runner = Runner(starting.connect(record, TextView()))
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
        return self._session.is_running

    @property
    def name(self) -> str:
        """As `hvdnb list` shows it, and as `attach` takes it."""
        return self._record.name

    @property
    def size(self) -> int:
        """The number of workers."""
        return self._session.size

    def start(self) -> Self:
        """Starts the workers unless they run. The first start in an environment builds Horovod."""
        if not self.running:
            self._prepare()
            self._start()
        return self

    def stop(self) -> None:
        """Ends the workers, gives their hosts back, and deletes what was rescued of them."""
        if record := self._record if self._session.runner else self._ended:
            with on_interrupt(None):
                record.stop()
                self.detach()
            Store(record.folder).remove()
        self._rescue.discard()

    def detach(self) -> None:
        """Disconnects, and leaves the workers running."""
        self._session.detach()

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
        if self.running:
            self._check_nothing_is_overwritten()
        starting.prepare(spec, self._session.make_view(), replaces_workers=self.running)
        if self.running or not self._has_rescue():
            with self._session.turn():
                occasions.save_for_resize(self._record)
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
        if self._session.runner is None:
            return "The workers are not running. Start them with %hvd start."
        return inspection.status(self._session.runner.connection, is_busy=self._session.is_busy)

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
        return self._session.run(code, args, kwargs, ranks, background)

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
        return running.sweep_function(self._session, function, trials, per_trial, n_trials)

    def wait(self) -> Any:
        """Shows the output of the background job until it ends, and returns its results."""
        return self._session.wait()

    def interrupt(self) -> None:
        """Asks the running job to stop. Safe to call from another thread."""
        if job := self._session.started().job:
            job.interrupt()

    def push(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Defines variables on every rank, from a dict or from keyword arguments."""
        self._session.push({**(values or {}), **more}, None)

    def pull(self, name: str, rank: int = 0, all: bool = False) -> Any:
        """One rank's variable, or attribute like "a.b"; with `all=True`, a list by rank."""
        values = [values[name] for values in self._session.pull([name], None if all else rank)]
        return values if all else values[0]

    def scatter(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Splits arrays along axis 0, and gives each rank its part."""
        self._session.scatter({**(values or {}), **more})

    def gather(self, name: str) -> Any:
        """Joins the ranks' parts of an array along axis 0, in the order that `scatter` split."""
        return scattering.join(name, self.pull(name, all=True))

    def where(self) -> str:
        """Every rank's Python stack, equal ones merged. Works while the workers are busy."""
        return inspection.stacks(self._session.alive().connection)

    def logs(self, rank: int = 0, lines: int | None = None) -> str:
        """The last MiB, or the last `lines`, of a rank's log, under the path of the whole."""
        connection = self._session.started().connection
        (rank,) = self._session.ranks(rank)
        return inspection.log(connection, rank, lines)

    @property
    def _record(self) -> registry.Record:
        return self._session.started().connection.record

    @property
    def _placements(self) -> list[Placement]:
        return self._session.started().connection.placements

    @property
    def _topology(self) -> Topology:
        """Of the first host."""
        topologies = self._record.state().topologies
        return topologies[self._placements[0].host]

    def _prepare(self, replaces_workers: bool = False) -> None:
        """All that can refuse a start without touching a running cluster."""
        starting.prepare(self._spec, self._session.make_view(), replaces_workers)

    def _start(self) -> None:
        if self._spec.dry_run:
            print(starting.describe_start(self._spec))
            return
        self._stop_workers()
        self._session.runner = Runner(starting.launch(self._spec, self._session.make_view()))

    def _stop_workers(self) -> None:
        """Hosts that had to be queued for are kept for the next start, or until `stop`."""
        if self._session.runner:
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
        if self._session.runner:
            self._rescue.take_from(self._record)
        return self._rescue.exists()

    def _save_before_replacement(self) -> None:
        self._check_nothing_is_overwritten()
        occasions.save_before_replacement(self._record, self._session.is_busy)

    def _check_nothing_is_overwritten(self) -> None:
        if self._rescue.exists():
            raise UsageError(
                "The variables of earlier workers are still saved, and saving the current workers' "
                "would overwrite them. "
                "Run %hvd recover first to keep both, or %hvd stop to drop both."
            )

    def _restore(self) -> str:
        defined: set[str] = set()
        if self.running:
            defined = inspection.defined_names(self._session.alive().connection)
        self.start()
        with self._session.turn():
            return self._rescue.restore(self.size, self._session.call_on_each, defined)

    def _replace_stuck_workers(self) -> str:
        """Returns what to say of their variables."""
        print("hvdnb: restarting the workers", file=sys.stderr, flush=True)
        if not self._rescue.is_half_restored:
            occasions.save_from_stuck_workers(self._record)
        is_rescued = Store(self._record.folder).exists()
        self.restart()
        return f"\n{self._restore()}" if is_rescued else " Their variables were lost."
