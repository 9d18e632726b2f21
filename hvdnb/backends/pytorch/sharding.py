"""`hvdnb.shard` for tensors, datasets and loaders."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from hvdnb.backends.pytorch.replicas import digest
from hvdnb.config.values import part_of
from hvdnb.errors import UsageError
from hvdnb.worker import context, exchange, rows
from hvdnb.worker.context import worker
from hvdnb.worker.sharding import own_rows

Batch = list[Any]
# What a loader does with its batches, whoever has chosen their rows.
_LOADER_OPTIONS = (
    "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context generator "
    "prefetch_factor persistent_workers"
)


def shard(data: Any, even: bool) -> Any:
    """None for any other kind of data."""
    if isinstance(data, DataLoader):
        return _shard_loader(data)
    if isinstance(data, IterableDataset):
        return OwnItems(data, even)
    if isinstance(data, Dataset):
        _check_same_on_all_ranks(data)
        own = own_rows(len(data), even)
        return Subset(data, range(len(data))[own] if isinstance(own, slice) else own.tolist())
    leaves: list[Any] = []
    rows.map_nested(leaves.append, data)
    if not any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        return None
    data = rows.map_nested(_as_array, data)
    own = own_rows(rows.common_length([_as_array(leaf) for leaf in leaves]), even)
    return rows.map_nested(lambda array: rows.take(array, own), data)


def _check_same_on_all_ranks(dataset: Any) -> None:
    if worker().size > 1 and not exchange.is_alike(_describe(dataset)):
        raise UsageError(
            "The ranks hold different datasets, so hvdnb.shard would drop some rows and repeat "
            "others. After random_split, give it generator=torch.Generator().manual_seed(0). If "
            "each rank has its own part already, leave hvdnb.shard out."
        )


def _describe(dataset: Any) -> Hashable:
    """As far as that can be seen without loading a row."""
    if isinstance(dataset, Subset):
        return digest([torch.as_tensor(dataset.indices)]), _describe(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return tuple(map(_describe, dataset.datasets))
    if isinstance(dataset, TensorDataset):
        return digest(dataset.tensors)
    if isinstance(dataset, torch.Tensor):
        return digest([dataset])
    return len(dataset) if isinstance(dataset, Sized) else None


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, torch.Tensor) else rows.as_array(leaf)


def _shard_loader(loader: Any) -> Any:
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    if any(isinstance(each, DistributedSampler | OwnBatches) for each in samplers):
        raise UsageError(
            "This loader already gives each rank its own rows. Leave out its DistributedSampler, "
            "or this call of hvdnb.shard."
        )
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS.split()}
    if isinstance(loader.dataset, IterableDataset):
        own = OwnItems(loader.dataset, even=False)
        return DataLoader(own, loader.batch_size, drop_last=loader.drop_last, **options)
    if loader.batch_sampler is None:
        raise UsageError("This loader has batch_size=None. Give its dataset to hvdnb.shard.")
    _check_same_on_all_ranks(loader.dataset)
    return DataLoader(loader.dataset, batch_sampler=OwnBatches(loader.batch_sampler), **options)


def deal(batches: list[Batch], size: int, drops_last: bool) -> list[list[Batch]]:
    """For each step, a batch for each rank. None is empty, as DDP needs all ranks in each step."""
    steps = [batches[start : start + size] for start in range(0, len(batches), size)]
    if drops_last:
        return [step for step in steps if len(step) == size]
    rest: Batch = []
    while steps and len(rest) < size:
        rest = [row for batch in steps.pop() for row in batch] + rest
    if 0 < len(rest) < size:
        raise UsageError(f"The loader has {len(rest)} rows, too few for {size} ranks.")
    return [*steps, [rest[part_of(len(rest), rank, size)] for rank in range(size)]] if rest else []


class OwnBatches:
    """A batch sampler that gives this rank its share of another's batches."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Batch]:
        batches = self._batches
        if type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler:
            order = list(batches)
        else:
            # Every rank draws, so that equally seeded generators stay equal. Rank 0's order counts.
            order = exchange.broadcast([list(batch) for batch in batches])
        for step in deal(order, worker().size, self._drops_last):
            yield step[worker().rank]

    def __len__(self) -> int:
        batches, size = self._batches, worker().size
        if self._drops_last:
            return len(batches) // size
        if type(batches) is not BatchSampler:
            return len(deal([list(batch) for batch in batches], size, drops_last=False))
        whole, rest = divmod(len(batches.sampler), batches.batch_size * size)
        return whole + (rest >= size)

    @property
    def _drops_last(self) -> bool:
        return bool(getattr(self._batches, "drop_last", False))


class OwnItems(IterableDataset):
    """Every n-th item of a stream, which has to be the same on all ranks."""

    def __init__(self, items: Iterable[Any], even: bool) -> None:
        self._items, self._even = items, even
        # A loader's processes may have no worker to ask.
        self._rank, self._size = worker().rank, worker().size

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._items)
        while turn := list(itertools.islice(items, self._size)):
            if self._rank < len(turn) or self._even:
                yield turn[self._rank % len(turn)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if context._worker:  # It may have been another rank's, or cut for another size.
            self._rank, self._size = worker().rank, worker().size
