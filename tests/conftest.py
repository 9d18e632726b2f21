import os
import signal
import tempfile

import pytest
from hypothesis import settings

import hvdnb

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")
# A shell's background job starts with interrupts ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

# These folders need three and four workers with TensorFlow, which take long to start twice.
USE_THE_TRAINING_CLUSTERS = ("differential", "worker")

AS_ON_A_GPU = """
import keras
from keras.src.trainers.trainer import model_supports_jit
keras.Model._resolve_auto_jit_compile = model_supports_jit
"""


class ClusterWithXla(hvdnb.Cluster):
    def start(self):
        super().start().run(AS_ON_A_GPU)
        return self


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="only the tests that need a real GPU")
    parser.addoption("--xla", action="store_true", help="workers use XLA by default, as on a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Run in parallel, a folder's tests stay in one process, and so share their clusters."""
    items[:] = [i for i in items if bool(i.get_closest_marker("gpu")) == config.getoption("gpu")]
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            folder = item.path.parent.name
            group = "training" if folder in USE_THE_TRAINING_CLUSTERS else folder
            item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("timing_bound"):
            item.add_marker(pytest.mark.flaky(reruns=1, only_rerun="TooSlow"))


@pytest.fixture(scope="session", autouse=True)
def private_registry():
    """The tests neither see nor stop the user's own clusters."""
    with tempfile.TemporaryDirectory(prefix="hvdnb-state-") as folder:
        os.environ["XDG_STATE_HOME"] = folder
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        yield


@pytest.fixture(scope="session")
def clusters(private_registry, pytestconfig):
    """Gives the shared cluster of a size. An idle one costs no CPU."""
    started = {}
    kind = ClusterWithXla if pytestconfig.getoption("xla") else hvdnb.Cluster

    def get(workers):
        if workers not in started:
            started[workers] = kind(workers=workers, restart_after="6s")
        cluster = started[workers].start()
        cluster.run(
            "import os, sys, time, numpy as np, tensorflow as tf, keras\n"
            "r, t, kept = hvd.rank(), tf.ones(2), 'kept'"
        )
        return cluster

    yield get
    for cluster in started.values():
        cluster.stop()


@pytest.fixture(scope="session")
def shared_plain(private_registry):
    cluster = hvdnb.Cluster(workers=2, framework="none", restart_after="6s")
    yield cluster
    cluster.stop()


@pytest.fixture
def plain(shared_plain):
    """Two workers without a framework, for all that needs none."""
    shared_plain.start().run("import os, sys, time, numpy as np\nr, kept = hvd.rank(), 'kept'")
    return shared_plain


@pytest.fixture
def cluster(clusters):
    return clusters(2)
