"""After any fault, the same wrapper and optimizer go on, and equal one process."""

import time

import pytest
from support import after, assert_in_time, interrupt_when
from torch_programs import MODELS, assert_as_one_process, assert_healthy

import hvdnb

IN_BACKWARD = """
def fail(module, inputs, output):
    if r == 1: output.register_hook(lambda gradient: 1 / 0)
hook = net[0].register_forward_hook(fail)
try: train(model, optimizer, steps_of(optimizer) + 1)
finally: hook.remove()"""


@pytest.mark.timing_bound
@pytest.mark.parametrize("kind", MODELS)
def test_training_goes_on_after_a_raise_anywhere_in_a_step(pair, kind):
    pair.run(MODELS[kind])
    at = "train(model, optimizer, 99, lambda place: r == {} and place == {!r} and 1 / 0)"
    places = [at.format(rank, place) for rank, place in enumerate(["forward", "backward"])]
    for turn, source in enumerate([IN_BACKWARD, *places, at.format(1, "before"), IN_BACKWARD]):
        began = time.monotonic()
        with pytest.raises(hvdnb.CellError, match="ZeroDivisionError") as failure:
            pair.run(source)
        assert len(failure.value.ranks) == 1
        if turn:
            assert_in_time(time.monotonic() - began, 2)
        pair.run(f"train(model, optimizer, {3 * turn + 3})")
        assert_as_one_process(pair, steps=3 * turn + 3)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("loop", ["range(10**9)", "hvdnb.progress(range(10**9))"])
def test_an_interrupt_leaves_all_ranks_at_one_step(pair, kind, loop):
    pair.run(MODELS[kind] + "\ntrain(model, optimizer, 1)")
    # Slow steps, so that the rounding of Adam's few steps stays far below the limit.
    slow = "train(model, optimizer, step + 2, lambda place: time.sleep(0.01 * r))"
    with interrupt_when(after(0.7)), pytest.raises(KeyboardInterrupt, match="keep their variables"):
        pair.run(f"for step in {loop}: {slow}")
    pair.run("train(model, optimizer, steps_of(optimizer) + 2)")
    assert_as_one_process(pair)


@pytest.mark.timing_bound
def test_a_rank_with_more_steps_is_named_with_its_line(pair):
    pair.run(MODELS["ddp"])
    began = time.monotonic()
    with pytest.raises(hvdnb.CellError) as failure:
        pair.run("train(model, optimizer, 3 + r)")
    assert_in_time(time.monotonic() - began, 10)
    text = str(failure.value)
    assert "loss.backward()" in text and "hvdnb.shard(loader)" in text and "hvdnb.fit" not in text
    pair.run("train(model, optimizer, 5)")
    assert_as_one_process(pair, steps=5)


def test_ranks_that_wait_in_different_groups_are_freed(trio):
    trio.run("low, high = dist.new_group([0, 1]), dist.new_group([1, 2])")
    with pytest.raises(hvdnb.CellError, match="out of step"):
        trio.run("dist.barrier([low, high, None][r])")
    with pytest.raises(hvdnb.CellError, match="ZeroDivisionError"):
        trio.run("1 / r; dist.new_group([0]), dist.barrier(low)")
    assert trio.run("t = torch.ones(1); r and dist.all_reduce(t, group=high); t.item()") == [
        1,
        2,
        2,
    ]
    assert_healthy(trio)


def test_a_slow_rank_is_not_stuck(pair):
    pair.run("time.sleep(4.5 * r); dist.barrier()")
    assert_healthy(pair)


def test_only_a_cell_that_ran_backward_costs_the_gradients(pair, capsys):
    pair.run(MODELS["ddp"] + "\nmodel(x[0]).sum().backward()")
    for source, are_kept in ("typo", True), ("model(x[0]).sum().backward(); typo", False):
        with pytest.raises(hvdnb.CellError, match="NameError"):
            pair.run(source)
        assert ("gradients were cleared" in capsys.readouterr().err) != are_kept
        assert pair.run("net[0].weight.grad is not None") == [are_kept] * 2


def test_uneven_data_works_under_join(pair):
    pair.run(MODELS["ddp"] + "\nwith model.join(): train(model, optimizer, 2 + r)")
    assert pair.run("hvdnb.check_sync(model); steps_of(optimizer)") == [2, 3]


def test_replicas_that_differ_are_named(pair, capsys):
    pair.run(MODELS["ddp"] + "\ntrain(model, optimizer, 2)")
    assert "drifted" not in capsys.readouterr().err
    pair.run("train(net, optimizer, 4)")
    assert "'Sequential' have drifted apart" in capsys.readouterr().err
    with pytest.raises(hvdnb.CellError, match=r"module.0.weight: rank 1"):
        pair.run("hvdnb.check_sync(model)")


def test_a_signal_handlers_error_inside_a_collective_waits_for_its_end(pair):
    """A data loader's handler raises when one of its processes dies."""
    program = """import signal
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
signal.setitimer(signal.ITIMER_REAL, 0.2) if r else time.sleep(0.6)
dist.all_reduce(torch.ones(10**5)); dist.barrier()"""
    with pytest.raises(hvdnb.CellError, match="ZeroDivisionError"):
        pair.run(program)
    assert_healthy(pair)


def test_gradients_that_fsdp_has_not_yet_reduced_are_cleared_too(pair):
    pair.run(MODELS["fsdp"])
    unsynced = "model.set_requires_gradient_sync(False); model(x[0]).sum().backward()"
    with pytest.raises(hvdnb.CellError, match="ZeroDivisionError"):
        pair.run(f"{unsynced}; model.set_requires_gradient_sync(True); 1 / 0")
    pair.run("train(model, optimizer, 2)")
    assert_as_one_process(pair, steps=2)
