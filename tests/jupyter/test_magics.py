import json
import time

import pytest
from support import Kernel, assert_in_time, eventually

from hvdnb.jupyter.parsers import COMMANDS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("it's a folder")


@pytest.fixture(scope="module")
def kernel(folder, private_registry):
    kernel = Kernel(folder)
    assert "%hvd start" in kernel.run("%%hvd\n1").error
    # A module beside the notebook must not replace one that the workers need to start.
    (folder / "psutil.py").write_text("raise ImportError('the wrong psutil')")
    kernel.ok("from mpi4py import MPI\n%hvd start -n 2")
    (folder / "psutil.py").unlink()
    kernel.ok("%%hvd\nimport time, numpy as np, keras\nr, kept = hvd.rank(), 'kept'")
    yield kernel
    kernel.close()


@pytest.mark.slow
def test_starting_again_keeps_the_workers(kernel):
    table = kernel.ok("%hvd start -n 2  # the same").text
    assert "2 workers, ready" in table and "NUMA node" in table
    assert kernel.ok("%hvd status").text == table
    assert table.split(":")[0] in kernel.ok("%hvd list").text
    assert kernel.ok("%%hvd\nprint(kept)").text == "kept\n"


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("%hvd start --wrokers 2", "Did you mean --workers?"),
        ("%hvd start -n 0", "1 or more"),
        ("%hvd start --cpus 9999", "Choose from"),
        ("%hvd strat", "Did you mean start?"),
        ("%%hvd --nope\n1", "Choose from"),
        ("%%hvd -r 5\n1", "from 0 to 1"),
        ("%%hvd --show 1 -r 0\n1", "runs on rank 0"),
        ("%%hvd -i absent\n1", "Run the cell that defines it"),
        ("%%hvd -o absent_there\n1", "Define it in a %%hvd cell"),
        ("%%hvd --scale 2\n1", "like 1,2,4"),
        ("%%hvd --scale 0,2\n1", "like 1,2,4"),
        ("%%hvd --scale 1,2 -o kept\n1", "cannot take -o"),
        ("%%hvd --timeline absent/t.json\n1", "Create it"),
        (
            "open('mine.json', 'a').write('{}')\nget_ipython().run_cell_magic('hvd', '--timeline mine.json', '1')",
            "Choose another name",
        ),
        ("%hvd push a[0]", "Assign the value"),
        ("letters = (c for c in 'ab')\n%hvd push letters", "create it on the other side"),
        ("%hvd attach nobody", "No cluster named"),
    ],
)
def test_mistakes_get_a_short_remedy_and_cost_nothing(kernel, source, remedy):
    error = kernel.run(source).error
    assert remedy in error and len(error.splitlines()) == 1
    assert kernel.ok("%%hvd\nprint(kept)").text == "kept\n"


def test_a_timeline_shows_the_wait_for_input(kernel, folder):
    kernel.ok(
        "%%hvd --timeline input.json\n"
        "import keras\n"
        "def slow():\n"
        "    for _ in range(4):\n"
        "        time.sleep(0.2)\n"
        "        yield (np.ones((2, 1)),)\n"
        "model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])\n"
        "hvdnb.predict(model, slow(), data='sharded');"
    )
    events = json.loads((folder / "input.json").read_text())["traceEvents"]
    assert sum(e["dur"] for e in events if (e["pid"], e["name"]) == (1, "input")) >= 790_000


def test_a_timeline_tells_computing_from_waiting(kernel, folder):
    cell = (
        "%%hvd --timeline 'my trace.json'\n"
        "for _ in hvdnb.progress(range(4), 'steps'):\n"
        "    time.sleep(0.5 * r)\n"
        "    hvd.allreduce(np.ones(1000))\n"
    )
    assert "computing" in kernel.ok(cell).text

    def slices():
        events = json.loads((folder / "my trace.json").read_text())["traceEvents"]
        return [event for event in events if event["ph"] == "X"]

    def durations(rank, name):
        return [s["dur"] / 1e6 for s in slices() if (s["pid"], s["name"]) == (rank + 1, name)]

    assert sum(durations(1, "computing")) >= 2 and sum(durations(0, "waiting")) > 1
    assert sum(durations(0, "waiting")) > sum(durations(1, "waiting"))
    assert [len(durations(r, name)) for r in (0, 1) for name in ("allreduce", "steps")] == [
        4,
        1,
    ] * 2
    # A failed cell's is written too, over the last one.
    assert "KeyError" in kernel.run(f"{cell.replace('0.5', '0')}    raise KeyError").error
    assert len(durations(0, "allreduce")) == 1


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.long
def test_a_scaling_study_leaves_the_running_workers_alone(kernel):
    listed = kernel.ok("%hvd list").text
    kernel.ok("import numpy as np; rows = np.ones((400, 4), 'f')")
    outcome = kernel.ok(
        "%%hvd --scale 2,1 -i rows\nimport time\nkept = 'overwritten'\n"
        "for _ in hvdnb.progress(range(len(rows) // 10 // hvd.size()), batch_size=10): time.sleep(0.02)"
    )
    table = [line.split() for line in outcome.text.splitlines() if line[:1].isdigit()]
    assert [row[0] for row in table] == ["1", "2"] and table[0][3:] == ["1.00", "100%"]
    assert float(table[1][3]) == pytest.approx(
        int(table[1][2].replace(",", "")) / int(table[0][2]), 0.02
    )
    assert outcome.displays[-1]["text/plain"] == "Curves of samples/s, efficiency, %"
    assert kernel.ok("%%hvd\nprint(kept)").text == "kept\n"
    assert len(kernel.ok("%hvd list").text.splitlines()) == len(listed.splitlines())


def test_variables_go_both_ways(kernel):
    kernel.ok("a, b = 2, [3]")
    kernel.ok("%%hvd -i a,b -o c,d\nc, d = a + r, b * 2")
    assert kernel.value("c, d") == "2 [3, 3]"
    assert (
        kernel.ok("%hvd pull c --rank 1\nprint(c)\n%hvd pull c --all\nprint(c)").text
        == "3\n[2, 3]\n"
    )
    kernel.ok("%%hvd -r 1 -o c\nc = 'one'")
    assert kernel.value("c") == "one"
    kernel.ok("import numpy as np; p = np.arange(5)\n%hvd scatter p")
    kernel.ok("%%hvd\np = p + 10 * r")
    assert kernel.ok("%hvd gather p\nprint(p)").text == "[ 0  1  2 13 14]\n"


def test_show_chooses_whose_output_appears(kernel):
    assert kernel.ok("%%hvd --show all\nprint('x')").text == "[0] x\n[1] x\n"
    assert kernel.ok("%%hvd --show 1\nprint(r)").text == "1\n"


def test_ipython_syntax_and_rich_display(kernel):
    outcome = kernel.ok(
        "%%hvd\nfrom IPython.display import HTML\nword = 'hi'\n!echo {word}\n"
        "display(HTML('<b>once</b>'))\nimport asyncio; await asyncio.sleep(0)\nr"
    )
    assert outcome.text == "hi\n"
    assert [d.get("text/html") or d["text/plain"] for d in outcome.displays] == [
        "<b>once</b>",
        "[0] 0",
        "[1] 1",
    ]
    assert kernel.ok("%%hvd\nr;").displays == []
    assert "Return the number of items" in kernel.ok("%%hvd\nlen?").text
    assert "Wall time" in kernel.ok("%%hvd\n%%time\npass").text
    updated = kernel.ok("%%hvd -r 0\ndisplay('a', display_id=True).update('b')")
    assert [c["data"] for c in updated.contents("update_display_data")] == [{"text/plain": "'b'"}]


@pytest.mark.parametrize("ending", ["", "; plt.show()"])
def test_a_figure_shows_once(kernel, ending):
    outcome = kernel.ok(f"%%hvd\nimport matplotlib.pyplot as plt\n_ = plt.plot([1, 2]){ending}")
    assert [data["image/png"][:5] for data in outcome.displays] == ["iVBOR"]


def test_modules_and_files_are_found_as_in_a_plain_cell(kernel, folder):
    (folder / "beside.py").write_text("def fail():\n    raise OSError('here')")
    (folder / "sub").mkdir()
    (folder / "sub" / "deeper.py").write_text("value = 4")
    assert "beside.py, line 2, in fail" in kernel.run("%%hvd\nimport beside; beside.fail()").error
    kernel.ok("import sys; sys.path.append('sub')")
    assert kernel.ok("%%hvd\nimport deeper; print(deeper.value)").text == "4\n"
    kernel.ok("%cd sub")
    assert kernel.ok("%%hvd\nprint(open('deeper.py').read())").text == "value = 4\n"
    kernel.ok("%cd ..")


def test_autoreload_reaches_the_workers(kernel, folder):
    (folder / "edited.py").write_text("value = 1")
    kernel.ok("%load_ext autoreload\n%autoreload 2")
    kernel.ok("%%hvd\nimport edited")
    (folder / "edited.py").write_text("value = 22")
    assert kernel.ok("%%hvd\nprint(edited.value)").text == "22\n"
    kernel.ok("%autoreload 0")


@pytest.mark.timing_bound
def test_a_line_shows_at_once_and_survives_the_error(kernel):
    outcome = kernel.run("%%hvd\nprint('go'); time.sleep(5); 1 / 0")
    assert outcome.text == "go\n"
    assert_in_time(next(when for when, m in outcome.timed if m["msg_type"] == "stream"), 1)
    count = outcome.contents("execute_input")[0]["execution_count"]
    assert f"ranks 0-1 failed:\n  Cell In[{count}], line 1" in outcome.error


def test_a_progress_line_is_throttled(kernel):
    outcome = kernel.ok("%%hvd\nfor i in range(50_000): print('\\r', i, end='', flush=True)")
    assert len(outcome.timed) < 100 and outcome.text.endswith(" 49999\n")
    assert "\r 49998" in kernel.ok("%hvd logs --rank 1").text


def test_a_name_error_says_how_to_send_the_variable(kernel):
    kernel.ok("lr = 0.1")
    assert "`%%hvd -i lr`" in kernel.run("%%hvd\nprint(lr)").error


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("hvd.rank()", "make %%hvd its first line.\n"),
        ("only_there", "run `%hvd pull only_there`.\n"),
        ("# My answer.\n%%hvd\n1", "above any comment.\n"),
        ("only", ""),
    ],
)
def test_a_plain_cell_that_was_meant_for_the_workers_gets_one_hint(kernel, source, hint):
    kernel.ok("%%hvd\nonly_there = 1")
    kernel.ok("import hvdnb; hvdnb.load_ipython_extension(get_ipython())")
    text = kernel.run(source).text
    assert text.endswith(hint) and text.count("hvdnb: ") == bool(hint)


def test_a_scripts_argparse_takes_its_defaults(kernel):
    cell = "%%hvd\nimport argparse\np = argparse.ArgumentParser()\np.add_argument('-e', default=3)\nprint(p.parse_args().e)"
    assert kernel.ok(cell).text == "3\n"


def test_the_log_does_not_call_encrypted_messages_insecure(kernel):
    kernel.ok("%%hvd\nprint('in the log')")
    log = kernel.ok("%hvd logs --rank 1 --lines 100000").text
    assert "in the log" in log and "insecure" not in log


@pytest.mark.timing_bound
def test_the_kernels_interrupt_reaches_the_workers(kernel):
    outcome = kernel.run("%%hvd\ntime.sleep(300)", interrupt_after=1)
    assert "keep their variables" in outcome.error
    assert_in_time(outcome.timed[-1][0] - 1, 3)


def test_background_cells(kernel):
    assert (
        kernel.ok("%%hvd --background -o late\ntime.sleep(2); late = 5; print('done')").text == ""
    )
    assert "%hvd wait" in kernel.run("%%hvd\n1").error
    assert "busy" in kernel.ok("%hvd status").text
    # The cell has returned before the ranks began it.
    assert eventually(lambda: "time.sleep(2)" in kernel.ok("%hvd where").text, 2)
    assert kernel.ok("%hvd wait\nprint(late)").text == "done\n5\n"
    kernel.ok("%%hvd --background\ntime.sleep(300)")
    assert "keep their variables" in kernel.ok("%hvd interrupt").text
    kernel.ok("%%hvd --background\n1 / 0")
    kernel.ok("import time; time.sleep(1)")
    error = kernel.run("%%hvd\npass").error
    assert "ZeroDivisionError" in error and "This one has not run" in error
    kernel.ok("%%hvd --background\ntime.sleep(300)")
    kernel.ok(
        "import hvdnb; hvdnb.current().interrupt(); hvdnb.current()._session.runner.job.done.wait()"
    )
    assert kernel.ok("%%hvd\nprint('next')").text.endswith("next\n")


def test_auto_sends_plain_cells_to_the_workers(kernel):
    kernel.ok("%hvd auto on")
    assert kernel.ok("automatic = 1\nprint(hvd.size())").text == "2\n"
    assert "ready" in kernel.ok("%hvd status").text
    kernel.ok("%hvd auto off")
    assert kernel.value("'automatic' in dir()") == "False"


def test_a_fit_shows_a_widget_and_its_model_is_plain_keras(kernel):
    outcome = kernel.ok("""%%hvd -o model,history
class Twice(keras.layers.Layer):
    def call(self, x): return 2 * x
def my_loss(a, b): return (a - b) ** 2
model = keras.Sequential([keras.Input((2,)), Twice(), keras.layers.Dense(1)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), my_loss)
x = np.ones((4000, 2))
history = hvdnb.fit(model, x, x[:, :1], epochs=2, batch_size=4)
""")
    assert outcome.text == ""
    live, final, curves = outcome.displays
    assert curves["image/png"].startswith("iVBOR")
    assert "application/vnd.jupyter.widget-view+json" in live and outcome.contents("comm_msg")
    assert all(word in final["text/html"] for word in ("epoch 2/2", "500/500", "loss", "samples/s"))
    kernel.ok("""
import keras, sys, numpy as np
model.save("pulled.keras")
objects = {"Twice": type(model.layers[0]), "my_loss": model.loss}
loaded = keras.models.load_model("pulled.keras", custom_objects=objects)
loaded.fit(np.ones((4, 2)), np.ones((4, 1)), verbose=0)
""")
    facts = "type(loaded.optimizer) is keras.optimizers.Adam, int(loaded.optimizer.iterations)"
    assert kernel.value(f"{facts}, 'horovod' in sys.modules") == "True 1001 False"
    assert kernel.value("len(history.history['loss'])") == "2"


def test_the_widget_says_who_is_waited_for(kernel):
    outcome = kernel.ok("%%hvd\ntime.sleep(3 * r); hvd.allgather(np.ones(1));")
    assert "Waiting for rank 1" in str(outcome.contents("comm_open", "comm_msg"))


def test_a_custom_loop_shows_its_straggler_and_each_ranks_output(kernel):
    outcome = kernel.ok("""%%hvd
print(f"<i>rank {r}</i>")
for epoch in range(2):
    loop = hvdnb.progress([np.ones((8, 2))] * 30, epochs=2)
    for batch in loop:
        time.sleep(0.01 + 0.04 * r)
        loop.log({"<b>loss</b>": hvd.allreduce(np.float32(epoch))})
    loop.log(val_score=epoch)
""")
    updates = [
        (when, m["content"]["data"]) for when, m in outcome.timed if m["msg_type"] == "comm_msg"
    ]
    assert "the others wait for rank 1" in str(updates)
    assert len(updates) <= 10 * (updates[-1][0] - updates[0][0])
    *_, final, curves = outcome.displays
    assert curves["text/plain"] == "Curves of <b>loss</b>, score"
    assert final["text/plain"].startswith("loop  epoch 2/2  step 30/30  <b>loss</b> 1  val_score 1")
    html = final["text/html"]
    assert html.count(">straggler<") == 1 and "MiB" in html
    assert "&lt;i&gt;rank 1" in html and "<i>" not in html and "<b>loss" not in html


def test_a_loop_that_is_left_early_counts_its_last_step_and_logs_on(kernel):
    cell = "%%hvd\nfor i in (loop := hvdnb.progress(range(9))):\n  if i == 3: break\nloop.log(val_loss=7)"
    assert "step 4/4  val_loss 7" in kernel.ok(cell).displays[-2]["text/plain"]


STEPS = {
    "fit": "hvdnb.fit(model, np.ones((64, 2)), np.ones(64), epochs=10**6)",
    "loop": "for _ in hvdnb.progress(range(10**9)):\n"
    "    model.optimizer.apply([hvd.allreduce(w + 1) for w in model.weights], model.weights)",
}


@pytest.mark.parametrize("kind", STEPS)
def test_the_stop_button_is_heard_while_the_cell_runs(kernel, kind):
    def press(message):
        data = message["content"].get("data", {})
        if message["msg_type"] == "comm_msg" and "body" in data.get("state", {}):
            stop = {"method": "custom", "content": {"type": "stop"}}
            click = {"comm_id": message["content"]["comm_id"], "data": stop}
            kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", click))

    model = "model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])\nmodel.compile('sgd', 'mse')"
    source = f"%%hvd -o model\n{model}\nhvd.broadcast_variables(model.weights, 0)\n{STEPS[kind]}"
    outcome = kernel.run(source, on_message=press)
    assert "keep their variables" in outcome.error and "Nothing was pulled" in outcome.error
    assert any("Stopped" in shown.get("text/html", "") for shown in outcome.displays)
    shown = kernel.ok("%%hvd\nhvdnb.check_sync(model); print(int(model.optimizer.iterations))")
    assert int(shown.text) > 0  # Merged, so the same on both ranks.


@pytest.mark.parametrize("ending", ["pass", "1 / 0"])
def test_cells_queued_by_run_all_keep_their_order_and_stop_at_an_error(kernel, ending):
    kernel.ok("order = []")
    sent = [kernel.client.execute(f"%%hvd\ntime.sleep(1); {ending}")]
    for number in range(4):
        time.sleep(0.15)
        sent.append(kernel.client.execute(f"order.append({number})"))
    replies = {}
    while sent[-1] not in replies:
        reply = kernel.client.get_shell_msg(timeout=20)
        replies[reply["parent_header"]["msg_id"]] = reply["content"]["status"]
    assert replies[sent[-1]] == ("ok" if ending == "pass" else "aborted")
    assert kernel.value("order") == ("[0, 1, 2, 3]" if ending == "pass" else "[]")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("%hvd sta", ["%hvd start", "%hvd status"]),
        ("%hvd start -n 2 --per-s", ["%hvd start -n 2 --per-socket"]),
        ("%hvd start --launcher s", ["%hvd start --launcher slurm", "%hvd start --launcher ssh"]),
        ("%hvd pull kep", ["%hvd pull kept"]),
        ("%%hvd --back", ["%%hvd --background"]),
        ("%%hvd -i a,only_h", ["%%hvd -i a,only_here"]),
        ("%%hvd -i a -o kep", ["%%hvd -i a -o kept"]),
        ("%%hvd\nprint(kep", ["%%hvd\nprint(kept"]),
        ("%%hvd\nx = 1\nkept.upp", ["%%hvd\nx = 1\nkept.upper"]),
        ("%%hvd\nhvdnb.prog", ["%%hvd\nhvdnb.progress"]),
        ("print(kep", []),
    ],
)
def test_tab_completion(kernel, source, expected):
    kernel.ok("only_here = 1")
    reply = kernel.client.complete(source, reply=True, timeout=20)["content"]
    assert sorted(source[: reply["cursor_start"]] + match for match in reply["matches"]) == expected


@pytest.mark.parametrize(("magic", "words"), [("%hvd", "%hvd start -H"), ("%%hvd", "--background")])
def test_a_question_mark_gives_help(kernel, magic, words):
    reply = kernel.client.execute(f"{magic}?", reply=True, timeout=20)["content"]
    assert words in reply["payload"][0]["data"]["text/plain"]


def test_every_command_has_help(kernel):
    for command in COMMANDS:
        assert f"usage: %hvd {command}" in kernel.ok(f"%hvd {command} --help").text
    assert "--input NAMES" in kernel.ok("%%hvd --help\npass").text


def test_env_reaches_the_running_workers(kernel):
    kernel.ok("%reload_ext hvdnb\nplace = 'a b=c'\n%env DATA_PLACE=$place\n%set_env EPOCHS 3")
    show = "%%hvd\nimport os\nprint(os.environ['DATA_PLACE'], os.environ['EPOCHS'], os.environ['RANK'] == str(r))"
    assert "its own RANK" in kernel.ok("%env RANK=7").text
    assert kernel.ok(show).text == "a b=c 3 True\n"
    assert "--env TF_SOME_SETTING" in kernel.ok("%env TF_SOME_SETTING=1\n%env EPOCHS=4").text
    assert kernel.ok(show).text == "a b=c 4 True\n"
    kernel.ok("import os; del os.environ['RANK']")


def test_the_kernels_tensorflow_is_kept_from_taking_all_gpu_memory(kernel):
    assert kernel.value("__import__('os').environ['TF_FORCE_GPU_ALLOW_GROWTH']") == "true"
