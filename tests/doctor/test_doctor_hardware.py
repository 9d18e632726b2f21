"""Stand-ins for what the test machine lacks: a fabric, NFS and Lustre."""

import os

import pytest

from hvdnb.tools.doctor.facts import PortFacts
from hvdnb.tools.doctor.gather import machine
from hvdnb.tools.doctor.gather.storage import describe_storage
from hvdnb.tools.doctor.judge.storage import judge_storage

FOLDER = "stripe_count:  {} stripe_size:   33554432 pattern:       raid0 stripe_offset: -1\n"
PART = """
    lcme_extent.e_start: {}
    lcme_extent.e_end:   {}
      lmm_stripe_count:  {}
      lmm_stripe_size:   1048576
"""
PROGRESSIVE = "  lcm_entry_count:   2" + PART.format(0, 2**30, 1) + PART.format(2**30, "EOF", -1)


@pytest.mark.parametrize(
    ("line", "expected"),
    [("flags\t\t: sse avx", True), ("flags\t\t: sse avx_vnni", False), ("Features\t: fp", None)],
)
def test_avx_is_read_from_the_flags(tmp_path, line, expected):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{line}\n")
    assert machine.has_avx(tmp_path / "cpuinfo") is expected


def test_ports_are_read_from_sysfs(tmp_path):
    for port, contents in {
        "mlx5_0/ports/1": ["4: ACTIVE", "5: LinkUp", "InfiniBand", "2.5 Gb/sec (1X SDR)"],
        "mlx5_0/ports/2": ["1: DOWN", "3: Disabled", "Ethernet"],
        "opap24s0/ports/1": ["2: INIT", "5: LinkUp", "InfiniBand", "100 Gb/sec (4X EDR)"],
    }.items():
        (tmp_path / port).mkdir(parents=True)
        for name, text in zip(
            ["state", "phys_state", "link_layer", "rate"], contents, strict=False
        ):
            (tmp_path / port / name).write_text(text + "\n")
    (tmp_path / "opap24s0/device").mkdir()
    (tmp_path / "opap24s0/device/driver").symlink_to("../drivers/hfi1")
    assert machine.fabric_ports(tmp_path) == [
        PortFacts("mlx5_0:1", "InfiniBand", "ACTIVE", "LinkUp", 2.5),
        PortFacts("mlx5_0:2", "Ethernet", "DOWN", "Disabled", 0),
        PortFacts("opap24s0:1", "Omni-Path", "INIT", "LinkUp", 100),
    ]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "my data/train").mkdir(parents=True)
    return tmp_path / "my data"


@pytest.fixture
def examine_as(tmp_path, data, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    def examine(file_system, path=data, of_folder=None, of_file=""):
        point = str(data).replace(" ", r"\040")
        mounts = [("/", "ext4"), (point, "autofs"), (point, file_system)]
        (tmp_path / "mounts").write_text("".join(f"x {at} {kind} rw 0 0\n" for at, kind in mounts))
        if of_folder is not None:
            (tmp_path / "lfs").write_text(
                f"#!/bin/sh\nif [ \"$2\" = -d ]; then echo '{of_folder}'; else echo '{of_file}'; fi"
            )
            (tmp_path / "lfs").chmod(0o755)
        return judge_storage(describe_storage(str(path), tmp_path / "mounts"))

    return examine


def test_nfs_is_found_behind_a_link_and_not_beside_it(examine_as, data, tmp_path):
    (tmp_path / "link").symlink_to(data / "train")
    (tmp_path / "my data 2").mkdir()
    assert "on NFS" in examine_as("nfs4", tmp_path / "link").detail
    assert examine_as("nfs4", tmp_path / "my data 2").status == "ok"


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        (FOLDER.format(1), "warning", "lfs setstripe -c 64 -S 32M"),
        (FOLDER.format(64), "ok", "64 targets in stripes of 32 MB"),
        (PROGRESSIVE, "ok", "all targets"),
        ("Inappropriate ioctl for device", "warning", "Inappropriate ioctl"),
        (None, "warning", "striping is unknown"),
    ],
)
def test_the_striping_of_a_folder(examine_as, answer, status, words):
    finding = examine_as("lustre", of_folder=answer)
    assert finding.status == status and words in f"{finding.detail} {finding.remedy}"


@pytest.mark.parametrize(("size", "status"), [(2**27, "warning"), (2**31, "ok")])
def test_a_large_file_counts_for_more_than_its_folder(examine_as, data, size, status):
    shard = data / "train/shard-0"
    with open(shard, "wb") as file:
        file.truncate(size)
    finding = examine_as("lustre", of_folder=FOLDER.format(64), of_file=PROGRESSIVE)
    assert finding.status == status and finding.detail.startswith(str(shard))


def test_a_file_system_that_never_answers(tmp_path):
    os.mkfifo(tmp_path / "mounts")
    finding = judge_storage(describe_storage(str(tmp_path), tmp_path / "mounts", timeout=0.1))
    (tmp_path / "mounts").write_text("")
    assert finding.status == "problem" and "no answer" in finding.detail
