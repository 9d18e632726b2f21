"""What a rescue has to know of torch's objects."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hvdnb.backends.pytorch.replicas import digest
from hvdnb.backends.pytorch.steps import Steps, parameters_of
from hvdnb.serialization import torch_objects
from hvdnb.worker import exchange
from hvdnb.worker.context import worker
from hvdnb.worker.rescue.framework_objects import FrameworkObjects, Trainable

_SHARDED = "each rank has only a part of it"


class TorchObjects(FrameworkObjects):
    """Modules, optimizers and their schedulers are what training changes."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def describe(self, value: Any) -> Trainable | None:
        if isinstance(value, torch.nn.Module):
            parameters = list(value.parameters())
            is_reduced = self._steps.replicas_of(parameters) > 0
            # Batch statistics differ between replicas, until DDP's next forward pass.
            tensors = parameters if is_reduced else [*parameters, *value.buffers()]
            settings = [(type(each), each.extra_repr()) for each in value.modules()]
            return self._trainable(parameters, tensors, settings)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return self._trainable(parameters_of(value.optimizer), [], value.last_epoch)
        if isinstance(value, torch.optim.Optimizer):
            parameters = parameters_of(value)
            state = [each for table in value.state.values() for each in table.values()]
            tensors = [*parameters, *filter(torch.is_tensor, state)]
            trainable = self._trainable(parameters, tensors, _settings_of(value))
            return trainable._replace(steps=getattr(value, "_hvdnb_steps", 0))
        if isinstance(value, torch.nn.Parameter):
            return self._trainable([value], [value], None)
        return None

    def _trainable(self, parameters: list[Any], tensors: list[Any], settings: Any) -> Trainable:
        if any(map(torch_objects.is_sharded, tensors)):
            raise TypeError(_SHARDED)
        is_replica = self._steps.replicas_of(parameters) == worker().size
        return Trainable(digest([*tensors, _as_tensor(repr(settings))]), is_replica)

    def stand_in(self, value: Any) -> Any:
        if torch_objects.is_sharded(value):
            raise TypeError(_SHARDED)
        if isinstance(value, torch.Tensor):
            return digest([value]), value.requires_grad
        if isinstance(value, torch.Generator):
            return digest([value.get_state()])
        if value is dist.group.WORLD:
            return "the default group"
        return None

    def reduce(self, value: Any) -> Any:
        if torch_objects.is_sharded(value) or torch_objects.is_fsdp(value):
            raise TypeError(_SHARDED)
        if value is dist.group.WORLD:
            return _default_group, ()
        if isinstance(value, DistributedDataParallel):
            return object.__new__, (type(value),), value.__getstate__(), None, None, _wrap_again
        if isinstance(value, torch.optim.Optimizer):
            # Its own pickle drops the attributes of subclasses, such as Accelerate's.
            state = {name: each for name, each in vars(value).items() if name != "step"}
            return object.__new__, (type(value),), state, None, None, _fill_optimizer
        if isinstance(value, torch.device) and value.type == "cuda":
            return _own_device, ()
        if isinstance(value, torch.Tensor):
            return _with_hooks(value, torch_objects.reduce_tensor(value, stays_on_gpu=True))
        return None

    def settings(self) -> Callable[[], None] | None:
        return functools.partial(torch.set_default_dtype, torch.get_default_dtype())

    def settle(self) -> list[str]:
        self._steps.halt()
        return []

    def make_equal(self, value: Any, source: int) -> None:
        if isinstance(value, torch.nn.Module):
            for tensor in [*value.parameters(), *value.buffers()]:
                dist.broadcast(tensor.detach(), source)
        elif isinstance(value, torch.nn.Parameter):
            dist.broadcast(value.detach(), source)
        else:
            steps, state = exchange.broadcast(
                (getattr(value, "_hvdnb_steps", 0), _on_cpu(value.state_dict())), source
            )
            if worker().rank != source:
                value.load_state_dict(state)
            if isinstance(value, torch.optim.Optimizer):
                value._hvdnb_steps = steps


def _with_hooks(tensor: Any, reduced: Any) -> Any:
    """Such as one that masks a gradient. torch's own pickles drop them."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if reduced is None or not (tensor.is_leaf and any(tables)):
        return reduced
    hooks = [list((table or {}).values()) for table in tables]
    return *reduced[:2], (reduced[2] or {}, *hooks), None, None, _register_hooks


def _register_hooks(tensor: Any, state: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    attributes, on_gradient, after_accumulating = state
    vars(tensor).update(attributes)
    for hook in on_gradient:
        tensor.register_hook(hook)
    for hook in after_accumulating:
        tensor.register_post_accumulate_grad_hook(hook)


def _settings_of(optimizer: Any) -> list[Any]:
    groups = optimizer.param_groups
    return [{key: each for key, each in group.items() if key != "params"} for group in groups]


def _as_tensor(text: str) -> Any:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def _on_cpu(value: Any) -> Any:
    if type(value) is dict:
        return {key: _on_cpu(each) for key, each in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _default_group() -> Any:
    return dist.group.WORLD


def _own_device() -> Any:
    return torch.device("cuda", torch.cuda.current_device())


def _wrap_again(wrapper: Any, state: dict[str, Any]) -> None:
    if state["device_ids"]:  # The wrapper may have been another rank's.
        state |= {"device_ids": [_own_device().index], "output_device": _own_device().index}
    hooks, state["_comm_hooks"] = state["_comm_hooks"], []
    # Ranks that were a step apart would disagree on whether buffers are due to be sent.
    wrapper.__setstate__(state | {"require_forward_param_sync": True})
    for hook, hook_state in hooks:
        wrapper.register_comm_hook(hook_state, hook)


def _fill_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    vars(optimizer).update(state)
    if "param_groups" in state:  # Not so in a wrapper around another optimizer.
        optimizer._patch_step_function()
