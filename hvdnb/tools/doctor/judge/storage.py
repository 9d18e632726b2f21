"""Whether many hosts can read the data at once."""

import shlex

from hvdnb.tools.doctor.facts import Storage
from hvdnb.tools.doctor.finding import Finding


def judge_storage(storage: Storage) -> Finding:
    path = storage.path
    if storage.file_system == "lustre":
        return _judge_lustre(storage)
    if storage.error:
        return Finding(
            "data",
            "problem",
            f"{path} cannot be read: {storage.error}.",
            "Correct --data or HVDNB_DATA, or mount the data at this path on every host.",
        )
    if storage.file_system in ("nfs", "nfs4"):
        return Finding(
            "data",
            "warning",
            f"{path} is on NFS, where all ranks share one server.",
            "If training reads from here, copy the data to a parallel file system or to each "
            "host's own disk. `hvdnb tfrecords` packs small images into large files.",
        )
    return Finding("data", "ok", f"{path} is on a file system of type {storage.file_system}.")


def _judge_lustre(storage: Storage) -> Finding:
    striping = storage.striping
    if striping is None:
        return Finding(
            "data",
            "warning",
            f"{storage.path} is on Lustre, but its striping is unknown: {storage.error}.",
            f"Run `lfs getstripe -d {shlex.quote(storage.path)}` where Lustre's tools are "
            "installed. Large files should have more than one stripe.",
        )
    if striping.count not in (0, 1):  # 0 is data kept on the metadata server.
        targets = "all" if striping.count == -1 else striping.count
        detail = f"is on Lustre, over {targets} targets in stripes of {striping.size / 2**20:g} MB"
        return Finding("data", "ok", f"{striping.subject} {detail}.")
    return Finding(
        "data",
        "warning",
        f"{striping.subject} is on Lustre and not striped, so one target serves each file.",
        "Make a new folder, run `lfs setstripe -c 64 -S 32M FOLDER` (-c -1 if there are fewer "
        "targets), and copy large files into it: a moved file keeps its layout. With these "
        "stripes, Intel saw scaling on 32 nodes rise from about 40% to 90%.",
    )
