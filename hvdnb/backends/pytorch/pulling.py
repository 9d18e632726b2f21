"""Gathers sharded tensors before a pull, which only one rank takes part in."""

import io
import sys
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
import torch

from hvdnb.serialization import torch_objects, variables
from hvdnb.worker import exchange
from hvdnb.worker.context import worker


class _Search(cloudpickle.Pickler):
    """Finds the sharded tensors that a pull would come across."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
        self.found: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if torch_objects.is_sharded(value):
            self.found.append(value)
        if isinstance(value, torch.Tensor | np.ndarray):
            return tuple, ()
        return torch_objects.reduce(value) or super().reducer_override(value)


def gather_shards(names: list[str], ranks: list[int]) -> None:
    """On all ranks. Those in `ranks` keep the whole tensors for their next job."""
    search = _Search()
    if "torch.distributed.tensor" in sys.modules:
        with suppress(Exception):  # The pull itself says what is wrong.
            search.dump(variables.pick(vars(sys.modules["__main__"]), names, "", ""))
    if not exchange.is_alike(len(search.found)):
        return
    with torch.no_grad():
        for tensor in search.found:
            whole = tensor.full_tensor()
            if worker().rank in ranks:
                torch_objects.gathered[id(tensor)] = whole.cpu()
