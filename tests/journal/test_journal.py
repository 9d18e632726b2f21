"""The journal's files, written as a kernel writes them but without workers."""

import json
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pandas
import pytest
from support import eventually

import hvdnb
from hvdnb.client.job_report import JobReport
from hvdnb.client.merge import Entry
from hvdnb.client.recording.scribe import MOST_TASKS, Manner, Scribe
from hvdnb.client.view import TextView
from hvdnb.journal import pruning
from hvdnb.journal.run import Line, Run, TaskResult
from hvdnb.journal.store import Journal
from hvdnb.jupyter import history, past_curves
from hvdnb.protocol.events import Progress
from hvdnb.system.processes import ProcessId

FORMAT_1 = Path(__file__).with_name("format-1.json").read_text()
FIT = TaskResult("fit", "fit", {"loss": 1.0}, "epoch", {"loss": [(1.0, 1.0)]})


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    return Journal.here()


def new_run(**fields):
    usual = {"folder": "/f", "notebook": None, "source": "pass", "cluster": "c", "options": {}}
    usual |= {"ranks": [0, 1], "started": time.time(), "host": socket.gethostname()}
    return Run(**usual | {"writers": [ProcessId.of(os.getpid())]} | fields)


def add(journal, **fields):
    run = new_run(id=journal.reserve(), **{"status": "finished"} | fields)
    journal.write(run)
    return run.id


def new_scribe(journal, secrets=(), **fields):
    scribe = Scribe(journal, new_run(**fields), Manner([0, 1], True, True, list(secrets)))
    scribe.begin()
    return scribe


def ended(scribe):
    scribe.end(JobReport([0, 1]))
    return scribe.journal.read(scribe.run.id)


def display(text, kind="display", id=None):
    content = {"data": {"text/plain": text}, "metadata": None, "transient": {"display_id": id}}
    return Entry(kind, json.dumps(content), [0, 1])


def report(task, title, **metrics):
    return Progress(task, title, 1, 1, 5, 5, 5, 1.0, None, None, 0.0, metrics, True, True)


def test_an_entry_of_format_1_stays_readable(journal, capsys):
    journal.file(journal.reserve()).write_text(FORMAT_1)
    (row,) = pandas.DataFrame(hvdnb.runs()).itertuples()
    assert (row.id, row.status, row.workers, row.started.year) == (1, "failed", 2, 2026)
    assert (row.output, row.metrics) == ("[1] hello\n3\n", {"loss": 0.5, "odd": None})
    assert row.curves == [{"loss": [(1, 2), (2, 0.5)]}]
    history.show(None, TextView(), draws=False)
    shown = capsys.readouterr()
    assert (
        shown.out.endswith("[1] hello\n3\nfit  epoch 2/2  loss 0.5\n") and "KeyError" in shown.err
    )


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (FORMAT_1[:200], "damaged. Delete"),
        ("\0" * 64, "damaged. Delete"),
        ("[]", "damaged. Delete"),
        ("[" * 100_000, "damaged. Delete"),
        (FORMAT_1.replace("1780000000", "NaN"), "damaged. Delete"),
        (FORMAT_1.replace("[[1, 2], [2, 0.5]]", "[]"), "damaged. Delete"),
        ('{"format": 2, "source": ["other"]}', "newer hvdnb. Upgrade"),
    ],
    ids=["cut", "zeros", "list", "deep", "time", "curve", "newer"],
)
def test_an_unreadable_entry_is_named_and_costs_no_other(journal, capsys, text, remedy):
    add(journal, source="before")
    journal.file(journal.reserve()).write_text(text)
    journal.reserve()  # As a kill before the first write leaves it.
    history.show(None, TextView(), draws=False)
    shown = capsys.readouterr()
    assert shown.out.startswith("Cell 1 has finished") and remedy in shown.err
    add(journal, source="after")
    assert [(run["id"], run["source"]) for run in hvdnb.runs()] == [(1, "before"), (4, "after")]
    with pytest.raises(hvdnb.UsageError, match=remedy):
        history.show(2, TextView(), draws=False)


def test_writers_in_one_folder_never_share_an_id(journal):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: add(Journal(journal.path), source=str(n)), range(100)))
    assert sorted(int(run["source"]) for run in hvdnb.runs()) == list(range(100))


def test_each_folder_has_its_own_private_journal(journal, tmp_path):
    add(journal)
    (tmp_path / "link").symlink_to(tmp_path)
    assert Journal.of(tmp_path / "link").ids() == [1] and Journal.of(tmp_path / "x").ids() == []
    paths = [journal.path.parent, journal.path, journal.file(1)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600]


def test_a_kill_during_a_write_leaves_a_whole_entry_without_a_known_end(journal):
    add(journal, status="running", output=[Line("stdout", "", "x" * 1000)] * 1000)
    code = (
        "import os, sys, msgspec; from hvdnb.journal.store import Journal\n"
        "from hvdnb.system.processes import ProcessId\n"
        "journal = Journal.here()\n"
        "run = msgspec.structs.replace(journal.read(1), writers=[ProcessId.of(os.getpid())])\n"
        "while True: journal.write(run)"
    )
    with subprocess.Popen([sys.executable, "-c", code]) as writer:
        try:
            assert eventually(lambda: journal.read(1).writers[0].pid == writer.pid, 60)
            assert all(journal.read(1).status == "running" for _ in range(20))
        finally:
            writer.send_signal(signal.SIGKILL)
    assert (journal.read(1).status, len(journal.read(1).output)) == ("unknown", 1000)


@pytest.mark.parametrize(("silent_for", "status"), [(30, "running"), (3600, "unknown")])
def test_another_hosts_cell_runs_while_it_is_being_saved(journal, silent_for, status):
    add(journal, status="running", host="far", started=time.time() - silent_for)
    assert journal.read(1).status == status


def test_small_cells_push_out_neither_a_fit_nor_a_running_cell(journal, monkeypatch):
    monkeypatch.setattr(pruning, "MOST_CELLS", 5)
    fit, running = add(journal, tasks=[FIT]), add(journal, status="running")
    newer, damaged = journal.reserve(), journal.reserve()
    journal.file(newer).write_text('{"format": 2}')
    journal.file(damaged).write_text("{")
    for _ in range(37):
        ended(new_scribe(journal))
    assert journal.ids() == [fit, running, newer, 37, 38, 39, 40, 41]


@pytest.mark.parametrize(("limit", "value"), [("MOST_CELLS", 2), ("MOST_BYTES", 45_000)])
def test_fits_are_bounded_too(journal, monkeypatch, limit, value):
    monkeypatch.setattr(pruning, limit, value)
    for _ in range(21):
        add(journal, tasks=[FIT], source="x" * 10_000)
    pruning.prune_if_due(journal, 21)
    assert journal.ids() == [18, 19, 20, 21]


def test_old_drafts_and_long_unused_journals_go(journal):
    unused, used = Journal.of("/unused"), Journal.of("/used")
    add(unused), add(used), add(journal)
    old, fresh = journal.path / ".draft-old", journal.path / ".draft-fresh"
    old.mkdir(), fresh.mkdir()
    for path in (old, unused.path):
        os.utime(path, (0, 0))
    pruning.prune_if_due(journal, 1)
    assert [path.exists() for path in (unused.path, used.path, old, fresh)] == [False, True] * 2


def test_a_journal_that_cannot_be_made_is_tried_again_at_the_end(journal, tmp_path):
    (tmp_path / "state").touch()
    scribe = new_scribe(journal)
    assert isinstance(scribe.problem, OSError) and hvdnb.runs() == []
    (tmp_path / "state").unlink()
    assert ended(scribe).status == "finished"


def test_a_flood_keeps_its_end_and_says_what_is_missing(journal):
    scribe = new_scribe(journal, source="x" * 10**6)
    scribe.add_output([display("first"), *[display("f" * 900_000)] * 3, display("g" * 3 * 10**6)])
    scribe.add_output(Entry("stdout", f"line {n}", [1]) for n in range(20_000))
    output = ended(scribe).output
    assert "lines and 2 displays]" in output[0].text and "of 3 MiB" in str(output[3].data)
    assert output[-1] == Line("stdout", "[1] ", "line 19999")
    assert journal.file(1).stat().st_size < 2.5 * 1024**2


def test_cleared_and_updated_output_is_kept_as_it_was_last_seen(journal):
    scribe = new_scribe(journal)
    clear = Entry("clear_output", '{"wait": true}', [0, 1])
    entries = [display("gone"), clear, display("a", id="x"), display("b", "update", id="x"), clear]
    scribe.add_output(entries)
    assert [item.data["text/plain"] for item in ended(scribe).output] == ["b"]


def test_evaluations_do_not_push_out_a_fits_curves(journal):
    scribe = new_scribe(journal)
    scribe.add_progress(0, report(1, "fit", **{"<b>loss": "2", "odd": "nan", "huge": "1e308"}))
    for number in range(2, MOST_TASKS + 4):
        scribe.add_progress(0, report(number, "evaluate", loss="3"))
    run = ended(scribe)
    assert len(run.tasks) == MOST_TASKS and "leaves out 3" in run.output[-1].text
    assert run.metrics == {"<b>loss": 2, "odd": None, "huge": 1e308}
    html = past_curves.as_html(run.tasks)
    assert "<b>" not in html and repr(past_curves.as_picture(run.tasks)) == "Curves of <b>loss"


def test_a_secret_is_hidden_wherever_it_shows_and_spoils_no_field(journal):
    secret = 'pass"wörd\\1'
    scribe = new_scribe(journal, [secret, "finished", "stdout"], source=f"login({secret})\udcff")
    scribe.add_output([Entry("stdout", secret, [0]), display(secret)])
    scribe.add_progress(0, report(1, secret, **{secret: "1"}))
    run = ended(scribe)
    assert run.status == "finished" and "wörd" not in str(msgspec.to_builtins(run))
    assert run.source == "login([hidden])\udcff"


def test_history_lists_the_last_twenty_and_offers_the_rest(journal, capsys):
    history.print_history(is_whole=False)
    assert "No %%hvd cell" in capsys.readouterr().out
    for number in range(22):
        add(journal, source=f"import keras\n\nfit({number})", tasks=[FIT])
    history.print_history(is_whole=False)
    _, first, *rest, offer = capsys.readouterr().out.splitlines()
    assert first.startswith("3 ") and first.endswith("finished  loss 1   fit(2)")
    assert len(rest) == 19 and "--all" in offer
    history.print_history(is_whole=True)
    assert len(capsys.readouterr().out.splitlines()) == 23
