"""Puts the ranks' questions to the user: `input()`, and the debugger's prompt."""

import getpass
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterable

from hvdnb.client.connection import Connection
from hvdnb.client.diagnosis import group_ranks
from hvdnb.client.interrupts import on_interrupt
from hvdnb.client.job import Job
from hvdnb.client.view import TextView
from hvdnb.config.values import name_ranks
from hvdnb.protocol.events import Asking
from hvdnb.protocol.requests import Evaluate

_POLL_SECONDS = 0.01
# For other ranks to come to the same breakpoint, and for a step to end on all that have taken it.
_ARRIVAL_SECONDS, _STEP_SECONDS = 0.5, 3.0
_EVALUATE_SECONDS = 7.0
_STEPS = re.compile(r"n|next|s|step|r|return|(unt|until|j|jump)( +\d+)?")
_CONTINUE, _QUIT = ("c", "cont", "continue"), ("q", "quit", "exit", "quit()", "exit()")
_HELP = "`all EXPR` prints on every rank, `rank N` goes to another rank, and `q` ends this."


class Prompts:
    """With a `debugged_rank`, the job is a look at the last error."""

    def __init__(
        self, job: Job, connection: Connection, view: TextView, debugged_rank: int | None
    ) -> None:
        self._job, self._connection, self._view = job, connection, view
        self._is_post_mortem = debugged_rank is not None
        self._rank = debugged_rank
        # The ranks whose next question is waited for, and until when.
        self._awaited = set(job.ranks)
        self._awaited_until: float | None = float("inf") if self._is_post_mortem else None
        self._shown: Asking | None = None
        self._last_command = ""
        self._has_explained = self._is_leaving = self._has_quit = False
        # Each rank's n-th `input()` with the same prompt gets the same answer.
        self._answers: dict[tuple[int, str], str | None] = {}
        self._inputs: Counter[int] = Counter()

    @property
    def pause(self) -> float | None:
        """How soon to call `serve` again, while someone is at the prompt."""
        return _POLL_SECONDS if self._has_explained and not self._is_leaving else None

    def serve(self) -> None:
        """Blocks while the user types."""
        job = self._job
        if not job.questions or self._has_quit or job.interrupts or job.failures or job.stalls:
            return
        try:
            for rank, question in job.questions.items():
                if question.kind != "pdb":
                    self._give_input(rank, question)
                elif self._is_leaving:
                    job.answer(rank, None)
            if self._stopped() and not self._is_leaving and self._all_have_come():
                self._take_command()
        except KeyboardInterrupt:
            self._quit()

    def _give_input(self, rank: int, question: Asking) -> None:
        key = self._inputs[rank], question.prompt
        if key not in self._answers:
            self._answers[key] = self._read(question.prompt, question.kind == "password")
        self._inputs[rank] += 1
        self._job.answer(rank, self._answers[key])

    def _stopped(self) -> dict[int, Asking]:
        return {rank: each for rank, each in self._job.questions.items() if each.kind == "pdb"}

    def _all_have_come(self) -> bool:
        if self._awaited_until is None:
            self._awaited_until = time.monotonic() + _ARRIVAL_SECONDS
        return self._awaited <= self._stopped().keys() or time.monotonic() > self._awaited_until

    def _take_command(self) -> None:
        stopped = self._stopped()
        self._view.show_output(self._job, is_whole=True)
        if self._rank not in stopped:
            self._rank = min(stopped)
            print(f"Stopped on {name_ranks(stopped)}.")
            self._show(stopped[self._rank], stopped[self._rank].prompt)
        elif stopped[self._rank] is not self._shown:
            self._show(stopped[self._rank], stopped[self._rank].output)
        if not self._has_explained:
            self._has_explained = True
            print(_HELP)
        line = self._read(f"(Pdb rank {self._rank}) ")
        if line is None:
            print("hvdnb: nobody can answer the debugger here, so it is left.", file=sys.stderr)
            self._is_leaving = True
        elif not self._job.done.is_set():
            self._last_command = line.strip() or self._last_command
            self._run(self._last_command, self._rank)

    def _show(self, question: Asking, text: str) -> None:
        self._shown = question
        if text.strip():
            print(text.rstrip("\n"))

    def _run(self, command: str, rank: int) -> None:
        stopped = self._stopped()
        word, _, rest = command.partition(" ")
        resumes = command in _CONTINUE or _STEPS.fullmatch(command)
        if command in _QUIT or (resumes and self._is_post_mortem):
            self._quit()
        elif word == "rank" and rest.strip().isdecimal():
            self._switch_to(int(rest), stopped)
        elif word == "all" and rest:
            self._print_on_all(rest.strip(), stopped[rank].place)
        elif command in _CONTINUE:
            self._send(stopped, command, None)
            self._rank, self._awaited = None, set(self._job.ranks)
        elif resumes:
            # Together, since a line with a collective needs them all.
            here = [r for r, each in stopped.items() if each.prompt == stopped[rank].prompt]
            self._send(here, command, time.monotonic() + _STEP_SECONDS)
        else:
            if command in ("h", "help", "?"):
                print(_HELP)
            self._send([rank], command, float("inf"))

    def _send(self, ranks: Iterable[int], command: str, awaited_until: float | None) -> None:
        self._awaited, self._awaited_until = set(ranks), awaited_until
        for rank in self._awaited:
            self._job.answer(rank, command)

    def _switch_to(self, rank: int, stopped: dict[int, Asking]) -> None:
        if rank in stopped:
            self._rank = rank
            self._show(stopped[rank], stopped[rank].prompt)
        else:
            why = "has raised no error" if self._is_post_mortem else "is not stopped"
            print(f"Rank {rank} {why}. Choose from {name_ranks(stopped)}, or use `all EXPR`.")

    def _print_on_all(self, expression: str, place: str) -> None:
        replies = self._connection.ask_all(Evaluate(expression, place), _EVALUATE_SECONDS)
        values = {r: reply.text if reply else "(no answer)" for r, reply in enumerate(replies)}
        for text, ranks in group_ranks(values).items():
            label = f"{name_ranks(ranks)}: "
            print(label + text.replace("\n", "\n" + " " * len(label)))

    def _quit(self) -> None:
        if self._is_post_mortem and self._rank in self._stopped():
            self._is_leaving = True
        else:
            self._job.interrupt()
            self._has_quit = True

    def _read(self, prompt: str, is_secret: bool = False) -> str | None:
        """None where nobody can answer."""
        self._view.show_output(self._job, is_whole=True)
        try:
            with on_interrupt(lambda: signal.default_int_handler(signal.SIGINT, None)):
                return getpass.getpass(prompt) if is_secret else input(prompt)
        except (EOFError, OSError, NotImplementedError):  # The last is ipykernel's.
            return None
