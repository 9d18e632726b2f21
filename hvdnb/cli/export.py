"""`hvdnb export`"""

import argparse
import os
import secrets
import shutil
import sys
from pathlib import Path

from hvdnb.batch.export import LAUNCHERS, export
from hvdnb.cli.job_options import add_job_options, job_options
from hvdnb.errors import UsageError

_SUFFIX_KINDS = dict.fromkeys([".sbatch", ".slurm", ".sh"], "sbatch")
_SUFFIX_KINDS |= dict.fromkeys([".yaml", ".yml"], "job, --to mpijob or --to tfjob")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebook", type=Path, metavar="NOTEBOOK")
    parser.add_argument("--to", choices=list(LAUNCHERS), help="the kind of job (default: script)")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="instead of printing it")
    add_job_options(parser)


def run(arguments: argparse.Namespace) -> int:
    options = job_options(arguments)
    suffix = arguments.output.suffix.lower() if arguments.output else ""
    if arguments.to is None and suffix in _SUFFIX_KINDS:
        raise UsageError(f"A {suffix} file is no script. Add --to {_SUFFIX_KINDS[suffix]}.")
    text, notes = export(
        arguments.notebook, arguments.to or "script", options, arguments.max_restarts
    )
    if arguments.output and not arguments.dry_run:
        _write(arguments.output, text.encode(), arguments.notebook)
    else:
        sys.stdout.buffer.write(text.encode())
    for note in notes:
        print(f"hvdnb: {note}", file=sys.stderr)
    return 0


def _write(path: Path, content: bytes, notebook: Path) -> None:
    """An earlier file stays as it is unless the new one is whole."""
    if path.suffix.lower() == ".ipynb" or (path.exists() and path.samefile(notebook)):
        raise UsageError(f"-o {path} would be taken for a notebook. Choose another name.")
    target = path.resolve()
    draft = target.parent / f".hvdnb-{secrets.token_hex(4)}"
    try:
        if path.exists() and not path.is_file():  # Such as /dev/stdout.
            path.write_bytes(content)
            return
        if path.exists() and (old := path.read_bytes()).strip() and b"hvdnb.run_cells" not in old:
            raise UsageError(
                f"{path} exists, and hvdnb has not exported it. Choose another name, or remove it."
            )
        try:
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"{path} cannot be written ({error.strerror}). Check the path.") from None
