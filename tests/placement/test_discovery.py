"""What a host has. The GPUs are stand-ins for NVML's answers and for ROCm's files."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from hvdnb.cli.main import main
from hvdnb.config.values import format_indices
from hvdnb.errors import SetupError
from hvdnb.placement import gpus
from hvdnb.placement.gpus import Gpu, visible_gpus
from hvdnb.placement.quota import cpu_quota
from hvdnb.placement.topology import local_topology


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture
def host(monkeypatch, tmp_path):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(gpus, "_nvml", gpus._nvml.__wrapped__)
    monkeypatch.setattr(gpus, "_SYS", tmp_path)
    monkeypatch.setattr(gpus, "_ROCM_HOME", str(tmp_path / "rocm"))
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    for mask in gpus.MASKS:
        monkeypatch.delenv(mask, raising=False)

    def nvidia():
        cards = ["GPU-aaaa", "GPU-bbbb", "GPU-split"]
        answers = {
            "Init": lambda: None,
            "DeviceGetCount": lambda: len(cards),
            "DeviceGetHandleByIndex": cards.__getitem__,
            "DeviceGetUUID": str,
            "DeviceGetPciInfo": lambda card: SimpleNamespace(
                busId=f"00000000:A{cards.index(card)}:00.0"
            ),
            "DeviceGetMigMode": lambda card: [1, 1] if card == "GPU-split" else unsupported(),
            "DeviceGetMaxMigDeviceCount": lambda card: 7,
            "DeviceGetMigDeviceHandleByIndex": lambda card, i: (
                f"MIG-{i}" if i in (0, 2) else unsupported()
            ),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", answer)
        nodes = enumerate(["1", "0", "-1"])
        write(tmp_path, {f"bus/pci/devices/0000:a{i}:00.0/numa_node": node for i, node in nodes})

    def amd():
        for node, (simds, numa) in enumerate([(0, 0), (440, 1), (440, 0)]):
            facts = f"simd_count {simds}\ndrm_render_minor {127 + node}\n"
            write(tmp_path, {f"class/kfd/kfd/topology/nodes/{node}/properties": facts})
            write(tmp_path, {f"class/drm/renderD{127 + node}/device/numa_node": str(numa)})

    return SimpleNamespace(nvidia=nvidia, amd=amd, set=monkeypatch.setenv, folder=tmp_path)


def test_nvml_lists_cards_and_mig_instances_with_their_numa_nodes(host):
    host.nvidia()
    expected = (Gpu("GPU-aaaa", 1), Gpu("GPU-bbbb", 0), Gpu("MIG-0"), Gpu("MIG-2"))
    assert visible_gpus() == (expected, "CUDA_VISIBLE_DEVICES")
    host.set("CUDA_VISIBLE_DEVICES", "1, GPU-aa")
    assert visible_gpus()[0] == (Gpu("1", 0), Gpu("GPU-aa", 1))
    assert [gpus.uuid_of(entry) for entry in ("1", "GPU-aa", "9")] == ["GPU-bbbb", "GPU-aaaa", "9"]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,5", ["2", "5"]),
        ("GPU-aa,GPU-bb", ["GPU-aa", "GPU-bb"]),
        ("MIG-cc", ["MIG-cc"]),
        ("GPU-b,-1,0", ["GPU-b"]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_entries_of_the_inherited_mask_are_opaque(host, mask, expected, capsys):
    host.set("CUDA_VISIBLE_DEVICES", mask)
    assert main(["plan", "--json"]) == 0
    assert [rank["gpu"] for rank in json.loads(capsys.readouterr().out) if rank["gpu"]] == expected


def test_rocms_masks_apply_one_inside_the_other(host):
    host.amd()
    assert visible_gpus()[0] == ()  # Without ROCm, it is a laptop's graphics.
    (host.folder / "rocm").mkdir()
    assert visible_gpus() == ((Gpu("0", 1), Gpu("1", 0)), "ROCR_VISIBLE_DEVICES")
    host.set("ROCR_VISIBLE_DEVICES", "1,0")
    assert visible_gpus() == ((Gpu("1", 0), Gpu("0", 1)), "ROCR_VISIBLE_DEVICES")
    host.set("HIP_VISIBLE_DEVICES", "1")
    assert visible_gpus() == ((Gpu("1", 1),), "HIP_VISIBLE_DEVICES")


PINNING = """
import os, tensorflow as tf
from tensorflow.python.eager import context
from machines import layout, machine
from hvdnb.backends.horovod_tf.tensorflow_setup import pin_gpu

# TensorFlow's own bookkeeping, over a stand-in list of physical devices.
tf.config.list_physical_devices()
state = context.context()
cards = [tf.config.PhysicalDevice(f"/physical_device:GPU:{i}", "GPU") for i in range(2)]
state._physical_devices += cards
state._memory_growth_map = dict.fromkeys(cards)
second = layout(machine(1, 2, ("2", "5")))[1]

os.environ["CUDA_VISIBLE_DEVICES"] = "2,5"
os.environ["HIP_VISIBLE_DEVICES"] = "0"  # Slurm sets every vendor's.
assert pin_gpu(tf.config, second, "CUDA_VISIBLE_DEVICES") == []
assert tf.config.get_visible_devices("GPU") == cards[1:]
assert tf.config.experimental.get_memory_growth(cards[1])

# As Horovod's tutorials have it.
gpus = tf.config.experimental.list_physical_devices("GPU")
for gpu in gpus:
    tf.config.experimental.set_memory_growth(gpu, True)
tf.config.experimental.set_visible_devices(gpus[second.local_rank], "GPU")

# A launcher that gives each task one device.
os.environ["CUDA_VISIBLE_DEVICES"] = "5"
state._physical_devices.pop()
assert pin_gpu(tf.config, second, "CUDA_VISIBLE_DEVICES") == []
assert tf.config.get_visible_devices("GPU") == cards[:1]

state._physical_devices.pop()
assert "does not see the GPUs" in pin_gpu(tf.config, second, "CUDA_VISIBLE_DEVICES")[0]
"""


def test_a_mask_that_has_lost_the_workers_gpu_is_named(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert gpus.device_index("5", "CUDA_VISIBLE_DEVICES", rank=1) == 1
    with pytest.raises(SetupError, match=r"Rank 1 is to use GPU 3, but CUDA_\w+ has become '2,5'"):
        gpus.device_index("3", "CUDA_VISIBLE_DEVICES", rank=1)


def test_a_worker_takes_its_gpu_and_the_tutorials_lines_still_work():
    subprocess.run([sys.executable, "-c", PINNING], cwd=os.path.dirname(__file__), check=True)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/outside", {"cpu.max": "50000 100000"}, 0.5),
        (
            "3:memory:/x\n2:cpu,cpuacct:/x",
            {
                "cpu,cpuacct/x/cpu.cfs_quota_us": "400000\n",
                "cpu,cpuacct/x/cpu.cfs_period_us": "100000\n",
            },
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, expected):
    write(tmp_path, {"proc/self/cgroup": groups})
    write(tmp_path / "sys/fs/cgroup", files)
    assert cpu_quota(tmp_path) == expected


def test_the_inherited_cpuset_and_slurms_count_are_respected(monkeypatch):
    cpu = max(os.sched_getaffinity(0))
    command = ["taskset", "-c", str(cpu), sys.executable, "-m", "hvdnb", "plan", "--json"]
    assert [rank["cpus"] for rank in json.loads(subprocess.check_output(command))] == [[cpu]]
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert local_topology().quota == (1 if len(local_topology().cores) > 1 else None)


ROWS = [(cpu, cpu % 40, cpu % 40 // 20) for cpu in range(80)]
PARSABLE = (
    "# The following is the parsable format\n# CPU,Core,Socket,Node,,L1d,L1i,L2,L3\n"
    + "".join(
        f"{cpu},{core},{socket},{socket},,{core},{core},{core},{socket}\n"
        for cpu, core, socket in ROWS
    )
)


@pytest.mark.parametrize(
    "text",
    [
        PARSABLE,
        "\ufeff" + PARSABLE.replace("\n", "\r\n") + "\r\n",
        PARSABLE.split("\n", 2)[2],
        "# Node,CPU,Socket,Core\n" + "".join(f"{s},{cpu},{s},{core}\n" for cpu, core, s in ROWS),
        "CPU NODE SOCKET CORE ONLINE\n 80 - - - no\n"
        + "".join(f"{cpu:3} {s} {s} {core} yes\n" for cpu, core, s in ROWS),
    ],
    ids=["plain", "windows", "no header", "other columns", "lscpu -e"],
)
def test_a_plan_for_another_machine(tmp_path, capsys, text):
    (tmp_path / "node.txt").write_text(text, newline="")
    words = [
        "plan",
        "--per-socket",
        "2",
        "-H",
        "a",
        "-H",
        "b",
        "--lscpu",
        str(tmp_path / "node.txt"),
        "--json",
    ]
    assert main(words) == 0
    ranks = json.loads(capsys.readouterr().out)
    assert len(ranks) == 8 and format_indices(ranks[6].pop("cpus")) == "20-29,60-69"
    assert ranks[6] == {
        "rank": 6,
        "host": "b",
        "local_rank": 2,
        "numa": 1,
        "gpu": None,
        "threads": 10,
    }


@pytest.mark.parametrize("text", ["", "Architecture: x86_64\nCPU(s): 80\n", PARSABLE * 2])
def test_other_text_is_refused_as_lscpu_output(tmp_path, capsys, text):
    (tmp_path / "node.txt").write_text(text)
    assert main(["plan", "--lscpu", str(tmp_path / "node.txt")]) == 2
    assert "lscpu -p > FILE" in capsys.readouterr().err
