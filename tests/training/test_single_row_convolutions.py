"""On a CPU without AVX-512, a batch of one row stays away from oneDNN's reference kernel."""

import keras
import numpy as np
import pytest
from keras import layers
from recipes import assert_close

import hvdnb

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def without_avx_512(private_registry):
    settings = ["ONEDNN_MAX_CPU_ISA=AVX2", "ONEDNN_VERBOSE=1"]
    with hvdnb.Cluster(workers=1, env=settings) as cluster:
        yield cluster


def build():
    keras.utils.set_random_seed(0)
    body = [
        layers.Conv2D(16, 3, activation="relu"),
        layers.Conv2D(16, 3, strides=2, padding="same"),
        layers.Conv2D(16, 3, dilation_rate=2, padding="same"),
        layers.SeparableConv2D(16, 3),
        layers.Conv2DTranspose(16, 2, strides=2),
        layers.Reshape((-1, 16)),
        layers.Conv1D(16, 3),
        layers.GlobalAveragePooling1D(),
    ]
    model = keras.Sequential([keras.Input((13, 13, 16)), *body])
    model.compile("sgd", "mse")
    return model


def train(fit, predict):
    model, x = build(), np.random.default_rng(0).random((3, 13, 13, 16), "float32")
    fit(model, x, x[:, 0, 0], 1, shuffle=False, verbose=0)
    return model.get_weights(), predict(model, x, 2, 0), model(x[:1]).numpy()


@pytest.mark.long
def test_the_results_are_the_same_without_the_reference_kernel(without_avx_512, capsys):
    def in_both_ways():
        import ctypes

        found = train(hvdnb.fit, hvdnb.predict), train(keras.Model.fit, keras.Model.predict)
        ctypes.CDLL(None).fflush(None)
        return found

    [found] = without_avx_512.run(in_both_ways)
    assert_close(found, (train(keras.Model.fit, keras.Model.predict),) * 2)
    output = capsys.readouterr()
    kernels = [line for line in (output.out + output.err).splitlines() if ",convolution," in line]
    assert kernels and not [line for line in kernels if ",ref:" in line]


def test_an_exported_model_has_the_usual_operations(without_avx_512, tmp_path):
    without_avx_512.run(lambda: build().export(tmp_path / "model", verbose=False) and None)
    graph = (tmp_path / "model" / "saved_model.pb").read_bytes()
    assert b"Conv2D" in graph and b"Conv3D" not in graph
