"""Three hosts with real ssh servers, on a network that leads nowhere else."""

import subprocess
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from testbed.daemon import SYSTEM_ENVIRONMENT, Daemon
from testbed.namespaces import Namespaces

NODES = ("node1", "node2")
NAMES = ("login", *NODES)
ADDRESSES = {
    "login": "10.42.0.10",
    "node1": "10.42.0.1",
    "node2": "10.42.0.2",
    "node3": "10.42.0.3",  # nothing answers there
    "kube": "10.42.0.4",
}

_SWITCH = """
ip link add switch up type bridge
"""

_CABLE = """
ip link add "$name" up master switch type veth peer name eth0 netns "$pid"
"""

# Before the cable, so that it is listed first: the interface that a naive choice falls for.
_DECOY = """
ip link add docker0 up type bridge
ip address add 172.17.0.1/16 dev docker0
"""

_HOST = """
hostname "$name"
ip link set lo up
ip address add "$address/24" dev eth0
ip link set eth0 up
mount --bind "$etc/hosts" /etc/hosts
mount --bind "$etc/nsswitch.conf" /etc/nsswitch.conf
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd /run/cgroup
# A new /sys lists this host's interfaces, but covers the cgroups, which slurmd needs.
mount --rbind /sys/fs/cgroup /run/cgroup
mount -t sysfs sysfs /sys
mount --no-mtab --move /run/cgroup /sys/fs/cgroup
[ "$name" = login ] || mount -t tmpfs tmpfs "$hidden"
"""

_SSH_CONFIG = """\
IdentityFile "{etc}/user_key"
IdentitiesOnly yes
UserKnownHostsFile "{etc}/known_hosts"
BatchMode yes
"""

_SSHD_CONFIG = """\
HostKey "{etc}/host_key"
AuthorizedKeysFile "{etc}/user_key.pub"
AuthenticationMethods publickey
# The keys lie under a temporary folder that anybody may write to.
StrictModes no
# A nested bash skips ~/.bashrc, whose delays and PATH differ between contributors.
SetEnv SHLVL=1
"""


class Hosts:
    """`private` exists on login and for the caller only. `shared` is the same everywhere.

    So is the rest of the file system, except for /run and /dev/shm.
    """

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.shared = self.folder / "shared"
        self.private = self.folder / "local" / "private"
        self.logs = self.folder / "logs"
        self._etc = self.folder / "etc"
        self.ssh_args = ["-F", str(self._etc / "ssh_config")]
        self._hosts, self._sshd, self._daemons = {}, {}, []

    def __enter__(self):
        self._write_files()
        with ExitStack() as stack:
            stack.callback(self._stop_daemons)
            self._switch = stack.enter_context(closing(Namespaces()))
            _configure(self._switch, _SWITCH)
            for name in NAMES:
                self._hosts[name] = stack.enter_context(closing(Namespaces()))
                self._set_up(name)
                self.start_sshd(name)
            self._teardown = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._teardown.close()

    @contextmanager
    def extra_host(self, name):
        """A host without sshd. Whatever runs there ends with the block."""
        with closing(Namespaces()) as self._hosts[name]:
            try:
                self._set_up(name)
                yield
            finally:
                _configure(self._switch, 'ip link delete "$name" || true', name=name)
                del self._hosts[name]

    def command(self, name, *argv):
        """Runs on that host with the pid, working folder and environment it is started with."""
        return self._hosts[name].command(*argv)

    def run(self, name, *argv, **options):
        """The command's output. A failure raises, unless check=False."""
        return _output(self.command(name, *argv), **options)

    def processes(self, name):
        """What lives on that host, other than the bed's servers. An open ssh session counts."""
        own = {pid for daemon in self._daemons for pid in daemon.pids}
        found = []
        for pid in self._hosts[name].pids():
            if pid not in own:
                with suppress(psutil.NoSuchProcess):
                    found.append(psutil.Process(pid))
        return found

    def unplug(self, name):
        _configure(self._switch, 'ip link set "$name" down', name=name)

    def plug(self, name):
        _configure(self._switch, 'ip link set "$name" up', name=name)
        # An address lookup that failed meanwhile would fail the next connection too.
        for host in self._hosts.values():
            _configure(host, "ip neighbour flush dev eth0")

    def limit_rate(self, name, rate):
        """Of what that host sends, such as "1gbit"."""
        script = 'tc qdisc replace dev eth0 root tbf rate "$rate" burst 128kb latency 100ms'
        _configure(self._hosts[name], script, rate=rate)

    def lift_limit(self, name):
        _configure(self._hosts[name], "tc qdisc delete dev eth0 root || true")

    def start_sshd(self, name, cpus=None):
        """Replaces the one that runs, if any. Its sessions inherit `cpus` as their affinity."""
        self.stop_sshd(name)
        pin = ["taskset", "--cpu-list", ",".join(map(str, cpus))] if cpus else []
        sshd = ["/usr/sbin/sshd", "-D", "-e", "-f", self._etc / "sshd_config"]
        self._sshd[name] = self.start_daemon(name, "sshd", *pin, *sshd)
        self._sshd[name].wait_until(lambda: self.run(name, "ss", "-Hltn", "sport = 22", cwd="/"))

    def stop_sshd(self, name):
        """Refuses new connections. Open sessions go on."""
        if name in self._sshd:
            self._sshd.pop(name).stop()

    def start_daemon(self, name, title, *argv, **variables):
        """Starts a server that `processes` leaves out."""
        daemon = Daemon(self.command(name, *argv), self.logs / f"{title}-{name}.log", variables)
        self._daemons.append(daemon)
        return daemon

    def _stop_daemons(self):
        while self._daemons:
            self._daemons.pop().stop()

    def _set_up(self, name):
        host = self._hosts[name]
        _configure(host, _DECOY)
        _configure(self._switch, _CABLE, name=name, pid=host.pid)
        _configure(
            host,
            _HOST,
            name=name,
            address=ADDRESSES[name],
            etc=self._etc,
            hidden=self.private.parent,
        )

    def _write_files(self):
        for folder in (self.shared, self.private, self.logs, self._etc):
            folder.mkdir(parents=True, exist_ok=True)
        for key in (self._etc / "host_key", self._etc / "user_key"):
            if not key.exists():
                _output(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
        addresses = {"localhost": "127.0.0.1"} | ADDRESSES
        files = {
            "hosts": "".join(f"{address} {name}\n" for name, address in addresses.items()),
            # Without DNS an unknown name fails at once.
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "known_hosts": "* " + (self._etc / "host_key.pub").read_text(),
            "ssh_config": _SSH_CONFIG.format(etc=self._etc),
            "sshd_config": _SSHD_CONFIG.format(etc=self._etc),
        }
        for name, text in files.items():
            (self._etc / name).write_text(text)


def _configure(namespaces, script, **values):
    variables = SYSTEM_ENVIRONMENT | {name: str(value) for name, value in values.items()}
    _output(namespaces.command("sh", "-euc", script), env=variables, cwd="/")


def _output(command, **options):
    defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "check": True}
    if "input" not in options:
        # ssh and srun would swallow the caller's input.
        defaults["stdin"] = subprocess.DEVNULL
    try:
        return subprocess.run(command, **defaults | options).stdout
    except subprocess.CalledProcessError as error:
        error.add_note(f"{error.stdout or ''}{error.stderr or ''}")
        raise
