"""The measurements with TensorFlow, run on every rank."""

import math
import time
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from hvdnb.errors import UsageError
from hvdnb.tools.bench import models, timing
from hvdnb.tools.bench.data import find_records
from hvdnb.tools.bench.workload import Accuracy, Speed, Transfer, Workload
from hvdnb.training.data import tfrecords
from hvdnb.training.evaluation import evaluate
from hvdnb.training.fit import fit
from hvdnb.training.prediction import predict
from hvdnb.worker.context import note

_OWN: dict[str, Any] = {"data": "sharded", "verify": False}


class _Stopwatch(keras.callbacks.Callback):
    """Leaves out the checks before a fit or prediction, which do not grow with its length."""

    began = seconds = 0.0

    def on_train_begin(self, logs: Any = None) -> None:
        self.began = time.perf_counter()

    def on_train_end(self, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.began

    on_predict_begin, on_predict_end = on_train_begin, on_train_end


class Bench:
    """Measures one model on this rank."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._records = find_records(workload.data) if workload.data else None
        try:
            self._model = models.build(workload, self._records.classes if self._records else None)
        except ValueError:
            raise UsageError(workload.too_small()) from None
        if workload.weights:
            self._load(workload.weights)
        top_1 = keras.metrics.SparseCategoricalAccuracy("top_1")
        top_5 = keras.metrics.SparseTopKCategoricalAccuracy(5, name="top_5")
        self._model.compile(
            keras.optimizers.SGD(0.01, momentum=0.9),
            models.loss(),
            metrics=[top_1, top_5] if workload.data else [],
        )

    def training(self) -> Speed:
        model, workload, watch = self._model, self._workload, _Stopwatch()
        files = self._records.training if self._records else None
        data = self._batches(files)

        def run(steps: int) -> float:
            fit(model, data, steps_per_epoch=steps, verbose=0, callbacks=[watch], **_OWN)
            return watch.seconds

        if not (files and workload.epochs):
            before = model.get_weights() if workload.weights else None
            speed = timing.speed(workload, run)
            if before:  # The accuracy is to be that of the weights that were given.
                model.set_weights(before)
            return speed
        run(1)
        first_step = int(model.optimizer.iterations)
        fit(
            model,
            files,
            None,
            workload.batch_size,
            workload.epochs,
            callbacks=[watch],
            parse=self._parse,
        )
        steps, seconds = int(model.optimizer.iterations) - first_step, timing.slowest(watch.seconds)
        rows = int(model.metrics[0].count.numpy()) * workload.epochs  # Summed over the ranks.
        return Speed(rows / seconds, seconds / steps, steps)

    def inference(self) -> Speed:
        """Each worker is one stream, and does not talk to the others."""
        watch = _Stopwatch()
        data = self._batches(self._records.held_out if self._records else None)

        def run(steps: int) -> float:
            predict(self._model, data, steps=steps, verbose=0, callbacks=[watch], **_OWN)
            return watch.seconds

        return timing.speed(self._workload, run)

    def accuracy(self) -> Accuracy:
        assert self._records
        files, batch_size = self._records.held_out, self._workload.batch_size
        logs: Any = evaluate(self._model, files, batch_size=batch_size, parse=self._parse)
        if not math.isfinite(logs["loss"]):
            note(
                f"the loss is {logs['loss']}: training has diverged, and the accuracy means "
                "nothing. The speeds still hold. For an accuracy, give trained --weights."
            )
        return Accuracy(logs["top_1"], logs["top_5"], self._records.held_out_name)

    def _batches(self, files: list[str] | None) -> Any:
        """Full ones of this rank's own, without end."""
        size = self._workload.batch_size
        if files is None:
            batch = models.random_images(self._workload, size, seed=hvd.rank())
            return tf.data.Dataset.from_tensors(batch).repeat()
        examples = tfrecords.read_tfrecords(files, parse=self._parse, shuffle=True)
        return examples.repeat().batch(size, drop_remainder=True).prefetch(2)

    def _parse(self, record: Any) -> tuple[Any, Any]:
        height, width, channels = self._workload.image_shape
        image, label = tfrecords.parse_image(record, (height, width), channels)
        return models.normalised(self._workload, image), label

    def _load(self, path: str) -> None:
        try:
            self._model.load_weights(path)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"--weights: {path} cannot be loaded ({str(error).splitlines()[0]}). Every host "
                f"needs the file, saved from {self._workload.model} with as many classes."
            ) from None


def allreduce() -> list[Transfer]:
    return timing.transfers(tf.ones, _sum)


def _sum(tensor: Any) -> None:
    hvd.allreduce(tensor, op=hvd.Sum, name=f"bench_{len(tensor)}")[0].numpy()  # Waits for a GPU.
