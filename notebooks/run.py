"""Runs a notebook in a real kernel and prints what it shows: `python run.py NOTEBOOK`."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode


def print_outputs(cell: NotebookNode, **_: object) -> None:
    for output in cell.outputs:
        data = output.get("data", {})
        if text := output.get("text") or ("image/png" not in data and data.get("text/plain")):
            print(text.rstrip(), flush=True)


def main(path: Path) -> int:
    client = NotebookClient(
        nbformat.read(path, as_version=4),
        timeout=1200,
        resources={"metadata": {"path": str(path.parent)}},
        on_cell_executed=print_outputs,
    )
    try:
        # Over TCP, the kernel would warn that it is not encrypted.
        with tempfile.TemporaryDirectory(prefix="hvdnb-kernel-") as sockets:
            manager = client.create_kernel_manager()
            manager.transport, manager.ip = "ipc", f"{sockets}/socket"
            client.execute()
    except CellExecutionError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
