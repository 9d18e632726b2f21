"""Which TFRecord files a folder, a pattern or a list names."""

import glob
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from hvdnb.errors import UsageError
from hvdnb.tools.tfrecords import folders, manifest

_RECORD_NAME = re.compile(r"(\.tfrec(ords?)?|\.records?|-[0-9]+-of-[0-9]+)$")
_BESIDE_SHARDS = (manifest.MANIFEST, manifest.CLASSES, manifest.SKIPPED)
_HEADER = struct.Struct("<8sI")


def record_files(source: object) -> list[str] | None:
    """The TFRecord files that `source` names, or None if it is some other kind of data."""
    if isinstance(source, str | os.PathLike):
        files = _named_by(_as_text(source))
    elif isinstance(source, list | tuple) and _is_list_of_paths(source):
        files = _listed([_as_text(entry) for entry in source])
    else:
        return None
    for file in files:
        _check_format(file)
    return files


def _as_text(path: str | os.PathLike[str]) -> str:
    text = os.fsdecode(path)
    return os.path.expanduser(text) if "\0" not in text else text


def _is_list_of_paths(entries: Sequence[object]) -> bool:
    paths = [entry for entry in entries if isinstance(entry, str | os.PathLike)]
    return len(paths) == len(entries) and any(map(_is_path, paths))


def _is_path(entry: str | os.PathLike[str]) -> bool:
    """Not every folder counts, since "." or "data" may well be a text model's input."""
    path = _as_text(entry)
    return (
        not isinstance(entry, str)
        or os.path.isfile(path)
        or os.path.isfile(os.path.join(path, manifest.MANIFEST))
        or (" " not in path and _RECORD_NAME.search(path) is not None)
    )


def _listed(paths: list[str]) -> list[str]:
    missing = [path for path in paths if not (os.path.exists(path) or glob.glob(path))]
    if missing:
        raise UsageError(
            f"Of the {len(paths)} paths in the list, {len(missing)} cannot be found, such as "
            f"{missing[0]}. {_where_to_look()}"
        )
    return [file for path in paths for file in _named_by(path)]


def _where_to_look() -> str:
    return f"Check the path; it must exist on every node, and is taken from {os.getcwd()}."


def _named_by(path: str) -> list[str]:
    if os.path.isdir(path):
        return _in_folder(Path(path))
    if os.path.exists(path):
        return [path]
    matches = sorted(filter(os.path.isfile, glob.glob(path, recursive=True)))
    if files := [file for file in matches if os.path.basename(file) not in _BESIDE_SHARDS]:
        return files
    raise UsageError(f"No TFRecord file matches {path}. {_where_to_look()}")


def _in_folder(folder: Path) -> list[str]:
    if manifest.is_converted(folder):
        files = [str(folder / name) for name in manifest.Manifest.read(folder).shards]
        if missing := [file for file in files if not os.path.isfile(file)]:
            raise UsageError(
                f"{folder} lacks {len(missing)} of its {len(files)} shards, such as {missing[0]}. "
                "Copy or convert it again."
            )
        return files
    if (folder / manifest.INCOMPLETE).exists():
        raise UsageError(f"The conversion to {folder} has not finished. Wait, or convert again.")
    if splits := list(filter(manifest.is_converted, folders.subfolders(folder))):
        raise UsageError(f"{folder} holds splits. Name one: {', '.join(map(str, splits))}.")
    names = sorted(glob.glob("*", root_dir=folder))
    if files := [str(folder / name) for name in names if _RECORD_NAME.search(name)]:
        prefixes = {match[1] for name in names if (match := re.match(r"(.*)-\d+-of-\d+", name))}
        if len(prefixes) < 2:
            return files
        patterns = ", ".join(f"{folder / prefix}-*" for prefix in sorted(prefixes))
        raise UsageError(f"{folder} holds several sets of shards. Name one: {patterns}.")
    raise UsageError(
        f"{folder} holds no TFRecord files. Make them with `hvdnb tfrecords {folder} DST`, "
        "or name them with a pattern."
    )


def _check_format(file: str) -> None:
    """Fails now and by name, where TensorFlow would report data loss in the middle of an epoch."""
    try:
        with open(file, "rb") as stream:
            header = stream.read(_HEADER.size)
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Check its access.") from None
    if header and header != _HEADER.pack(header, _masked_checksum(header[:8])):
        raise UsageError(
            f"{file} is not an uncompressed TFRecord file. Convert images with `hvdnb tfrecords`; "
            "read anything else with a tf.data.Dataset of your own."
        )


def _masked_checksum(data: bytes) -> int:
    """The CRC-32C with which a TFRecord guards its length."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
