"""One text file for a bug report: versions, the doctor's findings and hvdnb's logs, no secrets."""

import os
import platform
import re
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from hvdnb.client import registry
from hvdnb.client.redaction import HIDDEN, hide, redact
from hvdnb.client.registry import Record
from hvdnb.config.spec import OPTIONS, ClusterSpec
from hvdnb.coordinator.state import LAUNCH_LOG
from hvdnb.errors import UsageError
from hvdnb.protocol.endings import LINE_START
from hvdnb.system.files import read_end, write_privately
from hvdnb.system.logs import LOG_FILE
from hvdnb.toolchain.store import environment_folder
from hvdnb.tools.doctor.report import DoctorReport

_TITLE = "# hvdnb bug report"
_CLUSTERS = 3
_LOG_BYTES = 64 * 1024
# These are free text, in which users may pass a password.
_HIDDEN_OPTIONS = ("env", "pod_template")
_SECRET_WORDS = r"token|secret|passw|credential|api_?key|access_?key|auth|jwt|_(?:key|pass|pwd?)\b"
_SECRET_NAME = rf"(?i:\w*(?:{_SECRET_WORDS})\w*)"
# Terraform's variables begin like TensorFlow's.
_SETTINGS = re.compile(
    r"(?!TF_VAR_|TF_CLI_)(HVDNB|HOROVOD|NCCL|OMPI|UCX|FI|TF|KERAS|CUDA|OMP|I_MPI)_\w+"
)
# Numbers, words, lists and paths. Anything else, such as JSON or a URL, may hold a password.
_PLAIN_VALUE = re.compile(r"(?!.*://)[\w.,:/^=+-]*")


def check_destination(path: Path) -> None:
    """Only an earlier report is replaced."""
    try:
        if not path.parent.is_dir():
            raise UsageError(f"--report: there is no folder {path.parent}. Check the path.")
        if path.exists():
            if not path.is_file():
                raise UsageError(f"--report: {path} is not a file. Give a file's name.")
            with path.open("rb") as file:
                start = file.read(len(_TITLE))
            if start not in (b"", _TITLE.encode()):
                raise UsageError(f"--report: {path} exists and is no report. Choose another name.")
    except OSError as error:
        raise UsageError(f"--report: {path} cannot be used ({error.strerror}).") from None


def write_bug_report(path: Path, findings: DoctorReport) -> str:
    """Returns a sentence for the user."""
    records = [record for record in registry.all_records() if record.is_here]
    sections = [*_about_this_host(findings)]
    for record in reversed(records[-_CLUSTERS:]):
        sections += _about_cluster(record)
    text = "\n\n".join([_TITLE, *(f"## {title}\n{body.strip()}" for title, body in sections)])
    text = hide(text, [word for record in records for word in _free_arguments(record.spec)])
    try:
        write_privately(path.resolve(), _without_secrets(redact(text, *records)) + "\n")
    except OSError as error:
        raise UsageError(f"--report: {path} cannot be written ({error.strerror}).") from None
    return f"Wrote {path}. It names your hosts and folders, so read it before you share it."


def _about_this_host(findings: DoctorReport) -> Iterator[tuple[str, str]]:
    yield "System", f"{time.ctime()}\n{platform.platform()}\nPython {sys.version}\n{sys.prefix}"
    yield "Doctor", findings.as_text()
    packages = {f"{each.name}=={each.version}" for each in metadata.distributions()}
    yield "Packages", "\n".join(sorted(packages, key=str.lower))
    settings = (
        f"{name}={value if _PLAIN_VALUE.fullmatch(value) else HIDDEN}"
        for name, value in sorted(os.environ.items())
        if _SETTINGS.fullmatch(name)
    )
    yield "Settings in the environment", "\n".join(settings)
    if setups := sorted(environment_folder().glob("logs/setup-*.log")):
        yield f"The last setup: {setups[-1].name}", read_end(setups[-1], _LOG_BYTES // 8)[0]


def _about_cluster(record: Record) -> Iterator[tuple[str, str]]:
    """The ranks' own output is left out, and so is a crash's stack: both are the user's."""
    ending = record.ending()
    fate = "running"
    if ending:
        first_line = ending.text.partition("\n")[0]
        fate = f"ended ({ending.reason}): {first_line}"
    lines = [f"started {time.ctime(record.started)}, {fate}", *_options(record.spec)]
    yield f"Cluster {record.name}", "\n".join(lines)
    for name in (LOG_FILE, LAUNCH_LOG):
        text = read_end(record.folder / name, _LOG_BYTES)[0]
        yield f"Cluster {record.name}: {name}", "\n".join(filter(_is_wanted, text.splitlines()))


def _is_wanted(line: str) -> bool:
    # The controller logs an error for ipykernel's greeting, which is harmless.
    return not line.startswith(LINE_START) and "iopub_welcome" not in line


def _options(spec: ClusterSpec) -> Iterator[str]:
    defaults = ClusterSpec()
    for name in OPTIONS:
        if (value := getattr(spec, name)) != getattr(defaults, name):
            is_hidden = name in _HIDDEN_OPTIONS or name.endswith("_args")
            yield f"{name}: {HIDDEN if is_hidden else value}"


def _free_arguments(spec: ClusterSpec) -> Iterator[str]:
    """A command that refuses one of them may repeat it, whole or in part."""
    for name in OPTIONS:
        if name.endswith("_args"):
            for word in getattr(spec, name):
                yield from (word, *re.split("[=,]", word)[1:])


def _without_secrets(text: str) -> str:
    own = [value for name, value in os.environ.items() if re.fullmatch(_SECRET_NAME, name)]
    text = re.sub(r"://\S*@", f"://{HIDDEN}@", hide(text, own))
    text = re.sub(r"(://[^\s?]*\?)\S+", rf"\1{HIDDEN}", text)  # A signed URL's query.
    return re.sub(rf"\b({_SECRET_NAME}=)(?!=)\S+", rf"\1{HIDDEN}", text)
