"""What Slurm is asked for, and how its answers are read. Its commands are stand-ins here."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdnb import UsageError
from hvdnb.agent.ticket import Ticket
from hvdnb.config.spec import ClusterSpec
from hvdnb.launchers.choice import choose_launcher
from hvdnb.launchers.slurm.commands import read_gpus, read_status
from hvdnb.launchers.slurm.options import count_gpus


def launcher(**options):
    return choose_launcher(ClusterSpec.from_options(options), Path("/c"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"nodes": 2}, "--nodes=2 --exclusive --mem=0"),
        ({"nodes": 2, "mem": "1.5GB"}, "--nodes=2 --mem=1536M --exclusive"),
        ({"nodes": 1, "gres": "tmp:5"}, "--nodes=1 --gres=tmp:5 --exclusive --mem=0"),
        ({"mem": "8Gi", "sbatch_args": "--mem-per-cpu 2G"}, "--exclusive"),
        (
            {"nodes": 2, "per_node": 4, "threads": 5},
            "--nodes=2 --ntasks-per-node=4 --cpus-per-task=5 --hint=nomultithread",
        ),
        ({"workers": 1, "threads": 5, "sbatch_args": "-B 1:5:2"}, "--ntasks=1 --cpus-per-task=5"),
        (
            {"workers": 6, "gres": "gpu:a100:4"},
            "--nodes=2 --ntasks=6 --gres=gpu:a100:4 --cpus-per-gpu=4",
        ),
        (
            {"workers": 8, "gres": "gpu:3090:4"},
            "--nodes=2 --ntasks=8 --gres=gpu:3090:4 --cpus-per-gpu=4",
        ),
        (
            {"gres": "gpu:2080ti,tmp:5"},
            "--ntasks-per-node=1 --gres=gpu:2080ti,tmp:5 --cpus-per-gpu=4",
        ),
        ({"gres": "gpu:1", "sbatch_args": "--cpus-per-gpu=9"}, "--ntasks-per-node=1 --gres=gpu:1"),
        (
            {"workers": 8, "sbatch_args": "--gpus-per-node v100:4"},
            "--nodes=2 --ntasks=8 --cpus-per-gpu=4",
        ),
        ({"gres": "shard:1"}, "--gres=shard:1"),
        ({"gres": "mps:50"}, "--gres=mps:50"),
        ({"sbatch_args": "--gpus=1"}, ""),
        ({"sbatch_args": "-G1"}, ""),
        ({"sbatch_args": "-n 4"}, ""),
        (
            {"workers": 3, "time": "1.5h", "account": "x", "constraint": "a&b"},
            "--ntasks=3 --time=90 --account=x --constraint=a&b",
        ),
    ],
)
def test_what_a_job_asks_for(options, expected):
    assert shlex.split(launcher(**options).describe().partition("<<")[0]) == [
        *("sbatch", "--parsable", "--job-name=hvdnb"),
        *expected.split(),
        *("--output=/dev/null", "--no-requeue"),
        *shlex.split(options.get("sbatch_args", "")),
        "--export=ALL",
    ]


@given(st.lists(st.tuples(st.sampled_from(["", "a100:", "3090:", "1g.5gb:"]), st.integers(0, 16))))
def test_gpus_of_any_type_are_counted(kinds):
    resources = ["tmp:7", "gpumem:9", *(f"gpu:{kind}{count}" for kind, count in kinds)]
    assert count_gpus(",".join(resources)) == sum(count for _, count in kinds)


@pytest.mark.parametrize(
    ("given", "asked"),
    [("32G", "32G"), ("32gb", "32G"), ("32Gi", "32G"), (4000, "4000M"), (0, "0"), ("ALL", "0")],
)
def test_memory_is_written_as_slurm_reads_it(given, asked):
    spec = ClusterSpec.from_options({"mem": given})
    assert spec.mem == asked == ClusterSpec.from_options({"mem": spec.mem}).mem


@pytest.mark.parametrize("memory", [32, "lots", "-1G", "", "1,5G", "²"])
def test_memory_that_cannot_be_meant_is_refused(memory):
    with pytest.raises(UsageError, match=r"--mem: .* like 32G"):
        launcher(mem=memory)


def test_one_set_of_workers_is_no_array():
    with pytest.raises(UsageError, match="hvdnb export"):
        launcher(sbatch_args="-a 0-9").describe()


def test_a_prolog_is_told_from_a_running_job():
    assert read_status("7", "RUNNING|g1|5:00|Prolog").is_in_prolog
    assert not read_status("7", "RUNNING|g1|5:00|None").is_in_prolog


def test_each_nodes_gpus_are_read():
    nodes = (
        "   NumNodes=3\n     Nodes=g[08-09] CPU_IDs=0-7 Mem=9 GRES=gpu:a100:2(IDX:0,2),tmp:5\n"
        "     Nodes=h1 CPU_IDs=0 Mem=9 GRES=gpu:1(IDX:3)\n"
    )
    assert read_gpus(f"{nodes}   TresPerTask=gres/gpu=1\n") == {"g08": 2, "g09": 2, "h1": 1}


def test_a_job_is_followed_and_cancelled_on_its_own_cluster(tmp_path, monkeypatch):
    answers = {"sbatch": "4242;gpu", "squeue": "CLUSTER: gpu\nCANCELLED||0:00|None", "scancel": ""}
    for name, answer in answers.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >>"$0.calls"\necho "{answer}"\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    job = launcher(workers=1, sbatch_args="--clusters=gpu")
    monkeypatch.setattr(job, "_poll", lambda: None)  # It would outlive the stand-ins.
    job.start(Ticket("key", "login", {}))
    job.stop()
    assert (tmp_path / "scancel.calls").read_text() == "--clusters=gpu --quiet 4242\n"
    assert (tmp_path / "squeue.calls").read_text().startswith("--clusters=gpu --jobs=4242 ")
