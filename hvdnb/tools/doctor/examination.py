"""Gathers facts here and on a cluster's hosts, and has them judged."""

import os
import socket
from collections.abc import Sequence
from dataclasses import replace

from hvdnb.client.cluster import Cluster
from hvdnb.config.values import name_ranks
from hvdnb.errors import ClusterError, HvdnbError, UsageError
from hvdnb.system.error_hints import explain
from hvdnb.tools.doctor.facts import HostFacts
from hvdnb.tools.doctor.finding import Finding, merge
from hvdnb.tools.doctor.gather.host import local_host, worker_host
from hvdnb.tools.doctor.gather.links import choose_peers, measure_links
from hvdnb.tools.doctor.gather.sidebar import find_sidebar
from hvdnb.tools.doctor.judge.host import judge_host
from hvdnb.tools.doctor.judge.links import judge_links
from hvdnb.tools.doctor.judge.sidebar import judge_sidebar
from hvdnb.tools.doctor.judge.versions import judge_versions
from hvdnb.tools.doctor.report import DoctorReport

_HOST_CHECKS = "the workers' hosts, their versions and the network"


def examine(
    data: Sequence[str] = (), cluster: Cluster | None = None, framework: str = "tensorflow"
) -> DoctorReport:
    """Without `data`, each host looks at its own working folder and $HVDNB_DATA."""
    paths = [os.path.abspath(os.path.expanduser(path)) for path in data]
    return examine_from(local_host(paths, framework), paths, cluster)


def examine_from(here: HostFacts, data: Sequence[str], cluster: Cluster | None) -> DoctorReport:
    """`examine`, given the facts about the calling process's host."""
    left_out = _skipped_imports(here)
    if cluster is None or not cluster.running:
        left_out.append(f"{_HOST_CHECKS}. These need running workers.")
        return DoctorReport([here.name], merge(_judge_here(here)), left_out)

    # Workers on the same host can still have another environment.
    notebook = replace(here, name="notebook")
    hosts, findings, pending = [notebook.name], _judge_here(notebook), _HOST_CHECKS
    try:
        host_of_rank = cluster.run(socket.gethostname)
        first_ranks = [host_of_rank.index(name) for name in dict.fromkeys(host_of_rank)]
        workers = cluster.run(worker_host, list(data), cluster._spec.framework, ranks=first_ranks)
        for worker in workers:
            hosts.append(worker.name)
            findings += judge_host(worker, needs_fabric=len(workers) > 1)
        findings += judge_versions(notebook, workers)
        pending = "the network"
        findings += _examine_network(cluster, host_of_rank, workers, left_out)
    except HvdnbError as error:
        left_out.append(f"{pending}. {error}")
        if not isinstance(error, UsageError):  # That only says that the workers are busy.
            findings.append(replace(_judge_cluster_error(error), hosts=tuple(hosts)))
    return DoctorReport(hosts, merge(findings), left_out)


def _judge_here(here: HostFacts) -> list[Finding]:
    return [*judge_host(here), replace(judge_sidebar(find_sidebar()), hosts=(here.name,))]


def _examine_network(
    cluster: Cluster, host_of_rank: list[str], workers: list[HostFacts], left_out: list[str]
) -> list[Finding]:
    peers = choose_peers(host_of_rank)
    if not peers:
        left_out.append("the network, since there is only one worker.")
        return []
    links = cluster.run(measure_links, peers)[0]
    if unmeasured := peers[len(links) :]:
        left_out.append(f"the network to {name_ranks(unmeasured)}, for lack of time.")
    return list(judge_links(links, host_of_rank, {host.name: host.ports for host in workers}))


def _judge_cluster_error(error: HvdnbError) -> Finding:
    if isinstance(error, ClusterError):
        remedy = explain(str(error)) or "See `%hvd logs`, then use `%hvd restart`."
        return Finding("cluster", "problem", "The workers were lost while being examined.", remedy)
    remedy = (
        "If the error below is that of a background cell, run the doctor again. Otherwise install "
        "the notebook's hvdnb on every host."
    )
    return Finding("cluster", "warning", "The workers raised an error.", remedy)


def _skipped_imports(host: HostFacts) -> list[str]:
    if "tensorflow" in host.software.failures:
        return ["Keras, Horovod, GPUs and NCCL, which need a TensorFlow that loads."]
    if "horovod" in host.software.failures:
        return ["NCCL, which needs a Horovod that loads."]
    return []
