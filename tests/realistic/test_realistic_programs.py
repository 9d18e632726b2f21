"""Programs in the shapes that people write, each run as a cell and compared with plain Keras."""

import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
from recipes import assert_close, assert_replicas
from support import long

pytestmark = pytest.mark.slow

CELLS = Path(__file__).with_name("cells")
BATCH = 4
STEPS = """
import keras
def fitted(epochs, folder, **options):
    keras.utils.set_random_seed(1)
    model = build(**options)
    options = globals().get("FIT", {}) | {"epochs": epochs, "shuffle": False, "checkpoint": folder}
    return model, hvdnb.fit(model, **given, **options).history
def results(model, history):
    scores = hvdnb.evaluate(model, **given)
    return model.get_weights(), history, scores, hvdnb.predict(model, given["x"], given.get("batch_size"))
"""


def load(cluster, name):
    source = (CELLS / f"{name}.py").read_text()
    cluster.run(f"FIT = {{}}\n{source}\n{STEPS}\ngiven = data({BATCH})")
    return runpy.run_path(str(CELLS / f"{name}.py"))


def in_one_process(program):
    keras.utils.set_random_seed(1)
    model, given = program["build"](), program["data"](2 * BATCH)
    history = model.fit(**given, **program.get("FIT", {}), epochs=2, shuffle=False, verbose=0)
    scores = model.evaluate(**given, return_dict=True, verbose=0)
    return model.get_weights(), history.history, scores, model.predict(given["x"], verbose=0)


def assert_pulled_model_predicts(cluster, program, expected):
    pulled = cluster.pull("model")
    assert_close(pulled.predict(program["data"](2 * BATCH)["x"], verbose=0), expected)


def compare_with_one_process(cluster, name, folder, capsys):
    program = load(cluster, name)
    cluster.run(f"fitted(1, {str(folder)!r});")
    found = cluster.run(f"model, history = fitted(2, {str(folder)!r}); results(model, history)")
    said = capsys.readouterr()
    assert "Resum" in said.out + said.err and "one process" not in said.err
    assert "could not be verified" not in said.err
    assert_replicas(found, in_one_process(program))
    assert_pulled_model_predicts(cluster, program, found[0][-1])


@pytest.mark.parametrize(
    "name",
    [
        long("transfer_learning"),
        long("unet"),
        "transformer",
        long("seq2seq"),
        long("language_model"),
        long("recommender"),
        long("siamese"),
        long("triplets"),
        long("gan"),
        long("wgan"),
        long("vae"),
        long("distillation"),
        long("time_series"),
        "tabular",
    ],
)
def test_trained_resumed_evaluated_predicted_and_pulled(cluster, name, tmp_path, capsys):
    compare_with_one_process(cluster, name, tmp_path, capsys)


@pytest.mark.parametrize("name", ["gan", long("vae")])
def test_with_noise_of_its_own_a_resumed_run_equals_a_whole_one(cluster, name, tmp_path, capsys):
    load(cluster, name)
    whole = cluster.run("results(*fitted(2, None, draws=True))")
    cluster.run(f"fitted(1, {str(tmp_path)!r}, draws=True);")
    assert_replicas(cluster.run(f"results(*fitted(2, {str(tmp_path)!r}, draws=True))"), whole[0], 0)
    assert "one process" not in capsys.readouterr().err


def test_negatives_from_the_batch_are_warned_of_and_the_remedy_is_exact(cluster, tmp_path, capsys):
    program = load(cluster, "contrastive")
    expected = in_one_process(program)
    found = cluster.run("results(*fitted(2, None))")
    said = capsys.readouterr().err
    assert "one process" in said and "hvdnb.global_batch" in said
    assert not np.allclose(found[0][0][0], expected[0][0], atol=1e-3)

    cluster.run(f"""
def gathered(labels, embedded):
    return in_batch_negatives(hvdnb.global_batch(labels), hvdnb.global_batch(embedded))
fitted(1, {str(tmp_path)!r}, loss=gathered);
""")
    found = cluster.run(
        f"model, history = fitted(2, {str(tmp_path)!r}, loss=gathered); results(model, history)"
    )
    assert_replicas(found, expected)
    assert "verif" not in capsys.readouterr().err
    assert_pulled_model_predicts(cluster, program, found[0][-1])
