"""Packing and installing, with a small stand-in for Horovod's files."""

import subprocess
import sys
from importlib import metadata

import pytest

from hvdnb.toolchain.horovod.install import installed_on_trial
from hvdnb.toolchain.horovod.wheel import DIST_INFO, WHEEL_NAME, is_intact, pack_wheel
from hvdnb.toolchain.store import report_nothing

pytestmark = pytest.mark.timeout(30)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.endswith(".lock"))


@pytest.fixture
def wheel(tmp_path):
    write(tmp_path / "source/horovod/__init__.py", "new")
    write(tmp_path / "source/horovod/common/common.cc", "not for the wheel")
    write(tmp_path / "source/LICENSE", "licence")
    write(tmp_path / "compiled/horovod/tensorflow/mpi_lib.so", "library")
    pack_wheel(tmp_path / "source", tmp_path / "compiled", tmp_path / WHEEL_NAME)
    return tmp_path / WHEEL_NAME


@pytest.fixture
def packages(tmp_path):
    write(tmp_path / "packages/horovod/old.py", "old")
    write(tmp_path / "packages/horovod-0.27.0.dist-info/METADATA", "Name: horovod\nVersion: 0.27.0")
    return tmp_path / "packages"


def test_an_install_replaces_the_old_package_and_a_killed_installs_litter(wheel, packages):
    write(packages / ".hvdnb-staging/new/horovod/half.py", "")
    with installed_on_trial(wheel, packages, report_nothing):
        pass
    assert visible(packages) == ["horovod", DIST_INFO]
    assert visible(packages / "horovod") == ["__init__.py", "tensorflow"]
    (distribution,) = metadata.distributions(path=[str(packages)])
    on_disk = {path for path in packages.glob("horovod*/**/*") if path.is_file()}
    assert {file.locate() for file in distribution.files} == on_disk


def test_an_interrupted_trial_brings_the_old_package_back(wheel, packages):
    with pytest.raises(KeyboardInterrupt), installed_on_trial(wheel, packages, report_nothing):
        raise KeyboardInterrupt
    assert visible(packages) == ["horovod", "horovod-0.27.0.dist-info"]
    assert visible(packages / "horovod") == ["old.py"]


def test_uv_uninstalls_what_hvdnb_installed_and_installs_its_wheel(wheel, packages):
    def uv(*arguments):
        options = ["--target", packages, "--python", sys.executable, "--offline", "--no-cache"]
        subprocess.run([sys.executable, "-m", "uv", "pip", *arguments, *options], check=True)

    with installed_on_trial(wheel, packages, report_nothing):
        pass
    uv("uninstall", "horovod")
    assert visible(packages) == []
    uv("install", "--no-deps", wheel)
    assert (packages / "horovod/__init__.py").read_text() == "new"


def test_a_damaged_wheel_is_noticed(wheel):
    assert is_intact(wheel)
    wheel.write_bytes(wheel.read_bytes()[:-30])
    assert not is_intact(wheel)
