"""Chooses the network on which the hosts talk."""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Interface, ip_network
from typing import NamedTuple

from hvdnb.agent.inventory import Inventory
from hvdnb.agent.ticket import LOOPBACK
from hvdnb.errors import UsageError

_FABRICS = ("ib", "hsn", "opa")
BRIDGES = ("docker", "virbr", "br-", "veth", "cni", "lxc", "lxd", "podman", "vmnet", "vboxnet")


class Port(NamedTuple):
    """A host's interface and address on the chosen network."""

    interface: str
    address: IPv4Interface


def _ports(interfaces: Mapping[str, str]) -> list[Port]:
    return [Port(name, IPv4Interface(address)) for address, name in interfaces.items()]


def _matches(port: Port, wanted: str) -> bool:
    try:
        return port.address.ip in ip_network(wanted, strict=False)
    except ValueError:
        return port.interface == wanted


def listening_addresses(interfaces: Mapping[str, str], wanted: str | None) -> list[str]:
    """Of the notebook's host, the likeliest first. A login node may lack the wanted network."""
    ports = sorted(_ports(interfaces), key=lambda port: port.interface.startswith(BRIDGES))
    matching = [port for port in ports if wanted and _matches(port, wanted)]
    return [str(port.address.ip) for port in matching or ports]


def controller_address(hosts: Sequence[Inventory]) -> str:
    """Where the controller listens for workers; 0.0.0.0 if they come by different ways."""
    reached = {host.coordinator_address for host in hosts} - {LOOPBACK}
    return "0.0.0.0" if len(reached) > 1 else next(iter(reached), LOOPBACK)


def choose_ports(hosts: Mapping[str, Inventory], wanted: str | None) -> list[Port]:
    """One for each host."""
    ports = [_ports(host.interfaces) for host in hosts.values()]
    if wanted:
        return [_wanted_port(name, own, wanted) for name, own in zip(hosts, ports, strict=True)]
    # These addresses have carried traffic to the notebook's host.
    proven = {a for host in hosts.values() for a in (host.own_address, host.coordinator_address)}
    candidates = []
    for network in dict.fromkeys(port.address.network for port in ports[0]):
        members = [next((p for p in own if p.address.network == network), None) for own in ports]
        chosen = [port for port in members if port]
        # A bridge such as docker0 has the same address on every host.
        if len({port.address for port in chosen}) == len(hosts):
            is_fabric = all(port.interface.startswith(_FABRICS) for port in chosen)
            evidence = sum(str(port.address.ip) in proven for port in chosen)
            if is_fabric or evidence:
                candidates.append(((is_fabric, evidence), chosen))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1]
    # Hosts in different subnets, or pods with a single address each.
    routed = [host.own_address for host in hosts.values()]
    routed = [controller_address(list(hosts.values())) if a == LOOPBACK else a for a in routed]
    return [_wanted_port(*host) for host in zip(hosts, ports, routed, strict=True)]


def _wanted_port(host: str, ports: Sequence[Port], wanted: str) -> Port:
    for port in ports:
        if _matches(port, wanted):
            return port
    choices = ", ".join(f"{port.interface} ({port.address})" for port in ports)
    raise UsageError(f"{host} is not on {wanted}. Give --interface one of: {choices or 'none'}.")


def describe_networks(ports: Sequence[Port]) -> str:
    """In a form that is right on every host."""
    if len({port.interface for port in ports}) == 1:
        return ports[0].interface
    return ",".join(dict.fromkeys(str(port.address.network) for port in ports))
