"""Sets up TensorFlow and Keras for a rank's place in the cluster."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from hvdnb.config.spec import ClusterSpec
from hvdnb.internals.keras import KERAS, KERAS_2
from hvdnb.internals.tensorflow import TENSORFLOW
from hvdnb.placement.gpus import device_index, taken_memory
from hvdnb.placement.layout import Placement
from hvdnb.system.ports import port_of, reserve_port

# Of a GPU that workers share. The rest is for what CUDA itself needs in each of them.
_SHARED_MEMORY = 0.8
_NEARLY_FULL = 0.85


def load_tensorflow(spec: ClusterSpec, placement: Placement, gpu_mask: str) -> list[str]:
    """Imports TensorFlow without starting it, so that cells can configure it. Returns notes."""
    if placement.gpu:
        _prepare_nccl()
    else:
        os.environ[gpu_mask] = ""  # CUDA may find GPUs that were not shared out.
        tune_for_cpu()
    # Horovod's collectives are TensorFlow operations, whatever ~/.keras prefers.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Process sets are added by re-initialising, which needs no polling in every cycle.
    os.environ.pop("HOROVOD_DYNAMIC_PROCESS_SETS", None)
    notes = []
    if _inherits_keras_2() and not spec.legacy_keras:
        spec = replace(spec, legacy_keras=True)
        notes.append("TF_USE_LEGACY_KERAS is set, so the workers run Keras 2 (--legacy-keras).")
    if spec.legacy_keras:
        from hvdnb.backends.horovod_tf.legacy_keras import serve_keras_2_as_keras

        serve_keras_2_as_keras()

    import tensorflow as tf

    TENSORFLOW.check()
    (KERAS_2 if spec.legacy_keras else KERAS).check()
    threading = tf.config.threading
    threading.set_intra_op_parallelism_threads(int(os.environ["TF_NUM_INTRAOP_THREADS"]))
    threading.set_inter_op_parallelism_threads(int(os.environ["TF_NUM_INTEROP_THREADS"]))
    if not placement.gpu:
        repair_cpu_kernels()
        return notes
    notes += pin_gpu(tf.config, placement, gpu_mask)
    if (taken := taken_memory(placement.gpu)) > _NEARLY_FULL:
        notes.append(
            f"Other processes hold {taken:.0%} of the memory of GPU {placement.gpu}; nvidia-smi "
            "lists them. If one is this notebook, restart its kernel and load hvdnb first."
        )
    if spec.workers_per_gpu > 1:
        limit_gpu_memory(spec.workers_per_gpu)
    return notes


def _inherits_keras_2() -> bool:
    """As TensorFlow reads it. `tf.keras` would be another Keras than the one with hvdnb's hooks."""
    is_set = os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")
    return is_set and find_spec("tf_keras") is not None


def _prepare_nccl() -> None:
    # Connecting at a later collective would block where a failed peer cannot be left behind.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # With these, a collective reports success before its kernel has run.
    for name in ("HOROVOD_ENABLE_ASYNC_COMPLETION", "HOROVOD_ENABLE_XLA_OPS"):
        os.environ.pop(name, None)


def seed(spec: ClusterSpec) -> None:
    """Seeds Python, NumPy, TensorFlow and Keras, which does not start TensorFlow's runtime."""
    if spec.seed is not None:
        import keras

        keras.utils.set_random_seed(spec.seed)


def tune_for_cpu() -> None:
    """Before TensorFlow loads."""
    if "avx2" in _cpu_flags():
        # TensorFlow uses these kernels by default only on newer CPUs.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def repair_cpu_kernels() -> None:
    uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "0").lower() not in ("0", "false")
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    is_limited = limit.startswith(("SSE", "AVX")) and "512" not in limit
    flags = _cpu_flags()
    if uses_onednn and "avx2" in flags and ("avx512bw" not in flags or is_limited):
        from hvdnb.backends.horovod_tf import single_row_convolutions

        single_row_convolutions.install()


def _cpu_flags() -> list[str]:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as info:
        return next((line.split() for line in info if line.startswith("flags")), [])
    return []


def pin_gpu(config: Any, placement: Placement, gpu_mask: str) -> list[str]:
    gpus, own = config.list_physical_devices("GPU"), (placement.gpu or "").split(",")
    position = device_index(own[0], gpu_mask, placement.rank)
    if position >= len(gpus):
        config.set_visible_devices([], "GPU")
        return [
            "TensorFlow does not see the GPUs, so the workers compute on CPUs. "
            "Install the extra hvdnb[gpu] (tensorflow-rocm for AMD), or start with --gpus none."
        ]
    for gpu in gpus:
        config.experimental.set_memory_growth(gpu, True)
    if len(own) == 1:
        config.set_visible_devices(gpus[position], "GPU")
    return []


def limit_gpu_memory(sharers: int) -> None:
    """The public way, a logical device, makes the usual `set_memory_growth` line raise."""
    import tensorflow as tf
    from tensorflow.python.eager import context

    config = context.context()._config = tf.compat.v1.ConfigProto()
    config.gpu_options.per_process_gpu_memory_fraction = _SHARED_MEMORY / sharers


def strategy_names(spec: ClusterSpec, world: Any, address: str) -> dict[str, Any]:
    """With --strategy tf, the strategy: it has to be created before any operation runs."""
    if spec.strategy != "tf":
        return {}
    import tensorflow as tf

    # Held until all have chosen, or two ranks of a host might take the same.
    with reserve_port(address, spec.ports) as reservation:
        addresses = world.allgather(f"{address}:{port_of(reservation)}")
        os.environ["HVDNB_GUARD_PORT"] = str(port_of(reservation))
    task = {"type": "worker", "index": world.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return {"strategy": tf.distribute.MultiWorkerMirroredStrategy()}
