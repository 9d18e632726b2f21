"""A pretrained DistilBERT from keras-hub reads raw text, and only its LoRA weights learn."""

import keras
import keras_hub
from keras import layers

REVIEWS = [
    "a fine film",
    "dull",
    "the plot is good",
    "a bad cast",
    "what a joy",
    "never again",
    "see it",
]


def data(batch):
    return {"x": REVIEWS * 2, "y": [1, 0, 1, 0, 1, 0, 1] * 2, "batch_size": batch}


def build():
    preset = "hf://distilbert/distilbert-base-uncased"
    model = keras_hub.models.TextClassifier.from_preset(preset, num_classes=2)
    model.preprocessor.sequence_length = 8
    model.backbone.enable_lora(rank=2)
    for layer in model._flatten_layers():  # Dropout would differ from one process.
        if isinstance(layer, layers.Dropout):
            layer.rate = 0.0
        elif hasattr(layer, "_dropout"):
            layer._dropout = 0.0
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.02, 0.9), loss, metrics=["accuracy"])
    return model
