"""A root file system of busybox and system libraries. Python has to be mounted into it."""

import functools
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
# What a container has to mount, each at its own path.
MOUNTS = tuple(dict.fromkeys([Path(sys.prefix), Path(sys.base_prefix), CHECKOUT]))


def lay_out(root):
    for name in ("bin", "dev", "etc", "proc", "root", "sys", "tmp", "var/tmp"):
        (root / name).mkdir(parents=True)
    # Apptainer adds the user to these only if they exist.
    (root / "etc/passwd").touch()
    (root / "etc/group").touch()
    busybox = shutil.copy("/bin/busybox", root / "bin")
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if applet != "busybox":
            (root / "bin" / applet).symlink_to("busybox")
    _copy_in(root, _system_libraries())


def add_programs(root, *programs):
    _copy_in(root, [*map(Path, programs), *_libraries_of(programs)])


def _copy_in(root, files):
    for file in files:
        copy = root / file.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)


@functools.cache
def _system_libraries():
    """What the interpreter and the compiled modules load from outside the mounts."""
    folders = [sysconfig.get_config_var("DESTSHARED"), Path(sys.prefix) / "lib"]
    binaries = [path for folder in folders for path in Path(folder).rglob("*.so*")]
    return _libraries_of([sys.executable, *binaries])


def _libraries_of(binaries):
    # Some matches are not libraries, so the exit status says nothing.
    report = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    needed = map(Path, set(re.findall(r"^\t(?:\S+ => )?(/.+) \(0x", report, re.MULTILINE)))
    return [path for path in needed if not any(map(path.is_relative_to, MOUNTS))]
