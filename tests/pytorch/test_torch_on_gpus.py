"""With real cards: over NCCL if there are two, and through the host's memory on a shared one."""

import pytest
from gpu_support import REAL_MASK

import hvdnb
from hvdnb.placement.gpus import visible_gpus
from hvdnb.tools.doctor.gpu_trials import trials

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("per_gpu", "path"), [(1, "over NCCL"), (2, "through the host's memory")])
def test_training_and_its_faults(monkeypatch, per_gpu, path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if REAL_MASK is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", REAL_MASK)
    workers = min(2, per_gpu * len(visible_gpus()[0]))
    with hvdnb.Cluster(workers=workers, per_gpu=per_gpu, framework="torch") as cluster:
        findings = list(trials(cluster))
        assert [finding for finding in findings if finding.status != "ok"] == []
        assert path in findings[0].detail
        assert cluster.pull("together")[0].weight.device.type == "cpu"
