"""The file system under a data folder, and on Lustre its striping."""

import os
import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from hvdnb.tools.doctor.facts import Storage, Striping

_MOUNTS = Path("/proc/self/mounts")
_ENTRIES_SAMPLED = 200
_WORTH_STRIPING = 64 * 2**20


def default_data() -> list[str]:
    return [".", *filter(None, [os.environ.get("HVDNB_DATA")])]


def describe_storage(path: str, mounts: Path = _MOUNTS, timeout: float = 10) -> Storage:
    # A call on a dead network mount never returns, so the thread may have to be left behind.
    answers = [Storage(path, error=f"There was no answer within {timeout:g} s")]
    thread = threading.Thread(
        target=lambda: answers.append(_describe(path, mounts, timeout)), daemon=True
    )
    thread.start()
    thread.join(timeout)
    return answers[-1]


def _describe(path: str, mounts: Path, timeout: float) -> Storage:
    try:
        path = os.path.realpath(os.path.expanduser(path), strict=True)
    except OSError as error:
        return Storage(path, error=error.strerror)
    if not os.access(path, os.R_OK):
        return Storage(path, error="Permission denied")
    file_system = _file_system(Path(path), mounts)
    if file_system != "lustre":
        return Storage(path, file_system)
    try:
        return Storage(path, file_system, _striping(path, timeout))
    except (OSError, subprocess.SubprocessError, ValueError) as error:
        return Storage(path, file_system, error=str(error))


def _file_system(path: Path, mounts: Path) -> str:
    # Of several mounts at one place, such as autofs and what it has mounted, the last one counts.
    kinds = {}
    with suppress(OSError):
        for line in os.fsdecode(mounts.read_bytes()).splitlines():
            _, point, kind, *_ = line.split(" ")
            kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), "unknown")


def _striping(path: str, timeout: float) -> Striping:
    """A large file's layout if there is one, because a folder's holds only for new files."""
    size, subject = _largest_file(path)
    is_file = size >= _WORTH_STRIPING or subject == path
    command = ["lfs", "getstripe", subject] if is_file else ["lfs", "getstripe", "-d", path]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout
    )
    layouts = []
    # A progressive layout has a part for each range of bytes, and a file may not reach them all.
    for part in done.stdout.split("lcme_extent.e_start:"):
        start = re.match(r"\s*(\d+)\s", part)
        layout = re.search(r"stripe_count:\s*(-?\d+)\s+\w*stripe_size:\s*(\d+)", part)
        if layout and not (is_file and start and int(start[1]) >= max(size, 1)):
            layouts.append(Striping(command[-1], int(layout[1]), int(layout[2])))
    if not layouts:
        raise ValueError(f"`lfs getstripe` printed {(done.stderr or done.stdout).strip()[:200]!r}")
    return max(layouts, key=lambda layout: (layout.count == -1, layout.count))


def _largest_file(path: str) -> tuple[int, str]:
    """Among the first few entries, since walking a data set would burden the metadata server."""
    if os.path.isfile(path):
        return os.path.getsize(path), path
    largest, folders, seen = (0, ""), [path], 0
    while folders and seen < _ENTRIES_SAMPLED:
        with suppress(OSError), os.scandir(folders.pop(0)) as entries:
            for _, entry in zip(range(_ENTRIES_SAMPLED - seen), entries, strict=False):
                seen += 1
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("."):
                    folders.append(entry.path)
                elif entry.is_file(follow_symlinks=False):
                    largest = max(largest, (entry.stat().st_size, entry.path))
    return largest
