"""New environments outside the checkout, made and used by accounts that are not root."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
TEST_TOOLS = ["pytest-rerunfailures", "pytest-timeout", "pytest-xdist", "hypothesis", "tensorboard"]
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_REQUIREMENTS = [*_PROJECT["dependencies"], *_PROJECT["optional-dependencies"]["examples"]]
OLDEST = [f"{n}=={v}" for n, v in re.findall(r"([\w-]+)>=([\d.]+)", " ".join(_REQUIREMENTS))]
_NOT_INHERITED = (
    "XDG_",
    "HVDNB_",
    "PYTHON",
    "PYTEST_",
    "VIRTUAL_ENV",
    "JUPYTER",
    "npm_config_cache",
)


class Account:
    """A user id with a home folder. It needs no entry in /etc/passwd."""

    def __init__(self, place, name, uid):
        self.uid, self.home = uid, place / name
        self.home.mkdir()
        os.chown(self.home, uid, uid)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        path = [p for p in os.environ["PATH"].split(":") if not Path(p).is_relative_to(ROOT)]
        own = {"HOME": str(self.home), "USER": name, "LOGNAME": name, "PATH": ":".join(path)}
        self._environment = inherited | own

    def spawn(self, *words):
        return subprocess.Popen(
            list(map(str, words)),
            user=self.uid,
            group=self.uid,
            extra_groups=[],
            umask=0o022,
            cwd=self.home,
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *words):
        with self.spawn(*words) as process:
            try:
                output = process.communicate()[0]
            finally:
                process.kill()
        assert process.returncode == 0, output[-20_000:]
        return output

    def receive(self, folder, name):
        copy = shutil.copytree(folder, self.home / name, ignore=shutil.ignore_patterns("__py*"))
        subprocess.run(["chown", "-R", f"{self.uid}:{self.uid}", copy], check=True)
        return copy

    def install(self, python, *requirements):
        """Returns the new environment's bin folder."""
        self.run(python, "-m", "venv", "venv")
        self.run("venv/bin/pip", "install", "--quiet", "--no-compile", *requirements)
        return self.home / "venv/bin"


def conda_python(place, version):
    """One that every account can run, which this process's own need not be."""
    prefix = place / f"python-{version}"
    if not prefix.exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([*create, *channel, f"python={version}"], check=True)
    return prefix / "bin/python"
