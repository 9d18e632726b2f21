"""What a start, a cell, progress and a push cost as the workers grow in number.

The *centre* is what there is one of: the kernel, controller and coordinator. Its CPU time grows
with the workers on any cluster, while the workers' own is spread over their hosts.
"""

import argparse
from collections.abc import Callable
from statistics import median

import psutil
from kernel import Notebook, open_notebook
from overheads import DATA

from hvdnb.config.values import format_table

CELLS, PROGRESS_SECONDS = 100, 10
LOOP = (
    f"%%hvd\nimport time\nfor _ in hvdnb.progress(range({PROGRESS_SECONDS * 20})): time.sleep(.05)"
)
# Resets the process's peak memory, and reads it in MB.
RESET_PEAK = "import pathlib; pathlib.Path('/proc/self/clear_refs').write_text('5')"
PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024 / 1e6"


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(notebook: Notebook, workers: int) -> dict[str, float]:
    kernel = psutil.Process(notebook.run("%load_ext hvdnb\nimport hvdnb, os", "os.getpid()"))
    before = cpu_seconds([kernel])
    start = notebook.seconds(f"%hvd start -n {workers} --gpus none")
    coordinator = psutil.Process(
        notebook.run("", "hvdnb.current()._session.runner.connection.record.coordinator.pid")
    )
    family = coordinator.children(recursive=True)
    centre = [
        kernel,
        coordinator,
        *(p for p in family if "hvdnb.coordinator.controller" in p.cmdline()),
    ]
    ranks = [p for p in family if p.cmdline()[2:4] == ["-m", "hvdnb.worker"]]
    figures = {
        "start, s": start,
        "start: centre, CPU s": cpu_seconds(centre) - before,
        "start: a worker, CPU s": cpu_seconds(ranks) / workers,
    }

    def used(action: Callable[[], object]) -> tuple[float, float]:
        before = cpu_seconds(centre), cpu_seconds(ranks)
        action()
        return cpu_seconds(centre) - before[0], (cpu_seconds(ranks) - before[1]) / workers

    cells: list[float] = []
    in_centre, in_worker = used(
        lambda: cells.extend(notebook.seconds("%%hvd\npass") for _ in range(CELLS))
    )
    figures["cell, ms"] = 1000 * median(cells)
    figures["cell: centre, CPU ms"] = 1000 * in_centre / CELLS
    figures["cell: a worker, CPU ms"] = 1000 * in_worker / CELLS
    in_centre, _ = used(lambda: notebook.run(LOOP))
    figures["progress: centre, % of a core"] = 100 * in_centre / PROGRESS_SECONDS
    notebook.run(f"{DATA}\n{RESET_PEAK}")
    peak = notebook.run("", PEAK)
    figures["pushing 400 MB, s"] = notebook.seconds("%hvd push x")
    figures["push: the kernel's growth, MB"] = notebook.run("", PEAK) - peak
    notebook.run("%hvd stop")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4, 8])
    sizes = parser.parse_args().sizes
    measured = []
    for size in sizes:
        with open_notebook() as notebook:
            measured.append(measure(notebook, size))
    rows = [("workers", *sizes)]
    rows += [(name, *(f"{each[name]:.1f}" for each in measured)) for name in measured[0]]
    print(format_table(rows), end="\n\n")


if __name__ == "__main__":
    main()
