"""Whether the ranks talk as fast as their hardware allows."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from hvdnb.tools.doctor.facts import LinkFacts, PortFacts
from hvdnb.tools.doctor.finding import Finding
from hvdnb.tools.doctor.judge.machine import active_ports

_SLOW_SECONDS = 250e-6
_SLOW_BYTES_PER_SECOND = 500e6  # between gigabit and 10-gigabit Ethernet
_LEAST_SHARE_OF_FABRIC = 0.2
_LEAST_SHARE_OF_PEERS = 0.5


def judge_links(
    links: Sequence[LinkFacts],
    host_of_rank: Sequence[str],
    ports: Mapping[str, Sequence[PortFacts]],
) -> Iterator[Finding]:
    home = host_of_rank[0]
    remote = [link.bytes_per_second for link in links if host_of_rank[link.rank] != home]
    usual = statistics.median([*filter(None, remote)] or [0])
    for link in links:
        host = host_of_rank[link.rank]
        hosts = tuple(dict.fromkeys([home, host]))
        if link.seconds is None or link.bytes_per_second is None:
            remedy = (
                "Choose a network that joins all hosts with --interface NIC, and check their "
                "firewalls and load."
            )
            detail = f"Rank {link.rank} did not answer rank 0."
            yield Finding("network", "problem", detail, remedy, hosts)
            continue
        if host == home:
            remedy = _local_remedy(link.seconds, link.bytes_per_second)
        else:
            gigabits = min(_fastest_port(ports.get(end, ())) for end in hosts)
            remedy = _remote_remedy(link.seconds, link.bytes_per_second, gigabits, usual)
        yield Finding(
            "network",
            "warning" if remedy else "ok",
            f"Rank 0 to rank {link.rank}: {link.seconds * 1e6:.1f} microseconds, "
            f"{link.bytes_per_second / 1e6:,.0f} MB/s.",
            remedy or None,
            hosts,
            {"rank": link.rank, "seconds": link.seconds, "bytes_per_second": link.bytes_per_second},
        )


def _fastest_port(ports: Sequence[PortFacts]) -> float:
    return max((port.gigabits for port in active_ports(ports)), default=0)


def _is_slow(seconds: float, bytes_per_second: float) -> bool:
    return seconds > _SLOW_SECONDS or bytes_per_second < _SLOW_BYTES_PER_SECOND


def _local_remedy(seconds: float, bytes_per_second: float) -> str:
    if not _is_slow(seconds, bytes_per_second):
        return ""
    return (
        "That is slow for shared memory. Start no more workers than there are idle cores, and "
        "check that OMPI_MCA_btl or UCX_TLS does not force TCP."
    )


def _remote_remedy(seconds: float, bytes_per_second: float, gigabits: float, usual: float) -> str:
    if bytes_per_second < _LEAST_SHARE_OF_PEERS * usual:
        return (
            "Other hosts are over twice as fast. Check this host's link and load, or leave it out."
        )
    if bytes_per_second * 8 < _LEAST_SHARE_OF_FABRIC * gigabits * 1e9:
        return (
            f"Both hosts have a {gigabits:g} Gb/s fabric, which MPI seems not to use. Choose the "
            "site's MPI with --mpiexec, or the fabric's IP interface with --interface ib0."
        )
    if _is_slow(seconds, bytes_per_second):
        return (
            "Gradients will be slow to exchange. Choose a faster network with --interface NIC, "
            "or exchange less often with larger batches."
        )
    return ""
