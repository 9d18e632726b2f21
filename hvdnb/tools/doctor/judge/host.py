"""Every check that looks at one host alone."""

from dataclasses import replace

from hvdnb.tools.doctor.facts import HostFacts
from hvdnb.tools.doctor.finding import Finding
from hvdnb.tools.doctor.judge.gpus import judge_gpus, judge_nccl, judge_torch_gpus
from hvdnb.tools.doctor.judge.imports import judge_imports
from hvdnb.tools.doctor.judge.machine import judge_cpu, judge_fabric, judge_open_files
from hvdnb.tools.doctor.judge.mpi import judge_mpi
from hvdnb.tools.doctor.judge.storage import judge_storage


def judge_host(host: HostFacts, needs_fabric: bool = False) -> list[Finding]:
    findings = [
        *judge_cpu(host),
        *judge_imports(host.software),
        *judge_mpi(host.software, host.launcher),
        *judge_gpus(host),
        *judge_torch_gpus(host),
        *judge_nccl(host),
        *judge_fabric(host, needs_fabric),
        *judge_open_files(host.open_files),
        *map(judge_storage, host.storage),
    ]
    return [replace(finding, hosts=(host.name,)) for finding in findings]
