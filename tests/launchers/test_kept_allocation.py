"""A Slurm job outlives its workers, so that a restart does not queue again."""

import sys

import pytest
from bed_support import Notebook
from support import eventually, long

pytestmark = pytest.mark.system

START = "%hvd start -N 2 -n 2 --framework none"
DIE = "%%hvd\nimport os\nif hvd.rank() == 1: os.kill(os.getpid(), 9)\nhvd.allgather_object(0)"
JOBS = "import os; hvd.allgather_object(os.environ['SLURM_JOB_ID'])"


def command(notebook, *words):
    state = f"XDG_STATE_HOME={notebook.variables['XDG_STATE_HOME']}"
    return notebook.hosts.run("login", "env", state, sys.executable, "-m", "hvdnb", *words)


def test_restarts_and_the_same_start_line_stay_in_the_job(notebook, slurm):
    notebook.ok(f"os.environ['OLD'] = 'old'\n{START}")
    (job,) = slurm.jobs()
    notebook.ok("%%hvd\nvariable = 1")
    notebook.ok("del os.environ['OLD']; os.environ['NEW'] = 'new'\n%hvd restart")
    found = "import os; 'variable' in dir(), os.environ.get('OLD'), os.environ.get('NEW')"
    assert notebook.on_workers(found) == [(False, None, "new")] * 2
    notebook.ok("del os.environ['NEW']")

    for again in ("%hvd restart", START, "%hvd recover"):
        error = notebook.run(DIE).error
        assert "Rank 1 on node2 was killed" in error and f"Slurm job {job} is kept for" in error
        assert f"Slurm job {job} is kept" in command(notebook, "list")
        assert "rank 1" in notebook.ok("%hvd logs --rank 1").text
        assert ("back" if "recover" in again else f"Slurm job {job}") in notebook.ok(again).text
        assert notebook.on_workers(JOBS) == [[job, job]] * 2 and slurm.jobs() == [job]
    notebook.assert_surroundings_arrive()


@pytest.mark.parametrize(
    "ending", ["%hvd stop", long("hvdnb stop"), "time", long("scancel"), long("other options")]
)
def test_a_job_without_workers_is_given_up(notebook, slurm, ending):
    notebook.ok(f"{START} --name idle --idle-timeout {'4s' if ending == 'time' else '1h'}")
    assert "is kept for" in notebook.run(DIE).error
    (job,) = slurm.jobs()
    if ending == "hvdnb stop":
        command(notebook, "stop", "idle")
    elif ending == "scancel":
        slurm.run("scancel", job)
    elif ending == "other options":
        notebook.ok("%hvd start -n 1 --framework none")
    elif ending == "%hvd stop":
        notebook.ok(ending)
    notebook.assert_nothing_is_left(15)
    if ending == "scancel":
        notebook.ok("%hvd restart")
        assert slurm.jobs() not in ([], [job])


def test_a_job_without_workers_goes_with_its_kernel(notebook, hosts, slurm):
    doomed = Notebook(hosts, slurm)
    try:
        doomed.ok(START)
        assert "is kept for" in doomed.run(DIE).error
        doomed.kill()
        assert eventually(lambda: not slurm.jobs(), 15)
    finally:
        doomed.close()
