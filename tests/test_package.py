import subprocess
import sys

import pytest

import hvdnb


def test_the_notebook_side_loads_neither_tensorflow_nor_mpi():
    code = (
        "import sys, hvdnb, hvdnb.jupyter.view, hvdnb.cli.main; hvdnb.Cluster, hvdnb.current\n"
        "print({'tensorflow', 'keras', 'horovod', 'mpi4py'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    "name",
    [
        "fit",
        "evaluate",
        "predict",
        "verify",
        "shard",
        "adapt",
        "steps",
        "rank0",
        "once",
        "check_sync",
    ],
)
def test_worker_functions_say_where_they_run(name):
    with pytest.raises(hvdnb.UsageError, match="%%hvd"):
        getattr(hvdnb, name)(*[None] * (2 if name in ("predict", "verify", "adapt") else 1))
