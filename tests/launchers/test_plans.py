"""What would run. The MPIs that are not installed here are held to their manuals' flags."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from machines import machine

import hvdnb
from hvdnb import ClusterError, UsageError
from hvdnb.agent.apptainer import container_command
from hvdnb.agent.inventory import Inventory, Software
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.compatibility import check_hosts
from hvdnb.coordinator.network import choose_ports
from hvdnb.coordinator.plan import plan_launch
from hvdnb.launchers.choice import choose_launcher
from hvdnb.toolchain.mpi.installation import Mpi, describe_mpi


def spec(**options):
    return ClusterSpec.from_options(options)


def software(flavour="openmpi", version="5.0.1"):
    mpi = Mpi("mpiexec", flavour, version, "libmpi.so", None, {})
    return replace(Software.here(None), python="python", mpi=mpi)


def inventory(name, interfaces, **fields):
    own = next(iter(interfaces)).partition("/")[0]
    found = Inventory(
        name, "/f", machine(1, 4), interfaces, "10.9.9.9", own, False, software(), [], None
    )
    return replace(found, **fields)


def two_hosts(**fields):
    return {
        Host(name, slots): inventory(name, {f"10.0.0.{slots}/24": "eth0"}, **fields)
        for name, slots in (("a", 1), ("b", 2))
    }


HYDRA = "-rmk user -bind-to none -launcher ssh -launcher-exec hvdnb-relay -genvnone -hosts a:1,b:2 -localhost 10.0.0.1"
OPEN_MPI = (
    "--host a:1,b:2 --map-by slot --bind-to none --leave-session-attached {0} plm {1} "
    "{0} plm_{1}_agent hvdnb-relay {0} plm_{1}_no_tree_spawn 1 {0} plm_{1}_num_concurrent 2 "
    "{0} {2}_keep_fqdn_hostnames 1"
)


@pytest.mark.parametrize(
    ("mpi", "flags", "setting"),
    [
        (
            ("openmpi", "5.0.1"),
            OPEN_MPI.format("--prtemca", "ssh", "prte"),
            "PRTE_MCA_prte_if_include=eth0",
        ),
        (
            ("openmpi", "4.1.6"),
            OPEN_MPI.format("--mca", "rsh", "orte"),
            "OMPI_MCA_oob_tcp_if_include=eth0",
        ),
        (("mpich", "4.3"), HYDRA, "FI_TCP_IFACE=eth0"),
        (("mvapich", "2.3.7"), HYDRA, "MV2_ENABLE_AFFINITY=0"),
        (
            ("intelmpi", "2021.14"),
            "-bootstrap ssh -bootstrap-exec hvdnb-relay -ppn 1 -genvnone -hosts a,b,b -localhost 10.0.0.1",
            "I_MPI_PIN=0",
        ),
    ],
)
def test_each_mpis_command_line(mpi, flags, setting):
    plan = plan_launch(spec(mpi_args="-v"), two_hosts(software=software(*mpi)), Path("/c"))
    assert shlex.join(plan.mpiexec) == f"mpiexec {flags} -n 3 -v python -P -m hvdnb.worker /c"
    assert all(setting in map("=".join, host.defaults.items()) for host in plan.hosts)
    assert [host.peers for host in plan.hosts] == [["10.0.0.2"], ["10.0.0.1"]]


@pytest.mark.parametrize(
    ("banner", "name", "expected"),
    [
        ("mpiexec (OpenRTE) 4.1.6", None, ("openmpi", "4.1.6")),
        ("HYDRA build details:\n    Version:    3.2.1", None, ("mpich", "3.2.1")),
        ("HYDRA build details:\n    Version:    3.2.1", "MVAPICH2 2.3.7", ("mvapich", "2.3.7")),
        (
            "Intel(R) MPI Library for Linux* OS, Version 2021.14 Build 1",
            None,
            ("intelmpi", "2021.14"),
        ),
    ],
)
def test_flavours_are_told_by_their_banners(tmp_path, banner, name, expected):
    for folder in ("bin", "lib"):
        (tmp_path / folder).mkdir()
    for library in ("libmpi.so.12", "libmpi.so.40"):
        (tmp_path / "lib" / library).touch()
    for program, text in {"mpiexec": banner, **({"mpiname": name} if name else {})}.items():
        (tmp_path / "bin" / program).write_text(f"#!/bin/sh\necho '{text}'")
        (tmp_path / "bin" / program).chmod(0o755)
    mpi = describe_mpi(str(tmp_path / "bin/mpiexec"))
    assert (mpi.flavour, mpi.version) == expected


@pytest.mark.parametrize(
    ("more", "wanted", "expected"),
    [
        (lambda n: {"172.17.0.1/16": "docker0", f"192.168.1.{n}/24": "eth1"}, None, "eth0"),
        (lambda n: {f"10.5.0.{n}/16": "ib0"}, None, "ib0"),
        (lambda n: {f"192.168.1.{n}/24": "eth1"}, "eth1", "eth1"),
        (lambda n: {f"192.168.1.{n}/24": "eth1"}, "192.168.0.0/16", "eth1"),
    ],
)
@pytest.mark.parametrize("prefix", [24, 32])
def test_the_network_is_chosen(more, wanted, expected, prefix):
    hosts = {
        f"h{n}": inventory(f"h{n}", {f"10.0.0.{n}/{prefix}": "eth0"} | more(n)) for n in (1, 2)
    }
    assert [port.interface for port in choose_ports(hosts, wanted)] == [expected] * 2


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (
            {"container_software": software("mpich", "4.3")},
            "has mpich 4.3, which the host's launcher",
        ),
        ({"container_software": software("openmpi", "4.1.6")}, "openmpi 5.0.1.* cannot start"),
        (
            {"software": software("openmpi", "5.0.9")},
            "b has openmpi 5.0.9, and a has openmpi 5.0.1",
        ),
        ({"software": replace(software(), hvdnb="0.0.1")}, "b has hvdnb 0.0.1"),
        ({"software": replace(software(), has_horovod=False)}, "hvdnb setup"),
    ],
)
def test_software_that_does_not_fit_is_refused(fields, words):
    hosts = two_hosts(container_software=None)
    check_hosts(hosts)
    hosts[Host("b", 2)] = replace(hosts[Host("b", 2)], **fields)
    with pytest.raises(ClusterError, match=words):
        check_hosts(hosts)


@pytest.mark.parametrize(
    ("mask", "flag"), [("CUDA_VISIBLE_DEVICES", "--nv"), ("ROCR_VISIBLE_DEVICES", "--rocm")]
)
def test_a_container_gets_the_hosts_gpus(monkeypatch, mask, flag):
    monkeypatch.chdir("/var")
    topology = replace(machine(1, 2, ["0"]), gpu_mask=mask)
    options = {"container": "docker://a/b", "mount": "/a b:/c:ro"}
    assert shlex.join(container_command("singularity", spec(**options), topology, [])) == (
        f"singularity exec {flag} --bind '/a b:/c:ro' --bind /var:/var --pwd /var docker://a/b python3"
    )
    assert flag not in container_command("singularity", spec(**options, gpus="none"), topology, [])


@pytest.mark.parametrize(
    ("parameter", "left_out"),
    [("btl_tcp_if_exclude", "OMPI_MCA_btl_tcp"), ("oob_tcp_if_exclude", "PRTE_MCA_prte")],
)
def test_one_hosts_exclude_keeps_the_include_from_all(parameter, left_out):
    hosts = two_hosts()
    hosts[Host("b", 2)] = replace(hosts[Host("b", 2)], mpi_parameters=[parameter])
    for host in plan_launch(spec(), hosts, Path("/c")).hosts:
        (include,) = [name for name in host.defaults if name.endswith("_if_include")]
        assert not include.startswith(left_out)


@pytest.mark.parametrize(
    ("nodes", "options", "command"),
    [
        ("g[08-09]", {}, "srun --jobid=7 --nodelist=g08,g09 --nodes=2"),
        ("g[08-09]", {"nodes": 1}, "srun --jobid=7 --nodelist=g08 --nodes=1"),
        ("g[08-09]", {"nodes": 3}, "sbatch"),
        ("g[08-09]", {"partition": "gpu"}, "sbatch"),
        ("g[08-09]", {"launcher": "local"}, sys.executable),
        ("g08", {}, sys.executable),
        ("g09", {}, "srun"),
    ],
)
def test_an_allocation_decides_the_launcher(monkeypatch, nodes, options, command):
    for name, value in {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": nodes,
        "SLURMD_NODENAME": "g08",
    }.items():
        monkeypatch.setenv(name, value)
    assert choose_launcher(spec(**options), Path("/c")).describe().startswith(command)


def test_a_dry_run_takes_the_gpus_of_a_given_mask(capsys):
    hvdnb.Cluster(per_gpu=2, env="CUDA_VISIBLE_DEVICES=4,5", dry_run=True).start()
    assert "export CUDA_VISIBLE_DEVICES=4,5" in capsys.readouterr().out


def test_a_dry_run_needs_no_host_and_hides_given_values(capsys):
    options = {
        "hosts": "a:2,b:2",
        "ssh_args": "-p 22",
        "container": "/no such.sif",
        "interface": "ib0",
    }
    assert not hvdnb.Cluster(**options, env="TOKEN=hunter2", dry_run=True).start().running
    shown = capsys.readouterr().out
    for part in (
        "ssh -p 22 -T",
        "--host a:2,b:2",
        "apptainer exec",
        "'/no such.sif'",
        "IFNAME==ib0",
    ):
        assert part in shown
    assert "TOKEN" in shown and "hunter2" not in shown and "192.0.2" not in shown


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"container": "/no/such.sif"}, UsageError, "/no/such.sif does not exist"),
        ({"python": "/no/python"}, UsageError, "--python: /no/python cannot be run"),
        ({"nodes": 1, "gpus": 2}, UsageError, "--gres gpu:N"),
        ({"partition": "p"}, ClusterError, "sbatch is not on PATH"),
    ],
)
def test_a_missing_part_is_named(monkeypatch, options, error, words):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(error, match=words):
        hvdnb.Cluster(workers=1, **options).start()
