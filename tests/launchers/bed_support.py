"""A notebook on the test bed's login node, and the checks that every launcher has to pass."""

import os
import pickle
import shlex
from pathlib import Path

import nbformat
import numpy as np
from support import Kernel, eventually
from testbed.apptainer import apptainer_bin
from testbed.hosts import NODES

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "01_quickstart.ipynb"
AWKWARD = """it's "a" $HOME; `x`, 100%"""


def host_folders():
    return set(Path("/tmp").glob("hvdnb-*/workers.json"))


def container_options(image, *more):
    words = ["--container", image, "--container-args", " ".join(["--userns", *more])]
    return shlex.join(map(str, words))


class Notebook(Kernel):
    def __init__(self, hosts, slurm, prefix=(), **variables):
        self.hosts, self.slurm, self._earlier_folders = hosts, slurm, host_folders()
        self.folder = hosts.shared / AWKWARD
        self.scratch = hosts.shared / "scratch"
        for folder in (self.folder, self.scratch):
            folder.mkdir(exist_ok=True)
        (self.folder / "beside.py").write_text("VALUE = 7\n")
        defaults = slurm.environment | {
            "XDG_STATE_HOME": str(hosts.private / AWKWARD),
            "PATH": f"{os.environ['PATH']}:{apptainer_bin()}",
            "FROM_THE_NOTEBOOK": AWKWARD,
        }
        self.variables = defaults | variables
        super().__init__(self.folder, hosts.command("login", *prefix), **self.variables)
        self.ok("import hvdnb, os")

    def result(self, expression):
        path = self.scratch / "result"
        self.ok(
            f"import pickle, pathlib; pathlib.Path({str(path)!r}).write_bytes(pickle.dumps({expression}))"
        )
        return pickle.loads(path.read_bytes())

    def on_workers(self, source):
        return self.result(f"hvdnb.current().run({source!r})")

    def quickstart(self, start_line):
        """Runs its cells with another start line, up to the plots. Returns the weights."""
        cells = [c.source for c in nbformat.read(QUICKSTART, 4).cells if c.cell_type == "code"]
        # Another number of threads sums in another order, and 300 steps of Adam magnify that.
        self.started = self.ok(f"{start_line} --threads 1").text
        shown = self.shown = "".join(self.ok(source).text for source in cells[1:5])
        assert "There are 2 of us" in shown and float(shown.split()[-1]) >= 0.95
        return self.result("model.get_weights()")

    def assert_surroundings_arrive(self, names=NODES):
        found = self.on_workers(
            "import beside, os, socket\n"
            "socket.gethostname(), os.getcwd(), os.environ['FROM_THE_NOTEBOOK'], beside.VALUE"
        )
        assert found == [(name, str(self.folder), AWKWARD, 7) for name in names]

    def assert_faults_are_survived(self):
        self.ok("%%hvd\nimport time, tensorflow as tf\nr, t = hvd.rank(), tf.ones(1)")
        error = self.run("%%hvd\nif r == 1: raise KeyError('k')\nhvd.allreduce(t)").error
        assert "rank 1 failed" in error and "rank 0" not in error
        cell = "%%hvd\nif r == 1: time.sleep(300)\nhvd.allreduce(t)"
        assert "keep their variables" in self.run(cell, interrupt_after=1).error
        assert self.on_workers("float(hvd.allreduce(t * (r + 1), op=hvd.Sum)[0])") == [3, 3]

    def assert_model_is_back(self):
        """That of the quickstart, after a recovery."""
        for rank, (r, weights) in enumerate(self.on_workers("r, model.get_weights()")):
            assert r == rank
            assert_same_weights(weights, self.result("model.get_weights()"))

    def assert_nothing_is_left(self, seconds=3):
        def leftovers():
            found = [process for name in NODES for process in self.hosts.processes(name)]
            return [*found, *self.slurm.jobs(), *host_folders() - self._earlier_folders]

        eventually(lambda: not leftovers(), seconds)
        assert not (left := leftovers()), left


def assert_same_weights(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5, rtol=0)
