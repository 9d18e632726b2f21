"""The ways take turns, in a new order each round, so that a machine's drift affects them alike."""

import random
from collections.abc import Callable, Sequence
from statistics import median

from kernel import ratio

from hvdnb.config.values import format_table


def compare(ways: Sequence[str], turn: Callable[[str], float], repeats: int) -> str:
    for way in ways:
        turn(way)  # Loading and tracing, one way at a time.
    rates: dict[str, list[float]] = {way: [] for way in ways}
    for number in range(repeats):
        for way in random.Random(number).sample(ways, len(ways)):
            rates[way].append(turn(way))
    rows = [
        (way, f"{median(rates[way]):,.1f}", ratio(rates[ways[0]], rates[way]) * (way != ways[0]))
        for way in ways
    ]
    return format_table([("", "rows/s", f"{ways[0]} over this"), *rows])
