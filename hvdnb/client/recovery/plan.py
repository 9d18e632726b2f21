"""Decides which new rank gets which variable. None gets a value that was not known as its own."""

from collections.abc import Container
from dataclasses import dataclass, field

from hvdnb.client.recovery.store import Contents
from hvdnb.protocol.rescue import Counted, Digest, Saved, Variable


@dataclass
class RankPlan:
    """What one new rank gets."""

    # By the name that it gets: the old rank to take it from, and its name there.
    taken: dict[str, tuple[int, str]] = field(default_factory=dict)
    # The pickles of small values that the other ranks have kept for it.
    small: dict[str, bytes] = field(default_factory=dict)
    # What the notebook is to send again, and the digest that this must have.
    resent: dict[str, Digest] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)


@dataclass
class Plan:
    """For all new ranks."""

    ranks: list[RankPlan]
    # The old rank whose settings each new one gets.
    settings: list[int]
    # What was being trained: the rank that is furthest, and which of its trainables to copy.
    sources: dict[str, tuple[int, tuple[bool, ...]]] = field(default_factory=dict)
    # Scattered data to join and split again, and all names that are such data afterwards.
    reshared: list[str] = field(default_factory=list)
    scattered: list[str] = field(default_factory=list)
    # Lists to make on rank 0, each with the temporary names of its members.
    lists: dict[str, list[str]] = field(default_factory=dict)
    # The names whose values go into those lists.
    moved: dict[str, str] = field(default_factory=dict)
    # Those that are left out, since the new workers have defined them meanwhile.
    newer: list[str] = field(default_factory=list)
    # For each of the moved names: the old ranks whose values are gone.
    gaps: dict[str, list[int]] = field(default_factory=dict)


def make_plan(
    contents: Contents, size: int, resendable: Container[str] = (), newer: Container[str] = ()
) -> Plan:
    """`resendable` are the names whose values the notebook has sent, and still holds.

    For another size, they must be known to be what the dead ranks had.
    """
    old = _Old(contents)
    ranks = [RankPlan() for _ in range(size)]
    plan = Plan(ranks, [r if r in contents.ranks else old.leader for r in range(size)])
    for name in old.names():
        if name in newer:
            plan.newer.append(name)
            continue
        holders = old.holders(name)
        if size == contents.size:
            _recover(plan, old, name, name in resendable)
        else:
            _resize(plan, old, name, name in resendable)
        if (
            name not in plan.moved
            and holders
            and all(variable.is_scattered for variable in holders.values())
        ):
            plan.scattered.append(name)
    return plan


class _Old:
    def __init__(self, contents: Contents) -> None:
        self.size, self._failures = contents.size, contents.failures
        # The furthest in training first. A rank that has died takes from that one.
        self.saved = dict(sorted(contents.ranks.items(), key=lambda it: (-_steps(it[1]), it[0])))
        self.leader = next(iter(self.saved))
        self.census = self.saved[self.leader].census or [{} for _ in range(self.size)]

    def names(self) -> list[str]:
        of_the_dead = [table for rank, table in enumerate(self.census) if rank not in self.saved]
        names = [name for saved in self.saved.values() for name in saved.variables]
        return list(dict.fromkeys(names + [name for table in of_the_dead for name in table]))

    def holders(self, name: str) -> dict[int, Variable]:
        return {r: s.variables[name] for r, s in self.saved.items() if name in s.variables}

    def lost_on(self, name: str) -> list[int]:
        """The ranks that had it until they died, now or before an earlier recovery."""
        return [
            rank
            for rank, table in enumerate(self.census)
            if name in (self.saved[rank].lost if rank in self.saved else table)
        ]

    def fate_of(self, rank: int) -> str:
        failure = self._failures.get(rank)
        return f"rank {rank} gave nothing ({failure})" if failure else f"rank {rank} died"

    def is_unchanged(self, name: str) -> bool:
        """On the ranks that live, since the last census."""
        holders = self.holders(name)
        had = {rank for rank in self.saved if name in self.census[rank]}
        return had == holders.keys() and all(
            _matches(self.census[rank][name], variable) for rank, variable in holders.items()
        )


def _steps(saved: Saved) -> int:
    return sum(variable.steps for variable in saved.variables.values() if any(variable.in_training))


def _matches(then: Counted, now: Variable) -> bool:
    """Whether it is the same value, apart from what the ranks have trained together since."""
    if not (then.digest and now.digest) or then.digest.outline != now.digest.outline:
        return False
    states = zip(then.digest.states, now.digest.states, now.in_training, strict=False)
    return all(earlier == later or in_training for earlier, later, in_training in states)


def _take(own: RankPlan, name: str, rank: int, variable: Variable, as_name: str = "") -> None:
    if variable.group is None:
        own.lost[name] = variable.problem
    else:
        own.taken[as_name or name] = rank, name


def _recover(plan: Plan, old: _Old, name: str, is_resendable: bool) -> None:
    holders = old.holders(name)
    for rank, own in enumerate(plan.ranks):
        if rank in holders:
            _take(own, name, rank, holders[rank])
        elif rank not in old.saved:
            _replace_dead(own, old, rank, name, is_resendable)
    if holders and all(name in own.taken for own in plan.ranks):
        source, variable = next(iter(holders.items()))
        if any(variable.in_training):
            plan.sources[name] = source, variable.in_training


def _replace_dead(own: RankPlan, old: _Old, rank: int, name: str, is_resendable: bool) -> None:
    then, holders, fate = old.census[rank].get(name), old.holders(name), old.fate_of(rank)
    is_everywhere = holders.keys() == old.saved.keys()
    if then is None and not (is_everywhere and name not in old.census[old.leader]):
        return  # Only some ranks had it.
    # A rank may have rebound a module's name, but then its census says so.
    equal = [
        (source, variable)
        for source, variable in holders.items()
        if (then and _matches(then, variable))
        or (variable.is_replica and is_everywhere and not (then and old.is_unchanged(name)))
    ]
    if equal:
        _take(own, name, *min(equal, key=lambda pair: pair[1].group is None))
    elif problems := [variable.problem for variable in holders.values() if variable.problem]:
        own.lost[name] = problems[0]
    elif then and not then.digest:
        own.lost[name] = f"{fate}, and its value could not be compared with the others'"
    elif then is None or not old.is_unchanged(name):
        if holders:
            own.lost[name] = f"{fate}, and the last cell may have set or changed it"
    elif then.small is not None:
        own.small[name] = then.small
    elif is_resendable and then.digest:
        own.resent[name] = then.digest
    else:
        own.lost[name] = f"{fate}, and no other rank held that value"


def _resize(plan: Plan, old: _Old, name: str, is_resendable: bool) -> None:
    holders, lost_on = old.holders(name), old.lost_on(name)
    can_resend = is_resendable and holders.keys() == old.saved.keys() and old.is_unchanged(name)
    is_whole = len(holders) == old.size or can_resend
    if problems := [variable.problem for variable in holders.values() if variable.group is None]:
        _lose_everywhere(plan, name, problems[0])
    elif not holders:
        _lose_everywhere(plan, name, "only a rank that died held it")
    elif is_whole and all(each.is_scattered for each in holders.values()):
        plan.reshared.append(name)
    elif _is_replicated(old, name):
        leader, variable = next(iter(holders.items()))
        for rank, own in enumerate(plan.ranks):
            source = rank if rank in holders else leader
            _take(own, name, source, holders[source])
        if any(variable.in_training):
            plan.ranks[0].taken[name] = leader, name
            plan.sources[name] = 0, variable.in_training
    elif holders.keys() == {0} and not (lost_on or any(name in each for each in old.census[1:])):
        _take(plan.ranks[0], name, 0, holders[0])
    else:
        # A part that was cut for the old size would be wrong at the new one.
        listed = f"{name}_by_rank"
        while old.holders(listed):
            listed += "_"
        plan.lists[listed] = [f"{listed} {rank}" for rank in range(old.size)]
        for rank, variable in holders.items():
            _take(plan.ranks[0], name, rank, variable, as_name=f"{listed} {rank}")
        plan.moved[name] = listed
        if lost_on:
            plan.gaps[name] = lost_on
        _lose_everywhere(plan, name, f"each rank had its own; rank 0 has them in {listed}")


def _is_replicated(old: _Old, name: str) -> bool:
    holders = old.holders(name)
    first, *others = holders.values()
    if holders.keys() != old.saved.keys():
        return False
    for dead in set(range(old.size)) - old.saved.keys():
        _replace_dead(trial := RankPlan(), old, dead, name, is_resendable=False)
        if name not in trial.taken:
            return False
    return all(_matches(Counted(other.digest), first) for other in others)


def _lose_everywhere(plan: Plan, name: str, reason: str) -> None:
    for own in plan.ranks:
        own.lost[name] = reason
