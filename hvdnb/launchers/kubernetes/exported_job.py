"""Uses the pods of the Job that `hvdnb export --to job` has written, from the first of them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hvdnb.agent.ticket import Rendezvous, Ticket
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.launchers.base import SCHEDULED_HOST_SECONDS, JobNews, Launcher
from hvdnb.protocol import codec

# The manifest sets the first two. The third names a file with the variables that pod 0 began with.
PODS_VARIABLE, KEY_VARIABLE, BEGINNING_VARIABLE = "HVDNB_PODS", "HVDNB_JOB_KEY", "HVDNB_BEGINNING"


@dataclass(frozen=True)
class JobPods:
    """What each pod knows of its Job. Saved manifests hold this, so only add to it."""

    job: str
    # The number of workers in each pod.
    sizes: list[int]
    port: int
    format: int = 1

    @classmethod
    def here(cls) -> "JobPods":
        return codec.decode(os.environ[PODS_VARIABLE], cls)

    def hostname(self, index: int) -> str:
        return f"{self.job}-{index}"


class ExportedJobLauncher(Launcher):
    """Starts nothing, since each pod's agent calls by itself."""

    brings_horovod = True

    def __init__(self, spec: ClusterSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        pods = JobPods.here()
        self.hosts = [Host(pods.hostname(index), size) for index, size in enumerate(pods.sizes)]
        self.rendezvous = Rendezvous(os.environ[KEY_VARIABLE], pods.port)
        self.news = JobNews(f"Kubernetes job {pods.job}")

    def describe(self) -> str:
        return "# Each pod of this Job runs one already."

    def start(self, ticket: Ticket) -> None:
        pass

    def check(self, absent: list[str]) -> None:
        pass

    def connect_seconds(self) -> float:
        return max(self._spec.connect_timeout, SCHEDULED_HOST_SECONDS)

    def environment(self) -> Mapping[str, str | None]:
        """Only what the notebook's cells have changed, since some variables differ by pod."""
        began_with = json.loads(Path(os.environ[BEGINNING_VARIABLE]).read_text())
        return {
            name: os.environ.get(name)
            for name in began_with.keys() | os.environ.keys()
            if os.environ.get(name) != began_with.get(name)
        }

    def last_output(self, host: str) -> str:
        return f"`kubectl describe pod {host}` tells of that pod."
