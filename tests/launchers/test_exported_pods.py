"""Exported jobs in real pods, under restricted Pod Security. The cluster's DNS is a stand-in."""

import json
import shlex
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import yaml
from batch_support import (
    DATA,
    HOLDING_FIT,
    MODEL,
    SECONDS,
    assert_trained_as_one_process,
    export,
    saved_steps,
    write_notebook,
)
from support import eventually
from testbed import cluster_dns
from testbed.hosts import ADDRESSES
from testbed.kubernetes import NAMESPACE
from testbed.pod_image import SSH_USER

pytestmark = [pytest.mark.system, pytest.mark.timeout(2 * SECONDS)]

FIT = f"""%%hvd -i x,y -o w
{MODEL}
hvdnb.fit(model, x, y, epochs=2, batch_size=4, shuffle=False)
w = model.get_weights()[0]"""
HOSTS = "%%hvd\nimport os, socket\nprint('ran on', socket.gethostname(), os.environ['SET_BY_CELL'])"
SET = "import os\nos.environ['SET_BY_CELL'] = 'yes'"


class Site:
    """A volume that all pods can write to, and names for the pods of a headless Service."""

    def __init__(self, kubernetes, folder):
        self.kubernetes, self.kubectl, self.folder = kubernetes, kubernetes.kubectl, folder
        self.table = folder / "names.json"
        self.table.write_text("{}")

    def export(self, target, cells, *options, **pod):
        template = self.folder / "pod.json"
        dns = {"dnsPolicy": "None", "dnsConfig": {"nameservers": [ADDRESSES["login"]]}}
        containers = {"containers": [{"workingDir": "/work"}]}
        template.write_text(json.dumps({"spec": dns | containers | pod}))
        options += ("--pod-template", str(template), "--volume", f"{self.folder.name}:/work")
        options += ("--pod-cpus", "0.6") if target == "mpijob" else ("--pod-cpus", "0.9")
        options += tuple(shlex.split(self.kubernetes.start_options))
        return export(write_notebook(self.folder, *cells), target, *options).read_text()

    def items(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def pod(self, index):
        pods = (pod for pod in self.items("pods") if pod["spec"]["hostname"] == f"job-{index}")
        return next(pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] == "Running")

    def publish_names(self):
        names = {}
        for service in self.items("services"):
            for pod in self.items("pods"):
                is_chosen = service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
                is_named = pod["spec"].get("subdomain") == service["metadata"]["name"]
                if is_chosen and is_named and pod["status"]["phase"] == "Running":
                    name = f"{pod['spec']['hostname']}.{pod['spec']['subdomain']}"
                    names[name] = pod["status"]["podIP"]
        self.table.with_suffix(".new").write_text(json.dumps(names))
        self.table.with_suffix(".new").replace(self.table)

    def wait_for(self, condition):
        def is_met():
            time.sleep(1)  # Each question costs a start of kubectl.
            self.publish_names()
            return condition()

        assert eventually(is_met, SECONDS)

    def outcome(self):
        (job,) = self.items("jobs")
        return {c["type"] for c in job["status"].get("conditions", [])} & {"Complete", "Failed"}

    def logs(self):
        pods = (pod["metadata"]["name"] for pod in self.items("pods"))
        return "".join(self.kubectl("logs", pod, check=False) for pod in pods)

    @contextmanager
    def created(self, manifest):
        self.kubectl("create", "--validate=strict", "--filename=-", input=manifest)
        try:
            yield
        finally:
            print(self.logs())
            self.kubectl("delete", "--ignore-not-found", "--filename=-", input=manifest)
            assert eventually(lambda: not self.kubernetes.leftovers(), 60)


@pytest.fixture
def site(hosts, kubernetes):
    folder = hosts.shared / f"work-{time.monotonic_ns()}"
    folder.mkdir()
    folder.chmod(0o777)
    kubernetes.add_claim(folder.name, folder, "ReadWriteMany")
    site = Site(kubernetes, folder)
    command = (sys.executable, cluster_dns.__file__, ADDRESSES["login"], site.table)
    dns = hosts.start_daemon("login", "dns", *command)
    yield site
    dns.stop()


def test_a_job_trains_and_ends_all_its_pods(site):
    cells = SET, "%hvd start -n 2", DATA, HOSTS, FIT, "np.save('w.npy', w)"
    with site.created(site.export("job", cells)):
        site.wait_for(site.outcome)
        assert site.outcome() == {"Complete"}
        assert "ran on job-0 yes" in site.logs() and "ran on job-1 yes" in site.logs()
        assert [pod["status"]["phase"] for pod in site.items("pods")] == ["Succeeded"]
    assert_trained_as_one_process(site.folder, epochs=2)


@pytest.mark.long
@pytest.mark.parametrize("failing", ["1 / 0", "%%hvd -r 1\n1 / 0"])
def test_an_error_fails_the_job_and_is_not_tried_again(site, failing):
    cells = "%hvd start -n 2 --framework none", failing
    cells = cells if failing.startswith("%") else cells[::-1]
    with site.created(site.export("job", cells, "--max-restarts", "2")):
        site.wait_for(site.outcome)
        assert site.outcome() == {"Failed"} and site.logs().count("1 / 0") == 1


@pytest.mark.long
@pytest.mark.parametrize("index", [0, 1])
def test_a_lost_pod_is_replaced_and_the_script_runs_again(site, index):
    hold = """%%hvd
import os, time
is_first = not os.path.exists(f"began-{hvdnb.rank()}")
open(f"began-{hvdnb.rank()}", "a").write("x")
time.sleep(1000 * is_first)""".replace("hvdnb.rank()", "os.environ['RANK']")
    cells = "%hvd start -n 2 --framework none", hold
    with site.created(site.export("job", cells, "--max-restarts", "1")):
        site.wait_for(lambda: len(list(site.folder.glob("began-*"))) == 2)
        site.kubectl("delete", "pod", site.pod(index), "--grace-period=1")
        site.wait_for(site.outcome)
        assert site.outcome() == {"Complete"}
    assert [file.read_text() for file in site.folder.glob("began-*")] == ["xx", "xx"]


@pytest.mark.long
def test_a_deleted_job_saves_first_and_resumes(site):
    np.save(site.folder / "x.npy", np.random.default_rng(0).normal(size=(32, 3)).astype("float32"))
    data = "import numpy as np\nx = np.load('x.npy')\ny = x.sum(axis=1, keepdims=True)"
    manifest = site.export("job", ("%hvd start -n 2", data, f"%%hvd -i x,y\n{HOLDING_FIT}"))
    with site.created(manifest):
        site.wait_for((site.folder / "held").exists)
    assert saved_steps(site.folder) == [3]
    with site.created(manifest):
        site.wait_for(site.outcome)
    assert_trained_as_one_process(site.folder, epochs=2)


@pytest.mark.long
def test_an_mpijobs_pods_train(site):
    """This test stands in for the operator: it adds the keys and the hostfile, and makes pods."""
    cells = SET, "%hvd start -n 2", DATA, HOSTS, FIT, "np.save('w.npy', w)"
    manifest = site.export("mpijob", cells, securityContext={"runAsUser": SSH_USER})
    script, mpijob = yaml.safe_load_all(manifest)
    key = site.folder / "key"
    subprocess.run(["ssh-keygen", "-qN", "", "-t", "ecdsa", "-f", key], check=True)
    keys = {"id_rsa": key.read_text(), "authorized_keys": key.with_suffix(".pub").read_text()}
    hostfile = "job-0.job slots=1\njob-1.job slots=1\n"
    service = {"clusterIP": "None", "selector": {"job": "job"}}
    objects = [
        {"kind": "Secret", "metadata": {"name": "keys"}, "stringData": keys},
        {"kind": "ConfigMap", "metadata": {"name": "hosts"}, "data": {"hostfile": hostfile}},
        {"kind": "Service", "metadata": {"name": "job"}, "spec": service},
    ]
    launcher, worker = (part["template"] for part in mpijob["spec"]["mpiReplicaSpecs"].values())
    for template in (launcher, worker):
        template["spec"]["volumes"] += [
            {"name": "keys", "secret": {"secretName": "keys"}},
            {"name": "hosts", "configMap": {"name": "hosts"}},
        ]
        template["spec"]["containers"][0]["volumeMounts"] += [
            {"name": "keys", "mountPath": mpijob["spec"]["sshAuthMountPath"]},
            {"name": "hosts", "mountPath": "/etc/mpi"},
        ]
    # The launcher does not wait for the workers, so it meets names that are not known yet.
    for name, template in {"launcher": launcher, "job-0": worker, "job-1": worker}.items():
        metadata = {"name": name, "namespace": NAMESPACE, "labels": {"job": "job"}}
        own = {"hostname": name, "subdomain": "job", "restartPolicy": "Never"}
        own["terminationGracePeriodSeconds"] = 1
        objects.append({"kind": "Pod", "metadata": metadata, "spec": template["spec"] | own})

    def phase():
        return site.kubectl("get", "pod", "launcher", "--output=jsonpath={.status.phase}")

    with site.created(yaml.safe_dump_all([script, *({"apiVersion": "v1"} | o for o in objects)])):
        site.wait_for(lambda: phase() in ("Succeeded", "Failed"))
        assert phase() == "Succeeded" and "ran on job-1 yes" in site.logs()
    assert_trained_as_one_process(site.folder, epochs=2)
