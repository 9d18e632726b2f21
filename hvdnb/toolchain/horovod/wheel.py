"""Packs a compiled Horovod as a wheel, which spares the build setuptools, pip and setup.py."""

import sys
import sysconfig
import zipfile
import zlib
from pathlib import Path

from hvdnb.toolchain.horovod.recipe import VERSION

# Distribution name to module name.
REQUIREMENTS = {
    "cloudpickle": "cloudpickle",
    "packaging": "packaging",
    "psutil": "psutil",
    "pyyaml": "yaml",
}

_LOCAL_VERSION = f"{VERSION}+hvdnb"
_PYTHON = f"cp{sys.version_info.major}{sys.version_info.minor}"
_TAG = f"{_PYTHON}-{_PYTHON}{sys.abiflags}-{sysconfig.get_platform().replace('-', '_')}"

DIST_INFO = f"horovod-{_LOCAL_VERSION}.dist-info"
WHEEL_NAME = f"horovod-{_LOCAL_VERSION}-{_TAG}.whl"


def pack_wheel(source: Path, compiled: Path, wheel: Path) -> None:
    """Takes the Python files of the tree `source`, and all of the tree `compiled`."""
    from wheel.wheelfile import WheelFile

    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: horovod\nVersion: {_LOCAL_VERSION}\n"
        "Summary: Horovod for TensorFlow, modified and built by hvdnb\nLicense: Apache-2.0\n"
        + "".join(f"Requires-Dist: {name}\n" for name in REQUIREMENTS),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: hvdnb\nRoot-Is-Purelib: false\nTag: {_TAG}\n",
        "entry_points.txt": "[console_scripts]\n"
        "horovodrun = horovod.runner.launch:run_commandline\n",
        "LICENSE": (source / "LICENSE").read_text("utf-8"),
    }
    with WheelFile(wheel, "w") as archive:
        for root, pattern in ((source, "horovod/**/*.py"), (compiled, "horovod/**/*")):
            for path in sorted(filter(Path.is_file, root.glob(pattern))):
                archive.writestr(path.relative_to(root).as_posix(), path.read_bytes())
        for name, text in metadata.items():
            archive.writestr(f"{DIST_INFO}/{name}", text)


def is_intact(wheel: Path) -> bool:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile, zlib.error):
        return False
