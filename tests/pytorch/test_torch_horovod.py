"""`--strategy horovod`. Its first start compiles Horovod, for which CI has no time."""

import pytest
from support import after, interrupt_when
from torch_programs import ADAM, PRELUDE, assert_as_one_process, assert_healthy

import hvdnb

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
WRAP = "\noptimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())"
MODEL = "import horovod.torch as hvd; hvd.init(); model = make()" + ADAM + WRAP


@pytest.fixture(scope="module")
def workers():
    with hvdnb.Cluster(workers=2, framework="torch", strategy="horovod") as cluster:
        cluster.run(PRELUDE)
        yield cluster


def test_the_optimizer_goes_on_after_a_raise_anywhere_in_a_step(workers):
    workers.run(MODEL)
    for turn, place in enumerate(["before", "forward", "backward"] * 2):
        with pytest.raises(hvdnb.CellError, match="ZeroDivisionError") as failure:
            workers.run(
                f"train(model, optimizer, 99, lambda at: 1 / ((r, at) != ({turn % 2}, {place!r})))"
            )
        assert failure.value.ranks == [turn % 2]
        workers.run(f"train(model, optimizer, {2 * turn + 2})")
        assert_as_one_process(workers, steps=2 * turn + 2)


def test_an_interrupt_leaves_all_ranks_at_one_step(workers):
    workers.run(MODEL)
    for _ in range(5):
        with interrupt_when(after(0.3)), pytest.raises(KeyboardInterrupt):
            workers.run("train(model, optimizer, 10**9, lambda _: time.sleep(0.01))")
        assert_as_one_process(workers)


def test_ranks_out_of_step_are_named(workers):
    with pytest.raises(hvdnb.CellError, match=r"(?s)out of step.*name=str\(r\)"):
        workers.run("hvd.allreduce(torch.ones(1), name=str(r))")
    assert workers.run("hvd.allreduce(torch.tensor(1.0 * r)).item()") == [0.5, 0.5]
    assert_healthy(workers)


def test_a_model_can_get_another_optimizer(workers):
    workers.run(f"{MODEL}\nearlier = optimizer{ADAM}{WRAP}\ntrain(model, optimizer, 3)")
    assert_as_one_process(workers, steps=3)


def test_uneven_data_works_with_join_and_sets_work(workers):
    assert workers.run(f"{MODEL}\ntrain(model, optimizer, 2 + r); hvd.join()") == [1, 1]
    alone = "last = hvd.add_process_set([1]); r and hvd.allreduce(torch.ones(1), process_set=last).item()"
    assert workers.run(alone) == [0, 1]
