"""PyTorch as a worker's `Backend`."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from hvdnb.backends.mpi_only import MpiOnly
from hvdnb.backends.pytorch import replicas, sharding
from hvdnb.backends.pytorch.activity import TorchActivity
from hvdnb.backends.pytorch.groups import Groups
from hvdnb.backends.pytorch.nccl import choose_nccl
from hvdnb.backends.pytorch.rescue import TorchObjects
from hvdnb.backends.pytorch.steps import Steps
from hvdnb.serialization import torch_objects
from hvdnb.worker.backend import Ranks, RankSetup
from hvdnb.worker.context import note, worker
from hvdnb.worker.supervisor import Supervisor

# Patterns of errors that pasted tutorials run into, and what to do about each.
_HINTS = {
    "not compiled with CUDA|No CUDA GPUs|_cuda_setDevice|Found no NVIDIA driver|an accelerator": (
        "These workers have no GPUs. Leave out set_device and device_ids, and use "
        'device = "cuda" if torch.cuda.is_available() else "cpu".'
    ),
    r"process \d+ terminated with": (
        "The workers are already running, so there is nothing to spawn. Call the function with "
        "hvd.rank()."
    ),
    r"(?s)out of step.*(all_reduce.*optimizer\.step|optimizer\.step.*all_reduce)": (
        "If some ranks have not used all parameters, give DDP find_unused_parameters=True."
    ),
    "Expected more than 1 value per channel": (
        "A rank's last batch may have one row. Give the loader drop_last=True."
    ),
    r"unscale_\(\) has already been called": (
        "If an earlier cell ended in the middle of a step, call the scaler's update() once."
    ),
    "Your training graph has changed in this iteration": (
        "If an earlier cell ended in the first step, wrap the model in DDP again."
    ),
    "A CPU backend must be enabled for async save": (
        "That will not help on hvdnb's workers. Use dcp.save instead of async_save."
    ),
}


class TorchBackend(MpiOnly):
    """Its `hvd` says where the rank is. The collectives are those of torch.distributed."""

    stall_remedy = (
        "All ranks have to go through hvdnb.shard(loader), which gives them equally many batches. "
        "On one rank alone, call model.module and not the DDP wrapper."
    )

    def __init__(self, setup: RankSetup, activity: TorchActivity, steps: Steps) -> None:
        super().__init__(setup)
        self._comm = setup.world.Dup()
        self._comms = {tuple(range(setup.world.size)): self._comm}
        self.activity, self._steps = activity, steps
        nccl, self.notes = choose_nccl(setup)
        self.groups = Groups(setup.world, activity, nccl)
        self.objects = TorchObjects(self._steps)
        self._has_failed = self._drops_gathered = False

    def install(self, supervisor: Supervisor) -> dict[str, Any]:
        self.groups.install()
        self._steps.install()
        names = super().install(supervisor)
        if (seed := worker().spec.seed) is not None:
            torch.manual_seed(seed)
        return names

    def begin_job(self) -> None:
        # IPython sets it. Lightning would then refuse DDP, lest it has to start the ranks.
        vars(sys).pop("ps1", None)
        self._has_failed = self._steps.has_run_backward = False
        self._drops_gathered = bool(torch_objects.gathered)
        worker().afterwards["torch"] = self._conclude

    def abort(self) -> None:
        self._has_failed = True
        for mailbox in self.groups.mailboxes:
            mailbox.channel.abort()

    def recover(self, error: BaseException) -> None:
        self._has_failed = True
        for cue, hint in _HINTS.items():
            if isinstance(error, Exception) and re.search(cue, str(error)):
                error.add_note(hint)

    def add_process_sets(self, sets: Iterable[Ranks]) -> None:
        self.groups.add(sets)

    def regroup(self, ranks: Ranks, comm: Any) -> None:
        super().regroup(ranks, comm)
        if ranks not in self._comms:
            self._comms[ranks] = comm.Dup()
        self._comm = self._comms[ranks]
        self.groups.regroup(ranks, comm)

    @contextmanager
    def for_trial(self, seed: int) -> Iterator[None]:
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        dtype, has_gradients = torch.get_default_dtype(), torch.is_grad_enabled()
        with torch.random.fork_rng(devices):
            torch.manual_seed(seed)
            yield
        torch.set_default_dtype(dtype)
        torch.set_grad_enabled(has_gradients)

    def shard(self, data: Any, even: bool) -> Any:
        return sharding.shard(data, even)

    def _conclude(self) -> None:
        """On the main thread of all ranks, once the job has ended on all."""
        mailboxes = self.groups.mailboxes
        own = self._has_failed, self._steps.has_run_backward, any(b.was_used for b in mailboxes)
        with suppress(RuntimeError):  # MPI fails only when a rank has died.
            for mailbox in mailboxes:
                mailbox.channel.reopen()
            has_failed, has_gradients, has_mail = map(any, zip(*self._comm.allgather(own)))  # noqa: B905
            if has_failed and has_mail:
                for mailbox in mailboxes:
                    mailbox.discard_all()
            trial = worker().trial
            clears = has_gradients and (worker().size > 1 or bool(trial))
            if has_failed and self._steps.clean_up(clears) and not trial:
                note("The gradients were cleared, since they may be half averaged.")
            replicas.record_trained(self._steps)
        self._steps.optimizers.clear()
        if self._drops_gathered:
            torch_objects.gathered.clear()
