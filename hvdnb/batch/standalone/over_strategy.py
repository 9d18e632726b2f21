"""Ranks that know each other only from TF_CONFIG, as in a TFJob. Values travel as tensors."""

import json
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from hvdnb.backends.horovod_tf import tensorflow_setup
from hvdnb.backends.mpi_only import RankInfo
from hvdnb.batch.standalone.group import Group
from hvdnb.batch.standalone.placing import place_rank, settle
from hvdnb.config.spec import ClusterSpec
from hvdnb.errors import CellError, ClusterError, UsageError
from hvdnb.placement.topology import local_topology
from hvdnb.protocol.events import Event, Finished
from hvdnb.worker import stacks

# Far from the keys that the strategy counts up to.
_GROUP_KEY = _FIRST_INSTANCE_KEY = 2**30
_PIECE = 8 * 1024**2  # In numbers of 8 bytes.
_LINGER_SECONDS = 1.0


class StrategyGroup(Group):
    """Without MPI there is no supervisor, so an error ends the process."""

    def __init__(self, spec: ClusterSpec) -> None:
        if spec.strategy != "tf":
            raise UsageError(
                "TF_CONFIG is set, but this job is for Horovod. Start it with mpiexec, or unset it."
            )
        self.rank, self.size = _place_in_cluster(os.environ["TF_CONFIG"])
        topology = local_topology()
        placement = place_rank(0, [(socket.gethostname(), topology)], spec)
        settle(placement, [placement], topology, spec)
        os.environ.update(RANK=str(self.rank), LOCAL_RANK="0", WORLD_SIZE=str(self.size))
        for note in tensorflow_setup.load_tensorflow(spec, placement, topology.gpu_mask):
            print(f"hvdnb: {note}", file=sys.stderr)
        import tensorflow as tf

        self._tf, self._spec = tf, spec
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()
        self._keys = count(_FIRST_INSTANCE_KEY)

    def load(self, environment: Mapping[str, str]) -> dict[str, Any]:
        if late := [name for name in environment if name.startswith(("TF_", "CUDA_", "KERAS_"))]:
            raise UsageError(
                f"A plain cell sets {late[0]} after a TFJob has loaded TensorFlow. "
                "Give it with --env on the start line."
            )
        os.environ.update(environment)
        tensorflow_setup.seed(self._spec)
        hvd = RankInfo(self.rank, self.size, local_rank=0, local_size=1)
        return {"hvd": hvd, "strategy": self._strategy}

    def share(self, value: Any, root: int = 0) -> Any:
        if self.size == 1:
            return value
        data = pickle.dumps(value) if self.rank == root else b""
        size = int(self._sum(np.array([len(data)], np.int64))[0])
        words = np.zeros(-(-size // 8), np.int64)
        words.view(np.uint8)[: len(data)] = np.frombuffer(data, np.uint8)
        for start in range(0, len(words), _PIECE):
            words[start : start + _PIECE] = self._sum(words[start : start + _PIECE])
        return pickle.loads(words.view(np.uint8).data)

    def run(self, work: Callable[[], None]) -> list[Event]:
        try:
            work()
        except BaseException as error:
            # The others may be in a collective, from which only this process's end frees them.
            report = stacks.describe_failure(error, False, False).report
            raise CellError(f"rank {self.rank} failed:\n{report}") from None
        return [Finished()]

    def leave(self) -> None:
        # A rank's peers may still be fetching its last tensor, and rank 0 coordinates them.
        with suppress(ClusterError):
            self.share(None)
        time.sleep(_LINGER_SECONDS * (2 if self.rank == 0 else 1))

    def _sum(self, words: np.ndarray) -> np.ndarray:
        tf = self._tf
        try:
            with tf.device(f"/job:worker/task:{self.rank}/device:CPU:0"):
                return tf.raw_ops.CollectiveReduceV2(
                    input=words,
                    group_size=self.size,
                    group_key=_GROUP_KEY,
                    instance_key=next(self._keys),
                    ordering_token=[],
                    merge_op="Add",
                    final_op="Id",
                ).numpy()
        except tf.errors.OpError as error:
            reason = error.message.strip().partition("\n")[0][:300]
            raise ClusterError(f"Another worker has ended; see its log. ({reason})") from None


def _place_in_cluster(text: str) -> tuple[int, int]:
    with suppress(ValueError, LookupError, TypeError):
        if (config := json.loads(text)) == {}:
            return 0, 1
        rank, size = config["task"]["index"], len(config["cluster"]["worker"])
        if list(config["cluster"]) == [config["task"]["type"]] and 0 <= rank < size:
            return rank, size
    raise UsageError(
        'TF_CONFIG cannot be used. It needs a "cluster" of "worker" tasks alone, and this '
        'process\'s "task" with its "type" and "index".'
    )
