"""`%hvd` and `%%hvd`."""

import argparse
import sys
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from hvdnb.client import inspection, registry
from hvdnb.client.cell import Cell
from hvdnb.client.cluster import Cluster
from hvdnb.client.sweep.running import sweep_cell
from hvdnb.client.timeline import check_destination
from hvdnb.client.view import TextView
from hvdnb.config.arguments import HelpShown, split_line, start_options
from hvdnb.config.values import count_of, parse_count
from hvdnb.errors import ClusterError, UsageError, suggestion
from hvdnb.jupyter import auto, completion, environment, hints, history, kept, local, parsers
from hvdnb.jupyter.compare import compare
from hvdnb.jupyter.late_outputs import LateOutputs
from hvdnb.jupyter.parsers import pulled_names, variable_names
from hvdnb.jupyter.scale import scale
from hvdnb.jupyter.sweep_values import parse_sweeps
from hvdnb.placement.gpus import take_memory_as_needed
from hvdnb.serialization.variables import last_name
from hvdnb.tools.doctor.command import run_doctor

_current: Cluster | None = None
# These do not look for the workers that the notebook had before its kernel was restarted.
_WITHOUT_WORKERS = ("start", "attach", "list", "history", "show", "compare", "doctor")


def current() -> Cluster:
    """The cluster that the magics use."""
    if _current is None:
        raise ClusterError(f"No workers are running. Run `%hvd start -n 2` first.{_kept_here()}")
    return _current


def _kept_here() -> str:
    """A line to add for a kernel without workers."""
    if not (left := kept.of_this_folder()):
        return ""
    name = left[-1].name
    return f"\n{name} was kept in this folder; `%hvd attach {name}` connects to it."


def load_ipython_extension(shell: InteractiveShell) -> None:
    for name, text in {"line": parsers.line_help(), "cell": parsers.cell_help()}.items():
        getattr(HvdMagics, name).__doc__ = text  # What `%hvd?` and `%%hvd?` show.
    take_memory_as_needed()
    shell.register_magics(HvdMagics)
    completion.install(shell, _worker_names)
    hints.install(shell, _worker_names)
    environment.install(shell, is_running)


def is_running() -> bool:
    return _current is not None and _current.running


def _last_cell() -> str:
    return history.describe_last_cell(current().name, since=current()._record.started)


def _show_new_workers(cluster: Cluster) -> None:
    print(cluster.status())
    if cluster._rescue.exists():
        print("These workers are empty. `%hvd recover` gives them the earlier ones' variables.")


def _worker_names(start: str) -> list[str]:
    return current()._session.names_starting_with(start)


def _check_sweep_flags(arguments: argparse.Namespace) -> None:
    if arguments.per_trial and not arguments.sweep:
        raise UsageError("--per-trial is for a sweep. Add one, such as --sweep lr=0.1,0.01.")
    flags = {
        "-r": arguments.ranks is not None,
        "--show": arguments.show != "merged",
        "--local": arguments.local,
        "--scale": arguments.scale,
        "--timeline": arguments.timeline is not None,
    }
    if arguments.sweep and (given := [flag for flag, value in flags.items() if value]):
        raise UsageError(f"--sweep runs the cell several times, so it cannot take {given[0]}.")


@magics_class
class HvdMagics(Magics):
    """`%hvd NAME` calls the method `_NAME`."""

    shell: InteractiveShell

    @line_magic("hvd")  # type: ignore[arg-type]
    def line(self, line: str) -> None:
        command, *words = split_line(line) or ["--help"]
        if command in ("-h", "--help"):
            print(parsers.overview())
            return
        if command not in parsers.COMMANDS:
            raise UsageError(
                f"%hvd has no command {command!r}. {suggestion(command, parsers.COMMANDS)}"
            )
        try:
            arguments = parsers.command_parser(command).parse(words)
        except HelpShown:
            return
        if command not in _WITHOUT_WORKERS:
            self._find_kept_workers()
        getattr(self, f"_{command}")(arguments)

    @cell_magic("hvd")  # type: ignore[arg-type]
    def cell(self, line: str, source: str) -> None:
        try:
            arguments = parsers.CELL.parse(split_line(line))
        except HelpShown:
            return
        _check_sweep_flags(arguments)
        self._find_kept_workers()
        inputs, outputs = variable_names(arguments.input), pulled_names(arguments.output)
        if not arguments.scale:
            current()._session.collect_background()  # It may bind what -i names.
        late = LateOutputs(self.shell.user_ns, outputs)
        cell = Cell(
            source,
            name=f"Cell In[{self.shell.displayhook.prompt_count}]",
            inputs=self._values(inputs),
            outputs=outputs,
            deliver=late.bind if arguments.background else self._bind,
            ranks=arguments.ranks,
            show=arguments.show,
            background=arguments.background,
            checks_drift=not arguments.no_drift_check,
            timeline=None if arguments.timeline is None else check_destination(arguments.timeline),
            sweep=parse_sweeps(arguments.sweep, self.shell.user_ns),
            per_trial=arguments.per_trial or 1,
        )
        if arguments.scale and arguments.local:
            raise UsageError("--scale runs the cell several times, so it cannot take --local.")
        if arguments.scale:
            scale(cell, arguments.scale, (_current or Cluster())._spec, self._adopt)
            return
        try:
            if cell.sweep:
                sweep_cell(current()._session, cell)
            elif arguments.local:
                local.run_on_both_sides(cell, current()._session, self.shell)
            else:
                current()._session.run_cell(cell)
        finally:
            late.remember()  # By now, --local has made its own assignments.

    def _find_kept_workers(self) -> None:
        if _current is None and hasattr(self.shell, "kernel") and (left := kept.of_this_notebook()):
            self._switch_to(self._adopt(Cluster.attach(left[-1].name)))
            found = f"hvdnb: attached to {current().name}, which this notebook had kept."
            print(f"{found} {_last_cell()}".strip(), file=sys.stderr)

    def _bind(self, values: dict[str, Any]) -> None:
        self.shell.user_ns.update({last_name(name): value for name, value in values.items()})

    def _values(self, names: list[str]) -> dict[str, Any]:
        namespace = self.shell.user_ns
        for name in names:
            if name not in namespace:
                hint = suggestion(name, [known for known in namespace if known[0] != "_"])
                raise UsageError(
                    f"There is no variable {name!r} in the notebook. "
                    + (hint if hint.endswith("?") else "Run the cell that defines it first.")
                )
        return {name: namespace[name] for name in names}

    def _values_to_send(self, words: list[str]) -> dict[str, Any]:
        names = variable_names(words)
        current()._session.collect_background()  # It may bind one of them.
        return self._values(names)

    def _view_class(self) -> type[TextView]:
        if not hasattr(self.shell, "kernel"):
            return TextView
        from hvdnb.jupyter.view import NotebookView

        return NotebookView

    def _adopt(self, cluster: Cluster) -> Cluster:
        cluster._session.make_view = self._view_class()
        cluster._session.notebook_names = self.shell.user_ns
        cluster._session.notebook_variables = environment.for_new_cluster(cluster._spec)
        return cluster

    def _switch_to(self, cluster: Cluster) -> None:
        global _current
        previous, _current = _current, cluster
        if previous is None:
            return
        if previous.running and previous._spec.keep:
            print(f"{previous.name} keeps running; `hvdnb stop {previous.name}` ends it.")
            previous.detach()
            return
        if previous._spec == cluster._spec:
            previous._stop_workers()
        else:
            previous._give_hosts_back()
        cluster._rescue = previous._rescue

    def _start(self, arguments: argparse.Namespace) -> None:
        options = start_options(arguments)
        cluster = self._adopt(Cluster(**options))
        spec = cluster._spec
        if spec.dry_run:
            cluster.start()
            return
        if not options:
            self._find_kept_workers()
        if _current and _current.running and (_current._spec == spec or not options):
            print(_current.status())
            return
        # After a kernel restart, the same line finds the workers that it has kept.
        if record := kept.started_by(spec):
            self._attach(argparse.Namespace(name=record.name))
            return
        replaces_namesake = _current and _current.running and _current.name == spec.name
        if not replaces_namesake or spec.keep:
            registry.check_name_is_free(spec.name)
        cluster._prepare(replaces_workers=bool(_current and _current.running))
        if _current is None:
            for record in kept.of_this_folder():
                print(f"{record.name} keeps running; `hvdnb stop {record.name}` ends it.")
        if _current and _current.running and not _current._spec.keep:
            _current._save_before_replacement()
        self._switch_to(cluster)
        cluster._start()
        _show_new_workers(cluster)

    def _attach(self, arguments: argparse.Namespace) -> None:
        if not (_current and _current.running and _current.name == arguments.name):
            cluster = self._adopt(Cluster.attach(arguments.name))
            if _current and _current.running:
                print(f"{_current.name} keeps running; `%hvd attach {_current.name}` goes back.")
                _current.detach()
            self._switch_to(cluster)
        print(f"{current().status()}\n{_last_cell()}".strip())

    def _status(self, _: argparse.Namespace) -> None:
        print(_current.status() if _current else Cluster().status() + _kept_here())

    def _stop(self, _: argparse.Namespace) -> None:
        self._auto(argparse.Namespace(state="off"))
        was_running = _current and _current.running
        if _current:
            _current.stop()
        if was_running:
            print("The workers are stopped.")
        else:
            print(f"No workers are running.{'' if _current else _kept_here()}")

    def _restart(self, _: argparse.Namespace) -> None:
        _show_new_workers(current().restart())

    def _recover(self, _: argparse.Namespace) -> None:
        # The kernel has been restarted since the death.
        has_none = _current is None or (_current.running and not _current._rescue.exists())
        if has_none and (record := kept.rescued()):
            if _current is None:
                self._switch_to(self._adopt(Cluster(**vars(record.spec))))
            current()._rescue.take_from(record)
        current().recover()

    def _resize(self, arguments: argparse.Namespace) -> None:
        print(current().resize(arguments.n).status())

    def _list(self, _: argparse.Namespace) -> None:
        print(inspection.cluster_table())

    def _push(self, arguments: argparse.Namespace) -> None:
        current().push(self._values_to_send(arguments.names))

    def _pull(self, arguments: argparse.Namespace) -> None:
        names = pulled_names(arguments.names)
        by_rank = current()._session.pull(names, None if arguments.all else arguments.rank)
        lists = {name: [values[name] for values in by_rank] for name in names}
        self._bind(lists if arguments.all else by_rank[0])

    def _scatter(self, arguments: argparse.Namespace) -> None:
        current().scatter(self._values_to_send(arguments.names))

    def _gather(self, arguments: argparse.Namespace) -> None:
        self._bind({name: current().gather(name) for name in pulled_names(arguments.names)})

    def _logs(self, arguments: argparse.Namespace) -> None:
        lines = None if arguments.lines is None else parse_count(arguments.lines)
        print(current().logs(arguments.rank, lines))

    def _where(self, _: argparse.Namespace) -> None:
        print(current().where())

    def _doctor(self, arguments: argparse.Namespace) -> None:
        run_doctor(arguments, _current)

    def _pip(self, arguments: argparse.Namespace) -> None:
        environments = current()._session.run_pip([arguments.action, *arguments.arguments])
        print(
            f"pip has run for {count_of(environments, 'environment')}. "
            "A package that the workers have already imported changes only with %hvd restart."
        )

    def _wait(self, _: argparse.Namespace) -> None:
        if current()._session.started().job:
            current().wait()
        else:
            print(f"{current().name} is running no cell of this notebook. {_last_cell()}".strip())

    def _history(self, arguments: argparse.Namespace) -> None:
        history.print_history(is_whole=arguments.all)

    def _show(self, arguments: argparse.Namespace) -> None:
        history.show(arguments.id, self._view_class()(), draws=hasattr(self.shell, "kernel"))

    def _compare(self, arguments: argparse.Namespace) -> None:
        compare(arguments.ids, draws=hasattr(self.shell, "kernel"))

    def _debug(self, arguments: argparse.Namespace) -> None:
        current()._session.debug(arguments.rank)

    def _interrupt(self, _: argparse.Namespace) -> None:
        current().interrupt()
        try:
            current().wait()
        except KeyboardInterrupt as stopped:  # Asked for, so no reason to stop Run All.
            print(stopped)

    def _auto(self, arguments: argparse.Namespace) -> None:
        transformers = self.shell.input_transformers_cleanup
        if arguments.state == "on":
            current()
            print("Cells now run on the workers. `%hvd auto off` ends that.")
        transformers[:] = [t for t in transformers if t is not auto.to_workers]
        if arguments.state == "on":
            transformers.append(auto.to_workers)
