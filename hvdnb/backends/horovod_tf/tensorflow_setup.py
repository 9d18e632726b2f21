"""Sets up TensorFlow and Keras for a rank's place in the cluster."""

import json
import os
from contextlib import suppress
from typing import Any

from hvdnb.config.spec import ClusterSpec
from hvdnb.internals.keras import KERAS, KERAS_2
from hvdnb.internals.tensorflow import TENSORFLOW
from hvdnb.placement.gpus import MASKS
from hvdnb.placement.layout import Placement
from hvdnb.system.ports import port_of, reserve_port


def load_tensorflow(spec: ClusterSpec, placement: Placement) -> list[str]:
    """Imports TensorFlow without starting it, so that cells can configure it. Returns notes."""
    if not placement.gpu:
        tune_for_cpu()
    # Horovod's collectives are TensorFlow operations, whatever ~/.keras prefers.
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Process sets are added by re-initialising, which needs no polling in every cycle.
    os.environ.pop("HOROVOD_DYNAMIC_PROCESS_SETS", None)
    if spec.legacy_keras:
        from hvdnb.backends.horovod_tf.legacy_keras import serve_keras_2_as_keras

        serve_keras_2_as_keras()

    import tensorflow as tf

    TENSORFLOW.check()
    (KERAS_2 if spec.legacy_keras else KERAS).check()
    threading = tf.config.threading
    threading.set_intra_op_parallelism_threads(int(os.environ["TF_NUM_INTRAOP_THREADS"]))
    threading.set_inter_op_parallelism_threads(int(os.environ["TF_NUM_INTEROP_THREADS"]))
    if placement.gpu:
        return pin_gpu(tf.config, placement)
    repair_cpu_kernels()
    return []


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


def pin_gpu(config: Any, placement: Placement) -> list[str]:
    gpus = config.list_physical_devices("GPU")
    # With MIG, or a launcher that gives each task its own device, the mask holds only this one.
    has_own_mask = any(os.environ.get(mask, ",").count(",") == 0 for mask in MASKS)
    position = 0 if has_own_mask else placement.local_rank
    if position >= len(gpus):
        config.set_visible_devices([], "GPU")
        return [
            "TensorFlow does not see the GPUs, so the workers compute on CPUs. "
            "Install tensorflow[and-cuda] (tensorflow-rocm for AMD), or start with --gpus none."
        ]
    for gpu in gpus:
        config.experimental.set_memory_growth(gpu, True)
    if "," not in (placement.gpu or ""):
        config.set_visible_devices(gpus[position], "GPU")
    return []


def strategy_names(spec: ClusterSpec, world: Any, address: str) -> dict[str, Any]:
    """With --strategy tf, the strategy: it has to be created before any operation runs."""
    if spec.strategy != "tf":
        return {}
    import tensorflow as tf

    # Held until all have chosen, or two ranks of a host might take the same.
    with reserve_port(address, spec.ports) as reservation:
        addresses = world.allgather(f"{address}:{port_of(reservation)}")
    task = {"type": "worker", "index": world.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return {"strategy": tf.distribute.MultiWorkerMirroredStrategy()}
