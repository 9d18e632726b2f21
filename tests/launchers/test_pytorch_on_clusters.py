"""DDP through each launcher that the test bed has."""

import importlib.util

import pytest
from sandbox import require
from torch_programs import DISTANCE, MODELS, PRELUDE

pytestmark = pytest.mark.system


@pytest.mark.parametrize(
    "launcher",
    [
        "ssh",
        pytest.param("slurm", marks=pytest.mark.long),
        pytest.param("kubernetes", marks=pytest.mark.long),
    ],
)
def test_ddp_equals_one_process_also_after_a_raise(notebook, ssh, launcher, request):
    require(importlib.util.find_spec("torch"), "PyTorch")
    options = f"-H node1,node2 {ssh}" if launcher == "ssh" else "-N 2"
    notebook.ok("earlier = dict(os.environ)")
    if launcher == "kubernetes":
        kubernetes = request.getfixturevalue("kubernetes")
        notebook.ok(f"os.environ.update({kubernetes.environment!r})")
        options = kubernetes.start_options
    try:
        notebook.ok(f"%hvd start -n 2 --framework torch {options}")
        notebook.ok(f"%%hvd\n{PRELUDE}{MODELS['ddp']}")
        failing = "%%hvd\ntrain(model, optimizer, 9, lambda at: r and at == 'forward' and 1 / 0)"
        assert "rank 1 failed" in notebook.run(failing).error
        notebook.ok("%%hvd\ntrain(model, optimizer, 4)")
        assert [(steps, off < 1e-5) for steps, off in notebook.on_workers(DISTANCE)] == [
            (4, True)
        ] * 2
    finally:
        notebook.ok("%hvd stop\nos.environ.clear(); os.environ.update(earlier)")
