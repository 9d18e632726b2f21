"""hvdnb's own log. All processes of a cluster write to one file, and HVDNB_LOG sets the level.

Never log a message's content, a command's environment or a user's code: they may hold secrets.
"""

import logging
import os
import socket
from contextlib import suppress
from pathlib import Path

from hvdnb.errors import UsageError, suggestion

LEVEL_VARIABLE = "HVDNB_LOG"
LOG_FILE = "hvdnb.log"
_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}

# Of this process. It stands outside Python's tree of loggers, which users' code configures.
log = logging.Logger("hvdnb")
log.addHandler(logging.NullHandler())


class _Appender(logging.Handler):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        append(self._folder, self.format(record) + "\n")


def append(folder: Path, text: str) -> None:
    """Opens the file anew, since others write to it too. A full disk is no reason to fail."""
    with suppress(OSError), open(folder / LOG_FILE, "ab", buffering=0) as file:
        file.write(text.encode(errors="replace"))


def check_level(text: str) -> None:
    if text.strip().lower() not in ("", *_LEVELS):
        hint = suggestion(text.lower(), _LEVELS)
        raise UsageError(f"{LEVEL_VARIABLE}={text} is not a level of logging. {hint}")


def log_to_folder(folder: Path, process: str, logger: logging.Logger = log) -> logging.Logger:
    """For a process of a cluster. It replaces where `logger` wrote before."""
    return _direct(logger, _Appender(folder), process)


def log_to_stderr(process: str) -> None:
    """For a process outside any cluster, which logs only when it is asked to."""
    if level := os.environ.get(LEVEL_VARIABLE):
        check_level(level)
        _direct(log, logging.StreamHandler(), process)


def _direct(logger: logging.Logger, handler: logging.Handler, process: str) -> logging.Logger:
    layout = "{asctime} {levelname:<7} {who}[{process}]: {message}"
    who = f"{socket.gethostname()} {process}"
    handler.setFormatter(logging.Formatter(layout, style="{", defaults={"who": who}))
    handler.setLevel(_LEVELS.get(os.environ.get(LEVEL_VARIABLE, "").strip().lower(), logging.INFO))
    logger.handlers = [handler]
    return logger
