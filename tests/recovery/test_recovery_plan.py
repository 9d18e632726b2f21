"""Who gets what, for made-up ranks whose values are small numbers."""

from hypothesis import given
from hypothesis import strategies as st

from hvdnb.client.recovery.plan import make_plan
from hvdnb.client.recovery.store import Contents
from hvdnb.client.recovery.table import describe
from hvdnb.protocol.rescue import Counted, Digest, Saved, Variable

tables = st.dictionaries(st.sampled_from("abc"), st.integers(0, 2))


@st.composite
def deaths(draw, least_dead=1):
    """Each rank's values at the census, and those of the survivors at the rescue."""
    size = draw(st.integers(2, 4))
    common = draw(tables)
    then = [common | draw(tables) for _ in range(size)]
    dead = draw(st.sets(st.integers(0, size - 1), min_size=least_dead, max_size=size - 1))
    changes = draw(tables) if dead else {}
    return then, {rank: then[rank] | changes for rank in range(size) if rank not in dead}


def contents_of(then, now):
    census = [{n: Counted(Digest(str(v))) for n, v in table.items()} for table in then]
    ranks = {
        rank: Saved(
            {n: Variable("int", Digest(str(v)), group=0) for n, v in table.items()},
            *([[]], None, census, {}, []),
        )
        for rank, table in now.items()
    }
    return Contents(len(then), ranks)


@given(deaths())
def test_a_dead_rank_gets_only_what_it_had_and_all_else_is_named(case):
    then, now = case
    contents = contents_of(then, now)
    plan = make_plan(contents, len(then))
    for rank, own in enumerate(plan.ranks):
        values = {name: now[source][old] for name, (source, old) in own.taken.items()}
        if rank in now:
            assert values == now[rank] and not own.lost
            continue
        assert values.items() <= then[rank].items()
        assert then[rank].keys() <= values.keys() | own.lost.keys()
        assert all(name in describe(contents, plan) for name in own.lost)
        for name, value in then[rank].items():
            assert (name in values) == any(each.get(name) == value for each in now.values())


@given(deaths(least_dead=0), st.integers(1, 5))
def test_another_size_shares_only_what_all_had_and_drops_nothing(case, size):
    then, now = case
    size += size >= len(then)
    plan = make_plan(contents_of(then, now), size)
    for own in plan.ranks[1:]:
        for name, (source, _) in own.taken.items():
            held = [now.get(rank, table).get(name) for rank, table in enumerate(then)]
            assert set(held) == {now[source][name]}
    kept = {(name, now[source][name]) for source, name in plan.ranks[0].taken.values()}
    assert kept == {pair for table in now.values() for pair in table.items()}
