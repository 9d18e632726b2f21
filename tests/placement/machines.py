from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.gpus import Gpu
from hvdnb.placement.layout import hosts_needed, place
from hvdnb.placement.topology import Core, Topology


def machine(sockets, cores, gpus=(), claimed=(), quota=None):
    """With two hyperthreads a core, numbered as Linux does on Intel's servers."""
    total = sockets * cores
    found = (Core(c // cores, c // cores, (c, c + total), c in claimed) for c in range(total))
    gpus = tuple(Gpu(gpu) if isinstance(gpu, str) else gpu for gpu in gpus)
    return Topology(tuple(found), gpus, quota=quota)


def layout(*topologies, **options):
    spec = ClusterSpec.from_options(options)
    hosts = hosts_needed(spec.hosts or [Host(f"h{i}") for i in range(len(topologies))], spec)
    return place(list(zip(hosts, topologies, strict=False)), spec)
