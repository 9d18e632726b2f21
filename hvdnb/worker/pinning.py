"""Ties a worker to its cores and memory. Threads inherit both, so this precedes TensorFlow."""

import ctypes
import os
import platform

from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}
_MPOL_PREFERRED = 1


def pin(placement: Placement, spec: ClusterSpec) -> None:
    os.sched_setaffinity(0, placement.cpus)
    node = f"/sys/devices/system/node/node{placement.numa}"
    if not spec.no_bind and all(os.path.exists(f"{node}/cpu{cpu}") for cpu in placement.cpus):
        _prefer_memory_of(placement.numa)
    # Inherited values were meant for one process on the whole machine, and only lower the count.
    for name in ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        inherited = os.environ.get(name, "")
        is_lower = inherited.isdecimal() and 0 < int(inherited) < placement.threads
        if name not in spec.environment and (spec.threads or not is_lower):
            os.environ[name] = str(placement.threads)
    if spec.inter_threads or "TF_NUM_INTEROP_THREADS" not in os.environ:
        # Beside a GPU the cores mostly feed it, which takes many operations side by side.
        default = placement.threads if placement.gpu else min(2, placement.threads)
        os.environ["TF_NUM_INTEROP_THREADS"] = str(spec.inter_threads or default)
    # For Intel's OpenMP: sleep soon after an operation, and take one hyperthread of each core.
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    os.environ.setdefault(
        "KMP_AFFINITY", "none" if spec.no_bind else "granularity=fine,compact,1,0"
    )


def _prefer_memory_of(node: int) -> None:
    """Unlike binding, this spills over when the node is full, instead of killing the worker."""
    if number := _SET_MEMPOLICY.get(platform.machine()):
        mask = (ctypes.c_ulong * (node // 64 + 1))()
        mask[node // 64] = 1 << node % 64
        # A container may forbid the call. Linux then still prefers the running core's node.
        ctypes.CDLL(None).syscall(number, _MPOL_PREFERRED, mask, ctypes.c_ulong(64 * len(mask) + 1))
