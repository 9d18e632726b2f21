"""`--framework torch --strategy horovod`: `hvd` is `horovod.torch`, beside torch.distributed."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import horovod.torch as hvd
import torch
from horovod.torch import mpi_ops
from horovod.torch.optimizer import _DistributedOptimizer
from torch.utils.weak import WeakIdKeyDictionary

from hvdnb.backends.horovod_core.activity import HorovodActivity
from hvdnb.backends.horovod_core.lifecycle import Lifecycle
from hvdnb.backends.horovod_core.runtime import Runtime, tune_fusion
from hvdnb.backends.pytorch.activity import TorchActivity
from hvdnb.backends.pytorch.backend import TorchBackend
from hvdnb.backends.pytorch.steps import Steps, first_trained, parameters_of
from hvdnb.errors import SetupError
from hvdnb.internals.horovod import HOROVOD_TORCH
from hvdnb.worker.backend import Ranks, RankSetup
from hvdnb.worker.supervisor import Supervisor


class BothActivities(TorchActivity):
    """Of torch.distributed and of Horovod. The timeline's spans are Horovod's."""

    def __init__(self) -> None:
        super().__init__()
        self.horovod = HorovodActivity(mpi_ops)

    def queue_counts(self) -> tuple[int, int]:
        own, other = super().queue_counts(), self.horovod.queue_counts()
        return own[0] + other[0], own[1] + other[1]

    def waited_seconds(self) -> float:
        return super().waited_seconds() + self.horovod.waited_seconds()

    def communicated_seconds(self) -> float:
        return super().communicated_seconds() + self.horovod.communicated_seconds()

    def cpu_seconds(self) -> float:
        return super().cpu_seconds() + self.horovod.cpu_seconds()

    def record_spans(self, buffer: Any) -> int:
        return self.horovod.record_spans(buffer)


class HorovodSteps(Steps):
    """Also knows the optimizers from `hvd.DistributedOptimizer`."""

    drift_without_averaging = "Wrap the optimizer in hvd.DistributedOptimizer."
    drift_despite_averaging = "Begin with hvd.broadcast_parameters(model.state_dict(), 0)."

    def __init__(self) -> None:
        super().__init__()
        # By parameter: a weak reference to the last optimizer that was made for it.
        self._owners = WeakIdKeyDictionary()

    def install(self) -> None:
        super().install()
        make_hook = HOROVOD_TORCH.original(_DistributedOptimizer, "_make_hook")

        def make_own_hook(optimizer: Any, parameter: Any) -> Callable[..., None]:
            """The hooks of a cell's earlier run live on, and would reduce a second time."""
            hook, owner = make_hook(optimizer, parameter), weakref.ref(optimizer)
            self._owners[parameter] = owner
            return lambda *given: hook(*given) if self._owners[parameter] is owner else None

        HOROVOD_TORCH.patch(_DistributedOptimizer, "_make_hook", make_own_hook)

    def replicas_of(self, parameters: list[Any]) -> int:
        first = first_trained(parameters)
        if first is None or first not in self._owners or not (owner := self._owners[first]()):
            return super().replicas_of(parameters)
        return len(owner.process_set.ranks)

    def clean_up(self, clears_gradients: bool) -> bool:
        for optimizer in filter(None, {owner() for owner in self._owners.values()}):
            optimizer._handles.clear()
            optimizer._synchronized = False
            passes = optimizer.backward_passes_per_step
            optimizer._allreduce_delay = dict.fromkeys(optimizer._allreduce_delay, passes)
            optimizer._group_counts = dict.fromkeys(optimizer._group_counts, 0)
        return super().clean_up(clears_gradients)

    def _as_a_whole(self, step: Callable[..., Any]) -> Callable[..., Any]:
        # Horovod's step waits for the gradients, and only then calls the real one.
        return step if step.__module__.startswith("horovod.") else super()._as_a_whole(step)

    def _agree_on_step(self, optimizer: Any) -> None:
        """Horovod agrees on its shutdown too, so a collective ends on all ranks or on none."""
        if hasattr(optimizer, "process_set") and self.replicas_of(parameters_of(optimizer)):
            hvd.allreduce_(torch.zeros(1), name="hvdnb.step", process_set=optimizer.process_set)
        else:
            super()._agree_on_step(optimizer)


class HorovodTorchBackend(TorchBackend):
    """Horovod is up only during a job."""

    def __init__(self, setup: RankSetup) -> None:
        HOROVOD_TORCH.check()
        self._both = BothActivities()
        super().__init__(setup, self._both, HorovodSteps())
        self._world = setup.world
        tunes = setup.our_cycle_time
        self._runtime = Runtime(mpi_ops, setup.world.Dup(), self._both.horovod, tunes)
        self.notes += tune_fusion(self._runtime, False, setup.spans_hosts, tunes)

    def install(self, supervisor: Supervisor) -> dict[str, Any]:
        library = mpi_ops.mpi_lib
        finish = HOROVOD_TORCH.original(library, "horovod_torch_wait_and_clear")

        def wait(handle: int) -> None:
            """Horovod's own wait spins, which would pass for computing."""
            self._both.poll(lambda: library.horovod_torch_poll(handle))
            finish(handle)

        HOROVOD_TORCH.patch(library, "horovod_torch_wait_and_clear", wait)
        self._runtime.start()
        Lifecycle(self._runtime).install()
        total = hvd.allreduce(torch.ones(1), op=hvd.Sum).item()
        self._runtime.stop()
        if total != self._world.size:
            raise SetupError(
                "horovod.torch does not work with this MPI. Run "
                "`hvdnb setup --framework torch --force`."
            )
        return super().install(supervisor) | {"hvd": hvd}

    def begin_job(self) -> None:
        super().begin_job()
        mpi_ops.mpi_lib.hvdnb_restart_names()
        self._runtime.start()

    def end_job(self) -> None:
        self._runtime.stop()

    def abort(self) -> None:
        super().abort()
        # A tensor that was queued during the last shutdown needs another init and shutdown.
        self._runtime.start()
        self._runtime.stop()

    def regroup(self, ranks: Ranks, comm: Any) -> None:
        super().regroup(ranks, comm)
        self._runtime.regroup(ranks, comm)

    def add_process_sets(self, sets: Iterable[Ranks]) -> None:
        """Either library may have asked, so both get them."""
        sets = list(sets)
        super().add_process_sets(sets)
        self._runtime.add_process_sets(tuple(sorted(ranks)) for ranks in sets)
