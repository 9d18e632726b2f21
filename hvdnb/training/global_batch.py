"""`hvdnb.global_batch`. It loads without Horovod, since a pulled model calls it in the notebook."""

import sys
from typing import Any


def global_batch(tensor: Any) -> Any:
    """The rows of all ranks in this step, for a loss or metric that relates rows to each other.

    Gradients flow back to the rank that has each row. In one process this is `tensor` itself.
    """
    statistics = sys.modules.get("hvdnb.training.step.batch_statistics")
    return statistics.rows_of_all_ranks(tensor) if statistics else tensor
