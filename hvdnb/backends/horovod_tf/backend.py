"""Horovod, TensorFlow and Keras as a worker's `Backend`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import tensorflow as tf
from horovod.tensorflow import mpi_ops

from hvdnb.backends.horovod_core.lifecycle import Lifecycle
from hvdnb.backends.horovod_core.runtime import Runtime, tune_fusion
from hvdnb.backends.horovod_tf import gradient_path, horovod_names, tensorflow_setup, uncounted
from hvdnb.backends.horovod_tf.rescue import TensorFlowObjects
from hvdnb.internals.horovod import HOROVOD
from hvdnb.serialization import tensorflow_objects
from hvdnb.training.data import sharding
from hvdnb.worker.backend import Backend, Ranks, RankSetup
from hvdnb.worker.supervisor import Supervisor


class HorovodBackend(Backend):
    """Horovod is up only during a job. With `--strategy tf`, tf.distribute runs beside it."""

    def __init__(self, setup: RankSetup) -> None:
        super().__init__(setup)
        HOROVOD.check()
        self._setup = setup
        self.objects = TensorFlowObjects()
        self._has_strategy = setup.spec.strategy == "tf"
        activity = self.activity = uncounted.TensorFlowActivity(self._has_strategy)
        self._runtime = Runtime(mpi_ops, setup.world.Dup(), activity, setup.our_cycle_time)
        self._can_check_gpus = activity.has_nccl_edits
        on_gpu = bool(setup.placement.gpu)
        self.notes = tune_fusion(self._runtime, on_gpu, setup.spans_hosts, setup.our_cycle_time)

    def install(self, supervisor: Supervisor) -> dict[str, Any]:
        spec, world, address = self._setup.spec, self._setup.world, self._setup.address
        self._runtime.start()
        Lifecycle(self._runtime).install()
        self.notes += gradient_path.choose(self._setup, self._can_check_gpus)
        self._runtime.stop()
        hvd = horovod_names.install()
        names = {"hvd": hvd, **tensorflow_setup.strategy_names(spec, world, address)}
        tensorflow_setup.seed(spec)  # Last, since loading a library may draw numbers.
        return names

    def begin_job(self) -> None:
        self._runtime.start()

    def end_job(self) -> None:
        self._runtime.stop()

    def abort(self) -> None:
        if self._has_strategy and uncounted.in_collective("collective"):
            uncounted.abort_strategy()
        # A tensor that was queued during the last shutdown needs another init and shutdown.
        self._runtime.start()
        self._runtime.stop()

    def recover(self, error: BaseException) -> None:
        if self._has_strategy and uncounted.left_strategy_collective(error):
            uncounted.abort_strategy()

    def add_process_sets(self, sets: Iterable[Ranks]) -> None:
        self._runtime.add_process_sets(sets)

    def regroup(self, ranks: Ranks, comm: Any) -> None:
        self._runtime.regroup(ranks, comm)

    @contextmanager
    def for_trial(self, seed: int) -> Iterator[None]:
        """Keras draws its seeds from Python's generator."""
        policy, floatx = keras.mixed_precision.global_policy(), keras.backend.floatx()
        yield
        keras.backend.set_floatx(floatx)
        keras.mixed_precision.set_global_policy(policy)

    def untraced(self, value: Any) -> Any:
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            with suppress(TypeError):  # It is from a SavedModel, and reads no variable of a cell.
                make, arguments = tensorflow_objects.without_traces(value)
                return make(*arguments)
        return None

    def shard(self, data: Any, even: bool) -> Any:
        return sharding.shard_tensorflow_data(data, even)
