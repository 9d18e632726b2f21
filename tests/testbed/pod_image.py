"""An image for pods, in which this Python environment runs once it is mounted."""

import hashlib
import json
import platform
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from hvdnb.toolchain.mpi.guard import build_guard_library, guard_library
from testbed.bare_root import CHECKOUT, add_programs, lay_out

IMAGE = "localhost/bare:1"
# As on OpenShift, the user has no name and no home.
USER = 1000650000
# As the Containerfile makes one for an MPIJob.
SSH_USER = 1000


def write_image(archive):
    """In the format of `docker save`. It also serves as every pod's sandbox."""
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        root, parts = Path(scratch) / "root", Path(scratch) / "parts"
        parts.mkdir()
        lay_out(root)
        add_programs(root, "/usr/sbin/sshd", "/usr/bin/ssh", "/usr/bin/getent")
        (root / "etc/passwd").write_text(f"worker:*:{SSH_USER}:0::/work:/bin/sh\n")
        (root / "tmp").chmod(0o1777)
        build_guard_library()
        (root / "opt/cache/guard").mkdir(parents=True)
        shutil.copy(guard_library(), root / "opt/cache/guard")
        with tarfile.open(parts / "layer.tar", "w") as layer:
            layer.add(root, ".")
        digest = hashlib.sha256((parts / "layer.tar").read_bytes()).hexdigest()
        variables = [f"PATH={sys.prefix}/bin:/bin:/usr/bin", f"PYTHONPATH={CHECKOUT}"]
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {
                "User": str(USER),
                "Env": [*variables, "HVDNB_CACHE=/opt/cache"],
                "Cmd": ["/bin/sleep", "86400"],
            },
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
        (parts / "config.json").write_text(json.dumps(config))
        (parts / "manifest.json").write_text(json.dumps(manifest))
        with tarfile.open(archive, "w") as image:
            for part in parts.iterdir():
                image.add(part, part.name)
