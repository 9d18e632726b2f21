"""What an exported script calls."""

import os
import sys
import tokenize
from typing import NoReturn

from hvdnb.batch.script import read_script
from hvdnb.batch.standalone.launchers import announced_size
from hvdnb.errors import HvdnbError, UsageError
from hvdnb.worker import context


def run_cells(file: str) -> NoReturn:
    """Runs the `# %%` parts of a script that `hvdnb export` has written, and exits.

    Under mpiexec, srun or a TFJob this process is one of the ranks. Otherwise it starts the
    workers, as `hvdnb run` does.
    """
    if context._worker or getattr(sys.modules["__main__"], "__file__", None) != file:
        raise UsageError(f"{file} is a batch job, and cannot be imported. Use `hvdnb run`.")
    try:
        if announced_size() is None and "TF_CONFIG" not in os.environ:
            from hvdnb.batch.running import run_file

            sys.exit(run_file(file, sys.argv[1:], {}, 0))
        from hvdnb.batch.standalone.job import run_as_rank

        with tokenize.open(file) as script:
            steps = read_script(script.read(), file)
        run_as_rank(steps, os.path.abspath(file))
    except HvdnbError as error:
        print(f"hvdnb: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
