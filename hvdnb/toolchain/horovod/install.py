"""Installs Horovod's wheel by renaming whole folders, so no interruption leaves half a package.

pip and uv copy file by file, and an environment need not have either. Both can list and
uninstall the result.
"""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hvdnb.errors import SetupError
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.horovod.wheel import DIST_INFO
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
    folder = folder.absolute()
    staging, scripts = folder / ".hvdnb-staging", _scripts_folder(folder)
    root, old = staging / "new", staging / "old"
    new, new_scripts = (root / path.relative_to("/") for path in (folder, scripts))
    # This lock is in the environment, since those who share one do not share a cache.
    with locked(folder / ".hvdnb.lock", report):
        shutil.rmtree(staging, ignore_errors=True)
        old.mkdir(parents=True)
        _unpack(wheel, folder, scripts, root)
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
            for script in new_scripts.glob("*"):
                with appearing_whole(scripts / script.name) as draft:
                    shutil.copy(script, draft)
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


def _scripts_folder(folder: Path) -> Path:
    """The environment's own, or else one that comes and goes with the package."""
    scripts = Path(sysconfig.get_path("scripts"))
    is_environments = folder == Path(sysconfig.get_path("platlib"))
    return (
        scripts if is_environments and os.access(scripts, os.W_OK) else folder / DIST_INFO / "bin"
    )


def _unpack(wheel: Path, folder: Path, scripts: Path, root: Path) -> None:
    """As an installation in `folder`, but beneath `root`."""
    import installer
    from installer.destinations import SchemeDictionaryDestination
    from installer.sources import WheelFile

    scheme = {"platlib": str(folder), "scripts": str(scripts)}
    destination = SchemeDictionaryDestination(scheme, sys.executable, "posix", destdir=str(root))
    with WheelFile.open(wheel) as source:
        installer.install(source, destination, {"INSTALLER": b"hvdnb\n"})
