"""`%hvd` and `%%hvd`."""

import argparse
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from hvdnb.client import inspection, registry
from hvdnb.client.cell import Cell
from hvdnb.client.cluster import Cluster
from hvdnb.client.timeline import check_destination
from hvdnb.client.view import TextView
from hvdnb.config.arguments import HelpShown, split_line, start_options
from hvdnb.config.values import count_of, parse_count
from hvdnb.errors import ClusterError, UsageError, suggestion
from hvdnb.jupyter import auto, completion, environment, hints, local, parsers
from hvdnb.jupyter.parsers import pulled_names, variable_names
from hvdnb.jupyter.scale import scale
from hvdnb.placement.gpus import take_memory_as_needed
from hvdnb.serialization.variables import last_name
from hvdnb.tools.doctor.command import run_doctor

_current: Cluster | None = None


def current() -> Cluster:
    """The cluster that the magics use."""
    if _current is None:
        raise ClusterError("No workers are running. Run `%hvd start -n 2` first.")
    return _current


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


def _worker_names(start: str) -> list[str]:
    return current()._names_starting_with(start)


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
        getattr(self, f"_{command}")(arguments)

    @cell_magic("hvd")  # type: ignore[arg-type]
    def cell(self, line: str, source: str) -> None:
        try:
            arguments = parsers.CELL.parse(split_line(line))
        except HelpShown:
            return
        if not arguments.scale:
            current()
        cell = Cell(
            source,
            name=f"Cell In[{self.shell.displayhook.prompt_count}]",
            inputs=self._values(variable_names(arguments.input)),
            outputs=pulled_names(arguments.output),
            deliver=self._bind,
            ranks=arguments.ranks,
            show=arguments.show,
            background=arguments.background,
            checks_drift=not arguments.no_drift_check,
            timeline=None if arguments.timeline is None else check_destination(arguments.timeline),
        )
        if arguments.scale and arguments.local:
            raise UsageError("--scale runs the cell several times, so it cannot take --local.")
        if arguments.scale:
            scale(cell, arguments.scale, (_current or Cluster())._spec, self._adopt)
        elif arguments.local:
            local.run_on_both_sides(cell, current(), self.shell)
        else:
            current()._run_cell(cell)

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

    def _adopt(self, cluster: Cluster) -> Cluster:
        if hasattr(self.shell, "kernel"):
            from hvdnb.jupyter.view import NotebookView

            cluster._make_view = NotebookView
        else:
            cluster._make_view = TextView
        cluster._notebook_names = self.shell.user_ns
        cluster._notebook_variables = environment.for_new_cluster()
        return cluster

    def _switch_to(self, cluster: Cluster) -> None:
        global _current
        previous, _current = _current, cluster
        if previous and previous.running:
            if previous._spec.keep:
                print(f"{previous.name} keeps running; `hvdnb stop {previous.name}` ends it.")
                previous.detach()
            else:
                print(f"Stopping {previous.name}, whose variables are lost.")
                previous.stop()
        elif previous and previous._spec == cluster._spec:
            previous._stop_workers()
        elif previous:
            previous.stop()  # Its hosts may have been kept for a restart.

    def _start(self, arguments: argparse.Namespace) -> None:
        options = start_options(arguments)
        cluster = self._adopt(Cluster(**options))
        spec = cluster._spec
        if spec.dry_run:
            cluster.start()
            return
        if _current and _current.running and (_current._spec == spec or not options):
            print(_current.status())
            return
        # After a kernel restart, the same line finds the workers that it has kept.
        for record in registry.running():
            if spec.keep and spec.name and record.spec == spec:
                self._attach(argparse.Namespace(name=spec.name))
                return
        replaces_namesake = _current and _current.running and _current.name == spec.name
        if not replaces_namesake or spec.keep:
            registry.check_name_is_free(spec.name)
        cluster._prepare(replaces_workers=bool(_current and _current.running))
        self._switch_to(cluster)
        cluster._start()
        print(cluster.status())

    def _attach(self, arguments: argparse.Namespace) -> None:
        if not (_current and _current.running and _current.name == arguments.name):
            cluster = self._adopt(Cluster.attach(arguments.name))
            if _current and _current.running:
                print(f"{_current.name} keeps running; `%hvd attach {_current.name}` goes back.")
                _current.detach()
            self._switch_to(cluster)
        print(current().status())

    def _status(self, _: argparse.Namespace) -> None:
        print((_current or Cluster()).status())

    def _stop(self, _: argparse.Namespace) -> None:
        self._auto(argparse.Namespace(state="off"))
        was_running = _current and _current.running
        if _current:
            _current.stop()
        print("The workers are stopped." if was_running else "No workers are running.")

    def _restart(self, _: argparse.Namespace) -> None:
        print(current().restart().status())

    def _list(self, _: argparse.Namespace) -> None:
        print(inspection.cluster_table())

    def _push(self, arguments: argparse.Namespace) -> None:
        current().push(self._values(variable_names(arguments.names)))

    def _pull(self, arguments: argparse.Namespace) -> None:
        names = pulled_names(arguments.names)
        by_rank = current()._pull(names, None if arguments.all else arguments.rank)
        lists = {name: [values[name] for values in by_rank] for name in names}
        self._bind(lists if arguments.all else by_rank[0])

    def _scatter(self, arguments: argparse.Namespace) -> None:
        current().scatter(self._values(variable_names(arguments.names)))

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
        environments = current()._run_pip([arguments.action, *arguments.arguments])
        print(
            f"pip has run for {count_of(environments, 'environment')}. "
            "A package that the workers have already imported changes only with %hvd restart."
        )

    def _wait(self, _: argparse.Namespace) -> None:
        current().wait()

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
