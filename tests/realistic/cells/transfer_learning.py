"""A new head on a base that is frozen but for its last block."""

import keras
import numpy as np
from keras import layers


def data(batch):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (22, 16, 16, 3), "uint8")
    return {"x": images, "y": np.eye(3)[random.integers(0, 3, 22)], "batch_size": batch}


def build():
    base = keras.Sequential([keras.Input((16, 16, 3))])
    for filters in (4, 8, 8):
        base.add(layers.SeparableConv2D(filters, 3, 2, "same", use_bias=False))
        base.add(
            layers.BatchNormalization(moving_variance_initializer=keras.initializers.Constant(0.3))
        )
        base.add(layers.Activation("swish"))
    for layer in base.layers:
        layer.trainable = layer is base.layers[-3]
    images = keras.Input((16, 16, 3))
    features = base(keras.applications.mobilenet_v2.preprocess_input(images), training=False)
    model = keras.Model(images, layers.Dense(3)(layers.GlobalAveragePooling2D()(features)))
    loss = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(keras.optimizers.AdamW(0.01, epsilon=1e-4), loss, metrics=["accuracy"])
    return model
