"""Starts the agents as the pods of one Kubernetes Job."""

import os
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from hvdnb.agent.ticket import UNREACHABLE_STATUS, Ticket
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import name_ranks
from hvdnb.errors import ClusterError, EndReason, UsageError
from hvdnb.launchers.base import JobNews, Launcher
from hvdnb.launchers.kubernetes import manifests
from hvdnb.launchers.kubernetes.commands import TOO_OLD, Kubectl, Refused
from hvdnb.launchers.kubernetes.exported_job import PODS_VARIABLE, ExportedJobLauncher
from hvdnb.launchers.kubernetes.manifests import LEASE_SECONDS, Manifest
from hvdnb.launchers.kubernetes.states import (
    DELETED,
    NEEDS_HVDNB,
    Standing,
    index_of,
    job_standing,
    last_to_end,
    pod_standing,
)
from hvdnb.placement.topology import Topology
from hvdnb.protocol.endings import Ending
from hvdnb.system.logs import LEVEL_VARIABLE, log

_LONGEST_POLL_SECONDS = 5.0
_SETTLING_SECONDS = 8.0
_DELETION_SECONDS = 20.0


class KubernetesLauncher(Launcher):
    """Creates an Indexed Job with one pod for each host, and follows its pods."""

    brings_horovod = True

    def __init__(self, spec: ClusterSpec, folder: Path) -> None:
        super().__init__(spec, folder)
        self._job = f"hvd-{folder.name[-6:] or 'pod'}"
        self._title = f"Kubernetes job {self._job}"
        self._kubectl = Kubectl(spec.namespace)
        self._pods = [Host(f"{self._job}-{n}", k) for n, k in enumerate(manifests.pod_sizes(spec))]
        self._may_exist = False
        self._failure: str | None = None
        self._has_reported_failure = False
        self._all_have_called = False
        self._poll_now = threading.Event()

    @classmethod
    def in_surrounding_job(cls, spec: ClusterSpec, folder: Path) -> Launcher | None:
        if PODS_VARIABLE in os.environ and not spec.uses_kubernetes:
            return ExportedJobLauncher(spec, folder)
        return None

    def assumed_hosts(self) -> list[Host]:
        if self._spec.gpus and not manifests.asks_for_devices(self._spec):
            raise UsageError(
                "--gpus chooses among the GPUs that a pod has. Ask for them with --pod-gpus N."
            )
        manifests.cpus_per_pod(self._spec)
        return self._pods

    def assumed_gpus(self) -> int:
        return manifests.gpus_per_pod(self._spec)

    def describe(self) -> str:
        import yaml

        job = self._manifest()
        secret = manifests.ticket_secret(job["metadata"] | {"uid": "..."}, "...")
        return yaml.safe_dump_all([job, secret], sort_keys=False).rstrip()

    def rehearse(self) -> None:
        self._kubectl.create(self._manifest(), rehearsal=True)

    def start(self, ticket: Ticket) -> None:
        self._may_exist = True  # A request that got no answer may have arrived.
        try:
            job = self._kubectl.create(self._manifest())
        except Refused:
            self._may_exist = False
            raise
        # The user may switch to another namespace meanwhile.
        self._kubectl.namespace = job["metadata"]["namespace"]
        if "backoffLimitPerIndex" not in job["spec"]:  # 1.28 drops it without a word.
            raise ClusterError(TOO_OLD)
        self._kubectl.create(manifests.ticket_secret(job["metadata"], ticket.encode()))
        # Without the right to do this, the deadline would end the workers in the middle of a job.
        self._kubectl.set_deadline(self._job, LEASE_SECONDS)
        self.news = JobNews(self._title)
        log.info("following %s", self._title)
        threading.Thread(target=self._follow, daemon=True).start()

    def check(self, absent: list[str]) -> None:
        if self._all_have_called:
            return
        if self._failure:
            self._has_reported_failure = True
            raise ClusterError(self._failure)
        if self.hosts and not absent:
            self._all_have_called = True
            self._poll_now.set()

    def environment(self) -> dict[str, str]:
        """The others describe the notebook's own image and host."""
        wanted = ("HOROVOD_", LEVEL_VARIABLE)
        return {name: value for name, value in os.environ.items() if name.startswith(wanted)}

    def hurry(self) -> None:
        self._poll_now.set()

    def usable(self, host: str, topology: Topology) -> Topology:
        """A pod sees all of its node's cores, unless the node has set some aside for it."""
        return topology.limited_to(manifests.cpus_per_pod(self._spec))

    def explain_end(self, ending: Ending) -> Ending:
        if not self.news.job or self._has_reported_failure:
            return ending
        with suppress(ClusterError):
            for index, standing in self._settled_standings().items():
                if standing.outlook == "failed":
                    text = self._sentence(index, standing)
                    if standing.agent_survived:
                        text = f"{ending.text}\n{text}"
                    return Ending(EndReason.EVICTED, text)
        return ending

    def stop(self) -> None:
        if not self._may_exist:
            return
        try:
            self._kubectl.delete(self._job)
            # Until they have gone, the pods hold quota and room that a restart needs.
            give_up_at = time.monotonic() + _DELETION_SECONDS
            while self._kubectl.job(self._job) and time.monotonic() < give_up_at:
                time.sleep(0.3)
        except ClusterError as error:
            raise ClusterError(f"{error}\n{self._title} is left to remove itself.") from None

    def _manifest(self) -> Manifest:
        return manifests.agents_job(self._spec, self._job)

    def _follow(self) -> None:
        """On a thread, since kubectl can be slow."""
        try:
            self._follow_start()
        except ClusterError as error:
            self._failure = str(error)
        except Exception:
            self._failure = f"{self._title} could not be followed:\n{traceback.format_exc()}"
        while not self._lift_deadline():
            time.sleep(1.0)

    def _lift_deadline(self) -> bool:
        """From here on the agents notice a lost coordinator, and the Job ends with them."""
        with suppress(ClusterError):
            if self._all_have_called:
                self._kubectl.set_deadline(self._job, None)
                return True
        return False

    def _follow_start(self) -> None:
        began = looked_at = renewed_at = time.monotonic()
        pause, blocked_seconds, was_blocked = 0.25, 0.0, False
        while not self._all_have_called:
            try:
                obstacle = self._look()
                if (now := time.monotonic()) > renewed_at + LEASE_SECONDS / 5:
                    self._kubectl.set_deadline(self._job, int(now - began) + LEASE_SECONDS)
                    renewed_at = now
            except Refused:
                raise
            except ClusterError as error:
                obstacle = str(error)
            if obstacle and was_blocked:
                blocked_seconds += time.monotonic() - looked_at
            looked_at, was_blocked = time.monotonic(), bool(obstacle)
            if blocked_seconds > self._spec.connect_timeout:
                raise ClusterError(
                    f"{obstacle}\nThis lasted {self._spec.connect_timeout:g} s. To wait longer, "
                    "as for other jobs to end or a node to be added, raise --connect-timeout."
                )
            self._poll_now.wait(pause := min(1.3 * pause, _LONGEST_POLL_SECONDS))
            self._poll_now.clear()

    def _look(self) -> str | None:
        """Publishes the pods' states. Returns what holds them up, and raises if it always will."""
        pods = self._pods_by_index()
        standings = self._standings(pods)
        # Events are asked for one object at a time. The first that waits stands for the others.
        waiting = [n for n, standing in standings.items() if standing.outlook == "coming"]
        if waiting and waiting[0] in pods:
            pod = pods[waiting[0]]
            standings[waiting[0]] = pod_standing(pod, self._kubectl.events(pod))
        for index, standing in standings.items():
            if standing.outlook == "failed":
                raise Refused(self._sentence(index, standing))
            if standing.outlook == "ended":
                raise Refused(self._early_end(index, standing, pods[index]))
        if all(standing.outlook == "running" for standing in standings.values()):
            if not self.hosts:
                self.news, self.hosts = JobNews(self._title), self._pods
            return None
        blocked = (self._sentence(n, s) for n, s in standings.items() if s.outlook == "blocked")
        obstacle = next(blocked, None)
        counts = Counter(standing.state for standing in standings.values())
        states = ", ".join(f"{count} {state}" for state, count in counts.items())
        waits = f"{self._title}: {states}"
        if obstacle:
            waits += f". {obstacle}"
        self.news = JobNews(self._title, " ".join(waits.split()))
        return obstacle

    def _pods_by_index(self) -> dict[int, Manifest]:
        return {index_of(pod): pod for pod in self._kubectl.pods(self._job)}

    def _standings(self, pods: dict[int, Manifest]) -> dict[int, Standing]:
        missing = DELETED
        if len(pods) < len(self._pods) and not self.hosts:
            job = self._kubectl.job(self._job)
            missing = job_standing(job, self._kubectl.events(job) if job else ())
        found = {n: pod_standing(pod) for n, pod in sorted(pods.items())}
        return found | {n: missing for n in range(len(self._pods)) if n not in pods}

    def _settled_standings(self) -> dict[int, Standing]:
        """A node reports how a pod ended a second or two later."""
        give_up_at = time.monotonic() + _SETTLING_SECONDS
        while True:
            standings = self._standings(self._pods_by_index())
            outlooks = {standing.outlook for standing in standings.values()}
            is_settled = "failed" in outlooks or outlooks <= {"ended", "blocked"}
            if is_settled or time.monotonic() > give_up_at:
                return standings
            time.sleep(0.3)

    def _sentence(self, index: int, standing: Standing) -> str:
        first = sum(pod.slots or 0 for pod in self._pods[:index])
        ranks = name_ranks(range(first, first + (self._pods[index].slots or 0)))
        return f"Pod {self._pods[index].name} ({ranks}) {standing.cause}\n{standing.remedy}".strip()

    def _early_end(self, index: int, standing: Standing, pod: Manifest) -> str:
        container = last_to_end(pod)
        words, remedy = self._kubectl.last_words(pod, container["name"]), ""
        if container["state"]["terminated"].get("exitCode") == UNREACHABLE_STATUS:
            remedy = (
                "If the notebook is a pod, a NetworkPolicy or a service mesh may block the workers."
            )
        elif "No module named" in words or "Unknown option: -P" in words:
            remedy = NEEDS_HVDNB
        return "\n".join(filter(None, [self._sentence(index, standing), words, remedy]))
