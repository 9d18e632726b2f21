import importlib.util

import pytest
from sandbox import require
from torch_programs import PRELUDE

import hvdnb


@pytest.fixture(scope="package", autouse=True)
def has_torch():
    require(importlib.util.find_spec("torch"), "PyTorch")


@pytest.fixture(scope="package")
def torch_clusters(has_torch, private_registry):
    """Gives the shared cluster of a size."""
    started = {}

    def get(workers):
        if workers not in started:
            started[workers] = hvdnb.Cluster(workers=workers, framework="torch", restart_after="6s")
        started[workers].start().run(PRELUDE)
        return started[workers]

    yield get
    for cluster in started.values():
        cluster.stop()


@pytest.fixture
def pair(torch_clusters):
    return torch_clusters(2)


@pytest.fixture
def trio(torch_clusters):
    return torch_clusters(3)
