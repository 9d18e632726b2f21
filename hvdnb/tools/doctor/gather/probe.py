"""Loads the frameworks step by step, in a worker's order, and describes them.

Run as a script, it prints a line of JSON per step, so that a crash or a hang can be laid to the
step after the last line. A worker calls `take` itself, since it has loaded all of them.
"""

import ctypes
import json
import os
import re
import resource
import sys
import traceback
from importlib import import_module
from typing import Any

STEPS = ("mpi4py", "tensorflow", "keras", "horovod", "gpus")
TORCH_STEPS = ("mpi4py", "torch")
NEED_TENSORFLOW = ("keras", "horovod", "gpus")


def take(step: str) -> dict[str, Any]:
    """Fields of `facts.SoftwareFacts`, or a `failure` with its kind and text."""
    try:
        return _DESCRIBERS[step]() | {"mpi_libraries": _loaded_mpi_libraries()}
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name == step
        return {"failure": ["absent" if is_absent else "error", _with_causes(error)]}


def _with_causes(error: BaseException) -> str:
    cause = error.__cause__ or error.__context__
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"{_with_causes(cause)}\n{text}" if cause else text


def _mpi4py() -> dict[str, Any]:
    # This is one of the few calls that MPI allows before its initialisation.
    banner = import_module("mpi4py.MPI").Get_library_version()
    library = " ".join(re.split(r"[,\n\0]", banner)[0].split())
    return {"versions": {"mpi4py": import_module("mpi4py").__version__, "MPI": library}}


def _tensorflow() -> dict[str, Any]:
    return {"versions": {"TensorFlow": import_module("tensorflow").__version__}}


def _keras() -> dict[str, Any]:
    return {"versions": {"Keras": import_module("keras").__version__}}


def _horovod() -> dict[str, Any]:
    has_nccl = bool(import_module("horovod.tensorflow").nccl_built())
    versions = {"Horovod": import_module("horovod").__version__}
    if has_nccl and (nccl := _loaded_nccl_version()):
        versions["NCCL"] = nccl
    return {"versions": versions, "horovod_has_nccl": has_nccl}


def _gpus() -> dict[str, Any]:
    tensorflow = import_module("tensorflow")
    return {
        "tensorflow_has_cuda": tensorflow.test.is_built_with_cuda(),
        "tensorflow_gpus": len(tensorflow.config.list_physical_devices("GPU")),
    }


def _torch() -> dict[str, Any]:
    torch = import_module("torch")
    return {
        "versions": {"PyTorch": str(torch.__version__)},
        "torch_gpus": torch.cuda.device_count(),
    }


_DESCRIBERS = dict(zip(STEPS, (_mpi4py, _tensorflow, _keras, _horovod, _gpus), strict=True))
_DESCRIBERS["torch"] = _torch


def steps_for(framework: str) -> tuple[str, ...]:
    return TORCH_STEPS if framework == "torch" else STEPS


def _loaded_mpi_libraries() -> list[str]:
    with open("/proc/self/maps", errors="replace") as maps:
        return sorted(set(re.findall(r"(?m) (/.*/libmpi(?:ch)?\.so[\d.]*)$", maps.read())))


def _loaded_nccl_version() -> str | None:
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):  # Horovod's own default is to link NCCL statically.
        return None
    # Up to 2.8, the minor version had one digit.
    major, rest = divmod(number.value, 10_000 if number.value >= 10_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _main(steps: list[str]) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Imports may print.
    for step in steps:
        answer = take(step)
        print(json.dumps(answer), file=answers, flush=True)
        if "failure" in answer:  # A half-loaded library could spoil the later steps.
            break
    os._exit(0)  # Unloading TensorFlow is slow, and tells nothing.


if __name__ == "__main__":
    _main(sys.argv[1:])
