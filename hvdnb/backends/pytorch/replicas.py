"""Whether the ranks' copies of a model are equal: `hvdnb.check_sync` and the drift guard."""

from collections.abc import Iterable
from typing import Any

import torch
import xxhash

from hvdnb.backends.pytorch.host_tensors import as_bytes, on_host
from hvdnb.backends.pytorch.steps import Steps, parameters_of
from hvdnb.config.values import name_ranks
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.protocol.events import FittedModel
from hvdnb.serialization.torch_objects import is_sharded
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_MOST_LINES = 10


def digest(tensors: Iterable[Any]) -> str:
    total = xxhash.xxh3_128()
    for tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            continue
        total.update(f"{tensor.dtype}{tensor.shape}".encode())
        total.update(as_bytes(on_host(tensor.to_dense())).data)
    return total.hexdigest()


def check_sync(model: Any) -> None:
    """Raises unless the module's parameters are bit-identical on all ranks. Call it on every rank.

    Buffers are left out, since DDP lets batch statistics differ until the next forward pass.
    """
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"hvdnb.check_sync takes a torch.nn.Module, not a {type(model).__name__}.")
    own = {
        name: digest([each.full_tensor() if is_sharded(each) else each])
        for name, each in model.named_parameters()
    }
    first, *_ = tables = exchange.gather(own)
    lines = []
    for name in dict.fromkeys(name for table in tables for name in table):
        if ranks := [r for r, table in enumerate(tables) if table.get(name) != first.get(name)]:
            lines.append(f"  {name}: {name_ranks(ranks)}")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    if lines:
        heading = f"These parameters of {type(model).__name__} differ from rank 0's:"
        remedy = "Wrapping the model in DistributedDataParallel gives all ranks those of rank 0."
        raise HvdnbError("\n".join([heading, *lines, remedy]))


def record_trained(steps: Steps) -> None:
    """For the drift guard. The notebook compares the ranks' digests."""
    if worker().size == 1 or worker().spec.no_drift_check:
        return
    for optimizer in steps.optimizers.values():
        parameters = parameters_of(optimizer)
        replicas = steps.replicas_of(parameters)
        if any(map(is_sharded, parameters)) or 0 < replicas < worker().size:
            continue
        wrapper = steps.wrapper_of(parameters)
        name = f"the model trained by {type(optimizer).__name__}"
        if wrapper is not None:
            name = type(wrapper.module).__name__
        cause = steps.drift_despite_averaging if replicas else steps.drift_without_averaging
        worker().fitted.append(FittedModel(name, digest(parameters), cause))
