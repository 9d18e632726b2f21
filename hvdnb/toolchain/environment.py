"""What the running Python environment holds, read from its files without importing any of it."""

import importlib
import importlib.util
import os
import re
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdnb.errors import SetupError
from hvdnb.toolchain.store import read_record

BUILD_RECORD = "hvdnb-build.json"

_TENSORFLOW_METADATA = re.compile(
    r"((?:intel_)?(?:tensorflow|tf_nightly)(?:_cpu|_gpu|_rocm|_aarch64|_cpu_aws)?-.+)"
    r"\.(?:dist|egg)-info"
)


@dataclass(frozen=True)
class TensorFlow:
    """The installed TensorFlow, as seen without importing it."""

    folder: Path
    distributions: list[str]  # such as "tensorflow-2.22.0"
    library_size: int  # tells apart builds that share a version, such as conda's and PyPI's
    # Its name in Horovod's build.
    target = "tensorflow"

    def supports_cuda(self) -> bool:
        info = self.folder / "python/platform/build_info.py"
        return info.is_file() and bool(re.search(r"is_cuda_build\W+True", info.read_text("utf-8")))

    def cuda_major(self) -> str | None:
        for name in self.distributions:
            file = self.folder.parent / f"{name}.dist-info/METADATA"
            if file.is_file() and (match := re.search(r"nccl-cu(\d+)", file.read_text("utf-8"))):
                return match[1]
        return None


@dataclass(frozen=True)
class Torch:
    """The installed PyTorch, as seen without importing it."""

    folder: Path
    distributions: list[str]
    library_size: int
    target = "pytorch"


@dataclass(frozen=True)
class Horovod:
    """The installed Horovod, as seen without importing it."""

    folder: Path
    extension: Path | None  # the compiled TensorFlow bindings
    build: dict[str, Any]  # empty unless hvdnb built it

    @property
    def is_in_install_folder(self) -> bool:
        return self.folder.parent.resolve() == install_folder().resolve()

    @property
    def is_provided(self) -> bool:
        """Someone else's to maintain: not built by hvdnb, or built for a shared environment."""
        is_ours = (self.folder / BUILD_RECORD).exists() and self.is_in_install_folder
        return not (is_ours and os.access(self.folder.parent, os.W_OK))


def package_folder(name: str) -> Path | None:
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def installed_tensorflow() -> TensorFlow:
    folder = package_folder("tensorflow")
    if folder is None:
        raise SetupError(f"TensorFlow is not installed in {sys.prefix}. Install `tensorflow`.")
    matches = map(_TENSORFLOW_METADATA.fullmatch, os.listdir(folder.parent))
    size = sum(file.stat().st_size for file in folder.glob("libtensorflow_framework.so.2"))
    return TensorFlow(folder, sorted(match[1] for match in matches if match), size)


def installed_torch() -> Torch:
    folder = package_folder("torch")
    if folder is None:
        raise SetupError(f"PyTorch is not installed in {sys.prefix}. Install hvdnb[torch].")
    size = sum(file.stat().st_size for file in folder.glob("lib/libtorch_cpu.so"))
    return Torch(folder, sorted(info.stem for info in folder.parent.glob("torch-*-info")), size)


def installed_horovod() -> Horovod | None:
    folder = package_folder("horovod")
    if folder is None:
        return None
    extension = next(folder.glob("tensorflow/mpi_lib*.so"), None)
    return Horovod(folder, extension, read_record(folder / BUILD_RECORD))


def install_folder() -> Path:
    """The environment's site-packages, or the user's own where only that can be written."""
    folder = Path(sysconfig.get_path("platlib"))
    if not os.access(folder, os.W_OK) and site.getusersitepackages() in sys.path:
        return Path(site.getusersitepackages())
    return folder


def hides_install_folder(horovod: Horovod) -> bool:
    """Whether Python would still import this Horovod after hvdnb has installed its own."""
    path = [Path(entry).resolve() for entry in sys.path]
    theirs, ours = horovod.folder.parent.resolve(), install_folder().resolve()
    return theirs in path and ours in path and path.index(theirs) < path.index(ours)
