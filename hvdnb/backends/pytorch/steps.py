"""Makes an optimizer's step happen on all ranks or on none, and cleans up after a failed cell."""

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hvdnb.internals.torch import TORCH
from hvdnb.serialization.torch_objects import is_fsdp, is_sharded
from hvdnb.worker import interrupts

_LONGEST_STEP_SECONDS = 10


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def first_trained(parameters: list[Any]) -> Any:
    return next((each for each in parameters if each.requires_grad), None)


class Steps:
    """Knows the worker's DDP wrappers, and what the current job has trained."""

    # What the drift guard advises.
    drift_without_averaging = "Wrap the model in DistributedDataParallel."
    drift_despite_averaging = (
        "Call the DDP wrapper and not the model inside it, keep every trained parameter inside the "
        "wrapper, and use one learning rate on all ranks."
    )

    def __init__(self) -> None:
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepping = threading.RLock()
        self._depth = 0
        self.has_run_backward = False
        # By id, in the order of their first steps.
        self.optimizers: dict[int, Any] = {}

    def install(self) -> None:
        set_up = TORCH.original(DistributedDataParallel, "_ddp_init_helper")
        with_hooks = TORCH.original(torch.optim.Optimizer, "profile_hook_step")
        backward = TORCH.original(torch.autograd, "backward")

        def set_up_and_note(wrapper: Any, *args: Any, **kwargs: Any) -> None:
            set_up(wrapper, *args, **kwargs)
            self._wrappers.add(wrapper)

        @functools.wraps(backward)
        def note_backward(*args: Any, **kwargs: Any) -> None:
            self.has_run_backward = True
            backward(*args, **kwargs)

        TORCH.patch(DistributedDataParallel, "_ddp_init_helper", set_up_and_note)
        TORCH.patch(torch.autograd, "backward", note_backward)
        whole = staticmethod(lambda step: self._as_a_whole(with_hooks(step)))
        TORCH.patch(torch.optim.Optimizer, "profile_hook_step", whole)

    def replicas_of(self, parameters: list[Any]) -> int:
        """Over how many ranks their gradients are averaged. 0 if nothing is known to do that."""
        wrapper = self.wrapper_of(parameters)
        return 0 if wrapper is None else wrapper.process_group.size()

    def wrapper_of(self, parameters: list[Any]) -> Any:
        """The DDP wrapper that reduces them, or None."""
        first = first_trained(parameters)
        for wrapper in list(self._wrappers):
            if any(each is first for each in wrapper._module_parameters):
                return wrapper
        return None

    def halt(self) -> None:
        """Waits for the end of a step that is under way, and lets no other begin."""
        self._stepping.acquire(timeout=_LONGEST_STEP_SECONDS)

    def clean_up(self, clears_gradients: bool) -> bool:
        """On all ranks, after a failed job. Returns whether there were gradients to clear."""
        for wrapper in list(self._wrappers):
            wrapper._update_process_group(wrapper.process_group)
        if not (clears_gradients or "torch.distributed.fsdp" in sys.modules):
            return False
        # `type`, since isinstance would ask each object for its class.
        modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
        for module in filter(is_fsdp, modules):
            if module._get_fsdp_state()._is_root:
                module.reset_iter_state()
            if clears_gradients:
                _clear_accumulated(module._get_fsdp_state())
        return clears_gradients and _clear_gradients(modules)

    def _as_a_whole(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def whole_step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._depth:  # One optimizer may call another.
                return step(optimizer, *args, **kwargs)
            # A closure runs the model, which may take long and has collectives of its own.
            if any(map(callable, [*args, kwargs.get("closure")])):
                return self._take(optimizer, lambda: step(optimizer, *args, **kwargs))
            with interrupts.postponed():
                self._agree_on_step(optimizer)
                with self._stepping:
                    return self._take(optimizer, lambda: step(optimizer, *args, **kwargs))

        return whole_step

    def _take(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        self.optimizers[id(optimizer)] = optimizer
        self._depth += 1
        try:
            result = step()
        finally:
            self._depth -= 1
        # By which a rescue knows the rank that has come furthest.
        optimizer._hvdnb_steps = getattr(optimizer, "_hvdnb_steps", 0) + 1
        return result

    def _agree_on_step(self, optimizer: Any) -> None:
        for group in self._groups_of(optimizer):
            with group.channel.meeting("optimizer.step()"):
                pass

    def _groups_of(self, optimizer: Any) -> list[Any]:
        parameters = parameters_of(optimizer)
        if sharded := next((each.device_mesh for each in parameters if is_sharded(each)), None):
            if sharded.size() == torch.distributed.get_world_size():
                return [torch.distributed.group.WORLD]
            return sharded.get_all_groups()
        wrapper = self.wrapper_of(parameters)
        # Under `Join`, a rank that has run out of data takes no more steps.
        return [] if wrapper is None or wrapper._join_config.enable else [wrapper.process_group]


def _clear_accumulated(state: Any) -> None:
    """FSDP holds what it has not yet reduced beside the module's parameters."""
    for group in state._fsdp_param_groups:
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if (whole := getattr(parameter, "_unsharded_param", None)) is not None:
                whole.grad = None


def _clear_gradients(modules: list[Any]) -> bool:
    had_any = False
    for module in modules:
        for parameter in vars(module).get("_parameters", {}).values():
            if parameter is not None and parameter.is_leaf and parameter.grad is not None:
                parameter.grad, had_any = None, True
    return had_any
