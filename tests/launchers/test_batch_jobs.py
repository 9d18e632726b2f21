"""Exported jobs on the real Slurm, and against the real Kubernetes API server."""

import os
import shlex
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
from batch_support import (
    DATA,
    HOLDING_FIT,
    HVDNB,
    MODEL,
    SECONDS,
    assert_trained_as_one_process,
    export,
    finished,
    saved_steps,
    started,
    write_notebook,
)
from bed_support import AWKWARD, QUICKSTART, assert_same_weights
from sandbox import require
from support import eventually
from testbed.apptainer import apptainer_bin
from testbed.hosts import NODES

pytestmark = pytest.mark.system


@pytest.fixture
def folder(hosts, request):
    path = hosts.shared / f"{request.node.name} {AWKWARD}"
    path.mkdir()
    return path


@contextmanager
def submitted(slurm, hosts, file):
    log = hosts.shared / "batch.log"
    job = slurm.run("sbatch", "--parsable", f"--output={log}", file).strip()
    try:
        yield job
        assert eventually(lambda: not slurm.jobs(), SECONDS)
        assert eventually(lambda: not any(map(hosts.processes, NODES)), 30)
    finally:
        print(log.read_text())
        slurm.run("scancel", job, check=False)


@pytest.mark.long
def test_the_sbatch_file_gives_the_notebooks_weights(hosts, slurm, folder, local_weights):
    cells = [cell for cell in nbformat.read(QUICKSTART, 4).cells if cell.cell_type == "code"]
    keep = "%%hvd -r 1 -o weights\nimport socket\nweights = [socket.gethostname(), *model.get_weights()]"
    # The model stays where it is, which spares the job's own process TensorFlow.
    cells[3].source = cells[3].source.replace("-o model,history,scores", "")
    save = "import numpy\nnumpy.savez('weights.npz', *weights)"
    file = export(write_notebook(folder, *cells[:4], keep, save), "sbatch", "-N", "2")
    with submitted(slurm, hosts, file) as job:
        pass
    assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", job)
    host, *weights = np.load(folder / "weights.npz").values()
    assert host == NODES[1]
    assert_same_weights(weights, local_weights)


@pytest.mark.long
@pytest.mark.parametrize("ending", ["scancel", "time limit", "warning"])
def test_a_job_that_slurm_ends_saves_first(hosts, slurm, folder, ending):
    nodes = 1 if ending == "time limit" else 2
    cells = f"%hvd start -N {nodes} -n 2 --env SLOW_STEP=3", DATA, f"%%hvd -i x,y\n{HOLDING_FIT}"
    with submitted(slurm, hosts, export(write_notebook(folder, *cells), "sbatch")) as job:
        assert eventually((folder / "held").exists, SECONDS)
        if ending == "time limit":
            slurm.expire(job)
        elif ending == "warning":
            slurm.run("scancel", "--batch", "--signal=TERM", job)
        else:
            slurm.run("scancel", job)
            # The bed's Slurm misses the coordinator's tree, which one with cgroups signals too.
            for process in hosts.processes(NODES[0]):
                with suppress(psutil.Error):
                    if process.name() != "slurmstepd":
                        process.terminate()
    assert saved_steps(folder) == [3]


@pytest.mark.long
@pytest.mark.timeout(2 * SECONDS)
def test_the_script_under_srun_saves_at_scancel_and_resumes(hosts, slurm, folder):
    data = "import numpy as np\nx = np.load('x.npy')\ny = x.sum(axis=1, keepdims=True)"
    np.save(folder / "x.npy", np.random.default_rng(0).normal(size=(32, 3)).astype("float32"))
    cells = "%hvd start -n 2", data, f"%%hvd -i x,y\n{HOLDING_FIT}"
    script = export(write_notebook(folder, *cells), "script")

    def srun(mpi):
        return hosts.command("login", "srun", "-N2", "-n2", f"--mpi={mpi}", sys.executable, script)

    status, log = finished(srun("none"), folder, **slurm.environment)
    assert status and "2 processes were started, but MPI's world has 1" in log
    with started(srun("pmix"), folder, **slurm.environment) as first:
        try:
            assert eventually(lambda: (folder / "held").exists() or first.poll(), SECONDS)
        finally:
            slurm.run("scancel", *slurm.jobs(), check=False)
        assert first.wait(SECONDS) and saved_steps(folder) == [3], first.log.read_text()
    status, log = finished(srun("pmix"), folder, **slurm.environment)
    assert status == 0, log
    assert_trained_as_one_process(folder, epochs=2)


@pytest.mark.long
def test_a_run_from_the_login_node_names_the_cancelled_job(hosts, slurm, folder):
    (folder / "a.py").write_text(f"import hvdnb, horovod.keras as hvd\n{DATA}\n{HOLDING_FIT}")
    command = hosts.command(
        "login", *HVDNB, "run", "-N", "1", "-n", "2", "--max-restarts", "1", "a.py"
    )
    with started(command, folder, **slurm.environment) as run:
        assert eventually(lambda: (folder / "held").exists() or run.poll(), SECONDS)
        slurm.run("scancel", *slurm.jobs())
        status, log = run.wait(SECONDS), run.log.read_text()
    assert status == 1 and "was cancelled" in log and "restart" not in log, log
    assert saved_steps(folder) == [3] and not slurm.jobs()


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["ssh", "apptainer", "kubernetes"])
def test_a_notebook_runs_as_a_job_on(launcher, hosts, ssh, folder, request):
    options, variables = f"-H node1,node2 {ssh}", {}
    if launcher == "apptainer":
        image = shlex.quote(str(request.getfixturevalue("image")))
        options += (
            f" --container {image} --container-args=--userns --mount {shlex.quote(sys.prefix)}"
        )
        variables = {"PATH": f"{os.environ['PATH']}:{apptainer_bin()}"}
    elif launcher == "kubernetes":
        kubernetes = request.getfixturevalue("kubernetes")
        options, variables = kubernetes.start_options, kubernetes.environment
    fit = "hvdnb.fit(model, x, y, batch_size=4, shuffle=False)\nw = model.get_weights()[0]"
    cells = [DATA, f"%%hvd -i x,y -o w\n{MODEL}\n{fit}", "np.save('w.npy', w)"]
    notebook = write_notebook(folder, "%load_ext hvdnb\n%hvd start -n 2", *cells)
    command = hosts.command("login", *HVDNB, "run", notebook, *shlex.split(options))
    status, log = finished(command, folder, **variables)
    assert status == 0 and ("hvd-" if launcher == "kubernetes" else "node2") in log, log
    assert_trained_as_one_process(folder, epochs=1)
    assert eventually(lambda: not any(map(hosts.processes, NODES)), 10)
    assert launcher != "kubernetes" or eventually(lambda: not kubernetes.leftovers(), 30)


def test_each_task_of_an_array_sees_its_number_on_all_nodes(hosts, slurm, folder):
    cell = "%%hvd\nopen(f\"{os.environ['SLURM_ARRAY_TASK_ID']}-{os.environ['RANK']}.seen\", 'w').close()"
    notebook = write_notebook(
        folder, "%hvd start -N 2 -n 2 --framework none", "%%hvd\nimport os", cell
    )
    with submitted(slurm, hosts, export(notebook, "sbatch", "--sbatch-args=--array=3,5")):
        pass
    assert sorted(file.stem for file in folder.glob("*.seen")) == ["3-0", "3-1", "5-0", "5-1"]


def test_in_an_interactive_step_a_script_follows_its_start_line(hosts, slurm, folder):
    cell = "%%hvd -r 1\nimport os\nprint('one of', os.environ['WORLD_SIZE'])"
    script = export(write_notebook(folder, "%hvd start -n 2 --framework none", cell), "script")
    command = hosts.command("login", "srun", "-n1", "-c2", sys.executable, script)
    status, log = finished(command, folder, **slurm.environment)
    assert status == 0 and "one of 2" in log, log


@pytest.fixture(scope="session")
def definitions():
    """Kubeflow's CustomResourceDefinitions, which are not part of this project."""
    named = os.environ.get("HVDNB_CRDS")
    files = sorted(Path(named).glob("kubeflow.org_*.yaml")) if named else []
    require(files, "Kubeflow's definitions, in the folder that HVDNB_CRDS names")
    return files


@pytest.mark.long  # CI cannot install the definitions.
def test_manifests_pass_strict_validation(definitions, kubernetes, tmp_path):
    for file in definitions:
        kubernetes.kubectl("apply", "--server-side", "-f", "-", input=file.read_text())
    kubernetes.kubectl("wait", "--for=condition=Established", "--timeout=120s", "crd", "--all")
    notebook = write_notebook(tmp_path, "%hvd start -n 2 --strategy tf", "%%hvd\nprint('é')")
    options = ["--image", "example.invalid/hvdnb:1", "--pod-memory", "2Gi", "--pod-gpus", "1"]
    options += ["--volume", "data:/data", "--node-selector", "disk=ssd", "--env", f"A={AWKWARD}"]
    check = ["create", "--namespace=default", "--dry-run=server", "--validate=strict", "-f", "-"]
    for target in ("mpijob", "tfjob"):
        manifest = export(notebook, target, *options).read_text()
        assert f"{target}.kubeflow.org/job created" in kubernetes.kubectl(*check, input=manifest)
        misspelt = manifest.replace("restartPolicy", "restartRule")
        assert f"{target}.kubeflow.org" not in kubernetes.kubectl(
            *check, input=misspelt, check=False
        )
