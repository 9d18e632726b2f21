"""Handing out trials, on workers without a framework."""

import os
import re
import signal
import time

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import after, interrupt_when, notes

import hvdnb
from hvdnb.config.arguments import split_line
from hvdnb.journal.store import Journal
from hvdnb.jupyter.sweep_values import parse_sweeps


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("lr=0.1,1e-3,-2", {"lr": [0.1, 0.001, -2]}),
        ("lr=0.1, 0.01,  units=32,", {"lr": [0.1, 0.01], "units": [32]}),
        ("lr=[0.1, 0.01]", {"lr": [0.1, 0.01]}),
        ("a=(32,16),(8,) b=[1],[2,3]", {"a": [(32, 16), (8,)], "b": [[1], [2, 3]]}),
        ("a=adam,'sgd',runs/a-1.keras,007", {"a": ["adam", "sgd", "runs/a-1.keras", "007"]}),
        ("a=false,TRUE,None,inf", {"a": [False, True, None, float("inf")]}),
    ],
)
def test_values_are_read_as_people_write_them(line, values):
    assert parse_sweeps(split_line(line)) == values


@pytest.mark.parametrize(
    "line",
    [
        "lr",
        "lr=",
        "lr=1,,2",
        "lr=0.1;0.2",
        "lr=0.1 0.2",
        "a=1 a=2",
        "for=1",
        "a=range(3)",
        "a=$b",
        "a=1,b=2",
    ],
)
def test_values_that_could_be_misread_are_refused(line):
    with pytest.raises(hvdnb.UsageError, match="--sweep"):
        parse_sweeps(split_line(line))


@given(st.lists(st.integers() | st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_numbers_come_back_exactly(numbers):
    assert parse_sweeps([f"a={','.join(map(repr, numbers))}"]) == {"a": numbers}


@pytest.mark.parametrize("per_trial", [1, 2])
def test_a_trial_has_its_group_as_its_world_and_sees_the_workers_variables(plain, per_trial):
    def trial(a, b):
        for step in (loop := hvdnb.progress(range(3))):
            loop.log(loss=a / 3 + step)
        return a * b, kept, hvd.allgather_object(hvd.rank()), hvdnb.shard([1, 2])

    records = plain.sweep(trial, {"a": [1, 2], "b": range(3, 5)}, per_trial)
    assert [record.params for record in records] == [
        {"a": a, "b": b} for a in (1, 2) for b in (3, 4)
    ]
    rest = ("kept", [0], [1, 2]) if per_trial == 1 else ("kept", [0, 1], [1])
    assert [record["result"] for record in records] == [(n, *rest) for n in (3, 4, 6, 8)]
    assert records[0].history == {"loss": [1 / 3 + 2]} and records[0].error is None
    assert plain.run("hvd.allgather_object((hvd.rank(), os.environ['RANK']))")[0] == [
        (0, "0"),
        (1, "1"),
    ]


def test_each_group_takes_the_next_trial_as_it_comes_free(plain, tmp_path):
    def trial(n):
        while n == 0 and not (tmp_path / "5").exists():
            time.sleep(0.01)
        (tmp_path / str(n)).touch()
        return os.getpid()

    first, *others = (record.result for record in plain.sweep(trial, [{"n": n} for n in range(6)]))
    assert len(set(others)) == 1 and first not in others


@pytest.mark.parametrize("per_trial", [1, 2])
def test_a_trial_that_fails_does_not_stop_the_others(plain, per_trial, capsys):
    def trial(n):
        value = 1 / (n if hvd.rank() == hvd.size() - 1 else 1)
        return hvd.allgather_object(value)[-1] if n < 4 else (each for each in ())

    records = plain.sweep(trial, {"n": [1, 0, 0, 2, 4]}, per_trial)
    assert [record.result for record in records] == [1, None, None, 0.5, None]
    assert "ZeroDivisionError" in records[1].error and "generator" in records[4].error
    assert re.search(r"\[trial [12]\] failed as trial [12] did", capsys.readouterr().err)


def test_an_interrupt_keeps_the_finished_trials(plain, tmp_path):
    def trial(n):
        (tmp_path / str(n)).touch()
        time.sleep(60 * (n > 1))
        return n

    with interrupt_when(lambda: len(list(tmp_path.iterdir())) == 4):
        records = plain.sweep(trial, {"n": range(6)})
    assert [(r.status, r.result) for r in records] == [
        ("finished", 0),
        ("finished", 1),
        *[("stopped", None)] * 4,
    ]
    assert plain.run("kept") == ["kept"] * 2


@pytest.mark.slow
def test_a_death_keeps_the_finished_trials_and_the_variables(capsys):
    def trial(n):
        time.sleep(n)
        return os.kill(os.getpid(), signal.SIGKILL) if n == 1 else n

    with hvdnb.Cluster(workers=2, framework="none") as cluster:
        cluster.push(kept=5)
        records = cluster.sweep(trial, {"n": [0, 30, 1, 0]})
        assert [record.result for record in records] == [0, None, None, None]
        assert "SIGKILL" in records[2].error and "%hvd recover" in capsys.readouterr().err
        assert cluster.recover().run("kept, hvd.size()") == [(5, 2)] * 2


@pytest.mark.slow
def test_a_rank_that_has_run_out_of_trials_is_not_idle():
    with hvdnb.Cluster(workers=2, framework="none", idle_timeout="4s") as cluster:
        records = cluster.sweep(lambda n: time.sleep(n), {"n": [0, 6]})
    assert [record.status for record in records] == ["finished"] * 2


def test_trials_draw_their_own_numbers_whichever_rank_takes_them(plain):
    plain.run("import random; random.seed(1); np.random.seed(1)")
    draws = [
        [r.result for r in plain.sweep(lambda n: np.random.rand(), {"n": range(4)}, k)]
        for k in (1, 2)
    ]
    assert draws[0] == draws[1] and len(set(draws[0])) == 4
    assert len(set(plain.run("random.random(), np.random.rand()"))) == 1


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (({"a": 1},), "list of values"),
        (({"a": "abc"},), "list of values"),
        (({"a": []},), "no trials"),
        (({"a": range(10**9)},), "10,000"),
        (([1, 2],), "list of dicts"),
        (({"b": [1]},), "Give it these as arguments: b"),
        (({"a": [1]}, 3), "cannot have 3 ranks"),
        (({"a": [bytes(10**7)]},), "Push large values"),
    ],
)
def test_bad_trials_are_refused(plain, arguments, remedy):
    with pytest.raises(hvdnb.UsageError, match=remedy):
        plain.sweep(lambda a: a, *arguments)


@pytest.mark.parametrize("per_trial", [1, 2])
def test_optuna_searches_and_prunes(plain, per_trial):
    def objective(trial):
        x = trial.suggest_int("x", 0, 5)
        assert len(set(hvd.allgather_object((x, trial.number)))) == 1
        trial.report(x, step=0)
        if trial.should_prune():
            raise optuna.TrialPruned
        return {0: None, 1: 1 / x if x else 0}.get(x, x)

    study = optuna.create_study(
        sampler=optuna.samplers.GridSampler({"x": range(6)}, seed=0),
        pruner=optuna.pruners.ThresholdPruner(upper=3.5),
    )
    records = plain.sweep(objective, study, per_trial, n_trials=50)
    by_x = {record.params["x"]: record.status for record in records}
    assert by_x == {
        0: "failed",
        1: "finished",
        2: "finished",
        3: "finished",
        4: "pruned",
        5: "pruned",
    }
    assert study.best_params == {"x": 1} and len(study.trials) == len(records) < 10
    assert all(trial.state.is_finished() for trial in study.trials)


def test_an_interrupt_leaves_no_trial_of_the_study_running(plain):
    study = optuna.create_study()
    with interrupt_when(after(1.5)):
        plain.sweep(lambda trial: time.sleep(60), study, n_trials=5)
    assert [trial.state.name for trial in study.trials] == ["FAIL"] * 2


def test_a_cell_runs_for_each_combination_and_leaves_the_variables_as_they_were(kernel):
    kernel.ok("scale = 10")
    cell = "%%hvd -i scale -o kept,n --sweep a=1,2 --sweep b=x,y\nkept += b; n = a * scale / (kept != 'keptx' or a - 2)\nprint(a)"
    said = kernel.ok(cell)
    assert kernel.value("kept, n") == "['keptx', 'kepty', None, 'kepty'] [-10.0, 10.0, None, 20.0]"
    assert "[trial 3] 2" in said.text and re.search(r"\[trial 2\] rank \d failed", said.text)
    assert re.search(r"2 +2 +x +failed .*ZeroDivisionError", said.displays[-1]["text/plain"])


def test_an_output_that_a_trial_has_not_set_is_none(kernel):
    said = kernel.ok("%%hvd --sweep a=1,2 -o kept,typo\nif a == 1: kept = a").text
    assert kernel.value("kept, typo") == "[1, None] [None, None]" and "None for typo" in said


def test_functions_do_not_keep_another_value_of_a_swept_name_silently(kernel):
    kernel.ok("%%hvd\nimport functools\n@functools.cache\ndef tenfold(): return 10 * swept")
    kernel.ok("swept = 0\ndef pushed(): return swept")
    said = kernel.ok("%%hvd -i pushed -o found --sweep swept=1,2,3,4\nfound = tenfold()").text
    assert kernel.value("found") == "[10, 20, 30, 40]" and "pushed brought its own swept" in said
    kernel.ok("%%hvd\ndel pushed")


def test_trials_with_other_values_have_other_folders(plain):
    def folders(rates):
        grid = {"loss": [abs], "rate": rates}
        return [
            r.result
            for r in plain.sweep(
                lambda loss, rate: hvdnb.worker.context.worker().trial.folder, grid
            )
        ]

    first, second = folders([1, 2]), folders([3, 1, 2])
    assert second[1:] == first and len(set(second)) == 3


def test_stop_binds_what_has_finished(kernel):
    said = kernel.run("%%hvd -o a --sweep a=0,60,61,1\ntime.sleep(a)", interrupt_after=2)
    assert "Stopped" in said.error and kernel.value("a") == "[0, None, None, None]"


def test_a_sweep_runs_in_the_background(kernel):
    kernel.ok("%%hvd --background -o late --sweep late=1,2,3\ntime.sleep(0.2)")
    kernel.ok("%hvd wait")
    assert kernel.value("late") == "[1, 2, 3]"


@pytest.mark.parametrize(
    ("cell", "remedy"),
    [
        ("%%hvd --sweep a=1,2\n1 / 0", "Every trial has failed"),
        ("%%hvd --sweep a=1,2\nif", "SyntaxError"),
        ("%%hvd --sweep a=1 -r 0\npass", "cannot take -r"),
        ("%%hvd --per-trial 2\npass", "is for a sweep"),
    ],
)
def test_a_sweep_that_cannot_work_raises(kernel, cell, remedy):
    assert remedy in kernel.run(cell).error


def test_what_makes_trials_depend_on_their_ranks_is_named(kernel):
    kernel.ok("parts, whole = [1, 2, 3, 4], [0]\n%hvd scatter parts\n%hvd push whole")
    assert "hvdnb:" not in kernel.ok("%%hvd --sweep a=1,2\nr = whole[0] + a").text
    said = kernel.ok("%%hvd --sweep a=1,2,3,4\nwhole[0] += a * sum(parts)").text
    assert "different values of parts," in said and "changed the workers' whole in place" in said


def test_200_trials_keep_the_widget_and_the_journal_bounded(kernel):
    loop = "for step in (loop := hvdnb.progress(range(2))): loop.log(loss=n / (1 + step))"
    said = kernel.ok(
        f"%%hvd --sweep n={','.join(map(str, range(200)))}\nfor _ in range(60):\n  {loop}"
    )
    updates = [at for at, message in said.timed if message["msg_type"] == "comm_msg"]
    assert updates and all(
        later - at >= 1 for at, later in zip(updates, updates[10:], strict=False)
    )
    assert said.displays[-2]["text/html"].count("finished") >= 200
    journal = Journal.of(kernel.value("__import__('os').getcwd()"))
    run = next(journal.latest_first([]))
    assert len(run.trials) == 200 and (journal.path / f"{run.id}.json").stat().st_size < 1024**2


def test_cells_and_trials_are_compared(kernel):
    cell = "%%hvd -i rate {}\nfor epoch in range(3):\n  for _ in (loop := hvdnb.progress([1])): loop.log(loss=rate * {} / (epoch + 1))"
    for rate, factor in (3, "1"), (6, "2"):
        kernel.ok(f"rate = {rate}")
        kernel.ok(cell.format("", factor))
    kernel.ok(cell.format("--sweep k=5,7", "k"))
    a, b, c = kernel.value("*[run['id'] for run in __import__('hvdnb').runs()[-3:]]").split()
    said = kernel.ok(f"%hvd compare {a}, {b} {c}.1")
    picture, table = said.displays
    rows = [line.split() for line in table["text/plain"].splitlines()]
    assert "image/png" in picture and rows == [
        ["id", "status", "rate", "workers", "k", "loss"],
        [a, "finished", "3", "2", "1"],
        [b, "finished", "6", "2", "4"],
        [f"{c}.1", "finished", "6", "1", "7", "14"],
    ]
    assert re.search(rf"Cell {b} against cell {a}:\n  - .*rate \* 1.*\n  \+ .*rate \* 2", said.text)
    for line in "%hvd compare", f"%hvd show {c}":
        assert f"{c}.0" in kernel.ok(line).displays[-1]["text/plain"]
    for id, remedy in (f"{c}.9", "has no trial 9"), ("99999", "has no cell"), ("x", "not an id"):
        assert remedy in kernel.run(f"%hvd compare {id}").error


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ("import os\nrate = 0.01\nrate * 2", "line 2 sets rate, which replaces the swept value"),
        ("rate, other = 1, 2\nindirect()", "line 1 sets rate"),
        ("dict(rate=1)", "does not use the variable rate"),
        ("rate = float(rate)", ""),
        ("def f():\n    rate = 1\nrate + 1", ""),
        ("indirect()", ""),
        ("globals()['rate']", ""),
    ],
)
def test_a_swept_value_that_has_no_effect_is_named(kernel, cell, said):
    kernel.ok("%%hvd\ndef direct(): return rate\ndef indirect(): return direct()")
    found = notes(kernel.ok(f"%%hvd --sweep rate=1,2\n{cell}").text)
    assert len(found) == bool(said) and all(said in each for each in found), found


def test_a_list_is_swept_only_in_braces(kernel):
    kernel.ok("rates = [1, 2]")
    assert "--sweep rate={rates}" in kernel.run("%%hvd --sweep rate=rates\nrate").error
    kernel.ok("%%hvd --sweep rate={rates} -o twice\ntwice = 2 * rate")
    assert kernel.value("twice") == "[2, 4]"


@pytest.mark.parametrize(("after", "count"), [("", 1), ("loop.log(loss=n)", 0)])
def test_a_table_of_single_batches_says_so(kernel, after, count):
    loop = "for batch in (loop := hvdnb.progress(np.ones((3, 2)))): loop.log(loss=n)"
    said = kernel.ok(f"%%hvd --sweep n=1,2,3\n{loop}\n{after}").text
    assert said.count("each trial's last batch") == count
