"""Whether the framework sees the GPUs, and Horovod can reduce on them."""

from collections.abc import Iterator

from hvdnb.config.values import count_of
from hvdnb.system.error_hints import explain
from hvdnb.system.versions import version_numbers
from hvdnb.tools.doctor.facts import HostFacts
from hvdnb.tools.doctor.finding import Finding
from hvdnb.tools.doctor.judge.imports import excerpt

_INSTALL = "Install the extra hvdnb[gpu]"
_OPT_OUT = "To train on CPUs, start with --gpus none."


def judge_gpus(host: HostFacts) -> Iterator[Finding]:
    software = host.software
    seen = software.tensorflow_gpus
    if failure := software.failures.get("gpus"):
        if version_numbers(software.versions.get("TensorFlow", ""))[:1] != (1,):
            detail = f"TensorFlow cannot list the GPUs:\n{excerpt(failure.text)}"
            remedy = explain(failure.text) or f"Check the driver with nvidia-smi. {_OPT_OUT}"
            yield Finding("gpus", "problem", detail, remedy)
    elif seen is None:
        return
    elif seen >= host.gpus:
        yield Finding(
            "gpus", "ok", f"TensorFlow sees {count_of(seen, 'GPU') if seen else 'no GPUs'}."
        )
    elif seen:
        yield Finding(
            "gpus",
            "warning",
            f"TensorFlow sees {seen} of {host.gpus} GPUs.",
            "Compare CUDA_VISIBLE_DEVICES with `nvidia-smi -L`, and name the GPUs that work "
            "with --gpus.",
        )
    elif host.has_amd_gpus:
        yield Finding(
            "gpus",
            "problem",
            f"TensorFlow sees no GPU, though the host has {host.gpus} of AMD's.",
            f"Uninstall tensorflow, install tensorflow-rocm, and run `hvdnb setup`. {_OPT_OUT}",
        )
    elif software.tensorflow_has_cuda:
        yield Finding(
            "gpus",
            "problem",
            f"TensorFlow sees no GPU, though the host has {host.gpus}.",
            f"{_INSTALL} for CUDA's libraries, and check with nvidia-smi that the driver supports "
            f"their version. An Apptainer container needs --nv. {_OPT_OUT}",
        )
    else:
        yield Finding(
            "gpus",
            "problem",
            "This TensorFlow was built without CUDA, so it cannot use the host's GPUs.",
            f"{_INSTALL} after uninstalling it, then `hvdnb setup`. {_OPT_OUT}",
        )


def judge_torch_gpus(host: HostFacts) -> Iterator[Finding]:
    if (seen := host.software.torch_gpus) is None:
        return
    if seen >= host.gpus:
        yield Finding("gpus", "ok", f"PyTorch sees {count_of(seen, 'GPU') if seen else 'no GPUs'}.")
    else:
        yield Finding(
            "gpus",
            "warning" if seen else "problem",
            f"PyTorch sees {seen} of {count_of(host.gpus, 'GPU')}.",
            f"Install a build of torch that fits the driver which nvidia-smi names. {_OPT_OUT}",
        )


def judge_nccl(host: HostFacts) -> Iterator[Finding]:
    has_nccl = host.software.horovod_has_nccl
    loaded, built = host.software.versions.get("NCCL"), host.nccl_of_build
    if has_nccl is None:
        return
    if len(host.nccl_wheels) > 1:
        yield Finding(
            "nccl",
            "warning",
            f"{' and '.join(host.nccl_wheels)} share one folder, so one has replaced the other.",
            "Uninstall both and install the extra hvdnb[gpu] again. Give PyTorch an environment "
            "of its own.",
        )
    elif loaded and built and version_numbers(loaded)[:2] < version_numbers(built)[:2]:
        yield Finding(
            "nccl",
            "warning",
            f"Horovod was built with NCCL {built}, but loads the older {loaded}.",
            "Take the older one off LD_LIBRARY_PATH, or run `hvdnb setup --gpu` to build with it.",
        )
    elif has_nccl:
        yield Finding("nccl", "ok", f"Horovod has NCCL {loaded or 'linked in'}.")
    elif host.gpus:
        prepare = "" if host.can_build_nccl else f"{_INSTALL}, or set CUDA_HOME and NCCL_HOME. "
        remedy = f"{prepare}Run `hvdnb setup --gpu`."
        if host.has_amd_gpus:
            remedy = "Use a site's own Horovod, built with RCCL."
        yield Finding(
            "nccl",
            "warning",
            "Horovod was built without NCCL, so gradients go through the host's memory.",
            remedy,
        )
    else:
        yield Finding("nccl", "ok", "Without GPUs, NCCL is not needed.")
