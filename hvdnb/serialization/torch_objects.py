"""Pickles torch's tensors without copying them, and a DDP or FSDP model as a plain module."""

import sys
from importlib import import_module
from typing import Any

# By a sharded tensor's id: the whole of it, which the ranks have gathered for a pull.
gathered: dict[int, Any] = {}
_FSDP_MARKS = "_is_fsdp_managed_module", "_fsdp_use_orig_params"


def _is_a(value: Any, module: str, name: str) -> bool:
    """A module that is not loaded has no values here, and loading it takes seconds."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and issubclass(type(value), cls)


def is_tensor(value: Any) -> bool:
    return _is_a(value, "torch", "Tensor")


def is_sharded(value: Any) -> bool:
    return _is_a(value, "torch.distributed.tensor", "DTensor")


def is_fsdp(value: Any) -> bool:
    return _is_a(value, "torch.distributed.fsdp", "FSDPModule")


def reduce(value: Any) -> Any:
    """None for any other value."""
    if is_tensor(value):
        return reduce_tensor(value, stays_on_gpu=False)
    if _is_a(value, "torch.nn.parallel", "DistributedDataParallel"):
        return _itself, (value.module,)
    if _is_a(value, "torch._dynamo.eval_frame", "OptimizedModule"):
        return _itself, (value._orig_mod,)
    if _is_a(value, "torch.nn", "Module") and (is_fsdp(value) or _FSDP_MARKS[0] in vars(value)):
        return _without_fsdp(value)
    return None


def reduce_tensor(tensor: Any, stays_on_gpu: bool) -> Any:
    """None for a kind that torch has to pickle by itself, such as a sparse one."""
    torch = sys.modules["torch"]
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    needs_gradient, attributes = tensor.is_leaf and tensor.requires_grad, vars(tensor)
    if is_sharded(tensor):
        if id(tensor) not in gathered:
            raise TypeError("each rank has only a part of it. Pull a variable that all ranks have")
        tensor, attributes = gathered[id(tensor)], {}
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return None
    # In the order of its memory, which keeps a format such as channels_last.
    order = tensor.dim_order()
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().permute(order).contiguous()
    data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
    layout = tensor.dtype, tuple(dense.shape), order
    kind = is_parameter, needs_gradient, stays_on_gpu and tensor.is_cuda
    return _tensor, (data, *layout, *kind), attributes or None, None, None, _set_attributes


def _tensor(
    data: Any,
    dtype: Any,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    is_parameter: bool,
    needs_gradient: bool,
    is_on_gpu: bool,
) -> Any:
    torch = import_module("torch")
    if data.size:
        dense = torch.from_numpy(data if data.flags.writeable else data.copy()).view(dtype)
    else:
        dense = torch.empty(0, dtype=dtype)
    tensor = dense.view(shape).permute([order.index(axis) for axis in range(len(order))])
    if is_on_gpu:
        tensor = tensor.cuda()
    elif is_parameter:  # Training writes all of it, and FSDP resizes its storage.
        tensor = tensor.clone()
    if is_parameter:
        return torch.nn.Parameter(tensor, needs_gradient)
    return tensor.detach().requires_grad_(needs_gradient)


def _set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def _itself(value: Any) -> Any:
    return value


def _without_fsdp(module: Any) -> Any:
    """`fully_shard` has given it some state and hooks, and perhaps another class."""
    plain = next(each for each in type(module).__mro__ if not _is_of_fsdp(each))
    state = {}
    for name, value in vars(module).items():
        if name.endswith("_hooks") and isinstance(value, dict):
            state[name] = type(value)(pair for pair in value.items() if not _is_of_fsdp(pair[1]))
        elif "composable_api" not in name and name not in _FSDP_MARKS:
            state[name] = value
    return object.__new__, (plain,), state


def _is_of_fsdp(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("torch.distributed.fsdp")
