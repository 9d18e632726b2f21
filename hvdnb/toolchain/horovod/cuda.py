"""Finds a CUDA toolkit and NCCL, for the variant of Horovod that reduces on GPUs."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from hvdnb.errors import SetupError


@dataclass(frozen=True)
class Cuda:
    """The CUDA toolkit and NCCL that a GPU build uses."""

    nvcc: str
    version: str
    nccl_include: str
    nccl_library: str
    nccl_version: str
    # Compute capabilities to compile for, such as "80,90"; by default all that nvcc knows.
    targets: str = ""


def find_cuda() -> Cuda | None:
    """Both the toolkit and NCCL, or None."""
    nvcc = _find_nvcc()
    nccl = _find_nccl(nvcc) if nvcc else None
    if nvcc is None or nccl is None:
        return None
    try:
        banner = subprocess.check_output([nvcc, "--version"], errors="replace", timeout=60)
    except (OSError, subprocess.SubprocessError):
        return None
    release = re.search(r"release (\d+\.\d+)", banner)
    header, library = nccl
    parts = re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) +(\d+)", header.read_text("utf-8"))
    version = release[1] if release else "unknown"
    targets = os.environ.get("HOROVOD_BUILD_CUDA_CC_LIST", "")
    return Cuda(nvcc, version, str(header.parent), str(library), ".".join(parts), targets)


def missing_cuda() -> SetupError:
    if _find_nvcc() and not _find_nccl(_find_nvcc() or ""):
        cause = (
            "NCCL was not found. Install NVIDIA's wheel for your CUDA (nvidia-nccl-cu12), "
            "or set NCCL_HOME to the folder with include/nccl.h and lib/libnccl.so.2"
        )
    else:
        cause = "no working CUDA toolkit was found. Put nvcc on PATH or set CUDA_HOME"
    return SetupError(
        f"The NCCL variant of Horovod was asked for, but {cause}. "
        "`hvdnb setup --cpu` builds without GPU support."
    )


def _folders_in(*variables: str) -> list[Path]:
    return [Path(os.environ[name]).absolute() for name in variables if os.environ.get(name)]


def _find_nvcc() -> str | None:
    chosen = [home / "bin" for home in _folders_in("HOROVOD_CUDA_HOME", "CUDA_HOME", "CUDA_PATH")]
    folders = [*chosen, None, Path(sys.prefix, "bin"), Path("/usr/local/cuda/bin")]
    return next(filter(None, (shutil.which("nvcc", path=folder) for folder in folders)), None)


def _find_nccl(nvcc: str) -> tuple[Path, Path] | None:
    homes = _folders_in("HOROVOD_NCCL_HOME", "NCCL_HOME", "NCCL_ROOT", "EBROOTNCCL")
    homes += [Path(entry, "nvidia/nccl") for entry in sys.path if entry]
    homes += [Path(sys.prefix), Path(nvcc).resolve().parent.parent, Path("/usr")]
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    for home in homes:
        for folder in ("lib", "lib64", f"lib/{multiarch}"):
            header, library = home / "include/nccl.h", home / folder / "libnccl.so.2"
            if header.is_file() and library.is_file():
                return header, library
    return None
