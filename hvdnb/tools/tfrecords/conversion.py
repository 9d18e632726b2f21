"""A conversion from start to end: plan it, write it, sum it up."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hvdnb.errors import HvdnbError, UsageError
from hvdnb.tools.tfrecords import manifest, pool
from hvdnb.tools.tfrecords.classes import number_classes
from hvdnb.tools.tfrecords.destination import check_unused, staged
from hvdnb.tools.tfrecords.shards import Shard, ShardResult, deal
from hvdnb.tools.tfrecords.splits import DataSplit, Skipped, find_splits
from hvdnb.tools.tfrecords.tables import TextFile


@dataclass(frozen=True)
class ConversionPlan:
    """What to convert, and where to."""

    destination: Path
    splits: list[DataSplit]
    classes: list[str]

    @property
    def images(self) -> int:
        return sum(len(split.images) for split in self.splits)


@dataclass(frozen=True)
class Summary:
    """What became of one split."""

    folder: Path
    records: int
    shards: int
    size: int
    reencoded: int
    skipped: list[Skipped]


@contextmanager
def _naming_the_path(kind: type[HvdnbError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{error}. Check the path, its permissions and the free space.") from None


def plan_conversion(
    source: Path,
    destination: Path,
    note: Callable[[str], None],
    label_file: Path | None = None,
    class_file: Path | None = None,
    encoding: str | None = None,
) -> ConversionPlan:
    """Finds every mistake that shows without opening the images, and writes nothing."""
    # Links stay as they are, since the name that the user gave a split counts.
    source, destination = (Path(os.path.abspath(path)) for path in (source, destination))
    with _naming_the_path(UsageError):
        check_unused(destination)
        splits = find_splits(source, label_file, note, encoding)
        classes = TextFile(class_file, encoding) if class_file else None
        return ConversionPlan(
            destination, splits, number_classes(splits, destination, classes, note)
        )


def convert(
    plan: ConversionPlan, *, shards: int | None, jobs: int, seed: int, advance: Callable[[], None]
) -> list[Summary]:
    outcomes: dict[str, ShardResult] = {}

    def record(outcome: ShardResult) -> None:
        outcomes[outcome.path] = outcome
        advance()

    with _naming_the_path(HvdnbError), staged(plan.destination) as stage:
        dealt = []
        for split in plan.splits:
            (stage / split.name).mkdir(exist_ok=True)
            dealt.append(deal(split, plan.classes, stage / split.name, shards, seed))
        pool.write_shards([shard for own in dealt for shard in own], jobs, record)
        return [
            _finish(plan, split, own, seed, outcomes)
            for split, own in zip(plan.splits, dealt, strict=True)
        ]


def _finish(
    plan: ConversionPlan,
    split: DataSplit,
    shards: list[Shard],
    seed: int,
    outcomes: dict[str, ShardResult],
) -> Summary:
    own = [outcomes[path] for path in split.images]
    unreadable = [Skipped(outcome.path, outcome.problem) for outcome in own if outcome.problem]
    if len(unreadable) == len(own):
        raise UsageError(
            f"None of the {len(own)} images in {split.folder} can be read; the first is "
            f"{unreadable[0]}. Check that they were downloaded and unpacked in full."
        )
    folder = shards[0].path.parent
    counts = {
        shard.path.name: sum(not outcomes[image.path].problem for image in shard.images)
        for shard in shards
    }
    manifest.Manifest(seed, plan.classes, counts).write(folder)
    if skipped := unreadable + split.unlabelled:
        manifest.write_lines(folder / manifest.SKIPPED, [str(each) for each in skipped])
    return Summary(
        folder=plan.destination / split.name,
        records=sum(counts.values()),
        shards=len(shards),
        size=sum(shard.path.stat().st_size for shard in shards),
        reencoded=sum(outcome.is_reencoded for outcome in own),
        skipped=skipped,
    )
