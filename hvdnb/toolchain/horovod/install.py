"""Installs Horovod's wheel by renaming whole folders, so no interruption leaves half a package.

pip and uv copy file by file, and an environment need not have either. Both can list and
uninstall the result.
"""

import os
import shlex
import shutil
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hvdnb.errors import SetupError
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.horovod.wheel import DIST_INFO, record_line
from hvdnb.toolchain.store import Report, locked

READ_ONLY_REMEDY = (
    "Ask its owner to run `hvdnb setup`, or install hvdnb in an environment of your own "
    "(`python -m venv DIR`)."
)


def require_writable(folder: Path) -> None:
    if not os.access(folder, os.W_OK):
        raise SetupError(
            f"Horovod has to be installed, but {folder} is read-only. {READ_ONLY_REMEDY}"
        )


@contextmanager
def installed_on_trial(wheel: Path, folder: Path, report: Report) -> Iterator[None]:
    """Puts the wheel in `folder`. If the block fails, the previous Horovod comes back."""
    staging = folder / ".hvdnb-staging"
    new, old = staging / "new", staging / "old"
    # This lock is in the environment, since those who share one do not share a cache.
    with locked(folder / ".hvdnb.lock", report):
        shutil.rmtree(staging, ignore_errors=True)
        old.mkdir(parents=True)
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(new)
        script = _script_path(folder)
        _record_additions(new / DIST_INFO, os.path.relpath(script, folder) if script else None)
        # The package leaves first and arrives last: while it is there, so is its metadata.
        previous = [*folder.glob("horovod"), *folder.glob("horovod-*-info")]
        moves = [(path, old / path.name) for path in previous]
        moves += [(new / name, folder / name) for name in (DIST_INFO, "horovod")]
        started = []
        try:
            for origin, target in moves:
                started.append((origin, target))
                _move(origin, target)
            yield
            if script:
                with appearing_whole(script) as draft:
                    draft.write_bytes(_script())
                    draft.chmod(0o755)
        except BaseException:
            for origin, target in reversed(started):
                if not os.path.lexists(origin):
                    _move(target, origin)
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _move(origin: Path, target: Path) -> None:
    # A rename, except for a folder from a container image's lower layer, which refuses one.
    shutil.move(origin, target)


def _script_path(folder: Path) -> Path | None:
    scripts = Path(sysconfig.get_path("scripts"))
    is_environments = folder == Path(sysconfig.get_path("platlib"))
    return scripts / "horovodrun" if is_environments and os.access(scripts, os.W_OK) else None


def _script() -> bytes:
    program = "import sys; sys.argv[0] = 'horovodrun'; import horovod.runner.launch as launch; "
    program += "sys.exit(launch.run_commandline())"
    return f'#!/bin/sh\nexec {shlex.join([sys.executable, "-P", "-c", program])} "$@"\n'.encode()


def _record_additions(dist_info: Path, script: str | None) -> None:
    installer = b"hvdnb\n"
    (dist_info / "INSTALLER").write_bytes(installer)
    with (dist_info / "RECORD").open("a", encoding="utf-8") as record:
        record.write(record_line(f"{DIST_INFO}/INSTALLER", installer))
        if script:
            record.write(record_line(script, _script()))
