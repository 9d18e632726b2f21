"""All ranks may save a model to one path, and one rank may save alone."""

import os

import pytest
from sandbox import require

import hvdnb


@pytest.fixture
def workers(cluster, tmp_path):
    cluster.push(folder=tmp_path)
    cluster.run("""
def constant(value):
    start = keras.initializers.Constant(value)
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer=start)])
def value_in(path):
    return float(keras.saving.load_model(path)(tf.ones((1, 1)))[0, 0])
model = constant(3.0)
""")
    return cluster


@pytest.mark.parametrize(
    ("name", "save", "load"),
    [
        ("m.keras", "model.save(path)", "value_in(path)"),
        ("m.keras", "model.save(path, overwrite=False)", "value_in(path)"),
        ("m.keras", "tf.keras.models.save_model(model, filepath=str(path))", "value_in(path)"),
        ("m.keras", "keras.saving.save_model(model, path)", "value_in(path)"),
        ("m.weights.h5", "model.save_weights(path)", "(m := constant(0.0)).load_weights(path) or m.get_weights()[0].item()"),
        ("served", "model.export(path)", "float((m := tf.saved_model.load(str(path))).serve(tf.ones((1, 1)))[0, 0])"),
    ],
)  # fmt: skip
def test_replicas_are_written_once_and_load_at_once(workers, tmp_path, capsys, name, save, load):
    first, second = workers.run(
        f"path = folder / {name!r}\n{save}\n{load}, path.stat().st_mtime_ns"
    )
    assert first == second and first[0] == 3.0
    assert [path.name for path in tmp_path.iterdir()] == [name]
    printed = "".join(capsys.readouterr())
    assert "different models" not in printed and ".hvdnb-" not in printed


def test_a_rank_that_is_behind_does_not_bring_an_older_model_back(workers, tmp_path, capsys):
    found = workers.run("""
path = folder / "m.keras"
if r == 1: hvd.allreduce(t)
model.save(path)
if r == 1: seen = value_in(path)
constant(4.0).save(path)
if r == 0: hvd.allreduce(t); seen = value_in(path)
seen""")
    assert found == [4.0, 4.0] and "different models" not in capsys.readouterr().err


def test_a_file_that_the_cell_has_removed_is_written_again(workers, tmp_path):
    workers.run("""
if r == 0: model.save(folder / "m.keras"); os.remove(folder / "m.keras")
hvd.allreduce(t)
if r == 1: model.save(folder / "m.keras")""")
    assert workers.run("value_in(folder / 'm.keras')") == [3.0, 3.0]


def test_one_rank_may_replace_what_all_have_saved(workers, capsys):
    workers.run("""
model.save(folder / "m.keras"); hvd.allreduce(t)
if r == 0: constant(4.0).save(folder / "m.keras")""")
    assert "different models" not in capsys.readouterr().err
    assert workers.run("value_in(folder / 'm.keras')") == [4.0, 4.0]


def test_different_models_in_one_path_are_reported(workers, capsys):
    workers.run("constant(float(r)).save(folder / 'm.keras')")
    assert capsys.readouterr().err.count("the ranks saved different models to") == 1
    assert workers.run("value_in(folder / 'm.keras')") in ([0, 0], [1, 1])


def test_hosts_that_share_the_folder_write_whole_files_and_report_a_difference(
    workers, tmp_path, capsys
):
    try:
        os.setxattr(tmp_path, "user.probe", b"")
    except OSError:
        require(False, "a temporary folder with extended attributes")
    workers.run("from hvdnb.worker.context import worker; home = worker().folder")
    try:
        # Ranks on different hosts have different folders for their records.
        workers.run("worker().folder = folder / f'host-{r}'; worker().folder.mkdir()")
        assert workers.run("model.save(folder / 'm.keras'); value_in(folder / 'm.keras')") == [3, 3]
        assert "different models" not in capsys.readouterr().err
        workers.run("constant(float(r)).save(folder / 'm.keras')")
        assert capsys.readouterr().err.count("from different hosts") == 1
    finally:
        workers.run("worker().folder = home")


def test_a_rank_saves_alone_or_to_a_path_of_its_own(workers, capsys):
    workers.run("if r == 1: model.save(folder / 'alone.keras')\nhvd.allreduce(t)")
    source = "constant(float(r)).save(own := folder / f'{r}.keras')\n"
    assert workers.run(source + "value_in(own), value_in(folder / 'alone.keras')") == [
        (0, 3),
        (1, 3),
    ]
    assert "different models" not in capsys.readouterr().err


def test_a_failed_save_names_the_path_and_keeps_the_earlier_file(workers, tmp_path):
    with pytest.raises(hvdnb.CellError, match=f"filepath={tmp_path}/m.wrong"):
        workers.run("model.save(folder / 'm.wrong')")
    with pytest.raises(hvdnb.CellError, match="no config"):
        workers.run("""
model.save(folder / "m.keras")
class Broken(keras.layers.Layer):
    def call(self, x): return x
    def get_config(self): raise KeyError("no config")
keras.Sequential([keras.Input((1,)), Broken()]).save(folder / "m.keras")""")
    assert [path.name for path in tmp_path.iterdir()] == ["m.keras"]
    assert workers.run("value_in(folder / 'm.keras')") == [3.0, 3.0]
