"""Says which variables came back, and which did not."""

import textwrap
from collections.abc import Iterator

from hvdnb.client.recovery.plan import Plan, RankPlan
from hvdnb.client.recovery.store import Contents
from hvdnb.config.values import count_of, format_indices, name_ranks

_NAMES_WIDTH = 36
_BACK = "back"
_STALE_SIZE = "What you have worked out from hvd.size() still has the value for {}."
_FROM_ONE = (
    "With one worker, hvdnb cannot tell which variables should differ by rank, so all ranks got "
    "the same. Run the lines again that use hvd.rank(), hvd.size(), hvdnb.shard or scattered data."
)


def describe(contents: Contents, plan: Plan) -> str:
    ranks_of: dict[tuple[str, str], list[int]] = {}
    for rank, own in enumerate(plan.ranks):
        for name, outcome in _outcomes(contents, plan, own).items():
            ranks_of.setdefault((name, outcome), []).append(rank)
    names_of: dict[tuple[str, str], list[str]] = {}
    for (name, outcome), ranks in sorted(ranks_of.items()):
        names_of.setdefault((outcome, format_indices(ranks)), []).append(name)
    rows = [("variables", "ranks", "what became of them")]
    for (outcome, ranks_text), names in sorted(names_of.items(), key=lambda row: row[0][0].lower()):
        first, *more = textwrap.wrap(", ".join(names), _NAMES_WIDTH, break_long_words=False)
        rows += [(first, ranks_text, outcome), *((line, "", "") for line in more)]
    widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
    lines = [f"{a:{widths[0]}}  {b:{widths[1]}}  {c}".rstrip() for a, b, c in rows]
    remarks = dict.fromkeys(text for saved in contents.ranks.values() for text in saved.remarks)
    if len(plan.ranks) != contents.size and names_of:
        stale = _STALE_SIZE.format(count_of(contents.size, "worker"))
        remarks[_FROM_ONE if contents.size == 1 else stale] = None
    remarks |= dict.fromkeys(_doubts(contents, plan))
    return "\n".join([*(lines if names_of else ["The workers had no variables."]), *remarks])


def _doubts(contents: Contents, plan: Plan) -> Iterator[str]:
    for name, ranks in plan.gaps.items():
        yield f"LOST: {name} of {name_ranks(ranks)}. {plan.moved[name]} has None in its place."
    dead = [rank for rank in range(contents.size) if rank not in contents.ranks]
    in_use = {name for saved in contents.ranks.values() for name in saved.in_use}
    back = {name for own in plan.ranks for name in own.taken}
    back -= {name for own in plan.ranks for name in own.lost} | plan.sources.keys()
    if dead and (names := sorted(in_use & back)):
        yield (
            f"The last cell used {', '.join(names)}. Any change that only {name_ranks(dead)} made "
            "to them in that cell is gone."
        )


def _outcomes(contents: Contents, plan: Plan, own: RankPlan) -> dict[str, str]:
    temporary = {member for members in plan.lists.values() for member in members}
    outcomes = dict.fromkeys([*own.taken.keys() - temporary, *own.small, *own.resent], _BACK)
    outcomes |= dict.fromkeys(plan.reshared, f"{_BACK}, shared out again")
    outcomes |= dict.fromkeys(plan.newer, "left as the new workers have defined it")
    for name, (new_rank, _) in plan.sources.items():
        source = plan.ranks[new_rank].taken[name][0]
        steps = contents.ranks[source].variables[name].steps
        place = f" after step {steps}" if steps else ""
        outcomes[name] = f"{_BACK}, as on rank {source}{place}"
    outcomes |= {name: f"LOST: {reason}" for name, reason in own.lost.items()}
    moved = "each rank had its own; rank 0 has them in NAME_by_rank"
    return outcomes | {
        name: moved if listed == f"{name}_by_rank" else moved.replace("NAME_by_rank", listed)
        for name, listed in plan.moved.items()
    }
