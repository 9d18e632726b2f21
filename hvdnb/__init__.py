"""Distributed TensorFlow and PyTorch training from a Jupyter notebook.

The names in `__all__` are the public interface; the submodules are private. Names load on first
use, so that importing the package starts neither TensorFlow nor MPI.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hvdnb.batch.entry import run_cells
    from hvdnb.client.cluster import Cluster
    from hvdnb.errors import CellError, ClusterError, HvdnbError, SetupError, UsageError
    from hvdnb.journal.records import runs
    from hvdnb.jupyter.magics import current, load_ipython_extension
    from hvdnb.training.data.adapting import adapt
    from hvdnb.training.data.inputs import steps
    from hvdnb.training.data.tfrecords import read_tfrecords
    from hvdnb.training.evaluation import evaluate
    from hvdnb.training.fit import fit
    from hvdnb.training.global_batch import global_batch
    from hvdnb.training.keras.callback_rules import rank0
    from hvdnb.training.model_state.replicas import check_sync
    from hvdnb.training.prediction import predict
    from hvdnb.training.verification.explicit import verify
    from hvdnb.worker.custom_loops import progress
    from hvdnb.worker.once import once
    from hvdnb.worker.sharding import shard

_HOMES = {
    "Cluster": "client.cluster",
    "current": "jupyter.magics",
    "load_ipython_extension": "jupyter.magics",
    "run_cells": "batch.entry",
    "runs": "journal.records",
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
# Written out, since type checkers do not run code.
__all__ = [
    "CellError",
    "Cluster",
    "ClusterError",
    "HvdnbError",
    "SetupError",
    "UsageError",
    "adapt",
    "check_sync",
    "current",
    "evaluate",
    "fit",
    "global_batch",
    "load_ipython_extension",
    "once",
    "predict",
    "progress",
    "rank0",
    "read_tfrecords",
    "run_cells",
    "runs",
    "shard",
    "steps",
    "verify",
]


def _load(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdnb' has no attribute {name!r}")
    if _HOMES[name].startswith("training.") and name != "global_batch":
        from hvdnb.worker.context import framework, require_framework

        if name == "check_sync" and framework() == "torch":
            return import_module("hvdnb.backends.pytorch.replicas").check_sync
        require_framework(f"hvdnb.{name}")
    return getattr(import_module(f"hvdnb.{_HOMES[name]}"), name)


if not TYPE_CHECKING:  # It would make a type checker accept any name.
    __getattr__ = _load


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "hvdnb.jupyter.server.routes"}]


def __dir__() -> list[str]:
    return __all__
