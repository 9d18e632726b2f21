"""torch's collectives in MPI's terms, for tensors on any device, by way of the host's memory.

Each function checks and prepares, and returns a `Transfer`, whose `run` all ranks carry out.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mpi4py import MPI
from torch.distributed import ReduceOp

from hvdnb.backends.pytorch.host_tensors import as_bytes, describe, on_host, write_back
from hvdnb.errors import UsageError

# MPI counts in 32 bits.
_PIECE = 2**30
_OPERATIONS = {"SUM": MPI.SUM, "AVG": MPI.SUM, "PRODUCT": MPI.PROD, "MIN": MPI.MIN, "MAX": MPI.MAX}
_OPERATIONS |= {"BAND": MPI.BAND, "BOR": MPI.BOR, "BXOR": MPI.BXOR}
_FOR_BOOLEANS = {"SUM": MPI.LOR, "MAX": MPI.LOR, "BOR": MPI.LOR, "BXOR": MPI.LXOR}
_FOR_BOOLEANS |= {"PRODUCT": MPI.LAND, "MIN": MPI.LAND, "BAND": MPI.LAND}


class Transfer(NamedTuple):
    """`finish` puts the result in its place. Unlike `run`, it may fail on one rank alone."""

    run: Callable[[], object]
    finish: Callable[[], object] = lambda: None


def operation_name(op: Any) -> str:
    return str(getattr(op, "op", op).name)


def describe_sizes(tensors: Sequence[Any]) -> str:
    """Short, but different for different sizes."""
    parts = [describe(tensor) for tensor in tensors]
    if len(set(parts)) == 1:
        return parts[0]
    return f"{len(parts)} tensors (sizes #{zlib.crc32(str(parts).encode()):08x})"


def all_reduce(comm: Any, tensor: Any, op: ReduceOp, root: int | None = None) -> Transfer:
    """With `root`, the other ranks' tensors stay as they are."""
    if tensor.is_sparse:
        return _sum_sparse(comm, tensor, op)
    keeps_result = root in (None, comm.rank)
    flat = on_host(tensor) if keeps_result else on_host(tensor).clone()
    transfer, result = _reduction(comm, flat, op)

    def finish() -> None:
        if keeps_result:
            write_back(tensor, result())

    return Transfer(transfer, finish)


def reduce_scatter(comm: Any, output: Any, inputs: Sequence[Any], op: ReduceOp) -> Transfer:
    _check_parts(comm, output, inputs)
    parts = [on_host(part) for part in inputs]
    start = sum(part.numel() for part in parts[: comm.rank])
    transfer, result = _reduction(comm, torch.cat(parts), op)
    return Transfer(transfer, lambda: write_back(output, result()[start : start + output.numel()]))


def _reduction(comm: Any, flat: Any, op: ReduceOp) -> tuple[Callable[[], None], Callable[[], Any]]:
    name, dtype = operation_name(op), flat.dtype
    operation = (_FOR_BOOLEANS if dtype == torch.bool else _OPERATIONS).get(name)
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if operation is None or (name.startswith("B") and is_inexact):
        raise UsageError(f"ReduceOp.{name} cannot be used on {dtype} here. Use SUM, MIN or MAX.")
    if dtype.is_floating_point and dtype.itemsize < 4:  # MPI has no such numbers.
        flat = flat.float()
    values = flat.numpy()

    def transfer() -> None:
        for piece in _pieces(values):
            comm.Allreduce(MPI.IN_PLACE, piece, operation)

    def result() -> Any:
        if name == "AVG":
            flat.div_(comm.size, rounding_mode=None if is_inexact else "trunc")
        return flat.to(dtype)

    return transfer, result


def _sum_sparse(comm: Any, tensor: Any, op: ReduceOp) -> Transfer:
    if operation_name(op) != "SUM":
        raise UsageError("Sparse tensors can only be reduced with ReduceOp.SUM.")
    own, parts = tensor.detach().cpu().coalesce(), list[Any]()
    return Transfer(
        lambda: parts.extend(comm.allgather(own)),
        lambda: tensor.copy_(sum(parts[1:], parts[0]).coalesce()),
    )


def broadcast(comm: Any, tensor: Any, root: int) -> Transfer:
    flat = on_host(tensor)
    pieces = _pieces(as_bytes(flat))
    return Transfer(
        lambda: [comm.Bcast(piece, root) for piece in pieces], lambda: write_back(tensor, flat)
    )


def all_gather(comm: Any, outputs: Sequence[Any], tensor: Any) -> Transfer:
    _check_parts(comm, tensor, outputs)
    return all_to_all(comm, outputs, [tensor] * comm.size)


def gather(comm: Any, outputs: Sequence[Any], tensor: Any, root: int) -> Transfer:
    if comm.rank == root:
        _check_parts(comm, tensor, outputs)
    sent = [tensor if rank == root else tensor.new_empty(0) for rank in range(comm.size)]
    return all_to_all(comm, outputs or [tensor.new_empty(0)] * comm.size, sent)


def scatter(comm: Any, output: Any, inputs: Sequence[Any], root: int) -> Transfer:
    if comm.rank == root:
        _check_parts(comm, output, inputs)
    received = [output if rank == root else output.new_empty(0) for rank in range(comm.size)]
    return all_to_all(comm, received, inputs or [output.new_empty(0)] * comm.size)


def all_to_all(comm: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> Transfer:
    if not len(outputs) == len(inputs) == comm.size:
        raise UsageError(f"Give one tensor for each of the group's {comm.size} ranks.")
    flats = {id(tensor): on_host(tensor) for tensor in inputs}
    sent = [as_bytes(flats[id(tensor)]) for tensor in inputs]
    results = [torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu") for tensor in outputs]
    received = [as_bytes(result) for result in results]

    def run() -> None:
        _check_sizes(comm, [len(part) for part in sent], [len(part) for part in received])
        requests = []
        for rank in range(comm.size):
            requests += [comm.Irecv(piece, rank) for piece in _pieces(received[rank])]
            requests += [comm.Isend(piece, rank) for piece in _pieces(sent[rank])]
        MPI.Request.Waitall(requests)

    def finish() -> None:
        for output, result in zip(outputs, results, strict=True):
            write_back(output, result)

    return Transfer(run, finish)


def _check_sizes(comm: Any, sent: list[int], expected: list[int]) -> None:
    """Raises on all ranks or on none."""
    arriving = np.empty(comm.size, np.int64)
    comm.Alltoall(np.array(sent, np.int64), arriving)
    is_wrong = np.array(arriving.tolist() != expected)
    comm.Allreduce(MPI.IN_PLACE, is_wrong, MPI.LOR)
    if is_wrong:
        raise UsageError(
            f"The ranks' tensors do not fit together. By rank, this one would get "
            f"{arriving.tolist()} bytes, and has room for {expected}."
        )


def _check_parts(comm: Any, own: Any, parts: Sequence[Any]) -> None:
    if len(parts) != comm.size:
        raise UsageError(f"Give one tensor for each of the group's {comm.size} ranks.")
    if describe(parts[comm.rank]) != describe(own):
        raise UsageError(
            f"This rank's tensor is {describe(own)}, but its place in the list or the whole is "
            f"{describe(parts[comm.rank])}. Give both the same size and type."
        )


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    return [array[start : start + _PIECE] for start in range(0, len(array), _PIECE)]
