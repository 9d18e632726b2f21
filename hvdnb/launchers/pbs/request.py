"""What a new PBS job asks for."""

import math
import shlex
from typing import NamedTuple

from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import UsageError
from hvdnb.launchers.scheduler_options import nodes_needed


class Chunks(NamedTuple):
    """PBS gives out resources in chunks, each of which is on one host."""

    number: int
    workers: int
    # Whether each needs a host of its own.
    are_scattered: bool


def chunks(spec: ClusterSpec) -> Chunks:
    if spec.gpus and not spec.given("ngpus", "chunk", "qsub_args"):
        raise UsageError(
            "--gpus chooses among the GPUs that a job has. Ask for them with --ngpus N."
        )
    per_node = spec.per_node or (spec.ngpus or 0) * spec.workers_per_gpu
    nodes = nodes_needed(spec, per_node)
    if spec.workers and not nodes:
        return Chunks(spec.workers, 1, are_scattered=False)
    nodes = nodes or 1
    return Chunks(nodes, per_node or math.ceil((spec.workers or nodes) / nodes), True)


def directives(spec: ClusterSpec) -> list[str]:
    """For `#PBS` lines."""
    number, workers, are_scattered = chunks(spec)
    select = [str(number), f"ncpus={workers * (spec.threads or 1)}"]
    if spec.ngpus:
        select.append(f"ngpus={spec.ngpus}")
    if spec.chunk:
        select.append(spec.chunk)
    options = [("-N", spec.name or "hvdnb"), ("-l", f"select={':'.join(select)}")]
    if are_scattered:
        options.append(("-l", "place=scatter"))
    if seconds := spec.time_limit_seconds:
        hours, rest = divmod(seconds, 3600)
        options.append(("-l", f"walltime={hours:02}:{rest // 60:02}:{rest % 60:02}"))
    options += [
        (name, value) for name, value in [("-q", spec.queue), ("-A", spec.account)] if value
    ]
    # A job that is run again would find its notebook gone.
    options += [("-r", "n"), ("-S", "/bin/bash"), ("-j", "oe"), ("-o", "/dev/null")]
    return [shlex.join(pair) for pair in options]
