"""A pdb that reads its commands from the notebook, and stops only in the user's code."""

import io
import linecache
import pdb
import sys
from types import FrameType
from typing import Any

from hvdnb.protocol.events import Asking
from hvdnb.worker import stacks
from hvdnb.worker.questions import Questions


def place_of(frame: FrameType) -> str:
    """The same for the same function on every rank."""
    filename = frame.f_code.co_filename
    return f"{stacks.CELL_NAMES.get(filename, filename)}:{frame.f_code.co_name}"


def is_users(frame: FrameType) -> bool:
    """Also what AutoGraph has made of it."""
    filename = frame.f_code.co_filename
    return stacks.is_users(filename) or "__autograph_generated_file" in filename


class Session(pdb.Pdb):
    """From a breakpoint until `continue`, or one look at an error."""

    def __init__(self, questions: Questions) -> None:
        self._written = io.StringIO()
        super().__init__(stdin=self, stdout=self._written, nosigint=True, readrc=False)  # type: ignore[arg-type]
        self.prompt, self.use_rawinput = "", False
        self._questions = questions
        self._is_broken_off = self.has_stopped = False

    def readline(self) -> str:
        """As pdb's standard input."""
        output = self._with_cell_names(self._written.getvalue())
        self._written.seek(self._written.truncate(0))
        # Not pdb's own words for it, which would undo what was assigned at the prompt.
        frame, number = self.stack[self.curindex]
        code = frame.f_code
        source = linecache.getline(code.co_filename, number).strip()
        where = self._with_cell_names(
            f"> {code.co_filename}({number}){code.co_name}()\n-> {source}"
        )
        try:
            line = self._questions.ask(Asking("pdb", where, output, place_of(frame)))
        except KeyboardInterrupt:  # pdb would swallow it.
            self._is_broken_off, line = True, None
        if line is None:
            self.clear_all_breaks()
        return "continue\n" if line is None else f"{line}\n"

    def interaction(self, frame: Any, traceback: Any) -> None:
        self.has_stopped = True
        super().interaction(frame, traceback)
        if self._is_broken_off:
            raise KeyboardInterrupt

    def get_stack(self, frame: Any, traceback: Any) -> tuple[list[tuple[FrameType, int]], int]:
        """From the user's first frame down. The selected one is the user's last."""
        stack, _ = super().get_stack(frame, traceback)
        users = [index for index, (each, _) in enumerate(stack) if is_users(each)] or [0]
        return stack[users[0] :], users[-1] - users[0]

    def stop_here(self, frame: FrameType) -> bool:
        return is_users(frame) and super().stop_here(frame)

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        """IPython runs each statement of a cell as a module of its own."""
        if self.has_stopped and frame.f_code.co_name != "<module>":
            super().user_call(frame, argument_list)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        if frame.f_code.co_name != "<module>":
            super().user_return(frame, return_value)
        elif not self.has_stopped:
            self.interaction(frame, None)

    def do_run(self, arg: str) -> None:
        """Is not available on a worker."""
        self.error("Quit, and run the cell again.")

    do_restart = do_run

    def do_interact(self, arg: str) -> None:
        """Is not available on a worker, since the notebook has no way to leave it."""
        self.error(
            "Type Python at this prompt instead, with ! in front if it looks like a command."
        )

    def end(self) -> None:
        """Its breakpoints would otherwise stay, in pdb's class."""
        self.clear_all_breaks()
        if sys.gettrace() == self.trace_dispatch:
            sys.settrace(None)

    @staticmethod
    def _with_cell_names(text: str) -> str:
        for filename, name in stacks.CELL_NAMES.items():
            text = text.replace(f"{filename}(", f"{name} (")
        return text
