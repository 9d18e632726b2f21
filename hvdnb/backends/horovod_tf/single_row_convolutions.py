"""Keeps a convolution on a batch of one row away from oneDNN's reference kernel.

For one row, TensorFlow insists on a layout of the 2-D filter that oneDNN has fast kernels for only
with AVX-512. Without them it takes over 100 times as long. A 3-D convolution of depth 1 has the
same result, and TensorFlow leaves its layout to oneDNN.
"""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops

from hvdnb.internals.tensorflow import TENSORFLOW

# What these trace runs elsewhere, where the usual operation is the best one.
_EXPORTERS = ("keras.src.export", "tensorflow.python.saved_model", "tensorflow.lite", "tf2onnx")


def _is_exporting() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__", "").startswith(_EXPORTERS) for frame, _ in frames)


def _may_be_one_row(images: Any) -> bool:
    is_float_batch = images.dtype == tf.float32 and images.shape.rank == 4
    if not is_float_batch or images.shape[0] not in (1, None):
        return False
    return tf.executing_eagerly() or not _is_exporting()


def _hook(original: Callable[..., Any]) -> Callable[..., Any]:
    def conv2d(
        input: Any,
        filter: Any,
        strides: Sequence[int],
        padding: str | bytes,
        use_cudnn_on_gpu: bool = True,
        explicit_paddings: Sequence[int] = (),
        data_format: str | bytes = "NHWC",
        dilations: Sequence[int] = (1, 1, 1, 1),
        name: str | None = None,
    ) -> Any:
        def in_two_dimensions(images: Any) -> Any:
            layout = (list(explicit_paddings or ()), data_format, dilations and list(dilations))
            return original(images, filter, strides, padding, use_cudnn_on_gpu, *layout, name)

        if not (tf.is_tensor(input) and tf.is_tensor(filter) and _may_be_one_row(input)):
            return in_two_dimensions(input)
        is_plain = data_format in ("NHWC", b"NHWC", None) and not explicit_paddings
        if is_plain and set(dilations or [1]) == {1} and input.shape[3] == filter.shape[2]:
            volume = gen_nn_ops.conv3d(
                tf.expand_dims(input, 1), tf.expand_dims(filter, 0), [1, *strides], padding
            )
            return tf.squeeze(volume, 1, name)
        # The 3-D kernels lack these options, so a single row goes in twice.
        rows = tf.shape(input)[0]
        result = in_two_dimensions(tf.concat([input, input[: tf.maximum(2 - rows, 0)]], 0))
        return tf.ensure_shape(result[:rows], input.shape[:1] + result.shape[1:])

    return conv2d


def install() -> None:
    conv2d = _hook(TENSORFLOW.original(gen_nn_ops, "conv2d"))
    TENSORFLOW.patch(gen_nn_ops, "conv2d", tf.autograph.experimental.do_not_convert(conv2d))
