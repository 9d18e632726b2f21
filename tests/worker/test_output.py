import re
import time

import psutil
from support import folder_of

from hvdnb.worker.output import TEXT_LIMIT


def test_common_lines_show_once_and_others_name_their_rank(clusters, capsys):
    clusters(4).run("print('all'); print('odd' if r % 2 else f'rank {r}'); print('end', end='')")
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1]) == ("all", "end")
    assert sorted(lines[1:-1]) == ["[0] rank 0", "[1,3] odd", "[2] rank 2"]


def test_native_and_forked_output_shows_and_tensorflows_noise_does_not(cluster, capsys):
    cluster.run("""
import multiprocessing
forking = multiprocessing.get_context("fork"); go = forking.Event()
child = forking.Process(target=lambda: go.wait() and print("forked"))
child.start(); hvd.allreduce(t)
os.system("echo child")
go.set(); child.join()
""")
    # In one cell, the ranks could read the two streams in different orders.
    cluster.run('tf.print("native")')
    assert tuple(capsys.readouterr()) == ("child\nforked\n", "native\n")
    assert re.search("absl::|I tensorflow/", (folder_of(cluster) / "rank-0.log").read_text())


def test_a_flood_is_bounded_logged_and_does_not_spill(plain, capsys):
    before = psutil.Process().memory_info().rss
    plain.run("for i in range(200_000): print(i, 'x' * 1000)")
    out, err = capsys.readouterr()
    assert len(out) < 2.1 * TEXT_LIMIT and "%hvd logs" in err
    assert psutil.Process().memory_info().rss - before < 50e6
    assert plain.logs(1, lines=1).endswith("199999 " + "x" * 1000)
    assert (folder_of(plain) / "rank-1.log").stat().st_size > 200e6
    plain.run("print('next')")
    assert tuple(capsys.readouterr()) == ("next\n", "")


def test_one_huge_write_is_bounded(plain, capsys):
    plain.run("print('x' * 50_000_000)")
    out, err = capsys.readouterr()
    assert len(out) <= TEXT_LIMIT + 1 and "%hvd logs" in err


def test_displays_are_bounded(plain, capsys):
    plain.run("for _ in range(80): display({'image/png': 'A' * 2**20}, raw=True)", ranks=0)
    assert "cut at 64 MiB" in capsys.readouterr().err


def test_a_thread_that_prints_between_cells_goes_to_the_log(plain, capsys):
    plain.run("import threading; timer = threading.Timer(0.3, print, ['late']); timer.start()")
    time.sleep(1)
    plain.run("pass")
    assert capsys.readouterr().out == ""
    assert plain.logs().endswith("late")
