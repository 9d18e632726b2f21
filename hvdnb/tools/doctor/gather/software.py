"""Finds out what Python can load, without putting the calling process at risk."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from typing import Any

from hvdnb.errors import SetupError
from hvdnb.toolchain.environment import installed_horovod, installed_tensorflow
from hvdnb.tools.doctor.facts import Failure, SoftwareFacts
from hvdnb.tools.doctor.gather import probe

# Importing TensorFlow from a cold network file system takes minutes.
_TIMEOUT = 180

Answers = dict[str, dict[str, Any]]


def probed_software(
    mpi_environment: Mapping[str, str], timeout: float = _TIMEOUT, framework: str = "tensorflow"
) -> SoftwareFacts:
    """Imports the frameworks in a child process, and in a new one after each failure."""
    environment = {
        **os.environ,
        **mpi_environment,
        "MPI4PY_RC_INITIALIZE": "0",
        "KERAS_BACKEND": "tensorflow",
        "MPLBACKEND": "agg",
    }
    answers: Answers = {}
    remaining = list(probe.steps_for(framework))
    while remaining:
        answers |= _run_probe(remaining, environment, timeout)
        futile = probe.NEED_TENSORFLOW if "failure" in answers.get("tensorflow", {}) else ()
        remaining = [step for step in remaining if step not in (*answers, *futile)]
    return _combine(answers)


def loaded_software(framework: str) -> SoftwareFacts:
    """For a worker: a child of it would inherit its place in the MPI world."""
    return _combine({step: probe.take(step) for step in probe.steps_for(framework)})


def _run_probe(steps: list[str], environment: dict[str, str], timeout: float) -> Answers:
    # Unlike pipes, files do not keep us waiting for a daemon that an import has left behind.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            status = subprocess.run(
                [sys.executable, "-P", probe.__file__, *steps],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                timeout=timeout,
            ).returncode
            kind, ending = "crash", _describe_exit(status)
        except subprocess.TimeoutExpired:
            kind, ending = "hang", f"There was no answer within {timeout:g} s."
        output.seek(0)
        errors.seek(0)
        # A sitecustomize module can print before the probe has taken over the output.
        lines = [json.loads(line) for line in output if line.startswith(b'{"')]
        last_words = errors.read().decode(errors="replace").strip().splitlines()[-3:]
    if len(lines) < len(steps) and not (lines and "failure" in lines[-1]):
        lines.append({"failure": [kind, "\n".join([*last_words, ending])]})
    return dict(zip(steps, lines, strict=False))


def _describe_exit(status: int) -> str:
    with suppress(ValueError):
        return f"Python was killed by {signal.Signals(-status).name}."
    return f"Python exited with status {status}."


def _combine(answers: Answers) -> SoftwareFacts:
    versions, failures = {"Python": platform.python_version()}, {}
    fields: dict[str, Any] = {}
    with suppress(metadata.PackageNotFoundError):
        versions["hvdnb"] = metadata.version("hvdnb")
    libraries: set[str] = set()
    for step, answer in answers.items():
        if "failure" in answer:
            failures[step] = Failure(*answer["failure"])
        else:
            versions |= answer.pop("versions", {})
            libraries.update(answer.pop("mpi_libraries"))
            fields |= answer
    if "tensorflow" in failures:
        # TensorFlow 1 cannot be imported by this Python, so only its metadata gives it away.
        with suppress(SetupError, IndexError, OSError):
            versions["TensorFlow"] = installed_tensorflow().distributions[0].split("-")[1]
    if "Horovod" in versions and (horovod := installed_horovod()) and horovod.build:
        versions["Horovod"] += "+hvdnb"
    return SoftwareFacts(versions, failures, sorted(libraries), **fields)
