"""Chooses how the ranks split the reading of a tf.data pipeline that they all hold."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from hvdnb.training.data import hashing, pipeline_digest, pipelines, stages, stateful_functions
from hvdnb.training.data.arrays import as_batch
from hvdnb.training.data.comparison import order_of_rank_0
from hvdnb.training.data.hashing import RowHashes
from hvdnb.training.data.read_ahead import hash_batches, up_to
from hvdnb.training.data.splits import ByBatches, ByParts, Split
from hvdnb.training.data.stages import Role, role_of
from hvdnb.worker import exchange
from hvdnb.worker.context import worker

_UNPREDICTABLE = re.compile("Shuffle|Random|Multinomial|TruncatedNormal|PyFunc|Generator|Unordered")
_ORDERING = {Role.SHUFFLE, Role.REPEAT, Role.SLICE}
# With so many files for each rank, their sizes even out.
_MANY_FILES = 64
_MOST_IMBALANCE = 1.1
_SAMPLED_ROWS = 32


@dataclass
class Memory:
    """What stays with a dataset from one fit to the next."""

    passes: int = 0
    was_noted: bool = False
    cached: dict[Any, list[Any]] = field(default_factory=dict)


def memory_of(dataset: Any) -> Memory:
    return vars(dataset).setdefault("hvdnb_memory", Memory())


@dataclass(frozen=True)
class Knowledge:
    """What the ranks have found out about their pipelines. It is the same on all."""

    # Whether each rank's own pipeline gives the same batches in the same order.
    is_identical: bool
    # Whether the pipelines are made alike, apart from their seeds.
    is_proven: bool
    has_same_rows: bool
    is_stated: bool
    # Whether it is enough that every row comes once.
    may_reorder: bool


@dataclass(frozen=True)
class _Plan:
    source: Any
    stages: list[Any]
    # Where the maps can wait from, or None for a split by parts.
    start: int | None


def choose(dataset: Any, known: Knowledge) -> Split | None:
    """A collective. None if the pipeline has to run whole."""
    if any(exchange.gather(stateful_functions.has_any(dataset))):
        return None
    source, chain = stages.unroll(dataset)
    by_batches = _by_batches(source, chain)
    plans = [by_batches]
    is_costly = by_batches is None or any(map(stages.reads_files, pipelines.nodes(dataset)))
    if is_costly and known.may_reorder:
        plans.insert(0, _by_parts(source, chain))
    for plan in plans:
        shape = plan and (list(map(pipelines.kind, plan.stages)), plan.start)
        if exchange.is_alike(repr(shape)) and plan and (split := _agreed(dataset, plan, known)):
            return split
    return None


def _is_predictable(node: Any) -> bool:
    return not any(map(_UNPREDICTABLE.search, pipelines.operations(node)))


def _by_batches(source: Any, chain: list[Any]) -> _Plan | None:
    roles = list(map(role_of, chain))
    start = len(chain)
    while start and _can_wait(roles, start - 1):
        start -= 1
    if Role.CACHE in roles[:start]:  # It has to last, so the user's own is read.
        end = start - roles[:start][::-1].index(Role.CACHE)
        source, chain, start = chain[end - 1], chain[end:], start - end
    run_by_all = [*pipelines.nodes(source), *chain[:start]]
    if any(map(stages.decodes, run_by_all)) or not all(map(_is_predictable, run_by_all)):
        return None
    return _Plan(source, chain, start)


def _can_wait(roles: list[Role | None], place: int) -> bool:
    role, later = roles[place], roles[place + 1 :]
    if role == Role.BATCH:
        return Role.BATCH not in later
    if role == Role.CACHE:  # A rank caches its own batches, which have to stay the same.
        return Role.SHUFFLE not in roles and _ORDERING.isdisjoint(later)
    return role not in (Role.FILTER, Role.EXPAND)


def _by_parts(source: Any, chain: list[Any]) -> _Plan | None:
    """It changes which rows share a batch, so it is only for pipelines that shuffle."""
    roles = set(map(role_of, chain))
    shuffles_inside = any("ShuffleDataset" in op for s in chain for op in pipelines.operations(s))
    if not (Role.SHUFFLE in roles or shuffles_inside):
        return None
    if roles & {Role.REPEAT, Role.SLICE, Role.COUNT} or not stages.is_listable(source):
        return None
    inside = (operation for stage in chain for operation in pipelines.operations(stage))
    return None if "RepeatDataset" in inside else _Plan(source, chain, None)


def _agreed(dataset: Any, plan: _Plan, known: Knowledge) -> Split | None:
    found = _common_source(plan.source, known)
    if found is None or not _stages_agree(dataset, plan, found[0], known):
        return None
    source, order = found
    shuffles = (each for each in enumerate(plan.stages) if role_of(each[1]) == Role.SHUFFLE)
    seeds = exchange.broadcast({place: stages.seeds_of(stage) for place, stage in shuffles})
    memory = memory_of(dataset).cached
    if plan.start is not None:
        return ByBatches(source, plan.stages, seeds, memory.setdefault(order, []), plan.start)
    own_places = None
    expands = Role.EXPAND in map(role_of, plan.stages)
    if source.cardinality() < worker().size * (_MANY_FILES if expands else 1):
        parts = exchange.broadcast(_even_parts(source) if worker().rank == 0 else None)
        if parts is None:
            return None
        own_places = parts[worker().rank]
    cached = memory.setdefault((order, repr(own_places)), [])
    return ByParts(source, plan.stages, seeds, cached, own_places)


def _common_source(source: Any, known: Knowledge) -> tuple[Any, int | None] | None:
    """The source in rank 0's order, with a digest of how it had to be reordered."""
    if known.is_identical:
        return source, None
    is_fixed = pipelines.has_fixed_order(source) and not pipelines.draws_at_random(source)
    is_fixed = is_fixed and not pipelines.has_file_cache(source)
    if all(exchange.gather(is_fixed)) and (known.is_proven or _are_proven_alike(source)):
        return source, None
    is_lasting = not (
        pipelines.reshuffles(source)
        or pipelines.draws_at_random(source)
        or pipelines.has_file_cache(source)
    )
    if not all(exchange.gather(is_lasting and stages.is_listable(source))):
        return None
    rows = RowHashes.of(as_batch(stages.as_arrays(source))).rows
    if not exchange.is_alike((len(rows), hashing.unordered_digest(rows))):
        return None
    order = order_of_rank_0(rows)
    return stages.reordered(source, order), hashing.array_digest(order)


def _are_proven_alike(dataset: Any, source: Any = None) -> bool:
    digest = pipeline_digest.describe(dataset, exchange.spans_hosts(), source)
    return exchange.is_alike(digest) and digest.is_complete


def _stages_agree(dataset: Any, plan: _Plan, source: Any, known: Knowledge) -> bool:
    """Whether every rank makes the same row of an element of the source."""
    if known.is_identical or known.is_proven or _are_proven_alike(dataset, plan.source):
        return True
    # A number may mean another row on each rank, where a file's name or an image does not.
    specs = tf.nest.flatten(source.element_spec)
    names_rows = any(spec.dtype == tf.string or spec.shape.rank for spec in specs)
    if known.is_stated and all(exchange.gather(names_rows)):
        return True
    if not (known.is_stated or known.has_same_rows):
        return False
    for stage in plan.stages:
        if role_of(stage) not in (Role.SHUFFLE, Role.CACHE):
            source = stages.applied(stage, source)
    sample = hash_batches(up_to(_SAMPLED_ROWS, map(as_batch, pipelines.tuned(source))))
    return exchange.is_alike(hashing.array_digest(sample.rows))


def _even_parts(source: Any) -> list[list[int]] | None:
    """Shares files out by their sizes. None if they are no files, or some rank gets too much."""
    names = [a for a in tf.nest.flatten(stages.as_arrays(source)) if a.dtype == tf.string]
    sizes = []
    with suppress(tf.errors.OpError, UnicodeError):
        if len(names) == 1 and names[0].shape.rank == 1:
            sizes = [tf.io.gfile.stat(name).length for name in names[0].numpy()]
    parts: list[list[int]] = [[] for _ in range(worker().size)]
    loads = np.zeros(worker().size)
    for place in np.argsort(sizes, kind="stable")[::-1].tolist():
        lightest = int(loads.argmin())
        parts[lightest].append(place)
        loads[lightest] += sizes[place]
    is_even = all(parts) and loads.max() <= _MOST_IMBALANCE * loads.mean()
    return list(map(sorted, parts)) if is_even else None
