"""Finds CUDA's headers and runtime library, and NCCL, for the variant that reduces on GPUs."""

import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdnb.errors import SetupError


@dataclass(frozen=True)
class Cuda:
    """The CUDA and NCCL that a GPU build uses."""

    home: str
    version: str
    includes: tuple[str, ...]
    runtime_library: str
    nccl_include: str
    nccl_library: str
    nccl_version: str

    @property
    def major(self) -> str:
        return self.version.partition(".")[0]


def find_cuda(major: str | None, or_any: bool = False) -> Cuda | None:
    """The first of TensorFlow's major version. With `or_any`, else the first of another."""
    found = list(filter(None, (_describe(home, _nccl_homes(home)) for home in _cuda_homes())))
    matching = [cuda for cuda in found if major in (None, cuda.major)]
    return next(iter(found if or_any and not matching else matching), None)


def cuda_of_build(record: Mapping[str, Any] | None) -> Cuda | None:
    """What is now in the folders that a build has used. Earlier builds name only their nvcc."""
    if not record:
        return None
    home = Path(record["home"]) if "home" in record else Path(record["nvcc"]).resolve().parents[1]
    return _describe(home, [Path(record["nccl_include"]).parent])


def missing_cuda() -> SetupError:
    has_cuda = any(map(_runtime, _cuda_homes()))
    return SetupError(
        f"The NCCL variant of Horovod was asked for, but {'NCCL' if has_cuda else 'CUDA'} was not "
        "found. Install the extra hvdnb[gpu], or set CUDA_HOME and NCCL_HOME to the folders with "
        "include/cuda_runtime.h and include/nccl.h. `hvdnb setup --cpu` builds without NCCL."
    )


def _folders_in(*variables: str) -> list[Path]:
    return [Path(os.environ[name]).absolute() for name in variables if os.environ.get(name)]


def _wheels(name: str) -> list[Path]:
    return [Path(entry, "nvidia", name) for entry in sys.path if entry]


def _cuda_homes() -> list[Path]:
    homes = _folders_in("HOROVOD_CUDA_HOME", "CUDA_HOME", "CUDA_PATH") + _wheels("cuda_runtime")
    if nvcc := shutil.which("nvcc"):
        homes.append(Path(nvcc).resolve().parents[1])
    conda = Path(sys.prefix).glob("targets/*-linux")
    return [*homes, *conda, Path(sys.prefix), Path("/usr/local/cuda")]


def _nccl_homes(cuda_home: Path) -> list[Path]:
    homes = _folders_in("HOROVOD_NCCL_HOME", "NCCL_HOME", "NCCL_ROOT", "EBROOTNCCL")
    return [*homes, *_wheels("nccl"), Path(sys.prefix), cuda_home, Path("/usr")]


def _library(home: Path, name: str) -> Path | None:
    folders = ("lib", "lib64", f"lib/{sysconfig.get_config_var('MULTIARCH') or ''}")
    return next(filter(os.path.isfile, (home / folder / name for folder in folders)), None)


def _defined(header: Path, names: str) -> list[str]:
    if not os.path.isfile(header):
        return []
    return re.findall(rf"#define (?:{names}) +(\d+)", header.read_text("utf-8"))


def _runtime(home: Path) -> tuple[str, list[Path], Path] | None:
    """Its version, its headers' folders and its library."""
    numbers = _defined(home / "include/cuda_runtime_api.h", "CUDART_VERSION")
    if not numbers:
        return None
    major, rest = divmod(int(numbers[0]), 1000)
    # Among the wheels, two others have some of the headers.
    homes = (home, home.parent / "cuda_nvcc", home.parent / "cuda_cccl")
    includes = [each / "include" for each in homes if os.path.isdir(each / "include")]
    has_headers = all(
        any((folder / header).is_file() for folder in includes)
        for header in ("crt/host_config.h", "nv/target")
    )
    library = _library(home, f"libcudart.so.{major}")
    if library and has_headers:
        return f"{major}.{rest // 10}", includes, library
    return None


def _describe(home: Path, nccl_homes: Iterable[Path]) -> Cuda | None:
    if (runtime := _runtime(home)) is None:
        return None
    version, includes, runtime_library = runtime
    for nccl in nccl_homes:
        numbers = _defined(nccl / "include/nccl.h", "NCCL_MAJOR|NCCL_MINOR|NCCL_PATCH")
        if numbers and (library := _library(nccl, "libnccl.so.2")):
            return Cuda(
                home=str(home),
                version=version,
                includes=tuple(map(str, includes)),
                runtime_library=str(runtime_library),
                nccl_include=str(nccl / "include"),
                nccl_library=str(library),
                nccl_version=".".join(numbers),
            )
    return None
