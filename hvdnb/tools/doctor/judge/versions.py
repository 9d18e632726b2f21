"""Whether the hosts and the notebook run the same software."""

from collections.abc import Iterator, Sequence

from hvdnb.system.versions import version_numbers
from hvdnb.tools.doctor.facts import HostFacts
from hvdnb.tools.doctor.finding import Finding, name_hosts

_COMPARED = (
    "Python",
    "hvdnb",
    "TensorFlow",
    "Keras",
    "PyTorch",
    "Horovod",
    "mpi4py",
    "MPI",
    "NCCL",
)
# Pickled code and hvdnb's messages have to be understood at both ends.
_SHARED_WITH_NOTEBOOK = ("Python", "hvdnb")
_REMEDY = (
    "Use one environment everywhere: on a shared file system with --python PATH, or as an image "
    "with --container. After changing it, restart the kernel and the workers."
)


def judge_versions(notebook: HostFacts, workers: Sequence[HostFacts]) -> Iterator[Finding]:
    everyone = [notebook, *workers]
    differing = [name for name in _COMPARED if len(_hosts_by_version(name, everyone)) > 1]
    for name in differing:
        groups = _hosts_by_version(name, everyone)
        must_agree = everyone if name in _SHARED_WITH_NOTEBOOK else workers
        versions = set(_hosts_by_version(name, must_agree))
        if name == "Python":  # Bytecode is stable within a minor version.
            versions = {str(version_numbers(version)[:2]) for version in versions}
        listing = "; ".join(f"{version} on {name_hosts(on)}" for version, on in groups.items())
        yield Finding(
            "versions",
            "problem" if len(versions) > 1 else "warning",
            f"{name} differs: {listing}.",
            _REMEDY,
            tuple(host for on in groups.values() for host in on),
        )
    if not differing:
        detail = "The notebook and the workers have the same versions."
        yield Finding("versions", "ok", detail, hosts=tuple(host.name for host in everyone))


def _hosts_by_version(name: str, hosts: Sequence[HostFacts]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for host in hosts:
        if version := host.software.versions.get(name):
            groups.setdefault(version, []).append(host.name)
    return groups
