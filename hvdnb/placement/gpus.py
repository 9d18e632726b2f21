"""Finds a host's GPUs and their NUMA nodes, without starting CUDA or ROCm."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from hvdnb.errors import SetupError

NVIDIA_MASK = "CUDA_VISIBLE_DEVICES"
# ROCm applies this one first; HIP's mask, or else CUDA's, then counts among what is left.
_ROCM_MASK = "ROCR_VISIBLE_DEVICES"
_HIP_MASK = "HIP_VISIBLE_DEVICES"
MASKS = (NVIDIA_MASK, _ROCM_MASK, _HIP_MASK)
_SYS = Path("/sys")
_ROCM_HOME = "/opt/rocm"


@dataclass(frozen=True)
class Gpu:
    """A device that a worker can be given."""

    # What names it in the mask: an index, a UUID or a MIG name.
    entry: str
    numa: int | None = None
    # How many other clusters use it.
    claims: int = 0


def visible_gpus(environment: Mapping[str, str] = os.environ) -> tuple[tuple[Gpu, ...], str]:
    """The GPUs inside the inherited mask, and the mask's variable."""
    nvidia, amd = _nvidia_gpus(), _amd_gpus()
    has_amd_mask = _ROCM_MASK in environment or _HIP_MASK in environment
    # Many laptops have AMD graphics that nobody computes on; Slurm sets every vendor's mask.
    is_amd = has_amd_mask and (bool(amd) or NVIDIA_MASK not in environment)
    if nvidia or not (is_amd or (amd and os.path.isdir(_ROCM_HOME))):
        return _masked(nvidia, environment.get(NVIDIA_MASK)), NVIDIA_MASK
    gpus = _masked(amd, environment.get(_ROCM_MASK))
    if _HIP_MASK not in environment and NVIDIA_MASK not in environment:
        return gpus, _ROCM_MASK
    mask = _HIP_MASK if _HIP_MASK in environment else NVIDIA_MASK
    return _masked(gpus, environment.get(mask)), mask


def device_index(entry: str, mask: str, rank: int) -> int:
    """The number by which a framework in this process knows the rank's GPU."""
    # With MIG, or a launcher that gives each task its own device, the mask holds only this one.
    visible = os.environ.get(mask, "").split(",")
    if entry not in visible:
        raise SetupError(
            f"Rank {rank} is to use GPU {entry}, but {mask} has become {','.join(visible)!r}. "
            "Check that neither the container image nor a shell start-up file sets that variable."
        )
    return visible.index(entry)


def _masked(installed: Sequence[Gpu], mask: str | None) -> tuple[Gpu, ...]:
    if mask is None:
        return tuple(installed)
    # The runtimes stop reading at the first entry that names no device, such as -1.
    entries = takewhile(
        lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")),
        map(str.strip, mask.split(",")),
    )
    return tuple(Gpu(entry, _numa_of(entry, installed)) for entry in dict.fromkeys(entries))


def _numa_of(entry: str, installed: Sequence[Gpu]) -> int | None:
    found = _named(entry, installed)
    return found.numa if found else None


def _named(entry: str, installed: Sequence[Gpu]) -> Gpu | None:
    if entry.isdecimal():
        return installed[int(entry)] if int(entry) < len(installed) else None
    return next((gpu for gpu in installed if gpu.entry.startswith(entry)), None)


def uuid_of(entry: str) -> str:
    """One name for a card, however masks call it. A job's "0" may be any card of its host."""
    found = _named(entry, _nvidia_gpus())
    return found.entry if found else entry


def take_memory_as_needed() -> None:
    """For the notebook. At its first tensor, TensorFlow would claim all that every GPU has free."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


@cache
def _nvml() -> Any:
    """Started once, since that can take a second. None without NVIDIA's driver."""
    import pynvml

    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None


def _nvidia_gpus() -> list[Gpu]:
    gpus: list[Gpu] = []
    if (pynvml := _nvml()) is None:
        return gpus
    with suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):  # A cgroup may deny single devices.
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                # NVML writes the PCI domain with eight digits, and Linux with four.
                address = pynvml.nvmlDeviceGetPciInfo(card).busId.lower()[-12:]
                numa = _numa_node(_SYS / "bus/pci/devices" / address)
                devices = list(_mig_instances(pynvml, card)) or [card]
                gpus += [Gpu(pynvml.nvmlDeviceGetUUID(device), numa) for device in devices]
    return gpus


def _mig_instances(pynvml: Any, card: Any) -> Iterator[Any]:
    with suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with suppress(pynvml.NVMLError):  # Indices need not be consecutive.
                    yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _amd_gpus() -> list[Gpu]:
    return [Gpu(str(index), _numa_node(device)) for index, device in enumerate(_amd_devices())]


def _amd_devices() -> list[Path]:
    devices = []
    nodes = (_SYS / "class/kfd/kfd/topology/nodes").glob("[0-9]*")
    for node in sorted(nodes, key=lambda node: int(node.name)):
        with suppress(OSError, ValueError, KeyError):
            facts = dict(line.split() for line in (node / "properties").read_text().splitlines())
            if int(facts["simd_count"]):  # The other nodes are CPUs.
                devices.append(_SYS / f"class/drm/renderD{facts['drm_render_minor']}/device")
    return devices


def gpu_load(entry: str) -> tuple[float | None, int | None]:
    """A device's busy fraction and used bytes, as far as its driver tells. MIG tells no load."""
    busy = memory = None
    if pynvml := _nvml():
        with suppress(pynvml.NVMLError):
            device = _nvidia_device(pynvml, entry)
            memory = pynvml.nvmlDeviceGetMemoryInfo(device).used
            busy = pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100
    if memory is None:
        with suppress(OSError, ValueError, IndexError):
            folder = _amd_devices()[int(entry)]
            memory = int((folder / "mem_info_vram_used").read_text())
            busy = int((folder / "gpu_busy_percent").read_text()) / 100
    return busy, memory


def taken_memory(entry: str) -> float:
    """The fraction of an NVIDIA GPU's memory that is in use. 0 if that is unknown."""
    if pynvml := _nvml():
        with suppress(pynvml.NVMLError):
            memory = pynvml.nvmlDeviceGetMemoryInfo(_nvidia_device(pynvml, entry))
            return memory.used / memory.total
    return 0.0


def _nvidia_device(pynvml: Any, entry: str) -> Any:
    if entry.isdecimal():
        return pynvml.nvmlDeviceGetHandleByIndex(int(entry))
    return pynvml.nvmlDeviceGetHandleByUUID(entry)


def _numa_node(device: Path) -> int | None:
    with suppress(OSError, ValueError):
        if (node := int((device / "numa_node").read_text())) >= 0:
            return node
    return None
