"""Keeps mpiexec's control ports from other users, and from hosts outside the cluster.

Open MPI's launcher binds that port to every interface. `if_include` only changes the address it
advertises, and it refuses to start without the port. It also takes a client's word for who
it is. So a tiny library narrows its `bind` and `accept` calls. tf.distribute's server gets it too.
"""

import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.store import cache_folder, digest

_SOURCE = Path(__file__).with_suffix(".c")


def _library() -> Path:
    key = digest([_SOURCE.read_text("utf-8"), platform.machine(), platform.libc_ver()])
    return cache_folder() / "guard" / f"{key}.so"


def guard_library() -> Path | None:
    """The library to preload, if it has been built and LD_PRELOAD can spell its path."""
    library = _library()
    return library if library.is_file() and not {" ", ":"} & set(str(library)) else None


def build_guard_library() -> None:
    """Does nothing without a working compiler, which a site's own Horovod does not need."""
    library = _library()
    if library.is_file():
        return
    compiler = next(filter(None, map(shutil.which, ("cc", "gcc", "g++", "c++", "clang"))), None)
    if compiler is None:
        return
    try:
        with appearing_whole(library) as draft:
            command = [compiler, "-x", "c", "-shared", "-fPIC", "-o", str(draft), str(_SOURCE)]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return


def guard_settings(peers: Sequence[str] = ()) -> dict[str, str]:
    """Variables that let in this user here, and anyone at the addresses of `peers`."""
    if (library := guard_library()) is None:
        return {}
    preload = ":".join(filter(None, [str(library), os.environ.get("LD_PRELOAD")]))
    return {"LD_PRELOAD": preload, "HVDNB_GUARD": f",{','.join(peers)}," if peers else ""}
