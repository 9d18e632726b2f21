from hvdnb.worker.stall_detector import Phase, RankState, StallDetector

RUNNING, MAYBE, WAITING, _, DONE, FAILED = Phase


def decisions(phases, seconds, moving=False, **fields):
    detector = StallDetector()
    return [
        detector.decide([RankState(p, tick * 100, tick * moving, **fields) for p in phases])
        for tick in range(seconds * 10)
    ]


def test_a_slow_rank_is_never_stuck():
    found = decisions([WAITING, RUNNING, DONE], 3600)
    assert not any(decision.release for decision in found)
    assert found[-1].waited_for == (1,)


def test_ranks_that_make_progress_or_compute_are_not_stuck():
    assert not any(decision.release for decision in decisions([WAITING, WAITING], 100, moving=True))
    assert not any(decision.release for decision in decisions([WAITING, WAITING], 100, computing=1))


def test_an_unsure_wait_gets_more_patience_unless_a_rank_has_finished():
    assert not any(decision.stalled for decision in decisions([MAYBE, MAYBE], 59))
    assert sum(decision.stalled for decision in decisions([MAYBE, MAYBE], 62)) == 1
    assert sum(decision.stalled for decision in decisions([MAYBE, DONE], 4)) == 1


def test_the_release_is_repeated_only_for_a_stranded_rank():
    assert sum(decision.release for decision in decisions([FAILED, RUNNING], 2)) == 1
    assert sum(decision.release for decision in decisions([FAILED, WAITING], 2)) > 3


def test_training_gets_time_to_end_its_step_unless_interrupted_twice():
    assert not any(r.signal for r in decisions([RUNNING], 1, interrupts=1, training=1))
    assert decisions([RUNNING], 1, interrupts=2, training=1)[0].signal
    assert decisions([RUNNING], 1, interrupts=1)[0].signal
