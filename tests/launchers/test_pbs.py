"""The PBS launcher, with stand-ins for PBS's commands and real workers on the test bed's nodes."""

import threading
import time
from pathlib import Path

import pytest
import stand_in_pbs
from support import eventually

from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.preview import dry_run
from hvdnb.errors import EndReason, UsageError
from hvdnb.launchers.choice import choose_launcher
from hvdnb.launchers.pbs import commands, request

SUM = "from mpi4py import MPI; MPI.COMM_WORLD.allreduce(hvd.rank() + 1)"
QSTAT = """Job Id: 81.pbs01
    Job_Name = hvdnb
    job_state = R
    exec_host = gpu-a.example.org/0*4+gpu-a.example.org/1*4+gpu-b.exa
\tmple.org/0
    Resource_List.walltime = 48:00:30
    stime = Wed Mar  4 09:05:00 2026
"""


def spec(**options):
    return ClusterSpec.from_options(options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["select=1:ncpus=1", "place=scatter"]),
        ({"workers": 6, "threads": 4}, ["select=6:ncpus=4"]),
        ({"workers": 5, "nodes": 2}, ["select=2:ncpus=3", "place=scatter"]),
        ({"workers": 8, "ngpus": 4, "chunk": "mem=9gb"}, ["select=2:ncpus=4:ngpus=4:mem=9gb", "place=scatter"]),
        ({"workers": 1, "time": "2-1:30"}, ["select=1:ncpus=1", "walltime=49:30:00"]),
        ({"workers": 1, "time": "90m"}, ["select=1:ncpus=1", "walltime=01:30:00"]),
    ],
)  # fmt: skip
def test_the_request(options, expected):
    lines = request.directives(spec(launcher="pbs", **options))
    assert [line[3:] for line in lines if line.startswith("-l ")] == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"queue": "q", "partition": "p"}, "--partition is for Slurm, and --queue for PBS"),
        ({"launcher": "slurm", "ngpus": 1}, "--ngpus needs --launcher pbs"),
        ({"chunk": "ncpus=4"}, "Use --threads"),
        ({"chunk": "mem=1gb\n#PBS -V"}, "not a list of resources"),
        ({"qsub_args": "-I"}, "cannot be interactive"),
        ({"queue": "q", "gpus": "0"}, "--ngpus N"),
    ],
)
def test_what_pbs_cannot_do_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        choose_launcher(spec(**options), Path()).assumed_hosts()


@pytest.mark.parametrize(
    ("options", "threads"), [({}, [1]), ({"workers": 3, "threads": 2}, [2, 2, 2])]
)
def test_a_dry_run_has_the_cpus_that_it_asks_for(options, threads):
    placements, _ = dry_run(spec(launcher="pbs", **options), Path("/folder"))
    assert [placement.threads for placement in placements] == threads


def test_a_profile_for_pbs_takes_the_options_that_slurm_has_too():
    merged = ClusterSpec.from_options({"queue": "q", "time": "5"}, {"nodes": 2})
    assert (merged.queue, merged.nodes, merged.possible_launchers()) == ("q", 2, ["pbs"])
    merged = ClusterSpec.from_options({"queue": "q", "time": "5"}, {"partition": "p"})
    assert (merged.queue, merged.time, merged.possible_launchers()) == (None, "5", ["slurm"])


def test_qstat_is_read_across_its_folded_lines():
    found = commands.read_attributes(QSTAT)
    status = commands.read_status("81.pbs01", found)
    assert [(host.name, host.tasks) for host in status.hosts] == [("gpu-a", 2), ("gpu-b", 1)]
    assert commands.cpus_by_host(found) == {"gpu-a": 8, "gpu-b": 1}
    assert status.ends_at == time.mktime((2026, 3, 4, 9, 5, 0, 0, 0, -1)) + 48 * 3600 + 30


@pytest.mark.parametrize(
    ("status", "reason"),
    [("-29", EndReason.TIME_LIMIT), ("271", EndReason.CANCELLED), ("-27", EndReason.EVICTED), ("0", None)],
)  # fmt: skip
def test_the_exit_status_says_why_a_job_ended(status, reason):
    ending = commands.read_status("1", {"job_state": "F", "Exit_status": status}).ending
    assert (ending and ending.reason) == reason


@pytest.mark.system
def test_a_new_job_serves_a_restart_and_ends_at_its_time_limit(pbs):
    shown = pbs.ok("%hvd start --queue workq -N 2 --time 30m --framework none").text
    (job,) = pbs.jobs()
    assert f"PBS job {job.name}, 29 min left" in shown
    pbs.assert_surroundings_arrive()
    assert "HVDNB_TICKET" not in (job / "script").read_text()
    pbs.ok("%hvd restart")
    assert pbs.jobs() == [job] and pbs.on_workers(SUM) == [3, 3]
    stand_in_pbs.end(job, -29)
    error = pbs.run("%%hvd\nimport time; time.sleep(100)").error
    assert f"PBS job {job.name} reached its time limit" in error


def give_up_when_queued(pbs):
    def reason_is_known():
        states = Path(pbs.variables["XDG_STATE_HOME"]).glob("hvdnb/clusters/*/state.json")
        return any("is queued" in file.read_text() for file in set(states) - earlier)

    def interrupt():
        eventually(reason_is_known, 30)
        time.sleep(1)  # For the notebook to show it.
        pbs.manager.interrupt_kernel()

    earlier = set(Path(pbs.variables["XDG_STATE_HOME"]).glob("hvdnb/clusters/*/state.json"))
    threading.Thread(target=interrupt).start()
    return pbs.run("%hvd start --queue closed --framework none")


@pytest.mark.system
def test_a_queued_job_shows_its_reason_and_a_refused_one_its_words(pbs):
    outcome = give_up_when_queued(pbs)
    assert "is queued (Not Running: Queue not started.)" in str(outcome.timed)
    assert "given up" in outcome.error and not pbs.jobs()
    assert "qsub: Unknown queue" in pbs.run("%hvd start --queue nope --framework none").error
    error = pbs.run("%hvd start --launcher pbs --python /no/python --framework none").error
    assert "ended as finished" in error and "/no/python" in error


@pytest.mark.system
def test_a_job_that_cannot_be_deleted_is_named(pbs, hosts):
    (down := hosts.shared / "pbs" / "down").touch()
    try:
        outcome = give_up_when_queued(pbs)
    finally:
        down.unlink()
    (job,) = pbs.jobs()
    stand_in_pbs.update(job, job_state="F")
    assert "may be left" in outcome.error and f"`qdel {job.name}`" in outcome.text


@pytest.mark.system
def test_inside_a_job(pbs, hosts):
    nodes = hosts.shared / "nodes"
    nodes.write_text("node1.example.org\nnode1.example.org\nnode2.example.org\n")
    job = {"PBS_JOBID": "99.server", "PBS_NODEFILE": str(nodes), "PBS_ENVIRONMENT": "PBS_BATCH"}
    pbs.ok(f"os.environ.update({job})")
    try:
        pbs.ok("%hvd start --framework none")
        pbs.assert_surroundings_arrive(["node1", "node1", "node2"])
        assert pbs.on_workers(SUM) == [6, 6, 6] and not pbs.jobs()
    finally:
        pbs.ok(f"for name in {list(job)}: del os.environ[name]")
