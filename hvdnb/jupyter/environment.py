"""Notes what `%env` sets, so that the workers get it before their next cell."""

import functools
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from hvdnb.config.spec import ClusterSpec
from hvdnb.launchers.variables import is_tied_to_host

# The name in each line so far.
_names: list[str] = []

_READ_AT_START = re.compile(r"(TF|XLA|KERAS|HOROVOD|NCCL|CUDA|OMPI?|KMP|UCX|LD)_.*|PYTHON.*")
_OWN_TO_EACH_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SET_BY_HVDNB = ("TF_CONFIG", "KERAS_BACKEND")


def install(shell: InteractiveShell, is_running: Callable[[], bool]) -> None:
    for name in ("env", "set_env"):
        original = getattr(shell.magics_manager.registry["OSMagics"], name)
        shell.register_magic_function(_noting(original, is_running), "line", name)


def for_new_cluster(spec: ClusterSpec) -> Callable[[], list[str]]:
    """Returns what tells the names that its workers are to be sent, in order."""
    earlier = list(_names)

    def names() -> list[str]:
        # Only pods do not inherit the earlier ones, and --env wins over those.
        missed = [name for name in earlier if name not in spec.environment and spec.uses_kubernetes]
        return missed + _names[len(earlier) :]

    return names


def _noting(magic: Any, is_running: Callable[[], bool]) -> Callable[..., Any]:
    @functools.wraps(magic)
    def env(line: str = "") -> Any:
        result = magic(line)
        name, *value = re.split(r"[=\s]", line.strip(), maxsplit=1)
        if value and name in os.environ:
            _note(name, is_running())
        return result

    return env


def _note(name: str, is_running: bool) -> None:
    if is_tied_to_host(name) or name in _OWN_TO_EACH_RANK + _SET_BY_HVDNB:
        remark = f"each worker has its own {name}, so the running ones keep theirs."
    elif _READ_AT_START.fullmatch(name):
        _names.append(name)
        remark = f"libraries read {name} as they load. To be sure, start with --env {name}."
    else:
        _names.append(name)
        return
    if is_running:
        print(f"hvdnb: {remark}", file=sys.stderr)
