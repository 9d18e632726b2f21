"""A pretrained ResNet-18 from keras-hub resizes and scales raw images itself."""

import keras
import keras_hub
import numpy as np


def data(batch):
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (14, 40, 48, 3), "uint8")
    return {"x": images, "y": random.integers(0, 3, 14), "batch_size": batch}


def build():
    model = keras_hub.models.ImageClassifier.from_preset(
        "hf://timm/resnet18.a1_in1k", num_classes=3
    )
    model.preprocessor.image_size = (64, 64)
    model.backbone.trainable = False
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, 0.9), loss, metrics=["accuracy"])
    return model
