"""Splits arrays into one consecutive part per rank, and joins such parts again."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hvdnb.config.values import part_of
from hvdnb.errors import UsageError
from hvdnb.serialization.torch_objects import is_tensor


def split(values: Mapping[str, Any], ranks: int) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = [{} for _ in range(ranks)]
    for name, value in values.items():
        is_array = getattr(value, "ndim", 0) > 0 or isinstance(value, list | tuple | range)
        if not is_array:
            raise UsageError(
                f"{name} ({type(value).__name__}) cannot be split. Scatter an array or a list, "
                "or push it whole."
            )
        count = value.shape[0] if hasattr(value, "shape") else len(value)
        for rank, part in enumerate(parts):
            part[name] = getattr(value, "iloc", value)[part_of(count, rank, ranks)]
    return parts


def join(name: str, parts: Sequence[Any]) -> Any:
    if all(isinstance(part, list | tuple | range) for part in parts):
        return [item for part in parts for item in part]
    if hasattr(parts[0], "iloc"):
        import pandas

        return pandas.concat(parts)
    try:
        if is_tensor(parts[0]):
            return sys.modules["torch"].cat([part for part in parts if len(part)] or parts[:1])
        # A rank without rows often has an array of another shape or type.
        return np.concatenate([part for part in parts if len(part)] or parts[:1])
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            f"The parts of {name} cannot be joined along axis 0 ({error}). "
            f"`%hvd pull {name} --all` gives them as a list."
        ) from None
