"""The CPU, the fabric's ports and the process's limits, as Linux reports them."""

import re
import resource
from pathlib import Path

from hvdnb.tools.doctor.facts import Limit, PortFacts


def has_avx(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool | None:
    # Only x86 calls them flags.
    flags = re.search(r"(?m)^flags\s*:(.*)", _read(cpuinfo))
    return "avx" in flags[1].split() if flags else None


def limit(kind: int) -> Limit:
    soft, hard = (None if n == resource.RLIM_INFINITY else n for n in resource.getrlimit(kind))
    return Limit(soft, hard)


def fabric_ports(devices: Path = Path("/sys/class/infiniband")) -> list[PortFacts]:
    return [_port(folder) for folder in sorted(devices.glob("*/ports/*"))]


def _port(folder: Path) -> PortFacts:
    device = folder.parent.parent
    # Omni-Path gives InfiniBand as its link layer. Its driver stays when udev renames the device.
    names = (device.name, (device / "device/driver").resolve().name)
    is_omni_path = any(name.startswith("hfi1") for name in names)
    rate = re.match(r"\d+(\.\d+)?", _read(folder / "rate"))  # "100 Gb/sec (4X EDR)"
    return PortFacts(
        name=f"{device.name}:{folder.name}",
        fabric="Omni-Path" if is_omni_path else _read(folder / "link_layer") or "InfiniBand",
        state=_state(folder / "state"),
        physical_state=_state(folder / "phys_state"),
        gigabits=float(rate[0]) if rate else 0,
    )


def _state(file: Path) -> str:
    return _read(file).rpartition(": ")[2] or "unknown"  # "4: ACTIVE"


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:  # Some drivers refuse to give the rate of a port that is down.
        return ""
