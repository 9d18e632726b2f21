"""`%%hvd --scale`"""

from collections.abc import Callable, Sequence

from IPython.display import display

from hvdnb.client import scaling
from hvdnb.client.cell import Cell
from hvdnb.client.cluster import Cluster
from hvdnb.client.job import Job
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.values import count_of
from hvdnb.errors import CellError, UsageError
from hvdnb.jupyter.dashboard.charts import scaling_picture


def scale(
    cell: Cell, sizes: Sequence[int], spec: ClusterSpec, adopt: Callable[[Cluster], Cluster]
) -> None:
    flags = {
        "-o": cell.outputs,
        "-r": cell.ranks is not None,
        "--background": cell.background,
        "--timeline": cell.timeline,
    }
    if given := [flag for flag, value in flags.items() if value]:
        raise UsageError(f"--scale runs the cell several times, so it cannot take {given[0]}.")
    if isinstance(cell.show, int) and cell.show >= min(sizes):
        raise UsageError(f"--show: the smallest size has no rank {cell.show}. Choose a lower one.")

    def run_cell(cluster: Cluster) -> Job:
        workers = cluster._spec.workers or 1
        print(f"With {count_of(workers, 'worker')}:", flush=True)
        try:
            return adopt(cluster).start()._session.run_cell(cell)
        except CellError as error:
            if "NameError" not in str(error):
                raise
            hint = "--scale starts new workers, so the cell needs its own imports, and -i for data."
            raise CellError(f"{error}\n{hint}", error.ranks) from None

    study = scaling.study(spec, sizes, run_cell)
    print(study.as_text(), flush=True)
    display(scaling_picture(study))
