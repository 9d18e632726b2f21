"""Random draws inside a step: other numbers on each rank, and none at all while it is verified.

With one seed, all ranks would add the same noise to their different rows. A layer's own Keras
generator is not handled here; `replicas.spread_seeds` gives that a state for each rank.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.ops import gen_random_ops as stateful
from tensorflow.python.ops import gen_stateless_random_ops as stateless_v1
from tensorflow.python.ops import gen_stateless_random_ops_v2 as stateless

from hvdnb.internals.keras import KERAS
from hvdnb.internals.tensorflow import TENSORFLOW
from hvdnb.training.gradients.optimizers import IS_KERAS_2
from hvdnb.training.step.tracing import current_step, current_trial, replace_method
from hvdnb.worker.context import worker

Draw = Callable[..., Any]
_RANK_STRIDE = 1_000_003


def _constant(like: Any, *_: Any) -> Any:
    """High, so that dropout keeps everything. It changes, so that a loop that draws again ends."""
    step = current_step()
    if step is None:
        return tf.zeros_like(like)
    step.draws += 1
    return tf.fill(tf.shape(like), tf.cast(0.99 - 0.2 * (0.618 * step.draws % 1), like.dtype))


def _integer(like: Any, arguments: list[Any]) -> Any:
    low, high = (tf.cast(bound, tf.float64) for bound in arguments[-2:])
    step = current_step()
    if step:
        step.draws += 1
    fraction = 0.618 * step.draws % 1 if step else 0.0
    return tf.fill(tf.shape(like), tf.cast(tf.floor(low + fraction * (high - low)), like.dtype))


def _unshuffled(_: Any, arguments: list[Any]) -> Any:
    return tf.convert_to_tensor(arguments[0])


def _likeliest(like: Any, arguments: list[Any]) -> Any:
    return tf.broadcast_to(tf.argmax(arguments[0], -1, like.dtype)[:, None], tf.shape(like))


def _ones(like: Any, _: list[Any]) -> Any:
    return tf.ones_like(like)


# For each kind of draw: what stands in for it, given the real draw and its arguments.
_STAND_INS: dict[tuple[Any, str], Draw] = {
    (stateful, "random_uniform"): _constant,
    (stateful, "random_standard_normal"): _constant,
    (stateful, "truncated_normal"): _constant,
    (stateful, "random_uniform_int"): _integer,
    (stateful, "random_shuffle"): _unshuffled,
    (stateful, "multinomial"): _likeliest,
    (stateful, "random_gamma"): _constant,
    (stateful, "random_poisson_v2"): _ones,
    (stateless, "stateless_random_uniform_v2"): _constant,
    (stateless, "stateless_random_normal_v2"): _constant,
    (stateless, "stateless_truncated_normal_v2"): _constant,
    (stateless, "stateless_random_uniform_int_v2"): _integer,
    (stateless, "stateless_shuffle"): _unshuffled,
    (stateless, "stateless_random_gamma_v3"): _constant,
    (stateless_v1, "stateless_multinomial"): _likeliest,
    (stateless_v1, "stateless_random_binomial"): _ones,
    (stateless_v1, "stateless_random_poisson"): _ones,
}


def _is_one_number(shape: Any) -> bool:
    return isinstance(shape, tf.Tensor) and shape.shape == (0,)


def _seed_offset(shape: Any) -> int:
    if current_trial():
        return -1  # TensorFlow keeps a generator for each seed, and the real one must not move.
    step = current_step()
    # One number for the whole batch, such as the choice of a branch, is drawn once in one process.
    if step is None or (_is_one_number(shape) and not step.is_inside_a_loop()):
        return 0
    return _RANK_STRIDE * worker().rank


def _hook_draw(stand_in: Draw, has_state: bool) -> Callable[[Draw], Draw]:
    def hook(original: Draw) -> Draw:
        def draw(*args: Any, **kwargs: Any) -> Any:
            # Two zeros ask for a new seed in each process.
            if has_state and (kwargs.get("seed") or kwargs.get("seed2")):
                kwargs["seed"] += _seed_offset(args[0] if args else kwargs.get("shape"))
            drawn = original(*args, **kwargs)
            trial = current_trial()
            if not (trial and trial.is_neutral):
                return drawn
            named = (kwargs[n] for n in ("value", "logits", "minval", "maxval") if n in kwargs)
            return stand_in(drawn, [*args, *named])

        return draw

    return hook


def _hook_keras_generator(original: Draw) -> Draw:
    def next_seed(self: Any, *args: Any, **kwargs: Any) -> Any:
        seed, step = original(self, *args, **kwargs), current_step()
        if step is None or step.model is None or worker().rank == 0:
            return seed
        if any(variable is self.state for variable in step.model.variables):
            return seed
        return seed + tf.constant([0, _RANK_STRIDE * worker().rank % 2**30], seed.dtype)

    return next_seed


def _hook_tf_generator(original: Draw) -> Draw:
    def prepare(self: Any, shape: Any) -> Any:
        key, counter = original(self, shape)
        if current_step() is None or worker().rank == 0:
            return key, counter
        return tf.bitwise.bitwise_xor(key, tf.constant(worker().rank, key.dtype)), counter

    return prepare


def install() -> None:
    for (module, name), stand_in in _STAND_INS.items():
        replace_method(TENSORFLOW, module, name, _hook_draw(stand_in, has_state=module is stateful))
    replace_method(TENSORFLOW, tf.random.Generator, "_prepare_key_counter", _hook_tf_generator)
    if not IS_KERAS_2:
        replace_method(KERAS, keras.random.SeedGenerator, "next", _hook_keras_generator)
