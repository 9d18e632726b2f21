"""A real one-node Kubernetes on a host of its own, without DNS, operators or a registry."""

import json
import os
import secrets
import shlex
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from testbed.bare_root import CHECKOUT, MOUNTS
from testbed.daemon import SYSTEM_ENVIRONMENT
from testbed.hosts import ADDRESSES
from testbed.pod_image import IMAGE, write_image

HOST = "kube"
NAMESPACE = "course"
POD_NETWORK = "10.80.0.0/24"
_CGROUPS = Path("/sys/fs/cgroup")
_CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids")
_HIERARCHIES = (*_CONTROLLERS, "systemd")
_START_SECONDS = 240

_CONTAINERD_CONFIG = """\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
"""

# Kubernetes suggests this to all users.
_ASK_BEFORE_DELETING = {
    "apiVersion": "kubectl.config.k8s.io/v1beta1",
    "kind": "Preference",
    "defaults": [{"command": "delete", "options": [{"name": "interactive", "default": "true"}]}],
}

# Joining comes first, so that the new cgroup namespace has the bed's groups as its roots.
_ENTER = """
for group; do echo $$ >"$group/cgroup.procs"; done
cd "$FOLDER"
exec unshare --cgroup --mount --pid --fork --kill-child --mount-proc bash "$SCRIPT"
"""


def kubernetes_bin():
    """install.sh fills it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "hvdnb-testbed" / "kubernetes" / "bin"


def has_cgroups_v1():
    """Each controller in a hierarchy of its own, which is how the node's script mounts them."""
    return _own_cgroups().keys() >= set(_HIERARCHIES)


class Kubernetes:
    """`environment` lets kubectl on login act as a user who has only the shipped Role.

    That user's namespace enforces restricted Pod Security. There, `start_options` give pods that
    have this Python environment.
    """

    def __init__(self, hosts):
        self._hosts = hosts
        self._folder = hosts.folder / "kubernetes"
        self._claims = {f"mount-{number}": path for number, path in enumerate(MOUNTS)}
        self.volumes = [f"{claim}:{path}:ro" for claim, path in self._claims.items()]
        volumes = [word for volume in self.volumes for word in ("--volume", volume)]
        self.start_options = shlex.join(["--image", IMAGE, *volumes])
        self.environment = {
            "KUBECONFIG": str(self._folder / "notebook.json"),
            "KUBERC": str(self._folder / "kuberc.json"),
            "KUBECACHEDIR": str(self._folder / "cache"),
            "PATH": f"{self._folder / 'bin'}:{os.environ['PATH']}",
        }

    def __enter__(self):
        with ExitStack() as stack:
            groups = stack.enter_context(_child_cgroups())
            stack.enter_context(self._hosts.extra_host(HOST))
            self._write_files()
            route = ("ip", "route", "replace", POD_NETWORK, "via", ADDRESSES[HOST])
            self._hosts.run("login", *route, env=SYSTEM_ENVIRONMENT)
            node = self._hosts.start_daemon(
                HOST,
                "kubernetes",
                *("sh", "-euc", _ENTER, "sh", *groups),
                PATH=f"{kubernetes_bin()}:{SYSTEM_ENVIRONMENT['PATH']}",
                SCRIPT=str(Path(__file__).with_name("kubernetes_node.sh")),
                FOLDER=str(self._folder),
                HOME=str(self._folder),
                LOGS=str(self._hosts.logs),
                ADDRESS=ADDRESSES[HOST],
                CONTROLLERS=" ".join(_HIERARCHIES),
            )
            # The script starts the kubelet once the API server is ready.
            node.wait_until((self._hosts.logs / f"kubelet-{HOST}.log").exists, _START_SECONDS)
            self._furnish()
            node.wait_until(self._is_ready, _START_SECONDS)
            self._teardown = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._teardown.close()

    def kubectl(self, *args, input=None, **options):
        """As the administrator, in the user's namespace. A failure raises, unless check=False."""
        access = ["--kubeconfig", self._folder / "admin.json"]
        access += ["--cache-dir", self.environment["KUBECACHEDIR"]]
        options |= {"input": input} if input is not None else {}
        return self._hosts.run(HOST, kubernetes_bin() / "kubectl", *access, *args, **options)

    def leftovers(self):
        return self.kubectl("get", "jobs,pods,secrets", "--output=name").split()

    def add_claim(self, name, path, access):
        shared = {"accessModes": [access], "storageClassName": ""}
        size = {"storage": "1Gi"}
        volume = {
            "capacity": size,
            "hostPath": {"path": str(path)},
            "claimRef": {"namespace": NAMESPACE, "name": name},
        }
        request = {"resources": {"requests": size}, "volumeName": name}
        self._create(
            {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": shared | volume},
            {"kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": shared | request},
        )

    def _create(self, *objects):
        documents = [json.dumps({"apiVersion": "v1"} | fields) for fields in objects]
        self.kubectl("create", "--filename=-", input="\n".join(documents))

    def _is_ready(self):
        time.sleep(0.5)  # Each question costs a start of kubectl.
        kinds = "nodes,serviceaccounts,persistentvolumeclaims"
        words = self.kubectl("get", kinds, "--no-headers").split()
        is_bound = words.count("Bound") == len(MOUNTS)
        return is_bound and {"Ready", "serviceaccount/default"} <= set(words)

    def _furnish(self):
        level = {"pod-security.kubernetes.io/enforce": "restricted"}
        self._create({"kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": level}})
        for claim, path in self._claims.items():  # That level forbids a pod's own host paths.
            self.add_claim(claim, path, "ReadOnlyMany")
        self.kubectl("create", "--filename", CHECKOUT / "containers" / "role.yaml")
        self.kubectl("create", "rolebinding", "hvdnb", "--role=hvdnb", "--user=notebook")

    def _write_files(self):
        folder, address = self._folder, ADDRESSES[HOST]
        for name in ("bin", "cni"):
            (folder / name).mkdir(parents=True)
        (folder / "bin" / "kubectl").symlink_to(kubernetes_bin() / "kubectl")
        write_image(folder / "image.tar")
        self._hosts.run(
            HOST,
            *("openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048", "-subj", f"/CN={HOST}"),
            *("-addext", f"subjectAltName=IP:{address}"),
            *("-keyout", folder / "node.key", "-out", folder / "node.crt"),
        )
        admin, notebook = secrets.token_hex(16), secrets.token_hex(16)
        (folder / "tokens.csv").write_text(
            f"{admin},admin,1,system:masters\n{notebook},notebook,2\n"
        )
        (folder / "containerd.toml").write_text(
            _CONTAINERD_CONFIG.format(image=IMAGE, folder=folder)
        )
        ipam = {"type": "host-local", "subnet": POD_NETWORK, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": ipam}
        files = {
            "admin.json": self._kubeconfig(admin),
            "notebook.json": self._kubeconfig(notebook),
            "cni/pods.conflist": {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]},
            "kuberc.json": _ASK_BEFORE_DELETING,
            "kubelet.json": self._kubelet_config(),
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))

    def _kubeconfig(self, token):
        cluster = {
            "server": f"https://{ADDRESSES[HOST]}:6443",
            "certificate-authority": str(self._folder / "node.crt"),
        }
        context = {"cluster": "bed", "user": "bed", "namespace": NAMESPACE}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "bed",
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": "bed", "user": {"token": token}}],
            "contexts": [{"name": "bed", "context": context}],
        }

    def _kubelet_config(self):
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": ADDRESSES[HOST],
            "authentication": {
                "x509": {"clientCAFile": str(self._folder / "node.crt")},
                "webhook": {"enabled": False},
            },
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            # It leaves the machine's settings alone, and does not mind a full disk.
            "protectKernelDefaults": True,
            "makeIPTablesUtilChains": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            "volumePluginDir": "/run/flex",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
        }


def _own_cgroups():
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name.removeprefix("name="): path.lstrip("/") for _, name, path in rows}


@contextmanager
def _child_cgroups():
    """Under this process's own groups, so that its limits hold for the pods too."""
    own, name = _own_cgroups(), f"hvdnb-bed-{secrets.token_hex(4)}"
    groups = {kind: _CGROUPS / kind / own[kind] / name for kind in _HIERARCHIES}
    try:
        for group in groups.values():
            group.mkdir()
        for file in ("cpuset.cpus", "cpuset.mems"):
            (groups["cpuset"] / file).write_text((groups["cpuset"].parent / file).read_text())
        # By default the whole node would get the CPU time of one process.
        (groups["cpu"] / "cpu.shares").write_text("4096")
        yield list(groups.values())
    finally:
        give_up_at = time.monotonic() + 30
        while (
            left := [g for g in groups.values() if g.exists()]
        ) and time.monotonic() < give_up_at:
            for folder, _, _ in (entry for group in left for entry in os.walk(group, False)):
                with suppress(OSError):  # Its last process is still exiting.
                    os.rmdir(folder)
            time.sleep(0.05)
