"""Seeds, variables of the environment, the import path and the Keras modules' collectives."""

import random
import sys

import numpy as np
import pytest
from batch_support import export, finished, write_notebook

import hvdnb
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.plan import hash_seed
from hvdnb.serialization import import_path

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("module", ["horovod.keras", "horovod.tensorflow.keras"])
def test_the_keras_modules_collectives_take_horovods_arguments(cluster, module):
    found = cluster.run(f"""
import {module} as hk
v = np.array([1.0, 3.0]) * (r + 1)
[each.tolist() for each in (
    hk.allreduce(v, "loss", False), hk.allreduce(v, "loss"), hk.allreduce(v, None, True, 2.0, 4.0),
    hk.allreduce(v, False), hk.allreduce(value=v, op=hk.Sum, process_set=hvd.global_process_set),
    hk.allgather(v, "rows"), hk.broadcast(v, 1, "start"), hk.reducescatter(v, "parts", hk.Sum),
)]""")
    assert found[1] == [[3, 9], [1.5, 4.5], [12, 36], [3, 9], [3, 9], [1, 3, 2, 6], [2, 6], [9]]


def test_without_a_seed_only_sets_are_alike():
    with hvdnb.Cluster(workers=2, framework="none") as cluster:  # Tests seed the shared ones.
        first, second = cluster.run(
            "import sys, numpy as np\n"
            "list(set('abcdefgh')), np.random.rand(), sys.flags.hash_randomization"
        )
    assert first[0] == second[0] and first[1] != second[1] and not first[2]


@pytest.mark.parametrize(
    ("inherited", "given", "used"), [("random", {}, "0"), ("5", {}, "5"), ("5", {"PYTHONHASHSEED": 6}, "6")]
)  # fmt: skip
def test_the_users_own_hash_seed_wins(monkeypatch, inherited, given, used):
    monkeypatch.setenv("PYTHONHASHSEED", inherited)
    assert hash_seed(ClusterSpec.from_options({"env": given})) == used


def test_a_seed_of_zero_and_the_given_variables_reach_all_ranks():
    options = {"seed": 0, "env": ["MPLBACKEND=agg", "PYTHONHASHSEED=7"]}
    with hvdnb.Cluster(workers=2, **options) as cluster:
        first, second = cluster.run("""
import os, random, keras, matplotlib, numpy as np, tensorflow as tf
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
(random.random(), np.random.rand(), matplotlib.get_backend(), os.environ["PYTHONHASHSEED"],
 hash("a"), float(tf.random.normal(())), float(keras.initializers.HeNormal()((1,))[0]))""")
    assert first == second
    assert first[:4] == (random.Random(0).random(), np.random.RandomState(0).rand(), "agg", "7")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"seed": -1}, "not a seed"),
        ({"seed": 2**32}, "not a seed"),
        ({"seed": True}, "not a seed"),
        ({"env": "KERAS_BACKEND=torch"}, "KERAS_BACKEND=torch cannot be used"),
        ({"env": "RANK=3"}, "sets it for each rank"),
    ],
)
def test_what_cannot_be_used_is_refused(options, remedy):
    with pytest.raises(hvdnb.UsageError, match=remedy):
        hvdnb.Cluster(workers=1, dry_run=True, **options).start()


def test_the_workers_follow_the_order_of_the_import_path(cluster, monkeypatch):
    def marked():
        return cluster.run("[entry for entry in sys.path if 'marked' in entry or entry == os.path.dirname(os.__file__)]")[1]  # fmt: skip

    standard, original = random.__file__.rpartition("/")[0], list(sys.path)
    cluster.run("sys.path.insert(0, '/marked/own')")
    monkeypatch.setattr(sys, "path", [*original, "/marked/last"])
    assert marked() == ["/marked/own", standard, "/marked/last"]
    monkeypatch.setattr(sys, "path", ["/marked/last", *original])
    assert marked() == ["/marked/last", "/marked/own", standard]
    monkeypatch.setattr(sys, "path", original)
    cluster.run("sys.path.remove('/marked/own')")
    assert marked() == [standard]


def test_workers_with_their_own_packages_keep_the_order_around_them(monkeypatch):
    installed = [path.rpartition("/")[0] for path in (random.__file__, np.__path__[0])]
    monkeypatch.setattr(sys, "path", ["/first", installed[0], "", installed[1], "/last"])
    expected, described = list(sys.path), import_path.describe(has_own_packages=True)
    assert not set(installed) & set(described)
    monkeypatch.setattr(sys, "path", installed)
    import_path.ImportPath().follow(described)
    assert sys.path == expected


@pytest.mark.long
def test_an_exported_script_under_another_launcher_shares_the_same(tmp_path):
    notebook = write_notebook(
        tmp_path,
        "%hvd start -n 2 --seed 0",
        "import sys\nsys.path.append('/last')",
        "%%hvd --local\nimport random, sys, types\nboth = 'sides'",
        "%%hvd -o box.first\nbox = types.SimpleNamespace(first=random.random(), facts=(hash('a'), sys.path[-1]))",
        "%%hvd\nimport keras\nkeras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]).save('m.keras')\nkeras.saving.load_model('m.keras');",
        "%hvd pull box.facts --all\nassert facts[0] == facts[1] and facts[0][1] == '/last', facts\n"
        "assert first == random.Random(0).random()\nprint('checked on both', both)",
    )
    command = ["mpiexec", "--oversubscribe", "-n", "2", sys.executable, export(notebook, "script")]
    status, log = finished(command, tmp_path, PYTHONHASHSEED="random")
    assert status == 0 and "checked on both sides" in log and "their sets" not in log, log


def test_another_setting_of_keras_is_named_when_a_model_arrives(cluster, capsys):
    cluster.run("keras.config.set_epsilon(0.5); layer = keras.layers.Dense(1)")
    try:
        cluster.pull("layer")
    finally:
        cluster.run("keras.config.set_epsilon(1e-7)")
    assert "epsilon is 1e-07 here, and 0.5 where layer comes from" in capsys.readouterr().err
