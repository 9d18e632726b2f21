"""Code written for Horovod, on two ranks at batch 8, against one process at batch 16."""

import keras
import numpy as np
import pytest
import recipes
from recipes import assert_close, assert_replicas, classifier, data
from support import notes

from hvdnb import CellError

PRELUDE = """
import recipes
x, y = recipes.data(64)
mine = np.arange(64).reshape(-1, 2, 8)[:, r].ravel()
def fit(model, **options):
    model.fit(x[mine], y[mine], batch_size=8, epochs=2, shuffle=False, **options)
    return model.get_weights()
def wrap(**options):
    return lambda optimizer: hvd.DistributedOptimizer(optimizer, **options)
"""


@pytest.fixture
def run(cluster):
    cluster.run(PRELUDE)
    return cluster.run


def alone(model, batch_size=16, **options):
    model.fit(*data(64), batch_size=batch_size, epochs=2, shuffle=False, verbose=0, **options)
    return model.get_weights()


@pytest.mark.parametrize("module", ["horovod.keras", "horovod.tensorflow.keras"])
@pytest.mark.parametrize("optimizer", ["momentum", "clipped adam"])
def test_tutorial_code_equals_one_process(run, module, optimizer, capsys):
    results = run(f"""
import {module} as horovod
horovod.init()
gpus = tf.config.experimental.list_physical_devices("GPU")
for gpu in gpus:
    tf.config.experimental.set_memory_growth(gpu, True)
if gpus:
    tf.config.experimental.set_visible_devices(gpus[horovod.local_rank()], "GPU")
if r: keras.optimizers.Adam(), keras.layers.Dense(1)  # Names now differ between the ranks.
model = recipes.classifier(optimizer={optimizer!r}, wrap=horovod.DistributedOptimizer, seed=1 + r)
callbacks = [
    horovod.callbacks.BroadcastGlobalVariablesCallback(0),
    horovod.callbacks.MetricAverageCallback(),
]
fit(model, callbacks=callbacks, verbose=int(horovod.rank() == 0)), model.history.history
""")
    reference = classifier(optimizer=optimizer)
    assert_replicas(results, (alone(reference), reference.history.history))
    assert not notes(capsys.readouterr().err)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ("groups=2", 1e-5),
        ("num_groups=3, device_dense='/cpu:0'", 1e-5),
        ("gradient_predivide_factor=4.0", 1e-5),
        ("compression=hvd.Compression.fp16", 2e-3),
    ],
)
def test_arguments_that_leave_the_result_alone(run, options, tolerance):
    found = run(f"fit(recipes.classifier(wrap=wrap({options})))")
    assert_replicas(found, alone(classifier()), tolerance)


def test_listed_groups(run):
    found = run("""
model = recipes.classifier()
model.compile(wrap(groups=[model.weights[1:3]])(model.optimizer), model.loss)
fit(model)
""")
    assert_replicas(found, alone(classifier()))


def test_summing_equals_a_doubled_rate(run):
    reference = classifier()
    reference.optimizer.learning_rate = 0.2
    assert_replicas(run("fit(recipes.classifier(wrap=wrap(op=hvd.Sum)))"), alone(reference))


@pytest.mark.parametrize("options", ["", "jit_compile=True", "run_eagerly=True"])
@pytest.mark.slow
def test_accumulated_passes_equal_a_larger_batch(run, options):
    wrap = "wrap(backward_passes_per_step=2, average_aggregated_gradients=True)"
    found = run(f"fit(recipes.classifier(wrap={wrap}, {options}))")
    assert_replicas(found, alone(classifier(), batch_size=32))


@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_gradients(run, as_dense):
    reference, words = recipes.tagger(), 1 + recipes.sentences(64)[0] % 8
    reference.fit(words, words % 8, batch_size=16, shuffle=False, verbose=0)
    found = run(f"""
model, words = recipes.tagger(wrap(sparse_as_dense={as_dense})), 1 + recipes.sentences(64)[0][mine] % 8
model.fit(words, words % 8, batch_size=8, shuffle=False)
model.get_weights()
""")
    assert_replicas(found, reference.get_weights())


def test_local_layers_stay_apart_and_are_no_drift(run, capsys):
    first, second = run("""
model = recipes.classifier(seed=r)
optimizer = hvd.PartialDistributedOptimizer(model.optimizer, local_layers=model.layers[-1])
model.compile(optimizer, model.loss)
fit(model); weights = fit(model); hvdnb.check_sync(model); weights
""")
    assert list(map(np.array_equal, first, second)) == [True, True, False, False]
    assert "drift" not in capsys.readouterr().err


@pytest.mark.long
def test_process_sets_train_their_own_models(clusters):
    found = clusters(4).run(f"""
sets = [hvd.add_process_set(ranks) for ranks in ([0, 1], [2, 3])]
r %= 2
{PRELUDE}
half = hvd.rank() // 2
fit(recipes.classifier(wrap=wrap(process_set=sets[half]), seed=1 + half + 10 * r))
""")
    assert_replicas(found[:2], alone(classifier(seed=1)))
    assert_replicas(found[2:], alone(classifier(seed=2)))


def test_an_overflow_on_one_rank_skips_the_step_on_all(run):
    first, second = run("""
keras.mixed_precision.set_global_policy("mixed_float16")
try:
    model = recipes.classifier(wrap=wrap())
finally:
    keras.mixed_precision.set_global_policy("float32")
before = model.get_weights()
model.train_on_batch(x[:8] * (np.inf if r else 1), y[:8])
skipped = all(map(np.array_equal, before, model.get_weights())), float(model.optimizer.dynamic_scale)
skipped, fit(model)
""")
    assert first[0] == second[0] == (True, 2**14)
    assert_replicas([first[1], second[1]], alone(classifier()), 2e-2)


@pytest.mark.parametrize("options", ["jit_compile=True", "steps_per_execution=2"])
@pytest.mark.slow
def test_compiled_steps(run, options, capsys):
    found = run(f"fit(recipes.classifier(optimizer='clipped adam', wrap=wrap(), {options}))")
    assert_replicas(found, alone(classifier(optimizer="clipped adam")))
    assert "XLA" not in capsys.readouterr().err


@pytest.mark.parametrize("jit", [False, True])
def test_synchronised_batch_normalisation(run, jit, capsys):
    found = run(
        f"fit(recipes.classifier(hvd.SyncBatchNormalization(), wrap=wrap(), jit_compile={jit}))"
    )
    assert_replicas(found, alone(classifier(keras.layers.BatchNormalization())))
    assert ("without XLA" in capsys.readouterr().err) == jit


def test_a_model_without_an_input_and_with_batch_statistics_ends_equal(run):
    first, second = run("""
model = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(8)])
model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()), "mse")
keras.utils.set_random_seed(r)
fit(model)
""")
    assert_close(first, second, 0)


@pytest.mark.parametrize("decorator", ["", "@tf.function"])
def test_a_custom_loop_with_a_tape(run, decorator):
    found = run(f"""
model = recipes.classifier(seed=1 + r)
{decorator}
def step(a, b, first):
    if first:
        hvd.broadcast_variables(model.variables, root_rank=0)
    with tf.GradientTape() as tape:
        loss = model.compute_loss(a, b, model(a))
    tape = hvd.DistributedGradientTape(tape)
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
for number, rows in enumerate(np.tile(mine, 2).reshape(-1, 8)):
    step(x[rows], y[rows], number == 0)
model.get_weights()
""")
    assert_replicas(found, alone(classifier()))


def test_warm_up_and_schedule(run):
    rates, _ = run("""
model, rates = recipes.classifier(wrap=wrap()), []
note = lambda batch, logs: rates.append(float(model.optimizer.learning_rate))
model.fit(x[:16], y[:16], batch_size=8, epochs=4, callbacks=[
    hvd.callbacks.LearningRateWarmupCallback(initial_lr=0.8, warmup_epochs=2),
    hvd.callbacks.LearningRateScheduleCallback(0.8, multiplier=0.5, start_epoch=2),
    keras.callbacks.LambdaCallback(on_train_batch_end=note),
])
rates
""")
    assert rates == pytest.approx([0.5, 0.6, 0.7, 0.8, 0.8, 0.8, 0.4, 0.4])


@pytest.mark.slow
def test_the_best_model_is_written_once_and_resumed_without_drift(run, tmp_path, capsys):
    path = str(tmp_path / "best.keras")
    run(f"""
best = hvd.callbacks.BestModelCheckpoint(monitor="loss"); best.filepath = {path!r}
fit(recipes.classifier(wrap=wrap()), callbacks=[hvd.callbacks.MetricAverageCallback(), best])
""")
    expected = alone(keras.models.load_model(path))
    assert_replicas(run(f"fit(hvd.load_model({path!r}))"), expected)
    assert "drift" not in capsys.readouterr().err
    run(f"model = keras.models.load_model({path!r}); fit(model)")
    warning = capsys.readouterr().err
    assert "drifted apart: rank 0 / rank 1" in warning and "hvd.load_model" in warning
    with pytest.raises(CellError, match=r"dense\w*/kernel: rank 1"):
        run("hvdnb.check_sync(model)")
    source = (
        f"model = keras.models.load_model({path!r}); hvdnb.fit(model, x, y, 8, 2, shuffle=False)"
    )
    assert_replicas(run(f"{source}; model.get_weights()"), expected)
    assert "drift" not in capsys.readouterr().err


def test_a_fit_on_one_rank_is_left_alone(run, capsys):
    assert run("if r == 0: fit(recipes.classifier())") == [None, None]
    assert "drift" not in capsys.readouterr().err


@pytest.mark.parametrize("fit", ["model.fit(x[mine], y[mine], ", "hvdnb.fit(model, x, y, "])
@pytest.mark.parametrize(
    ("hook", "steps", "rate"),
    [
        ("on_train_batch_end=lambda b, logs: setattr(model, 'stop_training', b == 2)", 3, 0.1),
        ("on_epoch_end=lambda e, logs: setattr(model, 'stop_training', True)", 4, 0.1),
        ("on_train_batch_begin=lambda b, logs: model.optimizer.learning_rate.assign(0.5)", 8, 0.5),
        ("on_epoch_begin=lambda e, logs: model.optimizer.learning_rate.assign(0.25)", 8, 0.25),
        ("on_epoch_end=lambda e, logs: logs.update(extra=1.0, text='a')", 8, 0.1),
    ],
)
@pytest.mark.slow
def test_a_callback_on_rank_0_alone(run, fit, hook, steps, rate):
    found = run(f"""
model = recipes.classifier(wrap=wrap())
own = [keras.callbacks.LambdaCallback({hook})] if r == 0 else []
{fit}batch_size=8, epochs=2, callbacks=[*own, hvd.callbacks.MetricAverageCallback()])
hvdnb.check_sync(model)
int(model.optimizer.iterations), float(model.optimizer.learning_rate)
""")
    assert found == [(steps, pytest.approx(rate))] * 2


@pytest.mark.parametrize(
    ("source", "hint"),
    [
        ("keras.optimizers.Adam(lr=0.1)", "learning_rate=, not lr="),
        ("recipes.classifier(experimental_run_tf_function=False)", "Remove it"),
        ("keras.optimizers.Adam().variables()", "without parentheses"),
        ("tf.function(hvd.allreduce, jit_compile=True)(t)", "outside"),
    ],
)
def test_what_keras_3_removed_gets_a_hint(run, source, hint):
    with pytest.raises(CellError, match=hint):
        run(source)
