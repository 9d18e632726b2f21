"""Stands in for qsub, qstat, qdel and pbsdsh, as OpenPBS's manual pages describe them.

It runs under any of those names. Jobs are folders in $FAKE_PBS, and tasks go by ssh to the test
bed's nodes. As in PBS, neither a job nor a task inherits its caller's variables.
"""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

NODES = ("node1", "node2")
ROOT = Path(os.environ.get("FAKE_PBS", ""))


def install(folder, ssh_args):
    """Returns the variables with which a notebook finds the commands."""
    (folder / "bin").mkdir(parents=True)
    (folder / "ssh_args").write_text(json.dumps(ssh_args))
    for name in ("qsub", "qstat", "qdel", "pbsdsh"):
        command = shlex.join([sys.executable, "-IS", __file__, name])
        text = f'#!/bin/sh\nFAKE_PBS={shlex.quote(str(folder))} exec {command} "$@"\n'
        (folder / "bin" / name).write_text(text)
        (folder / "bin" / name).chmod(0o755)
    return {"PATH": f"{os.environ['PATH']}:{folder / 'bin'}"}


def read(job):
    return json.loads((job / "attributes").read_text())


def update(job, **attributes):
    known = read(job) if (job / "attributes").exists() else {}
    draft = job / f"draft.{os.getpid()}"
    draft.write_text(json.dumps(known | attributes))
    draft.replace(job / "attributes")


def unfinished(folder):
    return [job for job in sorted(folder.glob("*.server")) if read(job)["job_state"] != "F"]


def end(job, status):
    """PBS signals the job's processes, and says why once they have gone."""
    update(job, job_state="E", Exit_status=status)
    if group := read(job).get("session_id"):
        with suppress(ProcessLookupError):
            os.killpg(group, signal.SIGTERM)
    update(job, job_state="F")


def fail(text, status=1):
    print(text, file=sys.stderr)
    sys.exit(status)


def qsub(*arguments):
    script = sys.stdin.read()
    words = [w for line in re.findall(r"(?m)^#PBS (.*)", script) for w in shlex.split(line)]
    options = {}
    for flag, value in zip(*[iter([*words, *arguments])] * 2, strict=True):
        if flag not in ("-N", "-l", "-q", "-A", "-r", "-S", "-j", "-o"):
            fail(f"qsub: invalid option -- '{flag[1:]}'", 2)
        options.update([value.split("=", 1)] if flag == "-l" else [(flag, value)])
    if options.get("-q", "workq") not in ("workq", "closed"):
        fail("qsub: Unknown queue", 170)
    job = ROOT / f"{len(list(ROOT.glob('*.server'))) + 1}.server"
    job.mkdir()
    (job / "script").write_text(script)
    update(job, job_state="Q", comment="Not Running: Queue not started.")
    if options.get("-q") != "closed":
        _run(job, options)
    print(job.name)


def _run(job, options):
    count, cpus = re.match(r"(\d+):ncpus=(\d+)", options["select"]).groups()
    hosts = [NODES[chunk % len(NODES)] for chunk in range(int(count))]
    (job / "nodes").write_text("".join(f"{host}.example.org\n" for host in hosts))
    variables = {
        "PATH": f"/usr/bin:/bin:{ROOT / 'bin'}",
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "PBS_JOBID": job.name,
        "PBS_NODEFILE": str(job / "nodes"),
    }
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    run = [sys.executable, "-IS", __file__, "mom", job]
    mom = subprocess.Popen(run, env=variables, start_new_session=True, **quiet)
    attributes = {"Resource_List.walltime": options["walltime"]} if "walltime" in options else {}
    exec_host = "+".join(f"{host}/0*{cpus}" for host in hosts)
    update(job, job_state="R", exec_host=exec_host, stime=time.ctime(), **attributes)
    update(job, session_id=mom.pid)


def mom(job):
    status = subprocess.call(["/bin/bash", Path(job, "script")])
    update(Path(job), job_state="F", Exit_status=status)


def _find(command, name):
    if not (ROOT / name).is_dir():
        fail(f"{command}: Unknown Job Id {name}", 153)
    return ROOT / name


def qstat(*arguments):
    name = arguments[-1]
    attributes = read(_find("qstat", name))
    if attributes["job_state"] == "F" and "-x" not in arguments:
        fail(
            f"qstat: {name} Job has finished, use -x or -H to obtain historical job information", 35
        )
    print(f"Job Id: {name}")
    for key, value in attributes.items():
        print("\n\t".join(textwrap.wrap(f"    {key} = {value}", 30, drop_whitespace=False)))


def qdel(name):
    if (ROOT / "down").exists():
        fail("qdel: cannot connect to server pbs01 (errno=15010)", 255)
    job = _find("qdel", name)
    if (state := read(job)["job_state"]) == "F":
        fail(f"qdel: Job has finished {name}", 35)
    if state == "Q":
        update(job, job_state="F")
    else:
        end(job, 271)


def pbsdsh(flag, line, dashes, *command):
    assert (flag, dashes) == ("-n", "--") and "PBS_ENVIRONMENT" in os.environ
    host = Path(os.environ["PBS_NODEFILE"]).read_text().split()[int(line)].partition(".")[0]
    own = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("PBS_")]
    ssh = ["ssh", *json.loads((ROOT / "ssh_args").read_text()), host]
    task = shlex.join(["exec", "env", *own, *command])
    # With a terminal, the task gets a signal when this process is ended.
    ssh[1:1] = ["-tt"]
    if status := subprocess.call([*ssh, task], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
        print(f"pbsdsh: task 0x00000002 exit status {status}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
