"""Real pods, of a user who has only the shipped Role, under restricted Pod Security."""

import json
import os
import signal
import sys
import threading

import pytest
from bed_support import AWKWARD, Notebook, assert_same_weights
from support import PATIENCE, eventually, long
from testbed.bare_root import CHECKOUT
from testbed.daemon import SYSTEM_ENVIRONMENT
from testbed.kubernetes import POD_NETWORK, kubernetes_bin
from testbed.pod_image import USER

pytestmark = [pytest.mark.system, pytest.mark.timeout(300 * PATIENCE)]

NOWHERE = "--node-selector disk=none"
ENDLESS_FIT = """%%hvd
class Announce(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if epoch == 0: print("under way", flush=True)
hvdnb.fit(model, x[:64], y[:64], epochs=10**6, callbacks=[Announce()], verbose=0)
"""


@pytest.fixture
def notebook(notebook, kubernetes):
    notebook.ok(f"earlier = dict(os.environ); os.environ.update({kubernetes.environment!r})")
    yield notebook
    notebook.ok("%hvd stop")
    notebook.ok("os.environ.clear(); os.environ.update(earlier)")
    assert_is_emptied(kubernetes)


@pytest.fixture
def start(kubernetes):
    return f"%hvd start {kubernetes.start_options}"


def assert_is_emptied(kubernetes, seconds=10):
    assert eventually(lambda: not kubernetes.leftovers(), seconds * PATIENCE), (
        kubernetes.leftovers()
    )


def the_job(kubernetes):
    (job,) = json.loads(kubernetes.kubectl("get", "jobs", "--output=json"))["items"]
    return job


def run_until(notebook, source, words, action):
    """Acts once, when the cell shows the words."""
    acting = threading.Thread(target=action)

    def watch(message):
        if message["msg_type"] != "execute_input" and words in str(message["content"]):
            acting.ident or acting.start()

    outcome = notebook.run(source, on_message=watch)
    assert acting.ident, outcome.error
    acting.join()
    return outcome


def test_the_quickstart_faults_a_deleted_pod_and_a_restart(
    local_weights, notebook, kubernetes, start
):
    line = f"{start} -n 2 --env FROM_THE_NOTEBOOK"
    assert_same_weights(notebook.quickstart(line), local_weights)
    job = the_job(kubernetes)
    name = job["metadata"]["name"]
    assert f"Kubernetes job {name}" in notebook.started
    assert "activeDeadlineSeconds" not in job["spec"]
    assert "$HOME" not in kubernetes.kubectl("get", "jobs,pods", "--output=json")
    found = notebook.on_workers(
        "import os, socket\n"
        "(socket.gethostname(), os.getuid(), hvdnb.__file__, os.environ['FROM_THE_NOTEBOOK'],\n"
        " {'KUBECONFIG', 'HVDNB_TICKET'} & set(os.environ), os.access(os.environ['HOME'], os.W_OK),\n"
        " os.sched_getaffinity(0), os.environ['TF_NUM_INTRAOP_THREADS'])"
    )
    package, cores = str(CHECKOUT / "hvdnb" / "__init__.py"), os.sched_getaffinity(0)
    assert found == [
        (f"{name}-{n}", USER, package, AWKWARD, set(), True, cores, "1") for n in (0, 1)
    ]
    notebook.assert_faults_are_survived()

    second = "--selector=batch.kubernetes.io/job-completion-index=1"
    lost = run_until(
        notebook, ENDLESS_FIT, "under way", lambda: kubernetes.kubectl("delete", "pods", second)
    )
    assert f"Pod {name}-1 (rank 1) was deleted" in lost.error
    notebook.ok("%hvd recover")
    assert notebook.on_workers("float(hvd.allreduce(1.0 + r, op=hvd.Sum))") == [3, 3]
    first, second = notebook.on_workers("model.get_weights()")
    assert_same_weights(first, second)


@pytest.mark.parametrize(
    ("options", "template", "words"),
    [
        (
            f"{NOWHERE} --connect-timeout 1s",
            "",
            ["fits no node", "didn't match", "--node-selector"],
        ),
        ("--image 127.0.0.1:1/none:1", "", ["cannot pull 127.0.0.1:1/none:1", "imagePullSecrets"]),
        ("--namespace default", "", ["cannot create resource", "role.yaml"]),
        ("--pod-memory 16Mi", "", ["(rank 0)", "ran out of memory", "Raise --pod-memory"]),
        ("", "spec: {nodeSelecter: {a: b}}", ["spec.nodeSelecter", "Correct --pod-template"]),
        ("", "spec: {hostPID: true}", ["violates PodSecurity", "hostPID", "--pod-template"]),
        long("--python /no/python", "", ["cannot start", "/no/python", "--python names"]),
        long("--pod-gpus 1 --connect-timeout 1s", "", ["Insufficient nvidia.com/gpu"]),
        long("--volume typo:/data --connect-timeout 1s", "", ['"typo" not found', "--volume"]),
        long(
            "",
            "spec: {containers: [{env: [{name: PYTHONPATH, value: ''}, {name: PATH, value: BASE/bin}]}]}",
            ["No module named 'hvdnb'", "The image needs hvdnb"],
        ),
        long(
            "--connect-timeout 2s",
            "spec: {volumes: [{name: a, configMap: {name: typo}}], containers: [{volumeMounts: [{name: a, mountPath: /a}]}]}",
            ['configmap "typo" not found', "--pod-template"],
        ),
        long(
            "",
            "spec: {initContainers: [{name: a, image: 'localhost/bare:1', command: [sh, -c, 'echo no data; exit 3'], securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}]}",
            ["ended with status 3", "no data"],
        ),
    ],
)
def test_a_start_that_cannot_work_says_why(notebook, start, options, template, words):
    if template:
        (notebook.folder / "pod.yaml").write_text(template.replace("BASE", sys.base_prefix))
        options += " --pod-template pod.yaml"
    error = notebook.run(f"{start} {options}").error
    assert all(word in error for word in words), error


def test_waiting_pods_are_shown_and_an_interrupt_removes_them(notebook, start):
    line = f"{start} -n 2 {NOWHERE} --connect-timeout 10m"
    outcome = run_until(notebook, line, "2 Unschedulable", notebook.manager.interrupt_kernel)
    assert "given up" in outcome.error


@pytest.mark.long
def test_a_pod_that_cannot_reach_the_notebook_says_so(notebook, hosts, start):
    rule = ("to", POD_NETWORK, "blackhole")
    hosts.run("login", "ip", "rule", "add", *rule, env=SYSTEM_ENVIRONMENT)
    try:
        error = notebook.run(start).error
    finally:
        hosts.run("login", "ip", "rule", "delete", *rule, env=SYSTEM_ENVIRONMENT)
    assert "cannot connect to the notebook's host" in error and "NetworkPolicy" in error


@pytest.mark.long
def test_a_full_quota_is_named_also_through_oc(notebook, kubernetes, start, tmp_path):
    (tmp_path / "oc").symlink_to(kubernetes_bin() / "kubectl")
    notebook.ok("os.environ['PATH'] = '/nowhere'")
    assert "Neither kubectl nor oc" in notebook.run(start).error
    notebook.ok(f"os.environ['PATH'] = {str(tmp_path)!r}")
    kubernetes.kubectl("create", "quota", "small", "--hard=requests.cpu=500m")
    try:
        assert eventually(lambda: "0/500m" in kubernetes.kubectl("get", "quota"), 30 * PATIENCE)
        error = notebook.run(f"{start} --connect-timeout 1s").error
    finally:
        kubernetes.kubectl("delete", "quota", "small")
    assert "exceeded quota: small" in error and "Ask for less" in error


@pytest.mark.long
def test_a_slow_pod_outlasts_the_connect_timeout_and_a_greedy_rank_is_named(notebook, start):
    (notebook.folder / "pod.yaml").write_text(
        "spec:\n  initContainers:\n  - {name: slow, image: 'localhost/bare:1', command: [sleep, '25'],\n"
        "     securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}}"
    )
    options = "--per-node 2 --pod-cpus 2 --pod-memory 2Gi --connect-timeout 15s"
    notebook.ok(f"{start} {options} --pod-template pod.yaml")
    assert notebook.on_workers("hvd.local_size()") == [2, 2]
    error = notebook.run("%%hvd\nif hvd.rank() == 1: heap = b'x' * 3 * 1024**3").error
    assert "Rank 1" in error and "at its limit of 2Gi" in error and "--pod-memory" in error


@pytest.mark.long
@pytest.mark.parametrize("victim", ["kernel", "coordinator"])
def test_running_pods_go_with_a_killed(victim, hosts, slurm, kubernetes, start):
    doomed = Notebook(hosts, slurm, **kubernetes.environment)
    try:
        doomed.ok(start)
        doomed.ok("%%hvd --background\nsum(range(10**14))")
        assert eventually(lambda: "activeDeadlineSeconds" not in the_job(kubernetes)["spec"], 30)
        doomed.kill() if victim == "kernel" else kill_coordinator(hosts)
        assert_is_emptied(kubernetes, 20 if victim == "kernel" else 90)
    finally:
        doomed.close()


@pytest.mark.long
def test_waiting_pods_go_at_the_deadline_of_a_killed_coordinator(
    notebook, hosts, kubernetes, start
):
    line = f"{start} {NOWHERE} --connect-timeout 10m"
    assert (
        "coordinator"
        in run_until(notebook, line, "Unschedulable", lambda: kill_coordinator(hosts)).error
    )
    job = the_job(kubernetes)
    assert 300 <= job["spec"]["activeDeadlineSeconds"] < 400
    sooner = json.dumps({"spec": {"activeDeadlineSeconds": 1}})
    kubernetes.kubectl("patch", "job", job["metadata"]["name"], "--type=merge", "--patch", sooner)
    assert_is_emptied(kubernetes, 90)


def kill_coordinator(hosts):
    (coordinator,) = [p for p in hosts.processes("login") if "hvdnb.coordinator" in p.cmdline()]
    coordinator.send_signal(signal.SIGKILL)


def test_files_and_variables_reach_a_pod_that_cannot_make_the_notebooks_folder(notebook, start):
    notebook.ok("%env SET_BEFORE=yes")
    notebook.ok(f"{start} --framework none --sync beside.py")
    cell = (
        "import beside, os\nbeside.VALUE, os.listdir().count('beside.py'), os.environ['SET_BEFORE']"
    )
    assert notebook.on_workers(cell) == [(7, 1, "yes")]
