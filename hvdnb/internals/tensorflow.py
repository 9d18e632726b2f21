"""What hvdnb patches in TensorFlow, and the private names that it uses."""

from hvdnb.internals.library import Library
from hvdnb.system.versions import TESTED_TENSORFLOW

_OPS = "tensorflow.python.ops"
_DATA = "tensorflow.python.data.ops"

TENSORFLOW = Library(
    "TensorFlow",
    f"Install a tested one: {TESTED_TENSORFLOW.install_command}.",
    patches={
        # Combines gradients that a custom step goes on to use.
        "tensorflow.GradientTape": "gradient",
        # Each rank draws other numbers, and `hvdnb.verify` takes the chance out of them.
        "tensorflow.random.Generator": "_prepare_key_counter",
        f"{_OPS}.gen_random_ops": (
            "random_uniform random_standard_normal truncated_normal random_uniform_int "
            "random_shuffle multinomial random_gamma random_poisson_v2"
        ),
        f"{_OPS}.gen_stateless_random_ops_v2": (
            "stateless_random_uniform_v2 stateless_random_normal_v2 stateless_truncated_normal_v2 "
            "stateless_random_uniform_int_v2 stateless_shuffle stateless_random_gamma_v3"
        ),
        f"{_OPS}.gen_stateless_random_ops": (
            "stateless_multinomial stateless_random_binomial stateless_random_poisson"
        ),
        # A fast kernel for a batch of one row.
        f"{_OPS}.gen_nn_ops": "conv2d",
        # While a model is verified: notes each variable's value before its first use.
        f"{_OPS}.resource_variable_ops.BaseResourceVariable": "handle",
        # A file for each rank.
        "tensorflow.data.Dataset": "cache",
        # Turns autotuning off for Keras's own input.
        "tensorflow.distribute.Strategy": "experimental_distribute_dataset",
    },
    private_names={
        "tensorflow.Operation": "_add_control_inputs _is_stateful",
        "tensorflow.TensorSpec": "_batch _unbatch",
        "tensorflow.lookup.StaticHashTable": "_default_value _initializer",
        "tensorflow.python.eager.context": "_config _rng abort_collective_ops",
        "tensorflow.python.eager.record": "should_record_backprop",
        "tensorflow.python.eager.polymorphic_function.polymorphic_function.Function": (
            "_autograph _jit_compile _reduce_retracing"
        ),
        "tensorflow.python.eager.polymorphic_function.concrete_function.ConcreteFunction": (
            "_call_flat _captured_inputs"
        ),
        f"{_OPS}.resource_variable_ops.BaseResourceVariable": "_unique_id",
        f"{_OPS}.script_ops": "_func _funcs _py_funcs",
        # The stages of an input pipeline, which hvdnb reads and rebuilds for each rank.
        f"{_DATA}.dataset_ops": (
            "_as_serialized_graph _flat_structure _functions _input_dataset _variant_tensor"
        ),
        f"{_DATA}.batch_op": "_BatchDataset _batch_size _drop_remainder",
        f"{_DATA}.cache_op": "CacheDataset _filename",
        f"{_DATA}.filter_op": "_FilterDataset",
        f"{_DATA}.flat_map_op": "_FlatMapDataset _map_func",
        f"{_DATA}.from_tensor_slices_op": "_TensorSliceDataset _tensors",
        f"{_DATA}.ignore_errors_op": "_IgnoreErrorsDataset",
        f"{_DATA}.interleave_op": (
            "_InterleaveDataset _ParallelInterleaveDataset _block_length _cycle_length "
            "_num_parallel_calls"
        ),
        f"{_DATA}.map_op": "_MapDataset _ParallelMapDataset _deterministic _map_func",
        f"{_DATA}.padded_batch_op": "_PaddedBatchDataset _padded_shapes _padding_values",
        f"{_DATA}.readers": "_impl",
        f"{_DATA}.repeat_op": "_RepeatDataset _count",
        f"{_DATA}.shard_op": "_ShardDataset _index _num_shards",
        f"{_DATA}.shuffle_op": (
            "_ShuffleDataset _buffer_size _reshuffle_each_iteration _seed _seed2"
        ),
        f"{_DATA}.skip_op": "_SkipDataset _count",
        f"{_DATA}.take_op": "_TakeDataset _count",
        f"{_DATA}.unbatch_op": "_UnbatchDataset",
        f"{_DATA}.zip_op": "_ZipDataset _datasets",
        "tensorflow.python.data.experimental.ops.cardinality": "_AssertCardinalityDataset",
    },
)
