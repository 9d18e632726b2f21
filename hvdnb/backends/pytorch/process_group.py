"""The process group that `torch.distributed`, DDP and FSDP use on a worker."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from hvdnb.backends.pytorch import mpi_collectives as mpi
from hvdnb.backends.pytorch.channel import Channel
from hvdnb.backends.pytorch.messages import Mailbox, Message
from hvdnb.backends.pytorch.mpi_collectives import Transfer, describe_sizes, operation_name
from hvdnb.backends.pytorch.nccl import Nccl
from hvdnb.errors import UsageError

NAME = "hvdnb"
Tensors = Sequence[Any]


class Group(dist.ProcessGroup):
    """Its methods have the names and arguments that torch calls them with.

    Over MPI a collective has ended when its call returns, also with `async_op=True`.
    """

    def __init__(self, channel: Channel, mailbox: Mailbox, nccl: Nccl | None) -> None:
        super().__init__(channel.comm.rank, channel.comm.size)
        self.channel, self._comm = channel, channel.comm
        self._mailbox, self._nccl = mailbox, nccl
        self._name = self._description = ""

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:
        if not hasattr(opts, "reduceOp"):  # Such as `group.allreduce(tensor)`.
            op, opts = opts or dist.ReduceOp.SUM, dist.AllreduceOptions()
            opts.reduceOp = op
        tensors, op = _listed(tensors), opts.reduceOp
        return self._run(
            f"all_reduce({describe_sizes(tensors)}, {operation_name(op)})",
            tensors,
            lambda nccl: nccl.allreduce(tensors, opts),
            lambda: mpi.all_reduce(self._comm, tensors[0], op),
        )

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        op, root = opts.reduceOp, opts.rootRank
        return self._run(
            f"reduce({describe_sizes(tensors)}, {operation_name(op)}, dst={self._global(root)})",
            tensors,
            lambda nccl: nccl.reduce(tensors, opts),
            lambda: mpi.all_reduce(self._comm, tensors[0], op, root),
        )

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        return self._run(
            f"broadcast({describe_sizes(tensors)}, src={self._global(opts.rootRank)})",
            tensors,
            lambda nccl: nccl.broadcast(tensors, opts),
            lambda: mpi.broadcast(self._comm, tensors[0], opts.rootRank),
        )

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, *opts: Any) -> Any:
        return self._run(
            f"all_gather({describe_sizes(outputs[0])})",
            outputs[0],
            lambda nccl: nccl.allgather(outputs, inputs, *opts),
            lambda: mpi.all_gather(self._comm, outputs[0], inputs[0]),
        )

    def _allgather_base(self, output: Any, tensor: Any, *opts: Any) -> Any:
        parts = self._split_evenly(output)
        return self._run(
            f"all_gather_into_tensor({describe_sizes([tensor])})",
            [output],
            lambda nccl: nccl._allgather_base(output, tensor, *opts),
            lambda: mpi.all_gather(self._comm, parts, tensor),
        )

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Any:
        return self._run(
            f"reduce_scatter({describe_sizes(inputs[0])}, {operation_name(opts.reduceOp)})",
            outputs,
            lambda nccl: nccl.reduce_scatter(outputs, inputs, opts),
            lambda: mpi.reduce_scatter(self._comm, outputs[0], inputs[0], opts.reduceOp),
        )

    def _reduce_scatter_base(self, output: Any, tensor: Any, opts: Any) -> Any:
        parts = self._split_evenly(tensor.contiguous())
        return self._run(
            f"reduce_scatter_tensor({describe_sizes([tensor])}, {operation_name(opts.reduceOp)})",
            [output],
            lambda nccl: nccl._reduce_scatter_base(output, tensor, opts),
            lambda: mpi.reduce_scatter(self._comm, output, parts, opts.reduceOp),
        )

    # Only MPI can check sizes that differ by rank, so these four do not use NCCL.

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Any:
        parts, root = outputs[0] if outputs else [], opts.rootRank
        what = f"gather({describe_sizes(inputs)}, dst={self._global(root)})"
        return self._over_mpi(what, parts, mpi.gather(self._comm, parts, inputs[0], root))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Any:
        parts, root = inputs[0] if inputs else [], opts.rootRank
        what = f"scatter({describe_sizes(outputs)}, src={self._global(root)})"
        return self._over_mpi(what, outputs, mpi.scatter(self._comm, outputs[0], parts, root))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Any:
        what = f"all_to_all({inputs[0].dtype})"
        return self._over_mpi(what, outputs, mpi.all_to_all(self._comm, outputs, inputs))

    def alltoall_base(
        self, output: Any, tensor: Any, output_rows: list[int], rows: list[int], opts: Any = None
    ) -> Any:
        outputs = output.split(output_rows) if output_rows else self._split_evenly(output)
        inputs = tensor.split(rows) if rows else self._split_evenly(tensor.contiguous())
        self.alltoall(outputs, inputs)
        return _finished([output])

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        for tensor in tensors:
            self.allreduce([tensor], opts.reduceOp).wait()
        return _finished(tensors)

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, *opts: Any) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._allgather_base(output, tensor, *opts).wait()
        return _finished(outputs)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        for output, tensor in zip(outputs, inputs, strict=True):
            self._reduce_scatter_base(output, tensor, opts).wait()
        return _finished(outputs)

    # Their names since torch 2.13.
    all_gather_single = _allgather_base
    reduce_scatter_single = _reduce_scatter_base
    all_to_all_single = alltoall_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    def barrier(self, opts: Any = None) -> Any:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return self._over_mpi("barrier()", [], Transfer(lambda: None))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return Message(self._mailbox, tensors[0], peer, tag, sends=True)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Any:
        return Message(self._mailbox, tensors[0], peer, tag, sends=False)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self.recv(tensors, None, tag)

    def getBackendName(self) -> str:
        return NAME

    # torch keeps these in a native back end, which this group does not have.

    def _get_backend(self, device: Any) -> Any:
        return SimpleNamespace(supports_coalescing=False, supports_splitting=False)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def _run(
        self,
        what: str,
        results: Tensors,
        on_nccl: Callable[[Any], Any],
        on_mpi: Callable[[], Transfer],
    ) -> Any:
        if not (self._nccl and self._nccl.takes(results[0])):
            return self._over_mpi(what, results, on_mpi())
        with self.channel.meeting(f"{what} on GPUs"):
            work = on_nccl(self._nccl.group_of(self.channel))
        return work or _finished(results)

    def _over_mpi(self, what: str, results: Tensors, transfer: Transfer) -> Any:
        with self.channel.meeting(what):
            transfer.run()
        transfer.finish()
        return _finished(results)

    def _split_evenly(self, whole: Any) -> Tensors:
        size = self._comm.size
        if whole.numel() % size or not whole.is_contiguous():
            raise UsageError(
                f"A tensor of shape {list(whole.shape)} is not {size} equal parts, one after "
                "another. Give a contiguous one with a part for each rank."
            )
        return whole.detach().view(size, whole.numel() // size).unbind()

    def _global(self, rank: int) -> int:
        if rank not in range(self._comm.size):
            raise UsageError(f"There is no rank {rank}. Choose from 0 to {self._comm.size - 1}.")
        return self.channel.ranks[rank]


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else tensors


def _finished(results: Tensors) -> Any:
    future = torch.futures.Future()
    future.set_result(list(results))
    return _create_work_from_future(future)
