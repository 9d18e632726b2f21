"""The CPU, the limits and the fabric's ports."""

from collections.abc import Iterator, Sequence

from hvdnb.config.values import format_size
from hvdnb.tools.doctor.facts import HostFacts, Limit, PortFacts
from hvdnb.tools.doctor.finding import Finding, Status

_FILES_TO_START = 256
_FILES_TO_SCALE = 4096
_ASK_FOR_LIMIT = (
    "Ask the administrator to raise `{}` in /etc/security/limits.conf. Slurm passes the limits "
    "of the submitting shell on to a job."
)


def judge_cpu(host: HostFacts) -> Iterator[Finding]:
    if host.has_avx:
        yield Finding("cpu", "ok", "The CPU has AVX.")
    elif host.has_avx is not None:
        software = host.software
        loads = "TensorFlow" in software.versions and "tensorflow" not in software.failures
        yield Finding(
            "cpu",
            "warning" if loads else "problem",
            "The CPU has no AVX, which TensorFlow's wheels need.",
            "Use another host, or a TensorFlow built for this CPU. In a virtual machine, pass "
            "the host's CPU through (QEMU: -cpu host).",
        )


def judge_open_files(limit: Limit) -> Iterator[Finding]:
    if limit.soft is None or limit.soft >= _FILES_TO_SCALE:
        yield Finding("open-files", "ok", f"The limit on open files is {limit.soft or 'off'}.")
        return
    can_raise = limit.hard is None or limit.hard >= _FILES_TO_SCALE
    yield Finding(
        "open-files",
        "problem" if limit.soft < _FILES_TO_START else "warning",
        f"A process may open only {limit.soft} files, and every rank and open shard takes some.",
        f"Run `ulimit -n {min(limit.hard or 65536, 65536)}` before starting Jupyter, and in the "
        "shell's start-up file on other hosts."
        if can_raise
        else f"The hard limit is {limit.hard}. {_ASK_FOR_LIMIT.format('nofile')}",
    )


def active_ports(ports: Sequence[PortFacts]) -> list[PortFacts]:
    return [port for port in ports if port.state == "ACTIVE"]


def judge_fabric(host: HostFacts, is_needed: bool) -> Iterator[Finding]:
    """`is_needed` says that the host has ranks which talk to other hosts."""
    active = active_ports(host.ports)
    if not host.ports:
        yield Finding("fabric", "ok", "There is no InfiniBand or Omni-Path port.")
    for port in host.ports:
        name = f"{port.fabric} port {port.name}"
        state = f"{name} is {port.state} ({port.physical_state})"
        if port in active:
            yield Finding("fabric", "ok", f"{name} is active at {port.gigabits:g} Gb/s.")
        elif port.state == "DOWN" and (active or port.fabric == "Ethernet"):
            # Cards often have a second port without a cable.
            yield Finding("fabric", "ok", f"{state}, and taken to be unused.")
        else:
            status: Status = "problem" if is_needed and not active else "warning"
            yield Finding("fabric", status, f"{state}.", _port_remedy(port))
    locked = host.locked_memory
    if active and locked.soft is not None and locked.soft < 2**30:
        yield Finding(
            "fabric",
            "warning",
            f"A process may lock only {format_size(locked.soft)}, and RDMA locks its buffers.",
            "Run `ulimit -l unlimited` before starting Jupyter."
            if locked.hard is None
            else _ASK_FOR_LIMIT.format("memlock"),
        )


def _port_remedy(port: PortFacts) -> str:
    manager, tool = ("opafm", "opainfo") if port.fabric == "Omni-Path" else ("opensm", "ibstat")
    if port.state in ("INIT", "ARMED"):
        cure = f"The link is up but not configured: ask for the subnet manager ({manager}) to run"
    elif port.physical_state == "Disabled":
        cure = "Ask the administrator to enable the port"
    else:
        cure = "There is no link: have the cable and the switch's port checked"
    return f"{cure}; `{tool}` shows more. Until then, use Ethernet with --interface NIC."
