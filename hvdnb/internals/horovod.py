"""What hvdnb patches in Horovod's Python, and the private names that it uses.

The changes to its C++ are in `toolchain/horovod/patches.py`.
"""

from hvdnb.internals.library import Library

HOROVOD = Library(
    "Horovod",
    "Let hvdnb build the tested one: `hvdnb setup --force`.",
    patches={
        # Horovod is up only during a job, and hvdnb starts and stops it.
        "horovod.tensorflow.mpi_ops": (
            "init shutdown is_initialized rank size local_rank local_size cross_rank cross_size "
            "add_process_set remove_process_set join MPI_LIB"
        ),
        # Collectives in a model's own code get the same names on all ranks. Where NCCL cannot
        # be used, all collectives are put on the CPU.
        "horovod.tensorflow.mpi_ops.MPI_LIB": (
            "horovod_allreduce horovod_allgather horovod_broadcast horovod_alltoall "
            "horovod_reducescatter horovod_grouped_allreduce horovod_grouped_allgather "
            "horovod_grouped_reducescatter horovod_join"
        ),
        # hvdnb's versions work with Keras 3. They go into horovod.keras and its twin too.
        "horovod.tensorflow": (
            "DistributedOptimizer PartialDistributedOptimizer DistributedGradientTape "
            "PartialDistributedGradientTape SyncBatchNormalization broadcast_variables load_model "
            "callbacks allreduce"
        ),
        "horovod.keras": "allreduce allgather broadcast reducescatter",
        "horovod.keras.callbacks": (
            "BroadcastGlobalVariablesCallback MetricAverageCallback LearningRateScheduleCallback "
            "LearningRateWarmupCallback BestModelCheckpoint"
        ),
    },
    private_names={"horovod.tensorflow.mpi_ops": "_basics MPI_LIB"},
)

HOROVOD_TORCH = Library(
    "Horovod",
    "Let hvdnb build the tested one: `hvdnb setup --framework torch --force`.",
    # Its `mpi_ops` also gets the patches that are listed above for TensorFlow's.
    patches={
        "horovod.torch.mpi_lib_v2": "horovod_torch_wait_and_clear",
        "horovod.torch.optimizer._DistributedOptimizer": "_make_hook",
    },
    private_names={
        "horovod.torch.mpi_ops": "_basics",
        "horovod.torch.optimizer._DistributedOptimizer": (
            "_handles _synchronized _allreduce_delay _group_counts"
        ),
    },
)
