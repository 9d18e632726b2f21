from contextlib import closing

import pytest
from support import Kernel


@pytest.fixture(scope="package")
def notebook(tmp_path_factory, private_registry):
    """A real kernel, with two workers that have no framework."""
    with closing(Kernel(tmp_path_factory.mktemp("explore"))) as kernel:
        kernel.ok("%hvd start -n 2 --framework none --restart-after 6s")
        yield kernel
        kernel.run("%hvd stop")


@pytest.fixture
def kernel(notebook):
    notebook.ok("%%hvd\nimport os, time, numpy as np\nr, kept = hvd.rank(), 'kept'")
    yield notebook
    assert (
        notebook.ok("%%hvd\nprint(kept, hvd.allgather_object(hvd.rank()))").text == "kept [0, 1]\n"
    )
