"""The job steps that run the agents. As a program: `... JOB CLUSTER NODES AGENT_COMMAND...`.

A step inherits a job's --gpus-per-task or --gpus, so its one task on each node would not get all
the GPUs there. Slurm takes an exact number only from a step on one node, so the program runs one
for each. Without NODES it takes all of the job's.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence

from hvdnb.errors import ClusterError
from hvdnb.launchers.slurm import commands
from hvdnb.launchers.slurm.commands import JobId
from hvdnb.system.processes import spawn

# One task takes all that the job has on its node, also beside a step that is running, and also
# where the site binds each task to one core.
OPTIONS = ["--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none"]
OPTIONS += ["--mpi=none", "--export=ALL"]


def srun_command(job: JobId, nodes: Sequence[str], agent: list[str], gpus: int = 0) -> list[str]:
    place = [f"--jobid={job.number}", f"--nodelist={','.join(nodes)}", f"--nodes={len(nodes)}"]
    if gpus:
        place.append(f"--gpus={gpus}")
    return ["srun", *place, f"--ntasks={len(nodes)}", *OPTIONS, *agent]


def main(number: str, cluster: str, listed: str, *agent: str) -> int:
    job = JobId(number, cluster)
    gpus = commands.gpus_by_node(job, os.environ)
    nodes = listed.split(",") if listed else list(gpus)
    steps = [spawn(srun_command(job, [node], list(agent), gpus.get(node, 0)), 1) for node in nodes]

    def end_steps(*_: object) -> None:
        for step in steps:
            step.terminate()

    signal.signal(signal.SIGTERM, end_steps)
    while None in (statuses := [step.poll() for step in steps]) and not any(statuses):
        time.sleep(0.1)
    end_steps()
    return int(max(abs(step.wait()) for step in steps) > 0)


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except ClusterError as error:
        sys.exit(str(error))
