"""Tensors as memory that MPI can read and write."""

from typing import Any

import numpy as np
import torch


def on_host(tensor: Any) -> Any:
    """Flat. It shares the tensor's memory where it can."""
    return tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)


def as_bytes(flat: Any) -> np.ndarray:
    if flat.numel() == 0:
        return np.empty(0, np.uint8)
    # A single element may have any stride, which a view of another type refuses.
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()


def write_back(tensor: Any, flat: Any) -> None:
    if flat.data_ptr() != tensor.data_ptr() or not tensor.is_contiguous():
        tensor.data.copy_(flat.view(tensor.shape))


def describe(tensor: Any) -> str:
    if tensor.is_sparse:
        return f"sparse {list(tensor.shape)} {type_name(tensor)}"
    return f"{tensor.numel()} x {type_name(tensor)}"


def type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
