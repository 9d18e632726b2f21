"""What hvdnb patches in Keras, and the private names that it uses."""

from typing import Any

from hvdnb.internals.library import Library
from hvdnb.system.versions import TESTED_KERAS

KERAS = Library(
    "Keras",
    f"Install a tested one: {TESTED_KERAS.install_command}.",
    patches={
        # Progress, and one writer for all ranks.
        "keras.Model": (
            "fit evaluate predict make_train_function make_test_function make_predict_function "
            "save save_weights export"
        ),
        "keras.saving": "save_model save_weights",
        # Averages the gradients. `apply_gradients` is for Keras 2.
        "keras.optimizers.Optimizer": "apply apply_gradients scale_loss _backend_update_step",
        # A batch's means and statistics are those of all ranks' rows.
        "keras.metrics.Mean": "update_state",
        "keras.layers.BatchNormalization": "_moments",
        "keras.losses.Loss": "__call__",
        "keras.src.trainers.compile_utils.CompileLoss": "__call__",
        # Each rank draws other numbers.
        "keras.random.SeedGenerator": "next",
    },
    private_names={
        "keras.Model": (
            "_compile_config _compile_loss _compile_metrics _eval_epoch_iterator "
            "_use_cached_eval_dataset"
        ),
        "keras.Layer": (
            "_called _flatten_layers _inbound_nodes _loss_ids _losses "
            "_losses_override _outbound_nodes _trainable"
        ),
        "keras.Function": "_keras_history _nodes _nodes_by_depth",
        "keras.Variable": "_ndim _shape _value",
        "keras.layers.BatchNormalization": "_moments",
        "keras.layers.Dense": "_kernel",
        "keras.layers.StringLookup": "_frozen_vocab_size",
        "keras.losses.SparseCategoricalCrossentropy": "_fn_kwargs",
        "keras.metrics.MeanMetricWrapper": "_fn",
        "keras.optimizers.Optimizer": (
            "_backend_update_step _clip_by_norm _clip_gradients _exclude_from_weight_decay "
            "_get_variable_index _learning_rate _tracker _trainable_variables _var_key"
        ),
        "keras.optimizers.Adam": "_momentums _velocities",
        "keras.utils.PyDataset": "_workers",
        "keras.src.backend.common.global_state": "get_global_attribute set_global_attribute",
        "keras.src.backend.common.masking": "_keras_mask",
        "keras.src.trainers.compile_utils.CompileLoss": "_user_loss_weights",
        "keras.src.trainers.compile_utils.CompileMetrics": "_user_metrics _user_weighted_metrics",
        "keras.src.utils.tracking.Tracker": "stored_ids",
    },
)

KERAS_2 = Library(
    "tf-keras",
    "Install the release that matches TensorFlow's, or leave out --legacy-keras.",
    private_names={
        "tf_keras.Model": (
            "_compile_config _flatten_layers _is_compiled _predict_counter _steps_per_execution "
            "_test_counter _train_counter"
        ),
        "tf_keras.layers.BatchNormalization": "_moments",
        "tf_keras.mixed_precision.LossScaleOptimizer": "_loss_scale",
        "tf_keras.optimizers.Optimizer": (
            "_BaseOptimizer _built _index_dict _learning_rate _var_key"
        ),
        "tf_keras.optimizers.legacy.Optimizer": "_create_all_weights",
    },
)


def all_layers(layer: Any) -> list[Any]:
    """The layer or model itself, and all inside it."""
    return list(layer._flatten_layers())


def direct_sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))
