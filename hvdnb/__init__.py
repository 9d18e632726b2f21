"""Distributed TensorFlow training from a Jupyter notebook.

The names in `__all__` are the public interface; the submodules are private. Names load on first
use, so that importing the package starts neither TensorFlow nor MPI.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Cluster": "client.cluster",
    "current": "jupyter.magics",
    "load_ipython_extension": "jupyter.magics",
    "run_cells": "batch.entry",
    "HvdnbError": "errors",
    "UsageError": "errors",
    "SetupError": "errors",
    "ClusterError": "errors",
    "CellError": "errors",
    "fit": "training.fit",
    "evaluate": "training.evaluation",
    "predict": "training.prediction",
    "progress": "worker.custom_loops",
    "shard": "worker.sharding",
    "adapt": "training.data.adapting",
    "steps": "training.data.inputs",
    "rank0": "training.keras.callback_rules",
    "global_batch": "training.global_batch",
    "verify": "training.verification.explicit",
    "once": "worker.once",
    "check_sync": "training.model_state.replicas",
    "read_tfrecords": "training.data.tfrecords",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdnb' has no attribute {name!r}")
    return getattr(import_module(f"hvdnb.{_HOMES[name]}"), name)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "hvdnb.jupyter.server.routes"}]


def __dir__() -> list[str]:
    return __all__
