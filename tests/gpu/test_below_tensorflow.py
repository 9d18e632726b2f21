"""Horovod's NCCL code on two ranks: with the stand-in, and for `make test-gpu` on one real card."""

import subprocess
from pathlib import Path

import pytest
from core_build import build_core

import hvdnb
from hvdnb.placement.gpus import visible_gpus
from hvdnb.toolchain.horovod.cuda import find_cuda
from hvdnb.toolchain.horovod.scale_kernels import scale_ptx

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

# NCCL takes two ranks on one card only if they seem to be on different hosts.
LOAD = """
import os, time, numpy as np
from core import Core
r = hvd.rank()
os.environ.update(CUDA_VISIBLE_DEVICES={card!r}, NCCL_HOSTID=f"host-{{r}}", NCCL_RUNTIME_CONNECT="0")
core = Core({path!r})
"""
HEALTHY = "core.start(); total = core.run(r + 1); core.stop(); total"


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def ranks(request):
    if request.param == "real":
        request.getfixturevalue("real_gpus")
        cards, cuda = visible_gpus()[0], find_cuda(None)
        assert cards and cuda, "needs a GPU, and CUDA and NCCL from hvdnb[gpu] or a toolkit"
        card, path = cards[0].entry, build_core(cuda, stands_in=False)
    else:
        card, path = "", request.getfixturevalue("stand_in_core")
    with hvdnb.Cluster(workers=2, framework="none", gpus="none") as cluster:
        cluster.run(LOAD.format(card=card, path=str(path)))
        yield cluster


def test_sums_are_right_from_init_to_init(ranks):
    assert ranks.run(f"for _ in range(20): {HEALTHY}\ntotal") == [3, 3]


@pytest.mark.parametrize("factor", [1, 0.25])
def test_fused_tensors_are_copied_and_scaled(ranks, factor):
    cell = f"""
import ctypes
values = np.arange(200 * 333, dtype="float32").reshape(200, 333) * (r + 1)
core.start()
error = core.library.horovod_hvdnb_sum_rows(
    0, ctypes.c_void_p(values.ctypes.data), 200, 333, ctypes.c_double({factor}))
core.stop()
error, np.array_equal(values.ravel(), np.arange(200 * 333) * 3 * {factor})
"""
    assert ranks.run(cell) == [(0, True)] * 2


def test_a_kernel_that_a_peer_never_joins_is_freed_and_fails(ranks):
    cell = """
core.start()
handles = core.queue("a", r, "gather", is_out_of_memory=r == 1), core.queue("b", r)
outcomes = [core.outcome(handle) for handle in handles]
core.stop()
outcomes
"""
    first, second = ranks.run(cell)
    assert "another rank has failed" in first[0] and "OOM" in second[0]
    assert isinstance(first[1], str) and isinstance(second[1], str)
    assert ranks.run(HEALTHY) == [3, 3]


def test_a_shutdown_lets_collectives_in_flight_end(ranks):
    cell = """
core.start()
core.run(r)
core["callback_ms"] = 400
handles = [core.queue("a", r + 1), core.queue("b", r + 1, "max"), core.queue("c", r + 1, "gather")]
time.sleep(0.3)
core.stop()
core["callback_ms"] = 0
[core.outcome(handle) for handle in handles]
"""
    assert ranks.run(cell) == [[3, 2, 2]] * 2
    assert ranks.run(HEALTHY) == [3, 3]


@pytest.mark.parametrize("card", ["sm_60", "sm_75", "sm_90", "sm_120"])
def test_the_scaling_kernels_assemble(cuda_12, tmp_path, card):
    (tmp_path / "scale.ptx").write_text(scale_ptx())
    ptxas = Path(cuda_12.home).parent / "cuda_nvcc/bin/ptxas"
    command = [ptxas, "--verbose", f"--gpu-name={card}", "scale.ptx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stderr.count("Compiling entry function") == 7, done.stderr
