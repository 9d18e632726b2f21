"""The programs that a build needs, and how many compilers the machine can run at once."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import zipfile
from contextlib import suppress
from pathlib import Path

from packaging.version import Version

from hvdnb.errors import SetupError
from hvdnb.system.files import appearing_whole
from hvdnb.toolchain.horovod.download import download
from hvdnb.toolchain.store import Report, cache_folder, locked

# Horovod's own files need 3.18. CMake 4 drops policies that Horovod's bundled projects ask for.
_OLDEST_CMAKE, _TOO_NEW_CMAKE = Version("3.18"), Version("4")
_BYTES_PER_JOB = 2 * 1024**3
_MOST_JOBS = 16  # login nodes are shared


def version_banner(command: list[str]) -> str | None:
    """What `--version` prints, or None if the program does not run."""
    try:
        return subprocess.run(
            [*command, "--version"], capture_output=True, errors="replace", timeout=60, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def find_compiler() -> str | None:
    """The C++ compiler's command, in the form that CXX takes."""
    chosen = os.environ.get("CXX")
    candidates = [chosen] if chosen else ["g++", "c++", "clang++"]
    return next((name for name in candidates if version_banner(shlex.split(name))), None)


def require_compiler() -> str:
    """The compiler, provided that make is there too."""
    compiler = find_compiler()
    if compiler and shutil.which("make"):
        return compiler
    if compiler:
        cause = "make is not on PATH"
    elif chosen := os.environ.get("CXX"):
        cause = f"the C++ compiler that CXX names, {chosen}, does not run"
    else:
        cause = "no C++ compiler is on PATH"
    raise SetupError(
        f"Horovod has to be compiled, but {cause}. Install a compiler and make "
        "(`apt install g++ make`, `dnf install gcc-c++ make`, `module load gcc`), "
        "then run `hvdnb setup`."
    )


def obtain_cmake(report: Report) -> str:
    """An installed CMake if one fits, else its wheel, unpacked into the cache."""
    for folder in (sysconfig.get_path("scripts"), None):
        for name in ("cmake", "cmake3"):
            found = shutil.which(name, path=folder)
            if found and _fits(found):
                return found
    home = cache_folder() / "tools" / sysconfig.get_platform() / "cmake"
    with locked(home.with_suffix(".lock"), report):
        if not home.is_dir():
            report("Downloading CMake", None)
            with appearing_whole(home) as draft:
                _fetch_cmake(draft)
    return str(home / "cmake/data/bin/cmake")


def _fits(cmake: str) -> bool:
    match = re.search(r"version (\d+\.\d+)", version_banner([cmake]) or "")
    return match is not None and _OLDEST_CMAKE <= Version(match[1]) < _TOO_NEW_CMAKE


def _fetch_cmake(folder: Path) -> None:
    wheel = folder.with_suffix(".whl")
    remedy = (
        f"Check the network, or put a CMake from {_OLDEST_CMAKE} to 3.31 on PATH "
        "(`module load cmake`, `pip install 'cmake<4'`)."
    )
    download(f"cmake>={_OLDEST_CMAKE},<{_TOO_NEW_CMAKE}", wheel, remedy=remedy)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    for program in folder.glob("cmake/data/bin/*"):
        program.chmod(0o755)


def job_count(cores: int, free_bytes: int) -> int:
    return max(1, min(cores, free_bytes // _BYTES_PER_JOB, _MOST_JOBS))


def jobs_for_this_machine() -> int:
    chosen = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "")
    if chosen.isdigit() and int(chosen) > 0:
        return int(chosen)
    return job_count(len(os.sched_getaffinity(0)), _free_bytes())


def _free_bytes() -> int:
    """Available memory, within the limits that containers and batch jobs set through cgroups."""
    available = re.search(r"MemAvailable:\s+(\d+)", Path("/proc/meminfo").read_text())
    limits = [int(available[1]) * 1024 if available else _BYTES_PER_JOB]
    files = [Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    with suppress(OSError):
        if group := re.search(r"(?m)^0::/(.*)", Path("/proc/self/cgroup").read_text()):
            levels = [Path(group[1]), *Path(group[1]).parents]
            files += [Path("/sys/fs/cgroup", level, "memory.max") for level in levels]
    for file in files:
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    return min(limits)
