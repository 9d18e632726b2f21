"""The way that GPU tensors take, with gloo and CPU tensors standing in for NCCL and a GPU."""

import pytest
from torch_programs import MODELS, assert_as_one_process

import hvdnb

STAND_IN = """
import dataclasses
from mpi4py import MPI
from hvdnb.backends.pytorch.nccl import Nccl
from hvdnb.worker.backend import RankSetup
class Gloo(Nccl):
    device_type = "cpu"
    def connect(self, store, rank, size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return dist.ProcessGroup.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, size, options)
spec = hvdnb.worker.context.worker().spec
dist.group.WORLD._nccl = Gloo(RankSetup(spec, None, "", MPI.COMM_WORLD, "127.0.0.1", False, True))
"""


@pytest.fixture
def native(pair):
    pair.run(STAND_IN)
    yield pair
    assert (
        pair.run("used, dist.group.WORLD._nccl = dist.group.WORLD._nccl._groups, None; list(used)")
        == [[(0, 1)]] * 2
    )


@pytest.mark.parametrize("kind", MODELS)
def test_the_native_back_end_needs_no_abort_after_a_raise(native, kind):
    native.run(MODELS[kind] + "\ntrain(model, optimizer, 2)")
    with pytest.raises(hvdnb.CellError, match="ZeroDivisionError"):
        native.run("train(model, optimizer, 9, lambda place: r and place == 'forward' and 1 / 0)")
    native.run("train(model, optimizer, 5)")
    assert_as_one_process(native, steps=5)
