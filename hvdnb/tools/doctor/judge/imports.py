"""Whether the frameworks load, and are of supported versions."""

from collections.abc import Iterator

from hvdnb.system.error_hints import explain
from hvdnb.system.versions import TESTED_KERAS, TESTED_TENSORFLOW, TESTED_TORCH, version_numbers
from hvdnb.tools.doctor.facts import Failure, SoftwareFacts
from hvdnb.tools.doctor.finding import Finding

_NAMES = {"mpi4py": "mpi4py", "tensorflow": "TensorFlow", "keras": "Keras", "horovod": "Horovod"}
_NAMES["torch"] = "PyTorch"
_TESTED = {"tensorflow": TESTED_TENSORFLOW, "keras": TESTED_KERAS, "torch": TESTED_TORCH}


def judge_imports(software: SoftwareFacts) -> Iterator[Finding]:
    for step, name in _NAMES.items():
        version = software.versions.get(name)
        if step == "tensorflow" and () < version_numbers(version or "") < TESTED_TENSORFLOW.oldest:
            yield _too_old(version or "")
            return  # Keras and Horovod are to be judged against its successor.
        if failure := software.failures.get(step):
            yield _failed(step, failure)
        elif step in _TESTED and (remark := _TESTED[step].remark(version or "")):
            yield Finding(step, "warning", f"{name} {version} loads, but is untested.", remark)
        elif version:
            yield Finding(step, "ok", f"{name} {version} loads.")


def _too_old(version: str) -> Finding:
    remedy = 'Run `pip install -U "tensorflow>=2.16"`, then `hvdnb setup`.'
    if not version.startswith("1."):
        return Finding("tensorflow", "problem", f"TensorFlow {version} is too old.", remedy)
    return Finding(
        "tensorflow",
        "problem",
        f"TensorFlow {version} is installed, and TensorFlow 1 is not supported.",
        f"{remedy} Code with sessions has to be ported to Keras or tf.GradientTape.",
    )


def _failed(step: str, failure: Failure) -> Finding:
    name = _NAMES[step]
    if failure.kind == "absent" and step == "horovod":
        remedy = "Run `hvdnb setup`, or let the first start do it."
        return Finding(step, "warning", "Horovod has not been built yet.", remedy)
    if failure.kind == "absent":
        return Finding(step, "problem", f"{name} is not installed.", f"Run `pip install {step}`.")
    if failure.kind == "hang":
        fallback = (
            "Try again, since the first read from a shared file system can be slow. Then see "
            f"where it waits with `python -X importtime -c 'import {step}'`, or move the "
            "environment to a local disk."
        )
    elif step == "horovod":
        fallback = "Run `hvdnb setup --force` to compile it anew."
    else:
        fallback = f"Run `pip install --force-reinstall {step}`, and check PYTHONPATH for a copy."
    detail = f"{name} does not load:\n{excerpt(failure.text)}"
    return Finding(step, "problem", detail, explain(failure.text) or fallback)


def excerpt(text: str) -> str:
    """The line with a known symptom if there is one, since TensorFlow buries it in advice."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    telling = [line for line in lines if explain(line)][:1] or lines[-4:]
    return "\n".join(line[:500] for line in telling)
