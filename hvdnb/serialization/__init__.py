"""What travels between the notebook and the workers: values, their code, and the import path."""

from hvdnb.serialization.buffers import CHUNK, check_memory, padded, split
from hvdnb.serialization.packing import keras_version, pack, unpack

__all__ = ["CHUNK", "check_memory", "keras_version", "pack", "padded", "split", "unpack"]
