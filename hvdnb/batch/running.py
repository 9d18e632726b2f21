"""Runs a file as a batch job on workers of its own."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hvdnb.batch import script
from hvdnb.batch.attempts import Attempts
from hvdnb.batch.cells import read_notebook
from hvdnb.batch.in_shell import run_in_shell
from hvdnb.batch.main_module import run_script
from hvdnb.config.spec import ClusterSpec, parse_options
from hvdnb.errors import UsageError

_USES_DISTRIBUTED_TORCH = re.compile(r"(?m)^[^#\n]*\binit_process_group\(")


def is_notebook(file: str) -> bool:
    return file.lower().endswith(".ipynb")


def run_file(
    file: str, arguments: Sequence[str], options: Mapping[str, Any], max_restarts: int
) -> int:
    """Returns the exit status."""
    options, path = parse_options(options), Path(os.path.abspath(file))
    # A scheduler's log is a file, where buffering would put the two streams out of order.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.argv = [file, *arguments]
    if is_notebook(file):
        cells = read_notebook(Path(file))
        os.chdir(path.parent)
        sys.path.insert(0, "")
        return run_in_shell(cells, options, max_restarts)
    source, text = _read_program(file)
    if script.is_exported(text):
        sys.path.insert(0, "")
        if path.parent != Path("/dev"):  # A job file passes its script as /dev/stdin.
            sys.path.insert(0, str(path.parent))
        cells = script.as_cells(script.read_script(text, file))
        return run_in_shell(cells, options, max_restarts, is_script=True)
    sys.path.insert(0, str(path.resolve().parent))
    attempts, spec = Attempts(max_restarts), ClusterSpec.from_options(options)
    if spec.framework == "tensorflow" and _USES_DISTRIBUTED_TORCH.search(text):
        print(f"hvdnb: {file} uses torch.distributed. Add --framework torch.", file=sys.stderr)

    def attempt() -> None:
        cluster = attempts.new_cluster(spec).start()
        if not spec.dry_run:
            print(cluster.status(), file=sys.stderr)
            attempts.check_not_terminated()
            cluster.run(run_script, source, str(path), sys.argv)

    return attempts.run(attempt)


def _read_program(file: str) -> tuple[bytes, str]:
    """Finds a syntax error before a job has queued for it."""
    try:
        source = Path(file).read_bytes()
        compile(source, file, "exec", dont_inherit=True)
        text = importlib.util.decode_source(source)
    except OSError as error:
        raise UsageError(f"{file} cannot be read ({error.strerror}). Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise UsageError(
            f"{file} is not valid Python: {error}. Give a script in UTF-8, or an .ipynb file."
        ) from None
    if text.lstrip().startswith("{") and '"nbformat"' in text:  # It would run, and do nothing.
        raise UsageError(f"{file} is a notebook. Give it a name that ends in .ipynb.")
    return source, text
