"""What makes a cached wheel reusable, and the records that say so."""

import json
from dataclasses import replace

import pytest
from sandbox import Sandbox

from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.environment import installed_tensorflow
from hvdnb.toolchain.horovod.cuda import Cuda
from hvdnb.toolchain.horovod.recipe import make_recipe
from hvdnb.toolchain.horovod.tools import job_count
from hvdnb.toolchain.store import read_record, write_record

pytestmark = pytest.mark.timeout(60)

KEY = """
from hvdnb.toolchain.choices import Choices
from hvdnb.toolchain.plan import choose_recipe
print(choose_recipe(Choices(gpu=False)).key)
"""


def test_every_part_of_the_abi_changes_the_key():
    base = make_recipe(installed_tensorflow(), find_mpi(), None)
    cuda = Cuda(
        "home", "12.5", ("include",), "libcudart.so.12", "include", "libnccl.so.2", "2.27.1"
    )
    changes = [
        {},
        {"framework": replace(base.framework, distributions=["tensorflow-9.0"])},
        {"framework": replace(base.framework, library_size=1)},
        {"mpi": replace(base.mpi, flavour="mpich")},
        {"mpi": replace(base.mpi, version="4.1.4")},
        {"cuda": cuda},
        {"cuda": replace(cuda, version="13.0")},
        {"cuda": replace(cuda, nccl_version="2.28.0")},
        {"edits": base.edits[:-1]},
        {"cpu_flags": "-msse2"},
        {"rpath": ("/opt/mpi/lib",)},
    ]
    assert len({replace(base, **change).key for change in changes}) == len(changes)


def test_environments_share_a_key_until_tensorflow_differs(tmp_path):
    sandbox = Sandbox(tmp_path)
    key = make_recipe(installed_tensorflow(), find_mpi(), None).key
    assert sandbox.run(KEY).strip() == key
    sandbox.pretend_tensorflow_upgrade()
    assert sandbox.run(KEY).strip() != key


def test_records_of_another_format_or_damaged_read_as_empty(tmp_path):
    path = tmp_path / "record.json"
    write_record(path, {"a": 1})
    assert read_record(path) == {"a": 1}
    for text in (json.dumps({"format": 99, "a": 1}), '{"format": 1, "a', "[]"):
        path.write_text(text)
        assert read_record(path) == {}


@pytest.mark.parametrize(
    ("cores", "gibibytes", "jobs"), [(2, 64, 2), (8, 5, 2), (8, 1, 1), (256, 1024, 16)]
)
def test_jobs_follow_cores_and_memory(cores, gibibytes, jobs):
    assert job_count(cores, gibibytes * 1024**3) == jobs
