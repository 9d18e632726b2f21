"""An array that maps a file is carried over as its place in that file, and not as its content."""

import mmap
from typing import Any, NamedTuple

import numpy as np


class Place(NamedTuple):
    """Where an array's elements lie in a file."""

    path: str
    is_writable: bool
    # Of the whole mapping in the file, and of the array in that mapping.
    start: int
    size: int
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def place_of(array: np.ndarray) -> Place | None:
    whole = owner_of(array)
    is_mapped = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap)
    # Mode "c" keeps its changes in memory.
    if not (isinstance(whole, np.memmap) and is_mapped and whole.filename and whole.mode != "c"):
        return None
    mapping = str(whole.filename), whole.mode != "r", whole.offset, whole.nbytes
    offset = array.ctypes.data - whole.ctypes.data
    return Place(*mapping, offset, array.dtype, array.shape, array.strides)


def open_again(place: Place, is_memmap: bool) -> Any:
    mode: Any = "r+" if place.is_writable else "r"
    whole = np.memmap(place.path, np.uint8, mode, place.start, place.size)
    kind = np.memmap if is_memmap else np.ndarray
    array = np.ndarray.__new__(kind, place.shape, place.dtype, whole, place.offset, place.strides)
    if is_memmap:
        array.__array_finalize__(whole)  # For `flush`, `filename` and `mode`.
    return array
