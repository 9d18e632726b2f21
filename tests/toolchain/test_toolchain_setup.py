"""`hvdnb setup` and a start, in environments of their own. Nothing here compiles Horovod."""

import os
import re

import pytest
from sandbox import SETUP, START, Sandbox, logged_text, require

from hvdnb.toolchain.choices import Choices
from hvdnb.toolchain.plan import choose_recipe
from hvdnb.toolchain.store import cache_folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(120)]

OFFLINE = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
OFFLINE |= {"UV_OFFLINE": 1, "UV_FIND_LINKS": "", "UV_NO_CONFIG": 1}

QUIET_START = """
import sys, time
from hvdnb.toolchain import ensure_horovod
commands = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and commands.append(args[1]))
started = time.process_time()
ensure_horovod(report=lambda stage, fraction: sys.exit(stage))
assert time.process_time() - started < 0.2
assert all(command[1:] == ["--version"] for command in commands), commands
print(sorted({"tensorflow", "horovod", "mpi4py"} & set(sys.modules)))
"""


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


def check_refusal(sandbox, *arguments, cause, remedy, **variables):
    output = sandbox.run(SETUP, *arguments, status=1, **OFFLINE, **variables)
    assert cause in output and remedy in output and "Traceback" not in output
    assert cause in logged_text(output)
    assert sandbox.horovod_entries() == []
    assert not (sandbox.packages / "hvdnb-choices.json").exists()


def test_no_compiler(sandbox):
    check_refusal(sandbox, cause="no C++ compiler", remedy="apt install g++", PATH="/nowhere")


def test_a_failure_with_an_untested_tensorflow_names_the_tested_ones(sandbox):
    assert "known to work" not in sandbox.run(SETUP, status=1, PATH="/nowhere")
    sandbox.pretend_tensorflow_upgrade()
    check_refusal(sandbox, cause="could not be downloaded", remedy="2.16 to 2.22 are known to work")


def test_no_network(sandbox):
    check_refusal(sandbox, cause="could not be downloaded", remedy="--source FILE")


def test_a_read_only_environment(sandbox):
    sandbox.make_read_only()
    check_refusal(sandbox, cause="is read-only", remedy="environment of your own")


def test_a_source_with_the_wrong_hash(sandbox, tmp_path):
    source = tmp_path / "horovod.tar.gz"
    source.write_text("cut short")
    check_refusal(sandbox, "--source", source, cause="its sha256 is", remedy="Download")


def test_gpu_without_a_toolkit(sandbox, tmp_path):
    check_refusal(sandbox, "--gpu", cause="NCCL variant", remedy="--cpu", CUDA_HOME=tmp_path)


def test_a_missing_requirement(sandbox):
    (sandbox.packages / "yaml").unlink()
    check_refusal(sandbox, cause="needs pyyaml", remedy=f"Install that into {sandbox.prefix}")


def test_an_unusable_cache(sandbox):
    assert "Set HVDNB_CACHE" in sandbox.run(SETUP, status=1, HVDNB_CACHE="/dev/null/cache")


def test_a_broken_horovod_of_the_users_is_not_replaced_unasked(sandbox):
    module = sandbox.packages / "horovod/__init__.py"
    module.parent.mkdir()
    module.write_text("raise ImportError('built for another TensorFlow')")
    output = sandbox.run(SETUP, status=1, **OFFLINE)
    assert "built for another TensorFlow" in output and "hvdnb setup --force" in output
    assert module.exists()


@pytest.mark.long
def test_two_starts_at_once_install_the_cached_wheel_once(tmp_path):
    key = choose_recipe(Choices(gpu=False)).key
    require(any(cache_folder().glob(f"wheels/{key}/*/*.whl")), "the wheel of `hvdnb setup --cpu`")
    sandbox = Sandbox(tmp_path, share_builds=True)
    starts = [sandbox.spawn(SETUP, "--cpu", **OFFLINE), sandbox.spawn(SETUP, "--cpu", **OFFLINE)]
    output = "".join(start.communicate()[0] for start in starts)
    assert [start.returncode for start in starts] == [0, 0], output
    stages = re.findall(r"(?m)^(Installing|Checking|Waiting|Compiling)", output)
    assert sorted(stages) == ["Checking", "Installing", "Waiting"]
    assert sandbox.run(QUIET_START) == "[]\n"

    # A rebuild that cannot happen leaves the installed Horovod where it is.
    sandbox.pretend_tensorflow_upgrade()
    (sandbox.cache / "wheels").unlink()
    assert "has to be compiled" in sandbox.run(START, status=1, CXX="no-such-compiler")
    assert len(sandbox.horovod_entries()) == 2
