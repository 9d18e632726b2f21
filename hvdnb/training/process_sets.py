"""Python objects between the ranks of one of Horovod's process sets."""

from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from hvdnb.worker import exchange

EVERYONE = hvd.global_process_set


def gather(value: Any, process_set: Any) -> list[Any]:
    """Each member's value, on each member."""
    if process_set.process_set_id == EVERYONE.process_set_id:
        return exchange.gather(value)
    with tf.device("CPU:0"):
        return hvd.allgather_object(value, name="hvdnb_objects", process_set=process_set)
