"""A restart from the sidebar reaches the kernel only after the cells that were queued before it."""

import pytest
from support import Kernel

from hvdnb.client import registry

START = "%hvd start -n 1 --framework none --name "


@pytest.fixture(scope="module")
def kernel(private_registry, tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("revival"))
    kernel.ok("from hvdnb.jupyter.server.revival import revive")
    yield kernel
    kernel.close()


def running():
    return [record for record in registry.running() if record.name.startswith("revived")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "queued", "left"),
    [
        ("", "%hvd stop", []),
        ("--keep", "%hvd stop", []),
        ("--keep", START + "revived-other --idle-timeout 1h", ["revived-other"]),
    ],
)
def test_workers_that_a_queued_cell_gave_up_stay_stopped(kernel, options, queued, left):
    kernel.ok(f"{START}revived {options}")
    record = registry.find("revived")
    try:
        record.stop_workers()
        kernel.ok(queued)
        assert "none were started" in kernel.run(f"revive({str(record.folder)!r})").error
        assert [each.name for each in running()] == left
    finally:
        for each in running():
            each.stop()
