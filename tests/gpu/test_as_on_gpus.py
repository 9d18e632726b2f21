"""Workers that take themselves to have GPUs, so that Keras compiles every step with XLA."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import recipes
from gpu_support import pretending

import hvdnb
from hvdnb.tools.doctor.gpu_trials import trials

pytestmark = pytest.mark.slow

PREPARE = """
import os, keras, numpy as np, recipes, tensorflow as tf
r, (x, y) = hvd.rank(), recipes.data(16)

class Centred(keras.layers.Layer):
    "Its collective lies in a function of its own."
    @tf.function
    def mean(self, rows):
        return hvd.allreduce(tf.reduce_mean(rows, 0))
    def call(self, rows):
        return rows - tf.stop_gradient(self.mean(rows))
"""


@pytest.fixture(scope="module")
def shared_card():
    with pretending("4,5", gpus=[1], per_gpu=2) as cluster:
        cluster.run(PREPARE)
        yield cluster


def test_workers_that_share_a_gpu_get_a_part_of_its_memory_each(shared_card):
    cell = """
from tensorflow.python.eager import context
fraction = context.context().config.gpu_options.per_process_gpu_memory_fraction
os.environ["CUDA_VISIBLE_DEVICES"], fraction, recipes.classifier().jit_compile
"""
    assert shared_card.run(cell) == [("5", 0.4, True)] * 2
    assert "through the host's memory, with MPI, since the workers share" in shared_card.status()


def test_a_layers_collective_works_in_training_validation_and_prediction(shared_card):
    cell = """
model = recipes.classifier(Centred())
history = hvdnb.fit(model, x, y, batch_size=4, shuffle=False, validation_data=(x, y), verbose=0)
hvdnb.predict(model, x, batch_size=4), model.predict(x, verbose=0), model.evaluate(x, y, verbose=0)
"""
    compiled = shared_card.run(cell)[0]
    plain = shared_card.run(cell.replace("Centred()", "Centred(), jit_compile=False"))[0]
    for found, expected in zip(compiled, plain, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_own_train_step_with_horovods_tape_equals_one_process(shared_card):
    cell = """
class Own(keras.Sequential):
    def train_step(self, batch):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = self.compute_loss(y=batch[1], y_pred=self(batch[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

model = Own([keras.Input((4,)), *recipes.classifier().layers])
model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "sparse_categorical_crossentropy")
model.fit(x[r::2], y[r::2], batch_size=4, shuffle=False, verbose=0)
model.jit_compile, model.get_weights()
"""
    reference = recipes.classifier()
    reference.fit(*recipes.data(16), batch_size=8, shuffle=False, verbose=0)
    for uses_xla, weights in shared_card.run(cell):
        assert uses_xla
        for found, expected in zip(weights, reference.get_weights(), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ("keras.layers.Identity()", None),
        ("keras.layers.Lambda(lambda t: t + 0 * tf.random.normal([1], seed=1))", "ignore the seed"),
        ("keras.layers.Lambda(lambda t: t + 0 * tf.strings.to_number('1'))", "StringToNumber"),
    ],
)
def test_xla_is_left_out_only_where_it_cannot_run_the_step(shared_card, capfd, layer, reason):
    found = shared_card.run(f"""
model = recipes.classifier({layer})
hvdnb.fit(model, x, y, batch_size=4, shuffle=False, validation_data=(x, y), verbose=0)
model.get_weights()
""")
    alone = recipes.classifier()
    alone.fit(*recipes.data(16), batch_size=8, shuffle=False, verbose=0)
    recipes.assert_replicas(found, alone.get_weights())
    said = capfd.readouterr().err
    assert reason in said if reason else "without XLA" not in said


EMBEDDING = """
model = recipes.tagger()
table = model.layers[0].embeddings
nudge = lambda *_, **__: table.assign(table * (1 + r * {}))
drift = keras.callbacks.LambdaCallback(on_train_batch_end=nudge)
words = np.random.default_rng(0).integers(1, 8, (16, 5))
hvdnb.fit(model, words, words, batch_size=4, callbacks=[drift], verbose=0, verify=False)
hvdnb.check_sync(model)
"""


def test_an_embeddings_last_bits_are_evened_out_and_real_drift_is_not(shared_card, capfd):
    shared_card.run(EMBEDDING.format(2e-7))
    assert "drifted" not in capfd.readouterr().err
    with pytest.raises(hvdnb.CellError, match="embeddings: rank 1"):
        shared_card.run(EMBEDDING.format(1e-2))


@pytest.mark.long
def test_a_horovod_without_nccl_is_named_with_its_cost():
    with pretending() as cluster:
        assert "has no NCCL" in cluster.status() and "hvdnb[gpu]" in cluster.status()
        cell = "import tensorflow as tf\ntf.config.get_visible_devices('GPU')[0].name[-1]"
        assert cluster.run(cell) == ["0", "1"]


@pytest.mark.long
def test_the_doctors_trials_pass_on_cpus_and_say_that_no_gpu_computed(cluster):
    first, *others = trials(cluster)
    assert first.status == "problem" and "2 workers compute on CPUs" in first.detail
    assert [(finding.status, finding.check) for finding in others] == [
        ("ok", f"gpu {name}") for name in ("sums", "fit", "error", "stop", "memory")
    ]


def doctor():
    command = [sys.executable, "-m", "hvdnb", "doctor", "--gpu", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ)
    findings = json.loads(done.stdout)["findings"]
    return done.returncode, [finding for finding in findings if finding["check"].startswith("gpu ")]


@pytest.mark.long
def test_the_doctor_says_when_there_is_no_gpu():
    status, (finding,) = doctor()
    assert status == 1 and "No GPU is visible" in finding["detail"]


@pytest.mark.gpu
@pytest.mark.timeout(1800)
def test_real_gpus_pass_the_doctors_trials(real_gpus):
    findings = doctor()[1]
    assert [finding["status"] for finding in findings] == ["ok"] * 6, findings
