"""Everything that decides what a build of Horovod contains and where it can be loaded."""

import os
import platform
import re
import sys
import sysconfig
from dataclasses import astuple, dataclass
from pathlib import Path

from hvdnb.toolchain.environment import TensorFlow, Torch, install_folder
from hvdnb.toolchain.horovod.cuda import Cuda
from hvdnb.toolchain.horovod.nccl_patches import NCCL_EDITS
from hvdnb.toolchain.horovod.patches import CPU_EDITS, TORCH_EDITS, Edit
from hvdnb.toolchain.mpi.installation import Mpi
from hvdnb.toolchain.store import digest

VERSION = "0.28.1"
SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

# Raise this when build.py or wheel.py would make a different wheel from the same recipe.
_PROCEDURE = 1


@dataclass(frozen=True)
class Recipe:
    """All that a Horovod build depends on. Equal recipes share a wheel."""

    framework: TensorFlow | Torch
    mpi: Mpi
    cuda: Cuda | None
    edits: tuple[Edit, ...]
    cpu_flags: str
    rpath: tuple[str, ...]

    @property
    def key(self) -> str:
        """Equal for two environments exactly when one wheel serves both."""
        cuda, framework = self.cuda, self.framework
        return digest(
            {
                "procedure": _PROCEDURE,
                "source": SOURCE_SHA256,
                "edits": [astuple(edit) for edit in self.edits],
                "python": sysconfig.get_config_var("EXT_SUFFIX"),
                "libc": platform.libc_ver(),
                "cpu": self.cpu_flags,
                framework.target: [framework.distributions, framework.library_size],
                "mpi": [self.mpi.flavour, self.mpi.version, Path(self.mpi.library).name],
                "cuda": cuda and [cuda.version, cuda.nccl_version],
                "rpath": self.rpath,
            }
        )

    def __str__(self) -> str:
        parts = [*self.framework.distributions, f"{self.mpi.flavour} {self.mpi.version}"]
        if self.cuda:
            parts += [f"CUDA {self.cuda.version}", f"NCCL {self.cuda.nccl_version}"]
        return ", ".join(parts)


def make_recipe(tensorflow: TensorFlow, mpi: Mpi, cuda: Cuda | None) -> Recipe:
    folders = [Path(mpi.library).parent.resolve()]
    if cuda:
        libraries = (cuda.nccl_library, cuda.runtime_library)
        folders += [Path(library).parent.resolve() for library in libraries]
    # TensorFlow needs no entry: Horovod imports it before loading its own library.
    rpath = tuple(map(_rpath_entry, folders))
    return Recipe(tensorflow, mpi, cuda, NCCL_EDITS if cuda else CPU_EDITS, _cpu_flags(), rpath)


def make_torch_recipe(torch: Torch, mpi: Mpi) -> Recipe:
    rpath = (str(Path(mpi.library).parent.resolve()),)
    return Recipe(torch, mpi, None, TORCH_EDITS, _cpu_flags(), rpath)


def _rpath_entry(folder: Path) -> str:
    """Relative within the environment, so that the wheel finds each environment's own copy."""
    if not folder.is_relative_to(Path(sys.prefix).resolve()):
        return str(folder)
    extension_folder = install_folder().resolve() / "horovod/tensorflow"
    return f"$ORIGIN/{os.path.relpath(folder, extension_folder)}"


def _cpu_flags() -> str:
    """The instruction sets that Horovod would choose, made explicit so that the key has them."""
    if chosen := os.environ.get("HOROVOD_BUILD_ARCH_FLAGS"):
        return chosen
    with open("/proc/cpuinfo", encoding="utf-8") as info:
        present = next((line.split() for line in info if re.match(r"flags\s*:", line)), [])
    return " ".join(f"-m{name}" for name in ("f16c", "avx", "fma") if name in present)
